"""Rows as records in rewardkit's own layout, which read back as the same rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.preference.layouts.columns import Record
from rewardkit.preference.layouts.detection import parse
from rewardkit.preference.layouts.prompt_parts import NOT_IN_PROMPT, left_out
from rewardkit.preference.layouts.unfinished import without_finished_lists
from rewardkit.preference.rows import NAMED_SIDES, STEP_VALUES, Row
from rewardkit.preference.values.column_names import KNOWN_NAMES, plain_name


def records(rows: Iterable[Row]) -> Iterator[Record]:
    """The rows as records. A ranked or scored list gives a record for each pair."""
    return (record(row, fields) for row in rows for fields in _responses(row))


def single_record(row: Row, extras: Record | None = None) -> Record:
    """A row as exactly one record: a list is not expanded into pairs."""
    fields = _as_list(row) if row.kind == "list" and row.responses else next(_responses(row))
    return record(row, fields | (extras or {}))


def record(row: Row, fields: Record) -> Record:
    """The row's prompt, then `fields`, then its other columns."""
    fields = {"prompt": row.prompt, **fields, "reference": row.reference}
    if "chosen" in fields and (meta := without_finished_lists(row.meta)).keys() != row.meta.keys():
        finished = {f"{side}_finished": fields[side] not in row.unfinished for side in ("chosen", "rejected")}
        row = replace(row, meta=meta | finished)
    steps = fields.get("completions")
    # Without a `label`, the verdict on a row of steps would be taken from those steps.
    output = {name: value for name, value in fields.items() if value is not None or (steps and name == "label")}
    if not_in_prompt := [name for name in left_out(row.meta, row.prompt) if name not in output]:
        output[NOT_IN_PROMPT] = not_in_prompt
    for name, value in row.meta.items():
        if (name in output and value in (None, "")) or (name == "steps" and steps and value == list(steps)):
            continue
        while name in output or _would_be_read(output, name, value):
            name = f"original_{name}"
        output[name] = value
    return output


def _responses(row: Row) -> Iterator[Record]:
    if row.has_preference:
        # A row that names its own sides keeps them, as other columns may refer to "chosen".
        for pair in [row] if row.layout in NAMED_SIDES else row.pairs():
            yield {
                **dict(zip(("chosen", "rejected"), pair.responses, strict=True)),
                **dict(zip(("chosen_score", "rejected_score"), pair.scores or (), strict=False)),
                "p_chosen": None if pair.p_first == 1 else pair.p_first,
                "margin": pair.margin or None,
            }
    elif row.layout == STEP_VALUES:
        yield {"completions": row.meta["steps"], "step_values": list(row.step_labels or ()), "label": row.desirable}
    elif row.step_labels is not None:
        step_labels = [bool(label) if label in (0, 1) else label for label in row.step_labels]
        rationales = row.rationales and list(row.rationales)
        yield {
            "completions": row.meta["steps"],
            "labels": step_labels,
            "rationales": rationales,
            "label": row.desirable,
        }
    elif row.kind in ("pair", "list"):
        yield _as_list(row)
    else:
        yield {"response": next(iter(row.responses), None), "label": row.desirable, **(row.ratings or {})}


def _as_list(row: Row) -> Record:
    return {"responses": row.responses, "scores": row.scores, "ranks": row.ranks}


def _would_be_read(record: Record, name: str, value: Any) -> bool:
    """Whether a metadata column would be taken for one of our fields when the record is read back."""
    if plain_name(name) not in KNOWN_NAMES:
        return False
    try:
        return name not in parse({**record, name: value}, {}, {}, "", "").meta
    except InputError:
        return True
