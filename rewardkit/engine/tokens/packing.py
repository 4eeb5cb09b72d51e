"""Laying token sequences out for a model: as one tree with no repeats, or as padded rows."""

import os.path
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask

Ids = list[int]


@dataclass(frozen=True)
class Example:
    """A prompt and its responses."""

    prompt: Ids
    responses: list[Ids]
    loss_mask: list[list[bool]] | None = None  # which response tokens a policy learns; None for all of them
    is_truncated: bool = False
    omits_text: bool = False  # the chat template left out part of a message
    #: How many entries of `responses` each response has: a template that rewrites history splits a dialogue up.
    sequence_counts: list[int] | None = None
    #: For each entry of `responses`, what its tokens under the loss mask were drawn from. None is the whole vocabulary.
    vocabulary_masks: list[VocabularyMask] | None = None

    @property
    def response_ranges(self) -> list[range]:
        """For each response, the indices of its sequences in `responses`."""
        ends = accumulate(self.sequence_counts or [1] * len(self.responses), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    @property
    def response_masks(self) -> list[list[bool]]:
        """`loss_mask`, spelt out even where every token is learnt."""
        return self.loss_mask or [[True] * len(response) for response in self.responses]

    def sequences_of(self, response: int) -> list[Ids]:
        return [self.responses[place] for place in self.response_ranges[response]]

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.responses))

    @property
    def example(self) -> "Example":
        return self


class HasExample(Protocol):
    """Anything that is cut into micro-batches."""

    @property
    def example(self) -> Example: ...


@dataclass(frozen=True)
class Tree:
    """Sequences in one flat row, in which any beginning that several share stands once.

    That covers a pair's prompt, a system prompt common to all rows, and responses that open alike.
    """

    ids: Ids
    positions: Ids
    places: list[Ids]  # for each sequence, where each of its tokens stands in the row
    branches: list[tuple[int, Ids]]  # in row order: how many tokens a sequence adds, and the places of all of its own


def grow_tree(sequences: Sequence[Ids]) -> Tree:
    tree = Tree([], [], [[] for _ in sequences], [])
    previous: Ids = []
    places: Ids = []
    # In sorted order, a sequence shares the most with the one just before it.
    for n in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[n]
        shared = len(os.path.commonprefix([previous, sequence]))
        added = len(sequence) - shared
        places = places[:shared] + list(range(len(tree.ids), len(tree.ids) + added))
        tree.ids.extend(sequence[shared:])
        tree.positions.extend(range(shared, len(sequence)))
        tree.places[n] = places
        previous = sequence
        if added:
            tree.branches.append((added, places))
    return tree


def length_buckets(lengths: Sequence[int], most_padding: int) -> Iterator[list[int]]:
    """Indices, longest first, in groups that each need at most `most_padding` pad tokens."""
    bucket: list[int] = []
    padding = 0
    for n in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        padding += lengths[bucket[0]] - lengths[n] if bucket else 0
        if bucket and padding > most_padding:
            yield bucket
            bucket = []
            padding = 0
        bucket.append(n)
    if bucket:
        yield bucket


def split_example(example: Example, limit: int, shared: bool) -> list[Example]:
    """Its responses, in order, in pieces of at most `limit` tokens. A sequence is never cut."""
    if type(example) is not Example or len(example.responses) < 2:
        return [example]
    prompt = len(example.prompt)
    # A long prompt is not read once more for the sake of a few tokens.
    room = max(limit - prompt, prompt // 4) if shared else limit
    starts: list[int] = []
    size = 0
    for index, response in enumerate(example.responses):
        added = len(response) + (0 if shared else prompt)
        if not starts or size + added > room:
            starts.append(index)
            size = 0
        size += added
    if len(starts) == 1:
        return [example]
    parts = [slice(*ends) for ends in pairwise([*starts, len(example.responses)])]
    return [
        Example(
            example.prompt,
            example.responses[part],
            example.loss_mask and example.loss_mask[part],
            vocabulary_masks=example.vocabulary_masks and example.vocabulary_masks[part],
        )
        for part in parts
    ]


def response_tokens(examples: Sequence[Example]) -> int:
    return sum(len(response) for example in examples for response in example.responses)


def pass_tokens(examples: Sequence[Example], shared: bool) -> int:
    """At most this many tokens go through a model that reads them together."""
    responses = response_tokens(examples)
    if shared:
        return responses + sum(map(len, {tuple(example.prompt) for example in examples}))
    return responses + sum(len(example.prompt) * len(example.responses) for example in examples)


def passes(examples: Sequence[Example], budget: int, limit: int | None, shared: bool) -> list[list[Example]]:
    """What each forward pass reads. With no `limit`, nothing is split."""
    parts = [split_example(example, limit, shared) if limit else [example] for example in examples]
    unsplit = [example_parts[0] for example_parts in parts if len(example_parts) == 1]
    pieces = [[piece] for example_parts in parts if len(example_parts) > 1 for piece in example_parts]
    return [[unsplit[n] for n in batch] for batch in micro_batches(unsplit, budget, shared)] + pieces


def micro_batches(examples: Sequence[Example], budget: int, shared: bool) -> list[list[int]]:
    """Indices in groups of about `budget` tokens. A longer example goes alone."""
    key: Callable[[int], Ids] = (lambda n: examples[n].prompt) if shared else (lambda n: [examples[n].tokens])
    batches: list[list[int]] = []
    size = 0
    previous = Example([], [])
    for n in sorted(range(len(examples)), key=key):
        example = examples[n]
        alone = example.tokens + (0 if shared else len(example.prompt) * (len(example.responses) - 1))
        added = alone - (len(os.path.commonprefix([previous.prompt, example.prompt])) if shared else 0)
        if not batches or size + added > budget or alone > budget:
            batches.append([])
            size = 0
            added = alone
        batches[-1].append(n)
        size += added
        previous = example
    return batches


def balanced_partition(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Indices in `count` parts of about equal total size."""
    parts: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for n in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
        lightest = totals.index(min(totals))
        parts[lightest].append(n)
        totals[lightest] += sizes[n]
    return [sorted(part) for part in parts]
