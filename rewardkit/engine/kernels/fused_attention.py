"""One FlexAttention call for a whole `Tree`. Its mask is worked out block by block, never token by token."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rewardkit.engine.kernels.attention import Branches, Scores, fraction_beside_sinks
from rewardkit.engine.kernels.compiling import Kernel
from rewardkit.engine.tokens.packing import Tree

BLOCK = 128
#: A size of one would be compiled apart from all other sizes.
FEWEST_BLOCKS = 2


class Fused:
    """The layout of a tree as a block mask. One more branch pads the row to a multiple of `BLOCK`."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        size = len(tree.ids)
        length = max(size + -size % BLOCK, FEWEST_BLOCKS * BLOCK)
        self.padding = length - size
        self.device = device
        branches = [*tree.branches, (self.padding, list(range(size, length)))] if self.padding else tree.branches
        self.tree = Tree(tree.ids + [0] * self.padding, [*tree.positions, *range(self.padding)], tree.places, branches)
        # The row is in depth-first order, so all that follows from a token stands in one stretch behind it.
        last_readers = list(range(length))
        for _, places in branches:
            for place in places:
                last_readers[place] = places[-1]
        self.last_readers = torch.tensor(last_readers, device=device)
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        # Rotary embeddings leave queries and keys in fp32 beside bf16 values.
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        arguments = (query, key, value, self.mask(scores.window), scores.scale, scores.soft_cap, scores.sinks)
        return KERNEL(*arguments, plain=lambda: self._unfused.attend(query, key, value, scores))

    def mask(self, window: int | None) -> BlockMask:
        if window not in self._masks:
            self._masks[window] = self._new_mask(window)
        return self._masks[window]

    @cached_property
    def _unfused(self) -> Branches:
        return Branches(self.tree, self.device)

    def _new_mask(self, window: int | None) -> BlockMask:
        last_readers = self.last_readers

        def in_branch(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query <= last_readers[key])

        # Each table has a row for a block of queries, and a column for a block of keys.
        starts = torch.arange(0, len(last_readers), BLOCK, device=self.device)
        soonest_end, latest_end = last_readers.view(-1, BLOCK).aminmax(dim=1)
        any_visible = (starts <= starts[:, None]) & (starts[:, None] <= latest_end)
        all_visible = (starts < starts[:, None]) & (starts[:, None] + BLOCK - 1 <= soonest_end)
        may_see = in_branch
        if window:
            positions = torch.tensor(self.tree.positions, device=self.device)
            expiries = positions + window

            def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                return in_branch(batch, head, query, key) & (positions[query] < expiries[key])

            lowest, highest = positions.view(-1, BLOCK).aminmax(dim=1)
            any_visible &= lowest[:, None] < highest + window
            all_visible &= highest[:, None] < lowest + window
            may_see = in_window
        partial_blocks = _listed(any_visible & ~all_visible)
        return BlockMask.from_kv_blocks(*partial_blocks, *_listed(all_visible), BLOCK_SIZE=BLOCK, mask_mod=may_see)


def _listed(table: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many columns are marked, and all columns with those first."""
    marks = table[None, None].int()
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).int()


def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert soft_cap is not None
        return torch.tanh(score / soft_cap) * soft_cap

    arguments = (query, key, value, None if soft_cap is None else capped, mask, scale)
    if sinks is None:
        output = flex_attention(*arguments, enable_gqa=True)
    else:
        output, extras = flex_attention(*arguments, enable_gqa=True, return_aux=AuxRequest(lse=True))
        assert extras.lse is not None
        output = (output * fraction_beside_sinks(extras.lse, sinks)).to(value.dtype)
    return output.transpose(1, 2).contiguous()


KERNEL = Kernel(_flex, "attention")
