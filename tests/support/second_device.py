"""A device other than the CPU, whose tensors hold real numbers in the host's memory. Importing this registers it.

As on CUDA, an operation refuses tensors from both devices. `counts["syncs"]` rises wherever CUDA would make the host
wait: at each copy between the two, and each read of a value or of a size that depends on values. It has no autocast.
"""

from collections import Counter
from contextlib import nullcontext

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
counts = Counter()
COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        """It draws from the CPU's generator."""

    def device(self, index):
        return nullcontext()


_setup_privateuseone_for_python_backend("second", Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("second:0")


def on_host(tensor):
    """A CPU tensor over the same memory."""
    memory = getattr(tensor.untyped_storage(), "host_memory", torch.UntypedStorage(0))
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def pointed_at(host, tensor):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host_memory = memory
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    layout = (host.storage_offset(), host.shape, host.stride())
    aten.set_.source_Storage_storage_offset.redispatch(keys, tensor, storage, *layout)
    return tensor


def tensors_in(values):
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [value for item in lists for value in item if isinstance(value, torch.Tensor)]


def mapped(function, value):
    """Quicker than torch's `tree_map`, which would take most of a test's time."""
    if isinstance(value, list | tuple):
        return [mapped(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def check_and_count(name, arguments, options):
    tensors = tensors_in([*arguments, *options.values()])
    if name in COPIES:
        places = {tensor.device.type for tensor in tensors} | {torch.device(options.get("device") or DEVICE).type}
        counts["syncs"] += len(places) > 1
        return
    indices = tensors_in(arguments[1]) if name in ("index", "index_put_", "_index_put_impl_", "index_put") else []
    counts["syncs"] += name in READS or any(index.is_cpu or index.dtype == torch.bool for index in indices)
    # CUDA takes a CPU's scalars, and its indices into a tensor of the device.
    strays = [tensor for tensor in tensors if tensor.is_cpu and not any(tensor is index for index in indices)]
    if any(tensor.ndim or (indices and tensor is arguments[0]) for tensor in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


def dispatch(operation, *arguments, **options):
    name = operation.overloadpacket.__name__
    check_and_count(name, arguments, options)
    leaves_device = torch.device(options.get("device") or DEVICE).type == "cpu"
    originals = {}

    def down(tensor):
        host = tensor if tensor.is_cpu else on_host(tensor)
        originals[id(host)] = (tensor, host)
        return host

    def up(host):
        if id(host) in originals:  # written in place, and perhaps resized
            tensor, _ = originals[id(host)]
            if tensor.is_cpu:
                return tensor
            return pointed_at(host, tensor)
        return host if leaves_device else pointed_at(host, torch._C._acc.create_empty_tensor((0,), host.dtype))

    # The dispatcher hands a Python kernel plain numbers where the operation wants wrapped ones.
    arguments = [
        torch.tensor(value) if isinstance(value, int | float) and str(slot.type) == "Tensor" else value
        for value, slot in zip(arguments, operation._schema.arguments, strict=False)
    ]
    arguments = mapped(down, arguments)
    options = {key: mapped(down, value) for key, value in options.items()}
    if name == "histc":  # CUDA's takes integers too
        arguments[0] = arguments[0].float()
    if "device" in options:
        options["device"] = "cpu"
    if name == "_to_copy" and not leaves_device:
        originals.clear()
    result = operation(*arguments, **options)
    return tuple(mapped(up, result)) if isinstance(result, tuple) else mapped(up, result)


fallbacks = torch.library.Library("_", "IMPL")
fallbacks.fallback(dispatch, "PrivateUse1")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
kernels = torch.library.Library("aten", "IMPL")
for composite in (aten.copy_.default, aten._to_copy.default, aten.native_layer_norm.default):
    kernels.impl(
        composite, lambda *given, operation=composite, **named: dispatch(operation, *given, **named), "PrivateUse1"
    )
for key in ("PrivateUse1", "AutogradPrivateUse1"):
    kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)  # for `weight.data = ...`
