"""Attention in bf16 on a CPU, where torch's own backward pass is several times slower than plain products."""

from typing import Any

import torch
from torch import Tensor


class CpuAttention(torch.autograd.Function):
    """Tensors are (1, heads, tokens, width). The queries are those of the last keys, and `mask` is added to scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        ctx.scale = scale or query.shape[-1] ** -0.5
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, logsumexp = flash(query, key, value, attn_mask=mask, scale=ctx.scale)
        ctx.save_for_backward(query, key, value, mask, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, mask, output, logsumexp = ctx.saved_tensors
        keys = key[0].contiguous()
        values = value[0].contiguous()
        count = query.shape[2]

        def by_key_head(tensor: Tensor) -> Tensor:
            return tensor.reshape(len(keys), -1, tensor.shape[-1]).contiguous()

        queries = by_key_head(query)
        grouped_grad = by_key_head(grad_output)
        means = by_key_head((grad_output.float() * output).sum(-1, keepdim=True)).to(query.dtype)
        # Each row's total is taken off inside the product. Scores of any size then keep their last bits in bf16.
        scores = torch.baddbmm(
            by_key_head(logsumexp[..., None]).to(query.dtype), queries, keys.mT, beta=-1, alpha=ctx.scale
        )
        scores.view(-1, *mask.shape)[..., -count:].add_(mask[:, -count:])
        weights = scores.softmax(-1)
        grad_scores = torch.baddbmm(means, grouped_grad, values.mT, beta=-1).mul_(weights)
        grad_queries = (grad_scores @ keys).mul_(ctx.scale)
        grad_keys = (grad_scores.mT @ queries).mul_(ctx.scale)
        return grad_queries.view(query.shape), grad_keys[None], (weights.mT @ grouped_grad)[None], None, None
