"""A network's weights as the stock model has them: unsharded, and with any adapters merged.

The network itself is never changed. Every process must make these calls, as sharded weights are gathered.
"""

import copy
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from rewardkit.core.console import log
from rewardkit.core.storage.files import apply_umask, replacing
from rewardkit.engine.artifacts.model_folder import HEADS
from rewardkit.engine.models.adapters.layers import TRAINED, is_trained_copy, merged_weights
from rewardkit.engine.models.multimodal import take_towers
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.models.sharded_module import trained_weights
from rewardkit.engine.models.weight_files import write_shards


def _stock_weights(
    module: Any, full_tensor: Callable[[Tensor], Tensor], prefix: str, seen: set[int]
) -> Iterator[tuple[str, Tensor]]:
    """One full tensor at a time. A weight that is tied to one in `seen` is left out."""
    if is_trained_copy(module):
        module = module.original_module if module.disable_adapters else module.modules_to_save[TRAINED]
    if merged := merged_weights(module, full_tensor):
        yield from ((prefix + name, weight) for name, weight in merged.items())
        return
    for name, weight in module.named_parameters(recurse=False):
        if id(weight) not in seen:
            seen.add(id(weight))
            yield prefix + name, full_tensor(weight)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, buffer
    for name, child in module.named_children():
        yield from _stock_weights(child, full_tensor, f"{prefix}{name}.", seen)


def sampling_weights(network: Network) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, in the precision that the network computes in. Towers are left out."""
    dtype = torch.bfloat16 if network.precision == "bf16" else torch.float32
    for name, weight in _stock_weights(network.model, network.full_tensor, "", set()):
        yield name, weight.to(dtype) if weight.is_floating_point() else weight


def checkpoint_layers(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """`weights` a layer at a time, with the names and layouts that `save_pretrained` gives them on disk.

    A conversion may split a layer's stacked experts, or join its projections, so it needs the layer's weights together.
    """
    for _, layer in groupby(weights, lambda item: re.findall(r"^.*?\.\d+\.", item[0])):
        yield revert_weight_conversion(model, dict(layer))


def _empty_copy(network: Network) -> Any:
    """A model of the network's class, with its towers, and no adapters or weights."""
    with init_empty_weights(include_buffers=False), quiet_transformers():
        model = type(network.model)(copy.deepcopy(network.model.config))
    for name in ("generation_config", "_weight_conversions"):
        if hasattr(network.model, name):
            setattr(model, name, getattr(network.model, name))
    return model.requires_grad_(False).eval()


def stock_copy(network: Network, weights: dict[str, Tensor]) -> Any:
    """A model of the network's class around `sampling_weights`, which are not copied."""
    model = _empty_copy(network)
    if network.towers:
        take_towers(model)
    if model.load_state_dict(weights, assign=True, strict=False).missing_keys:
        model.tie_weights()
    assert not any(weight.is_meta for weight in model.parameters())
    return model


def set_stop_ids(model: Any, stop_ids: list[int], bos_id: int | None) -> None:
    """Set a policy's end-of-sequence tokens before training, so that the saved model stops where it learnt to."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        log.warning("transformers would refuse to save this model's generation settings, so they are left out")
        model.generation_config = GenerationConfig(bos_token_id=bos_id)
    model.generation_config.eos_token_id = stop_ids


def save_model(network: Network, folder: Path | None) -> None:
    """Write the model in fp32, as its layers are gathered. Only the process with a `folder` keeps any of them."""
    seen: set[int] = set()
    weights = _stock_weights(network.model, network.full_tensor, "", seen)
    if folder is None:
        deque(weights, maxlen=0)
        return
    towers = (_stock_weights(tower, Tensor.detach, f"{name}.", seen) for name, tower in network.towers.items())
    model = _empty_copy(network).float()
    model.tie_weights()
    # Saving imports DeepSpeed where that is installed, and it logs to stdout.
    with quiet_transformers(), redirect_stdout(sys.stderr):
        model.save_pretrained(folder, state_dict={})  # the configs, and any custom code
        layers = checkpoint_layers(model, _weights_to_save(model, chain(weights, *towers)))
        write_shards(layers, folder, model.num_parameters())


def _weights_to_save(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The weights that the stock `model` stores, moved to the host. None may be missing, or of another shape."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    missing = {name for name, _ in model.named_parameters()}
    for name, weight in weights:
        missing.discard(name)
        if name in shapes and name not in (model._keys_to_ignore_on_save or ()):
            assert weight.shape == shapes[name], f"{name} does not have the shape that the config gives it"
            yield name, _on_host(weight)
    assert not missing, f"{min(missing)} was not saved"


def save_adapter(network: Network, folder: Path | None) -> None:
    [adapted] = network.adapted
    weights = {name: _on_host(network.full_tensor(weight)) for name, weight in trained_weights(adapted).items()}
    if folder:
        with quiet_transformers():
            adapted.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
        apply_umask(*folder.rglob("*.safetensors"))


def save_heads(heads: Mapping[str, Tensor], folder: Path) -> None:
    """A tensor that is named FILE/NAME goes in that file, and the others in `HEADS`."""
    files: dict[str, dict[str, Tensor]] = {}
    for path, weight in heads.items():
        file, _, name = path.rpartition("/")
        files.setdefault(file or HEADS, {})[name] = _on_host(weight.detach()).contiguous()
    for file, tensors in files.items():
        with replacing(folder / file) as partial:
            save_file(tensors, partial)
            apply_umask(partial)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)
