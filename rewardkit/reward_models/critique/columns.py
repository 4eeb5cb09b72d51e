"""Which column holds the critique of which response."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.preference.rows import NAMED_SIDES, BadRow, Row
from rewardkit.preference.values.cells import decoded
from rewardkit.verifiers.references import is_missing

SIDES = ("chosen_critique", "rejected_critique")
SINGLE = "critique"
LISTED = "critiques"
Texts = Sequence[str | None]


def _names(row: Row) -> Sequence[str]:
    """A column for each response, or none if their critiques stand in one list."""
    if len(row.responses) == 1 and row.kind != "list":
        return [SINGLE]
    if row.p_first is None or (row.layout not in NAMED_SIDES and not is_missing(row.meta.get(LISTED))):
        return []
    # Where the responses are called A and B, the chosen one is the winner.
    return SIDES if row.layout in NAMED_SIDES or row.p_first >= 0.5 else SIDES[::-1]


def critiques_of(row: Row) -> list[str | None]:
    """One for each response, in the order of `row.responses`. None where it has none."""
    if names := _names(row):
        return [_text(row.meta.get(name), name) for name in names]
    listed = decoded(row.meta.get(LISTED))
    if is_missing(listed):
        return [None] * len(row.responses)
    if not isinstance(listed, list) or len(listed) != len(row.responses):
        raise BadRow(f"`{LISTED}` is {listed!r:.40}. Make it a list with one text for each of the responses")
    return [_text(text, LISTED) for text in listed]


def _text(value: Any, name: str) -> str | None:
    if is_missing(value):
        return None
    if not isinstance(value, str):
        raise BadRow(f"`{name}` holds {value!r:.40}. Write a critique as text")
    return value.strip() or None


def validate_critiques(row: Row) -> str | None:
    try:
        critiques_of(row)
    except BadRow as error:
        return str(error)
    return None


def new_columns(row: Row, critiques: Texts) -> dict[str, Any]:
    """The columns that add `critiques` to a row. Where one is None, the row keeps what it has."""
    if names := _names(row):
        return {name: text for name, text in zip(names, critiques, strict=True) if text}
    existing = decoded(row.meta.get(LISTED))
    existing = existing if isinstance(existing, list) else [None] * len(critiques)
    return {LISTED: [text or old for text, old in zip(critiques, existing, strict=True)]} if any(critiques) else {}


def judgements(row: Row) -> Iterator[Row]:
    """`row.judgements()`, each with its own responses' critiques, in their new order, as `meta[LISTED]`."""
    texts = critiques_of(row)
    places = [[0]] if row.kind == "thumb" else [[better, worse] for better, worse, _ in row.comparisons()]
    for judgement, indices in zip(row.judgements(), places, strict=True):
        yield replace(judgement, meta={**judgement.meta, LISTED: [texts[n] for n in indices]})
