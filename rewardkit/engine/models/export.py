"""A network's weights as the stock model has them: whole, and with any adapters folded in.

The network itself is never changed. Every process must make these calls, as sharded weights are gathered.
"""

import copy
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig

from rewardkit.core.console import log
from rewardkit.core.storage.files import replacing
from rewardkit.engine.artifacts.run_folder import HEADS
from rewardkit.engine.models.multimodal import take_towers
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.sharded_module import trained_weights
from rewardkit.engine.models.source import quiet_transformers


def stock_weights(network: Network) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time. A weight that is tied to an earlier one is left out, and so are towers set aside."""
    seen: set[int] = set()

    def walk(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if hasattr(module, "modules_to_save"):
            module = module.modules_to_save["default"]
        if hasattr(module, "lora_A"):
            base = module.base_layer
            down, up = (network.full_tensor(side["default"].weight).float() for side in (module.lora_A, module.lora_B))
            change = module.scaling["default"] * (up @ down)
            matrix = network.full_tensor(base.weight) if isinstance(base.weight, nn.Parameter) else base.weight
            yield f"{prefix}weight", (matrix + (change.T if module.fan_in_fan_out else change)).contiguous()
            yield from [] if base.bias is None else [(f"{prefix}bias", network.full_tensor(base.bias))]
            return
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) not in seen:
                seen.add(id(weight))
                yield prefix + name, network.full_tensor(weight)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
        for name, child in module.named_children():
            yield from walk(child, f"{prefix}{name}.")

    return walk(network.model, "")


def sampling_weights(network: Network) -> Iterator[tuple[str, Tensor]]:
    """`stock_weights`, in the precision that the network computes in."""
    dtype = torch.bfloat16 if network.precision == "bf16" else torch.float32
    return ((name, it.to(dtype) if it.is_floating_point() else it) for name, it in stock_weights(network))


def stock_copy(network: Network, weights: dict[str, Tensor]) -> Any:
    """A model of the network's class around `weights`, which are not copied."""
    with init_empty_weights(include_buffers=False), quiet_transformers():
        model = type(network.model)(copy.deepcopy(network.model.config))
    if network.towers and not any(name.startswith(tuple(network.towers)) for name in weights):
        take_towers(model)
    for kept in ("generation_config", "_weight_conversions"):
        if hasattr(network.model, kept):
            setattr(model, kept, getattr(network.model, kept))
    if model.requires_grad_(False).load_state_dict(weights, assign=True, strict=False).missing_keys:
        model.tie_weights()
    assert not any(weight.is_meta for weight in model.parameters())
    return model.eval()


def teach_stops(model: Any, stop_ids: list[int], bos_id: int | None) -> None:
    """Before training a model that writes: once saved, it should stop where it was taught to."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        log.warning("transformers would refuse to save this model's generation settings, so they are left out")
        model.generation_config = GenerationConfig(bos_token_id=bos_id)
    model.generation_config.eos_token_id = stop_ids


def save_model(network: Network, folder: Path | None) -> None:
    """In fp32. Only the process with a `folder` keeps what is gathered."""
    weights = {name: _on_host(weight) for name, weight in stock_weights(network) if folder}
    if folder:
        for prefix, tower in network.towers.items():
            weights |= {name: _on_host(weight) for name, weight in tower.state_dict(prefix=f"{prefix}.").items()}
        # Saving imports DeepSpeed where that is installed, and it logs to stdout.
        with quiet_transformers(), redirect_stdout(sys.stderr):
            stock_copy(network, weights).save_pretrained(folder)


def save_adapter(network: Network, folder: Path | None) -> None:
    [adapted] = network.adapted
    weights = {name: _on_host(network.full_tensor(weight)) for name, weight in trained_weights(adapted).items()}
    if folder:
        with quiet_transformers():
            adapted.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)


def save_heads(heads: Mapping[str, Tensor], folder: Path) -> None:
    with replacing(folder / HEADS) as partial:
        save_file({name: _on_host(weight.detach()).contiguous() for name, weight in heads.items()}, partial)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)
