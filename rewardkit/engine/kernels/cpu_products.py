"""fp32 products through oneDNN on AMD's cores, where torch's usual library, MKL, leaves AVX-512 unused."""

from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

#: A smaller matrix does not repay oneDNN's kernel for each new shape.
FEWEST_WEIGHTS = 1 << 16


@cache
def prefers_onednn() -> bool:
    cpu = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def onednn_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It has no backward pass. `weight` may be packed."""
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")


def install_products(model: nn.Module) -> None:
    for layer in model.modules() if prefers_onednn() else ():
        if type(layer) is nn.Linear and layer.in_features * layer.out_features >= FEWEST_WEIGHTS:
            layer.forward = MethodType(_linear, layer)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, states: Tensor) -> Tensor:
    is_fp32 = states.dtype == layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_fp32 and states.is_cpu and states.ndim > 1 and states.numel()):
        return nn.Linear.forward(layer, states)
    return _Product.apply(states, layer.weight, layer.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Under LoRA, a frozen matrix's input need not be kept.
        ctx.save_for_backward(states if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        states, weight = ctx.saved_tensors
        needs_states, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad_output.flatten(0, -2)
        return (
            onednn_linear(grad_output, weight.T) if needs_states else None,
            onednn_linear(rows.T, states.flatten(0, -2).contiguous().T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
