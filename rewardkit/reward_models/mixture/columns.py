"""What a mixture reads from a row's other columns: a context, a user, and ratings."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.core.storage.files import to_json
from rewardkit.preference.layouts.columns import Fields, number
from rewardkit.preference.rows import NAMED_SIDES, BadRow, Ratings, Row


def _cell(meta: Mapping[str, Any], column: str) -> Any:
    """A nested column is named by its dotted path. An empty cell is None."""
    fields = Fields(meta, {"wanted": column})
    return fields.peek("wanted") if fields.filled("wanted") else None


def text_in(meta: Mapping[str, Any], column: str | None) -> str | None:
    value = None if column is None else _cell(meta, column)
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a table with gaps turns the id 17 into 17.0
    return value if value is None or isinstance(value, str) else to_json(value)


def ratings_of(row: Row, attributes: Sequence[str]) -> list[Ratings]:
    """For each response, the ratings that it has."""
    if len(row.responses) > 1 and (unclear := [name for name in attributes if _cell(row.meta, name) is not None]):
        raise BadRow(
            f"`{unclear[0]}` does not say which response it rates. Give each response a row of its own, or write "
            f"`chosen_{unclear[0]}` and `rejected_{unclear[0]}` beside `chosen` and `rejected`."
        )
    is_named = row.kind == "pair" and row.layout in NAMED_SIDES
    return [
        {name: number(cell, side + name) for name in attributes if (cell := _cell(row.meta, side + name)) is not None}
        for side in (("chosen_", "rejected_") if is_named else [""] * len(row.responses))
    ]
