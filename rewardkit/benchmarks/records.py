"""One record of a benchmark's data, read with errors that say what was expected."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content
from rewardkit.preference.layouts.columns import from_cell, key_for
from rewardkit.preference.rows import BadRow, Row
from rewardkit.preference.values import numerals
from rewardkit.preference.values.cells import text_of
from rewardkit.preference.values.labels import word_of

T = TypeVar("T")
NOT_RECORDED = "the other tool recorded no usable result"


@dataclass(frozen=True)
class Record:
    """One row of a file, by column. `record[name]` and the typed readers raise `BadRow` for a missing or bad value."""

    fields: Mapping[str, Any]
    source: str
    place: str
    decimal: numerals.Mark | None = field(default=None, kw_only=True)

    def get(self, name: str) -> Any:
        return self.fields.get(key_for(self.fields, name))

    def has(self, name: str) -> bool:
        return self.get(name) not in (None, "")

    def __getitem__(self, name: str) -> Any:
        if key_for(self.fields, name) is None:
            raise BadRow(
                f"there is no `{name}`, only {', '.join(map(str, self.fields)):.200}. Give the publisher's own layout."
            )
        return from_cell(self.get(name))

    def text(self, name: str) -> str:
        self[name]  # raises if the column is missing
        if (text := text_of(self.get(name))) is None:
            raise BadRow(f"`{name}` is {self.get(name)!r:.40}. Make it text.")
        return text

    def texts(self, name: str, count: int | None = None) -> list[str]:
        values = self[name]
        texts = list(map(text_of, values)) if isinstance(values, list | tuple) else []
        if not texts or None in texts or count not in (None, len(texts)):
            raise BadRow(f"`{name}` is {values!r:.40}. Make it a list of {f'{count} ' if count else ''}texts.")
        return list(map(str, texts))

    def choice(self, name: str, meanings: Mapping[str, T]) -> T:
        """The meaning of the column's label, as in `record.choice("winner", {"A": 0, "B": 1})`."""
        by_word = {word_of(label): meaning for label, meaning in meanings.items()}
        if word_of(self[name]) not in by_word:
            raise BadRow(f"`{name}` is {self[name]!r:.40}. Write one of {', '.join(meanings):.200}.")
        return by_word[word_of(self[name])]

    def scores(self, *names: str, count: int) -> list[float | None]:
        """Recorded scores, however their tool nested them. One that is null or not finite is a failure."""
        values = [value for name in names for value in _flat(self[name])]
        read_number = numerals.NumberReader(self.decimal)
        try:
            numbers = [read_number(value or "nan") if isinstance(value, str) else value for value in values]
            scores = [None if number is None or not math.isfinite(number) else float(number) for number in numbers]
        except InputError:
            raise
        except (TypeError, ValueError):
            scores = []
        if len(scores) != count:
            raise BadRow(
                f"`{'` and `'.join(names)}`: {values!r:.60}. Give {count} numbers in all, or null for a failure."
            )
        return scores

    def named_in_source(self, names: Collection[str]) -> str | None:
        """The last of `names` that stands as a word in the file's path, or in the hub's split."""
        matches = re.findall(
            rf"(?<![a-z0-9])({'|'.join(map(re.escape, names))})(?![a-z0-9])", self.source, re.IGNORECASE
        )
        return next(name for name in names if name.lower() == matches[-1].lower()) if matches else None

    def row(self, prompt: Content, responses: Sequence[Content], **meta: Any) -> Row:
        """What the reward is shown. It has none of the record's other columns, which could give the label away."""
        return Row("list", "benchmark", prompt, tuple(responses), meta=meta, source=self.source, place=self.place)


def _flat(value: Any) -> list[Any]:
    return [inner for item in value for inner in _flat(item)] if isinstance(value, list | tuple) else [value]
