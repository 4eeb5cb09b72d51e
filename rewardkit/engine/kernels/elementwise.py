"""A layer's work between its products. Each way through each part is one compiled kernel on a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rewardkit.engine.kernels.compiling import Kernel


class RmsNorm(torch.autograd.Function):
    """In the type that the next products need, so that they share one copy."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        normed, factor = _rms_norm(states.detach(), weight.detach(), epsilon, dtype)
        ctx.save_for_backward(states, weight, factor)
        return normed

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        to_states, to_weight = _rms_norm_backward(incoming, *map(Tensor.detach, ctx.saved_tensors))
        return to_states, to_weight if ctx.needs_input_grad[1] else None, None, None


@Kernel
def _rms_norm(states: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    size = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
    factor = size.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
    return (states * factor).mul_(weight).to(dtype), factor


@Kernel
def _rms_norm_backward(incoming: Tensor, states: Tensor, weight: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    unit = states * factor
    product = incoming * unit
    to_weight = product.flatten(0, -2).sum(0)
    along = product.mul_(weight).mean(-1, keepdim=True)
    to_states = (incoming * weight.float()).addcmul_(unit, along, value=-1).mul_(factor)
    return to_states.to(states.dtype), to_weight


class Rotary(torch.autograd.Function):
    """Rotary positions for (1, tokens, heads, width). The way back is the opposite turn, so no states are kept."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotation(heads.detach(), cos, sin, False)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        return _rotation(incoming, *ctx.saved_tensors, True), None, None


@Kernel
def _rotation(heads: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    sign = -1 if is_backward else 1
    half = heads.shape[-1] // 2
    wide = heads.float()
    turned = wide * cos[:, :, None]
    turned[..., :half].addcmul_(wide[..., half:], sin[:, :, None, :half], value=-sign)
    turned[..., half:].addcmul_(wide[..., :half], sin[:, :, None, :half], value=sign)
    return turned.to(heads.dtype)


class SwiGlu(torch.autograd.Function):
    """Finds its activation again instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate.detach(), up.detach())

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
        return _swiglu_backward(incoming, *map(Tensor.detach, ctx.saved_tensors))


@Kernel
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


@Kernel
def _swiglu_backward(incoming: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(incoming * up, gate), silu(gate).mul_(incoming)
