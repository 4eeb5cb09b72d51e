"""Responses that the data marks as truncated, in the columns that `generate` writes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.types import Content
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import NAMED_SIDES, Row
from rewardkit.preference.values import labels
from rewardkit.preference.values.cells import decoded
from rewardkit.preference.values.column_names import plain_name

_SIDES = {"chosen_finished": 0, "rejected_finished": 1}
UNFINISHED = "left out, as a response is truncated (its `finished` is false)"
READ_IN_PART = "left out, as the reward read only part of it (raise its max_length)"


def finished_pairs(row: Row, pairs: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
    """Those of a row's `pairs` in which neither response is truncated. The others are counted."""
    for pair in pairs:
        if any(response in row.unfinished for response in pair.responses):
            drop_counts.add(UNFINISHED, pair.where)
        else:
            yield replace(pair, meta=without_finished_lists(pair.meta))


def without_finished_lists(meta: Mapping[str, Any]) -> dict[str, Any]:
    """`meta` without any `finished` list, which covers all of a row's responses and would be misread in a pair."""
    lists = {name for name, flags in _finished_columns(meta).items() if isinstance(flags, list)}
    return {name: value for name, value in meta.items() if name not in lists}


def without_finished_columns(meta: Mapping[str, Any]) -> dict[str, Any]:
    """For one finished response of a row. The marks of the others would be read as its own."""
    marks = _finished_columns(meta)
    return {name: value for name, value in meta.items() if name not in marks}


def unfinished_responses(responses: Sequence[Content], meta: Mapping[str, Any], layout: str) -> tuple[Content, ...]:
    """The responses that `meta` marks as truncated. A flag that names no single response applies to all of them."""
    unfinished: list[Content] = []
    for name, flags in _finished_columns(meta).items():
        side = _SIDES.get(plain_name(name)) if layout in NAMED_SIDES else None
        covered = responses if side is None else [responses[side]]
        flags = flags if isinstance(flags, list) else [flags]
        is_false = [labels.BINARY_LABELS.get(labels.word_of(flag)) is False for flag in flags]
        if len(is_false) == len(covered):
            unfinished += [response for response, is_truncated in zip(covered, is_false, strict=True) if is_truncated]
        elif any(is_false):
            unfinished += covered
    return tuple(unfinished)


def _finished_columns(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {name: decoded(value) for name, value in meta.items() if plain_name(name) in ("finished", *_SIDES)}
