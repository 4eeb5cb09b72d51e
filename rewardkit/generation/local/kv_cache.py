"""The KV cache of `CachedDecoder`, and attention over it. It is written in place, and grows in blocks."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from rewardkit.engine.kernels.attention import Layout, Scores, by_products

#: The capacity is a multiple of this. On a GPU, each new capacity costs a new graph.
CPU_BLOCK_TOKENS = 64
GPU_BLOCK_TOKENS = 256


class KvCache:
    """Each layer's keys and values are (rows, heads, capacity, width), and a token's slot is its position."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.layers: list[list[Tensor]] = []
        self.lengths = torch.tensor(lengths, device=device)
        #: No row is longer. The host knows this without asking the device.
        self.longest = max(lengths)
        self.block_tokens = CPU_BLOCK_TOKENS if device.type == "cpu" else GPU_BLOCK_TOKENS
        self.capacity = self._rounded(self.longest + 1)

    def reserve(self, tokens: int) -> bool:
        """Make room for that many more tokens in each row. Returns whether the tensors have moved."""
        added = self._rounded(self.longest + tokens) - self.capacity
        if added <= 0:
            return False
        for layer in self.layers:
            layer[:] = [pad(stored, (0, 0, 0, added)) for stored in layer]
        self.capacity += added
        return True

    def select(self, rows: Tensor) -> None:
        """Keep these rows, which may repeat. Only one layer is held twice at a time."""
        self.lengths = self.lengths[rows]
        for layer in self.layers:
            layer[:] = [stored.index_select(0, rows) for stored in layer]

    def _rounded(self, tokens: int) -> int:
        return tokens + -tokens % self.block_tokens


class Prefill:
    """The attention of a tree of prompts, which fills an empty cache on its way. Layers come in order."""

    def __init__(self, cache: KvCache, layout: Layout, places: list[list[int]]) -> None:
        self.cache = cache
        self.layout = layout
        self.places = cache.lengths.new_tensor([row + [0] * (cache.capacity - len(row)) for row in places])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        heads = (key.to(value.dtype), value)
        self.cache.layers.append([states[0, :, self.places].transpose(0, 1).contiguous() for states in heads])
        return self.layout.attend(query, key, value, scores)


class Continuation:
    """The attention of equally many new tokens for each row of a cache, laid out row after row."""

    def __init__(self, cache: KvCache, tokens: int, has_fixed_shapes: bool = False) -> None:
        self.layers = iter(cache.layers)
        self.positions = cache.lengths[:, None] + torch.arange(tokens, device=cache.lengths.device)
        # A graph needs the same shapes at every step, and a GPU's kernel an aligned mask.
        self.width = cache.longest + tokens if cache.lengths.is_cpu and not has_fixed_shapes else cache.capacity
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        rows, tokens = self.positions.shape
        query, key, value = (states[0].unflatten(1, (rows, tokens)).transpose(0, 1) for states in (query, key, value))
        query = query.to(value.dtype)
        layer = next(self.layers)
        for stored, new in zip(layer, (key, value), strict=True):
            stored.scatter_(2, self.positions[:, None, :, None].expand_as(new), new.to(stored.dtype))
        keys, values = (stored[:, :, : self.width] for stored in layer)
        mask = self._mask(query, scores.window)
        if scores.are_plain:
            # The heads that share a key are that key's queries, so that it is read once.
            grouped = query.reshape(rows, key.shape[1], -1, query.shape[-1])
            mask = mask if tokens == 1 else mask.repeat(1, 1, grouped.shape[2] // tokens, 1)
            output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scores.scale)
        else:
            output = by_products(query, keys, values, mask, scores)
        return output.reshape(*query.shape[:3], -1).transpose(1, 2).flatten(0, 1)[None]

    def _mask(self, like: Tensor, window: int | None) -> Tensor:
        if window not in self._masks:
            distances = self.positions[:, None, :, None] - torch.arange(self.width, device=like.device)
            is_hidden = (distances < 0) | (distances >= window) if window else distances < 0
            self._masks[window] = like.new_zeros(distances.shape).masked_fill_(is_hidden, -math.inf)
        return self._masks[window]
