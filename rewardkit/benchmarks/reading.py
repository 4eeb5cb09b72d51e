"""A benchmark's cases, and the results that another tool recorded for them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Answer, Case
from rewardkit.benchmarks.records import NOT_RECORDED, Record
from rewardkit.core.errors import InputError
from rewardkit.core.margins import sigmoid
from rewardkit.core.settings import suggestion
from rewardkit.core.storage.files import digest
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import BadRow


class BenchmarkReader:
    """Reads a benchmark's cases, in the `wanted` subsets or sections, or else in all."""

    def __init__(self, benchmark: Benchmark, wanted: Sequence[str], drop_counts: DropCounts) -> None:
        self.benchmark = benchmark
        self.wanted = wanted
        self.drop_counts = drop_counts
        self.sources: dict[str, None] = {}
        self.count = 0

    def cases(self, data: Any) -> DiskDataset[Case]:
        return DiskDataset(case for case, _ in self._cases(data, is_recorded=False))

    def with_recorded(self, data: Any, recorded: Any) -> DiskDataset[tuple[Case, Answer]]:
        """Without `data`, the recorded files hold the rows too."""
        pairs = self._cases(recorded, is_recorded=True) if data is None else self._joined(data, recorded)
        return DiskDataset(self._with_answers(pairs))

    def _cases(self, data: Any, is_recorded: bool) -> Iterator[tuple[Case, Record]]:
        counts: Counter[str] = Counter()
        for record in self.benchmark.records(data, is_recorded):
            self.sources[record.source] = None
            with self._at_record(record):
                case = self.benchmark.case(record)
                counts[case.subset] += 1
                if self._is_wanted(case.subset):
                    self.count += 1
                    self.benchmark.observe(case)
                    yield case, record
        self._check(counts)

    def _is_wanted(self, subset: str) -> bool:
        return not self.wanted or subset in self.wanted or self.benchmark.section(subset) in self.wanted

    def _check(self, counts: Counter[str]) -> None:
        benchmark = self.benchmark
        where = ", ".join(self.sources)[:300] or "the data"
        if not counts:
            raise InputError(f"{where} has no usable rows. {' '.join(self.drop_counts.lines()) or 'It is empty.'}")
        names = [name for name in dict.fromkeys([*map(benchmark.section, counts), *counts]) if name]
        for name in self.wanted:
            if name not in names:
                raise InputError(f"{where} has no subset {name!r}, only {', '.join(names)}.{suggestion(name, names)}")
        for subset, size in benchmark.expected_sizes(list(counts)).items():
            if counts[subset] > size:
                raise InputError(
                    f"{where}: {subset} has {counts[subset]:,} rows, and {benchmark.title}'s has {size:,}. Name only "
                    "the files of one copy of the data, or of one model's results."
                )

    def _joined(self, data: Any, recorded: Any) -> Iterator[tuple[Case, Record | None]]:
        """Each case of the data, with its recorded result if there is one."""
        unmatched: dict[int, deque[Record]] = defaultdict(deque)
        for record in Benchmark.records(self.benchmark, recorded, is_recorded=True):
            self.sources[record.source] = None
            with self._at_record(record):
                unmatched[self._identity(record)].append(record)
        for case, record in self._cases(data, is_recorded=False):
            matches = None
            with self._at_record(record):
                matches = unmatched[self._identity(record)]
            if matches is not None:
                yield case, _checked_against_data(case, record, matches.popleft()) if matches else None
        for record in () if self.wanted else (record for matches in unmatched.values() for record in matches):
            self.drop_counts.add("recorded for no row of the data", f"{record.source}, {record.place}")

    def _identity(self, record: Record) -> int:
        return digest([str(record[name]) for name in self.benchmark.id_columns] or record.place.split()[1])

    def _with_answers(self, pairs: Iterator[tuple[Case, Record | None]]) -> Iterator[tuple[Case, Answer]]:
        for case, record in pairs:
            answer = Answer([None] * len(case.row.responses))
            if record:
                with self._at_record(record):
                    answer = self.benchmark.recorded(case, record)
            has_failed = None in answer.scores or any(
                verdict.probability is None for verdict in answer.verdicts.values()
            )
            # Recorded scores are taken for Bradley-Terry logits. Only calibration depends on that.
            yield case, replace(answer, link=sigmoid, reason=NOT_RECORDED if has_failed else answer.reason)

    @contextmanager
    def _at_record(self, record: Record) -> Iterator[None]:
        """Add the record's file and row to an error. With `skip_bad_rows`, a bad row is counted and the block ends."""
        try:
            yield
        except BadRow as error:
            self.drop_counts.bad_row(f"{record.source}, {record.place}: {error}")
        except InputError as error:
            raise InputError(f"{record.source}, {record.place}: {error}") from None


def _checked_against_data(case: Case, record: Record, recorded: Record) -> Record:
    texts = (case.row.prompt, *case.row.responses)
    for name, value in record.fields.items():
        if value in texts and recorded.fields.get(name, value) != value:
            raise InputError(
                f"{recorded.source}, {recorded.place}: its `{name}` is not that of {case.row.where}. "
                "Give the data that these results were recorded on."
            )
    return recorded
