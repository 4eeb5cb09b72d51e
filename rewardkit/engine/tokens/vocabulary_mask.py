"""Which tokens of the vocabulary a policy may choose from, at each position that it writes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

WORD_BITS = 64


@dataclass(frozen=True, eq=False)
class VocabularyMask:
    """A bitmap of (positions, vocabulary), of which only the 64-bit words that are not zero are stored.

    So a position takes at most 10 bytes for each kept token, and at most 10 for every 64 tokens of the vocabulary.
    A position with no word keeps every token. `engine/kernels/masking.py` packs and unpacks it.
    """

    #: For each position, how many words it has.
    counts: np.ndarray
    #: For each word, its index within its position, and its bits.
    columns: np.ndarray
    words: np.ndarray

    @classmethod
    def of(cls, kept: Iterable[Iterable[int]]) -> Self:
        """From the ids that each position keeps."""
        positions = []
        for ids in kept:
            position: dict[int, int] = defaultdict(int)
            for id in ids:
                position[id // WORD_BITS] |= 1 << (id % WORD_BITS)
            positions.append(position)
        counts = np.array(list(map(len, positions)), np.int64)
        columns = np.array([column for position in positions for column in position], np.int16)
        words = np.array([word for position in positions for word in position.values()], np.uint64)
        return cls(counts, columns, words.view(np.int64))

    @classmethod
    def keeping_all(cls, positions: int) -> Self:
        return cls(np.zeros(positions, np.int64), np.empty(0, np.int16), np.empty(0, np.int64))

    @classmethod
    def concatenate(cls, masks: Sequence["VocabularyMask"]) -> Self:
        counts = np.concatenate([mask.counts for mask in masks])
        columns = np.concatenate([mask.columns for mask in masks])
        return cls(counts, columns, np.concatenate([mask.words for mask in masks]))

    def __len__(self) -> int:
        return len(self.counts)

    def split(self, lengths: Sequence[int]) -> list["VocabularyMask"]:
        """Consecutive parts, with these numbers of positions."""
        assert sum(lengths) == len(self)
        first_words = [0, *self.counts.cumsum().tolist()]
        parts = []
        for start, end in pairwise(accumulate(lengths, initial=0)):
            stored = slice(first_words[start], first_words[end])
            parts.append(VocabularyMask(self.counts[start:end], self.columns[stored], self.words[stored]))
        return parts
