"""Numeric ratings of single responses, in the columns that a command names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.columns import Fields, ReadNumber, Record, key_for, number
from rewardkit.preference.rows import NAMED_SIDES, BadRow, Ratings, Row

RATING = "rating"
LAYOUT = "rated responses"
NO_RATING = "responses left out, as they have no rating"
#: How people, spreadsheets and pandas write that there is no value.
_MISSING = {"", "-", "n/a", "#n/a", "na", "<na>", "nan", "none", "null"}
_SIDES = ("chosen_", "rejected_")


class RatingColumns:
    """Reads the ratings called `names`. `--columns rating=NAME` may give the column of the one called `rating`."""

    def __init__(self, names: Sequence[str], columns: Mapping[str, str], drop_counts: DropCounts) -> None:
        self.columns = {name: columns.get(name, name) if name == RATING else name for name in names}
        self.drop_counts = drop_counts
        self.found: set[str] = set()
        self._paired: set[int] = set()

    def are_in(self, record: Mapping[str, Any]) -> bool:
        return any(key_for(record, column) for column in self.columns.values())

    def taken_out(self, record: Mapping[str, Any]) -> Record:
        """The record without its ratings, which no reward may read, and no other field may be read from."""
        keys = {key_for(record, side + column) for column in self.columns.values() for side in ("", *_SIDES)}
        return {key: value for key, value in record.items() if key not in keys}

    def rated(self, row: Row, record: Mapping[str, Any], read_number: ReadNumber) -> Iterator[Row]:
        """A row for each response that has a rating. `row` was parsed from what `taken_out` left of `record`."""
        if not row.responses:
            raise BadRow("a rating needs a response. Name its column with --columns response=NAME.")
        all_ratings = self._of_each_response(row, record, read_number)
        for single, ratings in zip(row.singles(), all_ratings, strict=True):
            if not ratings:
                self.drop_counts.add(NO_RATING, row.where)
            elif row.kind == "pair" and self._is_repeat(single, ratings):
                self.drop_counts.add("responses left out, as an earlier pair has them too", row.where)
            else:
                self.found.update(ratings)
                for name in self.columns:
                    if name not in ratings:
                        self.drop_counts.add(f"responses with no rating of `{name}`", row.where)
                yield replace(single, kind="reply", layout=LAYOUT, margin=0.0, desirable=None, ratings=ratings)

    def advice(self, record: Any) -> str:
        """For data in which some rating was never found. `record` is one of its records."""
        missing = " or ".join(f"`{column}`" for name, column in self.columns.items() if name not in self.found)
        columns = f", out of {', '.join(map(str, record)):.300}" if isinstance(record, Mapping) else ""
        return f"No row has a number in {missing}. Name the columns of ratings with --ratings{columns}."

    def _of_each_response(self, row: Row, record: Mapping[str, Any], read_number: ReadNumber) -> list[Ratings]:
        unprefixed = self._read(record, "", read_number)
        if len(row.responses) == 1 and not row.scores:
            return [unprefixed]
        if row.scores and list(self.columns) == [RATING]:
            return [{RATING: score} for score in row.scores]
        if unprefixed or row.layout not in NAMED_SIDES:
            name = next(iter(unprefixed or self.columns))
            raise BadRow(
                f"this row has {len(row.responses)} responses, and no `{name}` for each. Give each response a row of "
                f"its own, or write `chosen_{name}` and `rejected_{name}` beside `chosen` and `rejected`."
            )
        return [self._read(record, side, read_number) for side in _SIDES]

    def _read(self, record: Mapping[str, Any], side: str, read_number: ReadNumber) -> Ratings:
        ratings = {}
        for name, column in self.columns.items():
            # A nested column is named by its dotted path.
            cell = Fields(record, {RATING: side + column}).peek(RATING)
            if isinstance(cell, str) and cell.strip().endswith("%"):
                raise InputError(f"`{side}{column}` holds {cell!r:.40}. Write ratings without the percent sign.")
            if str(cell).strip().lower() not in _MISSING:
                ratings[name] = number(cell, side + column, read_number)
        return ratings

    def _is_repeat(self, single: Row, ratings: Ratings) -> bool:
        """Pairs that were made from a list repeat its responses."""
        key = digest([single.prompt, single.responses, ratings])
        is_repeat = key in self._paired
        self._paired.add(key)
        return is_repeat
