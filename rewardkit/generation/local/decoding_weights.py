"""A policy's weights laid out for decoding: cast once, fused where they share an input, and packed for a CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.kernels.cpu_products import onednn_linear
from rewardkit.engine.kernels.efficient_layers import sibling_projections
from rewardkit.engine.models.experts import expert_layers, in_autocast_type
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.training.memory.requirements import MOST_WEIGHTS_COPIED

#: The batch size that oneDNN packs a matrix for.
TYPICAL_ROWS = 64


@contextmanager
def arranged_for_decoding(policy: Policy) -> Iterator[None]:
    """Inside, linear layers use the decoding layout.

    Enter it inside the policy's `autocast`. The weights must not change meanwhile.
    """
    dtype = torch.bfloat16 if policy.precision == "bf16" else torch.float32

    def is_copied(layer: nn.Module) -> bool:
        """Whether to copy this layer's weight: always if it needs a cast, and otherwise only in a small model."""
        if type(layer) is not nn.Linear or layer.weight.device.type != policy.device.type:
            return False
        return layer.weight.dtype != dtype or policy.weight_count <= MOST_WEIGHTS_COPIED

    with ExitStack() as stack:
        # An adapter's thin matrices gain nothing.
        for name, layer in policy.model.named_modules():
            if is_copied(layer) and ".lora_" not in name:
                stack.enter_context(_replacing(layer, "forward", _FusedLinear([layer], dtype)))
        for block in policy.trunk.layers if policy.efficient_layers else ():
            for layers in sibling_projections(block):
                if all(map(is_copied, layers)):
                    stack.enter_context(_replacing(layers[0], "joined", _FusedLinear(layers, dtype).split))
        for experts in expert_layers(policy.model):
            stack.enter_context(in_autocast_type(experts, policy.device))
        yield


class _FusedLinear:
    """One matrix product for linear layers that read the same input. Its matrix is made on first use."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.layers = layers
        self.dtype = dtype
        self.widths = [layer.out_features for layer in layers]

    def __call__(self, states: Tensor) -> Tensor:
        return self._multiply(states.to(self.dtype))

    def split(self, states: Tensor) -> Sequence[Tensor]:
        return self(states).split_with_sizes(self.widths, -1)

    @cached_property
    def _multiply(self) -> Callable[[Tensor], Tensor]:
        weight = self._concatenated([layer.weight for layer in self.layers])
        bias = None
        if any(layer.bias is not None for layer in self.layers):
            biases = [
                weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in self.layers
            ]
            bias = self._concatenated(biases)
        if weight.is_cpu and _onednn_supports(self.dtype):
            # oneDNN would otherwise repack the matrix for every token.
            return partial(
                onednn_linear, weight=torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), bias=bias
            )
        return partial(nn.functional.linear, weight=weight, bias=bias)

    def _concatenated(self, tensors: list[Tensor]) -> Tensor:
        cast = [tensor.detach().to(self.dtype) for tensor in tensors]
        return torch.cat(cast) if len(cast) > 1 else cast[0]


def _onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def _replacing(layer: nn.Module, name: str, value: Any) -> Iterator[None]:
    original = vars(layer).get(name)
    vars(layer)[name] = value
    try:
        yield
    finally:
        del vars(layer)[name]
        if original:
            vars(layer)[name] = original
