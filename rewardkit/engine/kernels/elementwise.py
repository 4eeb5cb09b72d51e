"""RMSNorm, rotary embeddings and SwiGLU. On a GPU, each forward and each backward is one compiled kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rewardkit.engine.kernels.compiling import Kernel


class RmsNorm(torch.autograd.Function):
    """RMSNorm, with its output in the dtype of the projections that follow, so that they share one cast."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        normed, factor = _rms_norm(states.detach(), weight.detach(), epsilon, dtype)
        ctx.save_for_backward(states, weight, factor)
        return normed

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        grad_states, grad_weight = _rms_norm_backward(grad_output, *map(Tensor.detach, ctx.saved_tensors))
        return grad_states, grad_weight if ctx.needs_input_grad[1] else None, None, None


@Kernel
def _rms_norm(states: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    size = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
    factor = size.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
    return (states * factor).mul_(weight).to(dtype), factor


@Kernel
def _rms_norm_backward(grad_output: Tensor, states: Tensor, weight: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    normalised = states * factor
    product = grad_output * normalised
    grad_weight = product.flatten(0, -2).sum(0)
    projection = product.mul_(weight).mean(-1, keepdim=True)
    grad_states = (grad_output * weight.float()).addcmul_(normalised, projection, value=-1).mul_(factor)
    return grad_states.to(states.dtype), grad_weight


class Rotary(torch.autograd.Function):
    """Rotary embeddings for (1, tokens, heads, width). Backward is the inverse rotation, so no states are saved."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotation(heads.detach(), cos, sin, False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _rotation(grad_output, *ctx.saved_tensors, True), None, None


@Kernel
def _rotation(heads: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    sign = -1 if is_backward else 1
    half = heads.shape[-1] // 2
    heads_fp32 = heads.float()
    rotated = heads_fp32 * cos[:, :, None]
    rotated[..., :half].addcmul_(heads_fp32[..., half:], sin[:, :, None, :half], value=-sign)
    rotated[..., half:].addcmul_(heads_fp32[..., :half], sin[:, :, None, :half], value=sign)
    return rotated.to(heads.dtype)


class SwiGlu(torch.autograd.Function):
    """silu(gate) * up. Backward recomputes the activation, so that it is not saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate.detach(), up.detach())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        return _swiglu_backward(grad_output, *map(Tensor.detach, ctx.saved_tensors))


@Kernel
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate).mul_(up)


@Kernel
def _swiglu_backward(grad_output: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad_output * up, gate), silu(gate).mul_(grad_output)
