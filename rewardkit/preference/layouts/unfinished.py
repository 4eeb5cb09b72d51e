"""Responses that the data marks as truncated, in the columns that `generate` writes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.types import Content
from rewardkit.preference.column_names import plain_name
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import labels
from rewardkit.preference.readers.cells import decoded
from rewardkit.preference.rows import NAMED_SIDES, Row

_SIDES = {"chosen_finished": 0, "rejected_finished": 1}
UNFINISHED = "left out, as a response is truncated (its `finished` is false)"
READ_IN_PART = "left out, as the reward read only part of it (raise its max_length)"


def finished_pairs(row: Row, pairs: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
    """Those of a row's `pairs` in which both responses are whole. The others are counted."""
    for pair in pairs:
        if any(response in row.unfinished for response in pair.responses):
            drop_counts.add(UNFINISHED, pair.where)
        else:
            yield replace(pair, meta=without_lists_of_marks(pair.meta))


def without_lists_of_marks(meta: Mapping[str, Any]) -> dict[str, Any]:
    """A list for all of a row's responses would be misread beside two of them."""
    lists = {name for name, marks in _marks(meta).items() if isinstance(marks, list)}
    return {name: value for name, value in meta.items() if name not in lists}


def unfinished_responses(responses: Sequence[Content], meta: Mapping[str, Any], layout: str) -> tuple[Content, ...]:
    """A mark that names no one response holds for all of them."""
    unfinished: list[Content] = []
    for name, marks in _marks(meta).items():
        side = _SIDES.get(plain_name(name)) if layout in NAMED_SIDES else None
        marked = responses if side is None else [responses[side]]
        marks = marks if isinstance(marks, list) else [marks]
        is_false = [labels.THUMBS.get(labels.word_of(mark)) is False for mark in marks]
        if len(is_false) == len(marked):
            unfinished += [response for response, is_truncated in zip(marked, is_false, strict=True) if is_truncated]
        elif any(is_false):
            unfinished += marked
    return tuple(unfinished)


def _marks(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {name: decoded(value) for name, value in meta.items() if plain_name(name) in ("finished", *_SIDES)}
