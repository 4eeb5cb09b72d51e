"""Decoders: rows of tokens that a policy continues. Use them with no gradient, inside the policy's `autocast`."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Ids, grow_tree
from rewardkit.generation.local.cuda_graphs import Replay, can_replay
from rewardkit.generation.local.kv_cache import Continuation, KvCache, Prefill
from rewardkit.generation.local.prefix_cache import PrefixCache

#: A longer extension is run in chunks, as its mask has a row for each new token.
MAX_CHUNK_TOKENS = 256


class Decoder(Protocol):
    #: For the next token of each row: (rows, vocabulary). The next step may overwrite them.
    logits: Tensor
    #: Whether a change in the number of rows is costly, as it needs a new CUDA graph.
    has_fixed_shapes: bool
    #: How many tokens went through the model to read the prompts, padding included.
    prefilled: int

    def step(self, tokens: Tensor) -> None:
        """Add one token to each row."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""


def start_decoding(policy: Policy, prompts: Sequence[Ids], prefixes: PrefixCache | None = None) -> Decoder:
    return CachedDecoder(policy, prompts, prefixes) if policy.shares_prefixes else StockDecoder(policy, prompts)


class CachedDecoder:
    """For the shared-prefix forward mode: prompts are prefilled as one tree, and no step waits for the device."""

    def __init__(self, policy: Policy, prompts: Sequence[Ids], prefixes: PrefixCache | None = None) -> None:
        self.policy = policy
        self.has_fixed_shapes = can_replay(policy)
        self._replay: Replay | None = None
        tree = grow_tree(prompts)
        self.prefilled = len(tree.ids)
        # A prompt's last token is always run, for its logits.
        slots = [prefixes.find(prompt[:-1]) if prefixes else [] for prompt in prompts]
        rests = [prompt[len(held) :] for prompt, held in zip(prompts, slots, strict=True)]
        if prefixes and (padded := len(rests) * max(map(len, rests))) < self.prefilled:
            self.prefilled = padded
            self.cache = KvCache(list(map(len, slots)), policy.device)
            prefixes.fill(self.cache, slots)
            self.logits = torch.zeros((), device=policy.device)
            self.extend(rests)
            return
        self.cache = KvCache(list(map(len, prompts)), policy.device)
        ids, positions, layout = policy.tree_inputs(tree)
        ends = ids.new_tensor([places[-1] for places in tree.places])
        self.logits = policy.logits(policy.through(ids, positions, Prefill(self.cache, layout, tree.places), ends))

    def step(self, tokens: Tensor) -> None:
        if self.cache.reserve(1):
            self._replay = None
        if self.has_fixed_shapes:
            self._replay = self._replay or Replay(self.policy)
        self.logits = self._replay(self._forward, tokens) if self._replay else self._forward(tokens)
        self.cache.lengths += 1
        self.cache.longest += 1

    def extend(self, tokens: Sequence[Ids]) -> None:
        """Add any number of tokens to each row."""
        for start in range(0, max(map(len, tokens)), MAX_CHUNK_TOKENS):
            self._extend([row[start : start + MAX_CHUNK_TOKENS] for row in tokens])

    def select(self, rows: Tensor) -> None:
        self._replay = None
        self.logits = self.logits[rows]
        self.cache.select(rows)

    def _forward(self, tokens: Tensor) -> Tensor:
        layout = Continuation(self.cache, 1, self.has_fixed_shapes)
        return self.policy.logits(self.policy.through(tokens[None], layout.positions.T, layout, None))

    def _extend(self, tokens: list[Ids]) -> None:
        """Add one chunk. Shorter rows are padded, and the padding lies past their lengths, so nothing attends to it."""
        cache = self.cache
        width = max(map(len, tokens))
        if cache.reserve(width):
            self._replay = None
        ids = cache.lengths.new_tensor([row + [0] * (width - len(row)) for row in tokens])
        counts = cache.lengths.new_tensor(list(map(len, tokens)))
        layout = Continuation(cache, width)
        # A model with a table of positions has none past its context.
        positions = layout.positions.minimum((cache.lengths + counts - 1)[:, None])
        ends = torch.arange(len(tokens), device=ids.device) * width + (counts - 1).clamp(min=0)
        logits = self.policy.logits(self.policy.through(ids.view(1, -1), positions.view(1, -1), layout, ends))
        self.logits = torch.where(counts[:, None] > 0, logits, self.logits)
        cache.lengths += counts
        cache.longest += width


class StockDecoder:
    """The model's own forward and cache, on rows that are padded on the left."""

    has_fixed_shapes = False

    def __init__(self, policy: Policy, prompts: Sequence[Ids]) -> None:
        self.model = policy.model
        # transformers is changing the name.
        self._cache_name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        self._cache: Any = None
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=policy.device)
        self._mask = ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self.prefilled = ids.numel()
        self.logits = self._forward(ids)

    def step(self, tokens: Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self.logits = self._forward(tokens[:, None])

    def select(self, rows: Tensor) -> None:
        self.logits = self.logits[rows]
        self._mask = self._mask[rows]
        self._cache.reorder_cache(rows)

    def _forward(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        output = self.model(**inputs, **{self._cache_name: self._cache}, use_cache=True, logits_to_keep=1)
        self._cache = getattr(output, self._cache_name)
        return output.logits[:, -1]
