"""Attention over a `Tree`: each token sees the tokens before it in its own sequence, and no others."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rewardkit.engine.kernels.cpu_attention import CpuAttention
from rewardkit.engine.tokens.packing import Tree

NAME = "rewardkit_tree"
#: Where masked scores are computed too, a long branch is taken this many queries at a time.
CPU_QUERIES = 128
GPU_QUERIES = 1024


@dataclass(frozen=True)
class Scores:
    """How one layer makes its attention scores."""

    scale: float | None = None
    window: int | None = None  # a token sees this many, itself included
    soft_cap: float | None = None
    sinks: Tensor | None = None  # for each head, the score of a key that has no value

    @property
    def are_plain(self) -> bool:
        return self.soft_cap is None and self.sinks is None


class Layout(Protocol):
    """Which tokens of a row may see which."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """Tensors come as (1, heads, tokens, width) and leave as (1, tokens, heads, width)."""


class _Piece(NamedTuple):
    """Consecutive queries of one branch."""

    branch: int
    queries: int
    end: int  # the branch's keys, up to the last of those queries


class Branches:
    """One attention call for each branch of the tree. It needs no compiler, and has a backward pass on a CPU."""

    padding = 0

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree = tree
        self.key_counts = [len(places) for _, places in tree.branches]
        self.key_places = torch.tensor([place for _, places in tree.branches for place in places], device=device)
        self.pieces: list[_Piece] = []
        for branch, (added, places) in enumerate(tree.branches):
            parts = math.ceil(added / (CPU_QUERIES if device.type == "cpu" else GPU_QUERIES))
            ends = [len(places) - added + added * part // parts for part in range(parts + 1)]
            self.pieces += [_Piece(branch, end - start, end) for start, end in pairwise(ends)]
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        keys = self._by_branch(key.to(value.dtype))
        values = self._by_branch(value)
        queries = query.to(value.dtype).split([piece.queries for piece in self.pieces], 2)
        outputs = []
        for piece_queries, (branch, count, end) in zip(queries, self.pieces, strict=True):
            visible = slice(max(0, end - count + 1 - (scores.window or end)), end)
            output = self._attend(piece_queries, keys[branch][:, :, visible], values[branch][:, :, visible], scores)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    def _by_branch(self, heads: Tensor) -> list[Tensor]:
        return list(heads.transpose(1, 2).index_select(1, self.key_places).transpose(1, 2).split(self.key_counts, 2))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        window = scores.window if scores.window and scores.window < key.shape[2] else None
        if scores.are_plain and not window and query.is_cuda:
            causal = causal_lower_right(query.shape[2], key.shape[2])
            return scaled_dot_product_attention(query, key, value, causal, scale=scores.scale, enable_gqa=True)
        mask = self._mask(query, window)[-query.shape[2] :, -key.shape[2] :]
        if not scores.are_plain:
            # Kept for the backward pass, all the pieces' scores would add up to the square of the length.
            return checkpoint(
                by_products, query, key, value, mask, scores, use_reentrant=False, preserve_rng_state=False
            )
        if query.is_cpu and query.dtype == torch.bfloat16 and query.shape[-1] == value.shape[-1] and not window:
            return CpuAttention.apply(query, key, value, mask, scores.scale)
        mask = mask if query.is_cpu else mask.clone()  # CUDA's kernel wants it aligned in memory
        return scaled_dot_product_attention(query, key, value, mask, scale=scores.scale, enable_gqa=True)

    def _mask(self, like: Tensor, window: int | None) -> Tensor:
        """Every piece's mask is a lower right corner of this one."""
        if window not in self._masks:
            queries = max(piece.queries for piece in self.pieces)
            keys = max(self.key_counts)
            hidden = like.new_full((queries, keys), -math.inf)
            future = hidden.triu(keys - queries + 1)
            self._masks[window] = future + hidden.tril(keys - queries - window) if window else future
        return self._masks[window]


def by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scores: Scores) -> Tensor:
    """Attention with a soft cap or sinks, which torch's kernels lack. Tensors are (rows, heads, tokens, width)."""
    rows, heads, tokens, width = query.shape
    # The heads that share a key are that key's queries, so that it is never copied.
    grouped = query.reshape(rows, key.shape[1], -1, width)
    logits = (grouped @ key.mT).view(rows, heads, tokens, -1).float() * (scores.scale or width**-0.5)
    if scores.soft_cap is not None:
        logits = torch.tanh(logits / scores.soft_cap) * scores.soft_cap
    logits = logits + mask
    weights = logits.softmax(-1)
    if scores.sinks is not None:
        weights = weights * fraction_beside_sinks(logits.logsumexp(-1), scores.sinks)
    output = weights.to(value.dtype).view(*grouped.shape[:3], -1) @ value
    return output.view(rows, heads, tokens, -1)


def fraction_beside_sinks(logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """The attention that a sink leaves to the real keys, from their log-sum-exp: (rows, heads, tokens) to (..., 1)."""
    return torch.sigmoid(logsumexp - sinks.float()[:, None])[..., None]


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    tree_layout: Layout,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("position_bias") is not None:
        raise NotImplementedError("the model biases attention")
    scores = Scores(*map(options.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    return tree_layout.attend(query, key, value, scores), None


AttentionInterface.register(NAME, tree_attention)
