"""Finding a record's fields under their usual names, or the names that the user gave."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values import numerals
from rewardkit.preference.values.cells import Cell, decoded
from rewardkit.preference.values.column_names import SYNONYMS, plain_name

#: Fields that reach their users through a row's `meta`.
IN_META = ("subset", "tools")
#: Where verl keeps the reference.
VERL_REFERENCE = "reward_model.ground_truth"
_LITERALS = ("default", "const", "enum", "examples")
ReadNumber = Callable[[str], float]
Record = dict[str, Any]


class Fields:
    """One record, read by field name. The columns that `take` has not consumed become the row's `meta`."""

    def __init__(
        self, record: Mapping[str, Any], columns: Mapping[str, str], read_number: ReadNumber = numerals.parsed
    ) -> None:
        self.record = record
        self.columns = columns
        self.read_number = read_number
        self._names, self._mapped = _resolve(tuple(record), tuple(columns.items()))
        self._taken: set[str] = set()

    def column(self, field: str) -> str:
        """The column that holds a field. Of several synonyms, the first that is filled."""
        names = self._names.get(field, [field])
        if len(names) == 1:
            return names[0]
        present = [name for name in names if self._value(name) is not None] or names
        return next((name for name in present if self._value(name) != ""), present[0])

    def has(self, field: str) -> bool:
        return field in self._names

    def is_mapped(self, field: str) -> bool:
        return field in self._mapped

    def peek(self, field: str) -> Any:
        return self._value(self.column(field)) if field in self._names else None

    def filled(self, field: str) -> bool:
        value = self.peek(field)
        return value is not None and value != ""

    def take(self, field: str) -> Any:
        if field in self._names:
            self._taken.add(self.column(field))
        return self.peek(field)

    def take_filled(self, field: str) -> Any:
        """`take`, with None for an empty cell too."""
        value = self.take(field)
        return value if self.filled(field) else None

    def take_column(self, name: str) -> Any:
        """Consume a column by its own name, for a layout whose columns have fixed names."""
        self._taken.add(key := key_for(self.record, name))
        return self.record.get(key)

    def put_back(self, field: str) -> None:
        self._taken.discard(self.column(field))

    def unused(self) -> list[str]:
        """The fields that the user mapped, and that nothing has read."""
        mapped = [field for field in self.columns if self.is_mapped(field) and field not in IN_META]
        return [field for field in mapped if self.filled(field) and self.column(field) not in self._taken]

    def number(self, field: str) -> float | None:
        value = self.take_filled(field)
        return None if value is None else number(value, self.column(field), self.read_number)

    def sequence(self, field: str) -> list[Any] | None:
        if (value := self.take_filled(field)) is None:
            return None
        value = decoded(value) if isinstance(value, str) else value
        if not isinstance(value, list | tuple):
            raise BadRow(f"`{self.column(field)}` is {value!r:.40}. Make it a list.")
        return list(value)

    def untaken(self) -> dict[str, Any]:
        return {name: value for name, value in self.record.items() if name not in self._taken}

    def rest(self) -> dict[str, Any]:
        """The row's `meta`: the columns that were not taken, and the `IN_META` fields under their standard names."""
        rest = self.untaken()
        for field in IN_META:
            if field in rest and plain_name(self.columns.get(field, field)) != field:
                rest[f"original_{field}"] = rest.pop(field)
            if self.filled(field):
                rest[field] = self.peek(field)
        return {name: str(value) if type(value) is Cell else value for name, value in rest.items()}

    def _value(self, name: str) -> Any:
        if name in self.record:
            return self.record[name]
        value: Any = self.record
        for step in name.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
        return value


def key_for(record: Iterable[Any], name: str) -> Any:
    """The record's key that matches `name`, ignoring case and separators, or None."""
    if name in record:
        return name
    return next((key for key in record if plain_name(key) == plain_name(name)), None)


@lru_cache(maxsize=256)
def _resolve(keys: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> tuple[dict[str, list[str]], set[str]]:
    """Each field's columns, and the fields that the user mapped."""
    mapped_keys = {
        field: key_for(keys, name) or (name.split(".")[0] in keys and name) for field, name in columns if name
    }
    names = {field: [key] for field, key in mapped_keys.items() if key}
    mapped = set(names)
    claimed = {name for [name] in names.values()}
    unclaimed: dict[str, list[str]] = {}
    for key in (key for key in keys if key not in claimed):
        unclaimed.setdefault(plain_name(key), []).append(key)
    disabled = {field for field, name in columns if not name} | ({"messages"} if "prompt" in names else set())
    for field, synonyms in SYNONYMS.items():
        matches = [name for name in synonyms if name in unclaimed]
        if matches and field not in names and field not in disabled:
            for first, second, *_ in (unclaimed[name] for name in matches if len(unclaimed[name]) > 1):
                raise InputError(f"`{first}` and `{second}` have one name. Choose with --columns {field}={first}.")
            # `response_1` is the first response beside `response_2`, but the second beside `response_0`.
            names[field] = (
                unclaimed.pop(matches[0]) if field == "response_a" else [unclaimed[name][0] for name in matches]
            )
    if "reward_model" in keys and "reference" not in names.keys() | disabled:
        names["reference"] = [VERL_REFERENCE]
    return names, mapped


def from_cell(value: Any) -> Any:
    """A cell's list or object, if it holds one as JSON or as pandas writes it."""
    if not isinstance(value, Cell) or not value.lstrip().startswith(("[", "{")):
        return value
    return decoded(value, as_python=bool(re.match(r"[\[{]+['\"}]", value)))


def from_text(value: Any) -> Any:
    """`from_cell`, for text from any format."""
    return from_cell(Cell(value)) if isinstance(value, str) else value


def number(value: Any, name: str, read: ReadNumber = numerals.parsed) -> float:
    try:
        result = read(value) if isinstance(value, str) else float(value)
    except InputError as error:
        raise InputError(f"in `{name}`, {error}") from None
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise BadRow(f"`{name}` holds {value!r:.40}. Write a number.")
    return result


def tools_of(meta: Mapping[str, Any]) -> Any:
    tools = from_text(meta.get("tools"))
    return (list(map(_tool, tools)) if isinstance(tools, list) else tools) or None


def _tool(tool: Any) -> Any:
    if not isinstance(tool, str):
        return _without_null_keywords(tool)
    definition = decoded(tool)
    if not isinstance(definition, Mapping):
        return tool
    return definition if "function" in definition else {"type": "function", "function": definition}


def _without_null_keywords(schema: Any) -> Any:
    """A JSON Schema without the nulls that a table added. Only a literal, such as a `default`, can really be null."""
    if isinstance(schema, list):
        return list(map(_without_null_keywords, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in _LITERALS else _without_null_keywords(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }
