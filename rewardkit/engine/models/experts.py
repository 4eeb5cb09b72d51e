"""The layers of a mixture of experts, and their precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.core.console import log
from rewardkit.engine.models.networks import Network


def expert_layers(model: nn.Module) -> list[nn.Module]:
    """transformers stacks a layer's experts into weights of three dimensions."""
    named = (layer for name, layer in model.named_modules() if name.endswith(".experts"))
    return [layer for layer in named if any(weight.ndim == 3 for weight in layer.parameters(recurse=False))]


@contextmanager
def in_autocast_type(experts: nn.Module, device: torch.device) -> Iterator[None]:
    """Grouped products ignore autocast, and would run in their weights' fp32."""
    weights = experts.named_parameters(recurse=False) if torch.is_autocast_enabled(device.type) else ()
    dtype = torch.get_autocast_dtype(device.type)
    # An attribute of the instance hides the parameter of the same name.
    casts = {name: weight.to(dtype) for name, weight in weights if weight.dtype != dtype and name not in vars(experts)}
    vars(experts).update(casts)
    try:
        yield
    finally:
        for name in casts:
            del vars(experts)[name]


def follow_autocast(model: nn.Module) -> None:
    for experts in expert_layers(model):
        experts.forward = partial(_in_precision, experts)


def _in_precision(experts: nn.Module, states: Tensor, *routing: Any, **options: Any) -> Tensor:
    with in_autocast_type(experts, states.device):
        return type(experts).forward(experts, states, *routing, **options)


def warn_of_unadapted_experts(network: Network) -> None:
    weights = sum(weight.numel() for experts in expert_layers(network.model) for weight in experts.parameters())
    if weights:
        log.warning(
            f"LoRA does not reach this model's experts, which hold {weights / network.weight_count:.0%} of its weights "
            "and stay as they are. To train them, leave out --lora-rank."
        )
