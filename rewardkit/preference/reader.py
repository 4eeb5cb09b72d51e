"""Reading rows from any mix of sources."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.annotations import task_in
from rewardkit.preference.layouts.columns import key_for
from rewardkit.preference.layouts.detection import parse
from rewardkit.preference.layouts.published_layouts import in_our_columns
from rewardkit.preference.layouts.rated_responses import RATINGS, RatedResponses, is_rated
from rewardkit.preference.layouts.ratings import NO_RATING, RATING, RatingColumns
from rewardkit.preference.layouts.turn_feedback import marked_turns
from rewardkit.preference.readers.sources import sources
from rewardkit.preference.rows import BadRow, LeftOut, Row
from rewardkit.preference.settings import DataSettings
from rewardkit.preference.values.numerals import NumberReader
from rewardkit.reports.summaries import layout_name, rows_by_layout

#: Returns why a command cannot use a row, or None if it can.
Requirement = Callable[[Row], str | None]
USE_RATINGS = "Ratings of single responses are for train-rm --kind regression, eval and judge check."


class Reader:
    """Reads a command's data. Rows that it skips are counted in `drop_counts`.

    With `only_prompts`, ratings are ignored, so that a rated conversation stays one prompt. Where the settings have
    `rating_names`, every row is a single response with `ratings`. With `may_be_rated`, so is a response that has a
    `rating` and nothing else to order it by.
    """

    def __init__(
        self,
        settings: DataSettings,
        requirement: Requirement | None = None,
        reads_labels: bool = True,
        only_prompts: bool = False,
        may_be_rated: bool = False,
    ) -> None:
        self.settings = settings
        self.requirement = requirement
        self._columns = settings.columns if reads_labels or settings.labels else {"label": "", **settings.columns}
        self._only_prompts = only_prompts
        self.drop_counts = DropCounts(skips_bad_rows=settings.skip_bad_rows)
        self.layouts: dict[str, Counter[str]] = {}
        self._unmatched = {name for name in settings.columns.values() if name}
        self._may_be_rated = may_be_rated
        self._ratings = RatingColumns(settings.rating_names or [RATING], settings.columns, self.drop_counts)

    def with_records(self, data: Any, for_testing: bool = False) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Each row, with the record that it was parsed from."""
        last_record = None
        for source, records in sources(data, for_testing, self.settings.hints):
            numbers = NumberReader(self.settings.decimal)
            layouts = self.layouts.setdefault(source, Counter())
            rows_before = layouts.total()
            rated = RatedResponses()
            advice = ""
            for place, raw_record in records:
                last_record = raw_record
                with self._handling_errors(f"{source}, {place}"):
                    for row, record in self._read(raw_record, source, place, numbers, rated):
                        layouts[row.layout] += 1
                        yield row, record
            for row in rated.paired():
                if row.kind == "reply" and self.requirement:
                    self.drop_counts.add("left out, as no other rated response has its prompt", row.where)
                    advice = f" {USE_RATINGS} Add --ratings {RATINGS[0]}."
                    continue
                with self._handling_errors(row.where):
                    self._require(row)
                    layouts[row.layout] += 1
                    yield row, own_layout.single_record(row)
            if layouts.total() == rows_before:
                if NO_RATING in self.drop_counts.counts and self._lacks_a_rating():
                    advice = f" {self._ratings.advice(last_record)}"
                reasons = " ".join(self.drop_counts.lines()) or "It is empty."
                raise InputError(f"{source} has no usable rows. {reasons}{advice and '.'}{advice}")
        if self.settings.rating_names and self._lacks_a_rating():
            raise InputError(f"{', '.join(self.layouts)}: {self._ratings.advice(last_record)}")
        if self._unmatched:
            raise InputError(f"{', '.join(self.layouts)}:{self._unmatched_note()} Check --columns.")

    def rows(self, data: Any, for_testing: bool = False) -> Iterator[Row]:
        return (row for row, _ in self.with_records(data, for_testing))

    def read_to_disk(self, data: Any, for_testing: bool = False) -> DiskDataset[Row]:
        """Check every row now, and keep them on disk."""
        earlier_sources = set(self.layouts)
        rows = DiskDataset(self.rows(data, for_testing))
        for source in self.layouts:
            if source not in earlier_sources:
                log.info(f"{source}: {rows_by_layout(self.layouts[source])}")
        return rows

    @contextmanager
    def _handling_errors(self, where: str) -> Iterator[None]:
        try:
            yield
        except LeftOut as reason:
            self.drop_counts.add(str(reason), where)
        except BadRow as error:
            self.drop_counts.bad_row(f"{where}: {error}{self._unmatched_note()}")
        except InputError as error:
            raise InputError(f"{where}: {error}{self._unmatched_note()}") from None

    def _read(
        self, raw_record: Any, source: str, place: str, numbers: NumberReader, rated: RatedResponses
    ) -> list[tuple[Row, dict[str, Any]]]:
        if isinstance(raw_record, BadRow):
            raise raw_record
        where = f"{source}, {place}"
        task = task_in(raw_record)
        records = list(task.records(self.settings.columns)) if task else self._in_our_columns(raw_record, where)
        parsed = [(row, record) for record in records for row in self._rows_in(record, source, place, numbers)]
        for _ in range(task.withdrawn if task else 0):
            self.drop_counts.add("left out, as skipped, discarded or a draft", where)
        if task and task.answers and task.may_hold_drafts:
            self.drop_counts.add("with answers that may be drafts, as the record is not completed", where)
        if parsed and parsed[0][0].prompt == "" and self._columns.get("prompt") != "":
            self.drop_counts.add("with an empty prompt", where)  # as merged cells leave in a CSV file
        if len(parsed) == 1 and self._is_for_pairing(parsed[0][0]):
            rated.add(parsed[0][0])
            return []
        for row, _ in parsed:
            if task and not task.answers and self.requirement and self.requirement(row):
                raise LeftOut("left out, as nobody has answered")
            self._require(row)
        return parsed

    def _in_our_columns(self, raw_record: Any, where: str) -> list[Any]:
        self._match_columns(raw_record)
        record = in_our_columns(raw_record, self.settings.columns)
        reads_marks = not self._only_prompts and not self.settings.rating_names
        turns = marked_turns(record, self.settings.columns, self.settings.labels) if reads_marks else None
        for reason in turns.left_out if turns else ():
            self.drop_counts.add(reason, where)
        return turns.records if turns else [record]

    def _is_for_pairing(self, row: Row) -> bool:
        """Whether a rated response is to be paired with others. It is not if the command can use it alone."""
        return is_rated(row) and not self._only_prompts and (not self.requirement or bool(self.requirement(row)))

    def _require(self, row: Row) -> None:
        if problem := self.requirement and self.requirement(row):
            others = f" Its other columns are {', '.join(map(str, row.meta))}; --columns maps them." if row.meta else ""
            if row.kind == "reply" and not self._may_be_rated and key_for(row.meta, RATING):
                others += f" {USE_RATINGS}"
            raise BadRow(f"this reads as a row of {layout_name(row.layout)}, but {problem}.{others}")

    def _rows_in(self, record: Any, source: str, place: str, numbers: NumberReader) -> list[Row]:
        self._match_columns(record)
        ratings = self._ratings
        if not self.settings.rating_names or not isinstance(record, Mapping):
            row = parse(record, self._columns, self.settings.labels, source, place, numbers, self._only_prompts)
            is_unordered = self._may_be_rated and row.kind == "reply" and not is_rated(row)
            if not is_unordered or not (ratings.found or ratings.are_in(record)):
                return [row]
        # A rating is the only label that is read, so no other can be refused.
        columns = {"label": "", **self._columns}
        row = parse(ratings.taken_out(record), columns, {}, source, place, numbers)
        return list(ratings.rated(row, record, numbers))

    def _lacks_a_rating(self) -> bool:
        return bool(self._ratings.columns.keys() - self._ratings.found)

    def _match_columns(self, record: Any) -> None:
        if self._unmatched and isinstance(record, dict):
            self._unmatched = {name for name in self._unmatched if not _has_column(record, name)}

    def _unmatched_note(self) -> str:
        return f" No column is called {' or '.join(sorted(self._unmatched))}." if self._unmatched else ""


def _has_column(record: Any, name: str) -> bool:
    """Whether a record has the column `name`, which may be a dotted path."""
    first, _, rest = name.partition(".")
    if isinstance(record, dict) and key_for(record, name):
        return True
    while rest and isinstance(record, dict):
        record = record.get(first)
        first, _, rest = rest.partition(".")
    return isinstance(record, dict) and first in record


def needs_preferences(row: Row) -> str | None:
    usable = row.has_preference or row.kind == "thumb"
    return None if usable else "a preference is needed: chosen and rejected, a label, or responses with scores or ranks"


def needs_preferences_or_ratings(row: Row) -> str | None:
    problem = None if row.ratings else needs_preferences(row)
    return problem and f"{problem}; or a number in `rating`, or in the columns that --ratings names"


def needs_responses(row: Row) -> str | None:
    return None if row.responses else "a response is needed"
