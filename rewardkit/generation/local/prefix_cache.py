"""Keys and values that outlive a batch, so that a later prompt which begins alike does not compute them again."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn.functional import pad

from rewardkit.engine.tokens.packing import Ids
from rewardkit.generation.local.kv_cache import KvCache

#: What stands before a sequence's first token.
_START = -1


class PrefixCache:
    """A trie of at most `capacity` tokens, each with a slot in every layer. It holds only while the weights do."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: list[list[Tensor]] = []  # each layer's keys and values: (slots, heads, width)
        #: From (the slot before, a token) to its slot, least recently used first. A token counts as used after all
        #: that follow it, so the first entry is always a leaf, and evicting it orphans nothing.
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()

    def find(self, ids: Ids) -> list[int]:
        """The slots of the longest beginning of `ids` that is held."""
        slots = [_START]
        for token in ids:
            if (slot := self._slots.get((slots[-1], token))) is None:
                break
            slots.append(slot)
        self._mark_used(ids, slots[1:])
        return slots[1:]

    def fill(self, cache: KvCache, slots: Sequence[list[int]]) -> None:
        """Copy these slots into the rows of an empty cache."""
        places = cache.lengths.new_tensor([row + [0] * (cache.capacity - len(row)) for row in slots])
        cache.layers = [[stored[places].transpose(1, 2).contiguous() for stored in layer] for layer in self.layers]

    def keep(self, cache: KvCache, rows: Mapping[int, Ids]) -> None:
        """Copy what is new from these rows of `cache`, which hold those tokens."""
        sources: dict[int, tuple[int, int]] = {}
        for row, ids in rows.items():
            slots = self.find(ids)
            for position in range(len(slots), min(len(ids), self.capacity)):
                is_full = len(self._slots) == self.capacity
                slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                self._slots[slots[-1] if slots else _START, ids[position]] = slot
                slots.append(slot)
                sources[slot] = (row, position)
            self._mark_used(ids, slots)
        if not sources:
            return
        self._reserve(cache)
        targets, from_rows, positions = cache.lengths.new_tensor([(slot, *sources[slot]) for slot in sources]).T
        for layer, source_layer in zip(self.layers, cache.layers, strict=True):
            for stored, source in zip(layer, source_layer, strict=True):
                stored[targets] = source[from_rows, :, positions]

    def _mark_used(self, ids: Ids, slots: list[int]) -> None:
        for key in reversed(list(zip([_START, *slots][:-1], ids, strict=False))):
            self._slots.move_to_end(key)

    def _reserve(self, cache: KvCache) -> None:
        """Memory is taken as it is needed, by doubling."""
        self.layers = self.layers or [
            [states.new_zeros(0, states.shape[1], states.shape[3]) for states in layer] for layer in cache.layers
        ]
        if (size := len(self.layers[0][0])) < len(self._slots):
            added = min(2 * len(self._slots), self.capacity) - size
            for layer in self.layers:
                layer[:] = [pad(stored, (0, 0, 0, 0, 0, added)) for stored in layer]
