"""The base class of benchmarks: how rows are read, scored and aggregated."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar

from rewardkit.benchmarks import sources
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Statistic, WeightedRows
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score, word_count
from rewardkit.preference.readers.formats import NO_HINTS, read_file


class Benchmark(ABC):
    """How a data set's rows are read, scored and aggregated. Only `case` must be written.

        record -> case -> (the reward's answer) -> item_metrics -> aggregate

    By default, a row earns the fraction of its pairs that the reward orders rightly, and the score is the mean over
    rows.
    """

    #: The name in reports. By default it is the class's.
    title: ClassVar[str]
    metric = "accuracy"
    #: How a tie and a failed score are counted, in words, for the report.
    ties: ClassVar[str] = "half credit"
    failures: ClassVar[str] = "counted as wrong"
    #: Ends the message "nothing to measure. Give ...".
    required_data: ClassVar[str] = "untied pairs, or both desirable and undesirable responses"
    #: The publisher's hub id, with each split to read.
    hub: ClassVar[Sequence[str]] = ()
    #: Regular expressions for the data files in the publisher's folder. The first one with a match is used; with no
    #: match, every file is read.
    files: ClassVar[Sequence[str]] = ()
    recorded_files: ClassVar[Sequence[str]] = ()
    #: The columns that match a recorded result to its row. If empty, the row number does.
    id_columns: ClassVar[Sequence[str]] = ("id",)
    #: Each section's subsets, with their published numbers of rows. A benchmark without sections has one called "".
    sections: ClassVar[Mapping[str, Mapping[str, int]]] = {}
    #: Whether the publisher's scripts can write a file with subset scores only, and no rows.
    has_totals: ClassVar[bool] = False
    #: The user's reading options, such as the encoding.
    hints = NO_HINTS
    #: Reads one data file.
    read = staticmethod(read_file)

    def __init_subclass__(cls) -> None:
        cls.title = vars(cls).get("title", cls.__name__)

    @abstractmethod
    def case(self, record: Record) -> Case:
        """Turn one record of the data into a case. Raises `BadRow` if the record is malformed."""

    def observe(self, case: Case) -> None:  # noqa: B027 - an optional hook
        """Called with every selected case before any is scored, to gather statistics of the data."""

    def item_metrics(self, case: Case, answer: Answer) -> ItemMetrics:
        """One row's metrics, with `credit` from 0 to 1 among them. Override `random_baseline` to match."""
        credits = [answer.credit(*pair) or 0.0 for pair in case.pairs]
        return {"credit": fmean(credits) if credits else None}

    def recorded(self, case: Case, record: Record) -> Answer:
        """The scores or verdicts that another tool recorded. By default, a column `scores` with one a response."""
        return Answer(record.scores("scores", count=len(case.row.responses)))

    def aggregate(self, rows: WeightedRows) -> dict[str, Statistic]:
        """The headline `score` and any further statistics. Applied to all rows, each section and each subset."""
        return {"score": rows.mean("credit")}

    def baselines(self, case: Case) -> dict[str, ItemMetrics]:
        longer = self.item_metrics(case, Answer([word_count(response) for response in case.row.responses]))
        return {"chance": self.random_baseline(case), "longer": longer}

    def random_baseline(self, case: Case) -> ItemMetrics:
        """The expected item metrics of a reward that gives random scores."""
        return {"credit": 0.5}

    def validate_reward(self, reward: Reward, case: Case) -> None:  # noqa: B027 - an optional hook
        """Raise an InputError if the reward has no meaning on this case."""

    def validate_scores(self, reward: Reward, scores: Sequence[Score]) -> None:  # noqa: B027
        """Raise an InputError if the scores show that the reward has no meaning on this benchmark."""

    def records(self, data: Any, is_recorded: bool = False) -> Iterator[Record]:
        patterns = self.recorded_files if is_recorded else self.files
        return sources.records(self.hub if data is None else data, patterns, self.read, self.hints)

    def section(self, subset: str) -> str:
        return next((section for section, subsets in self.sections.items() if subset in subsets), "")

    def expected_sizes(self, present: Sequence[str]) -> dict[str, int]:
        """Each subset's number of rows in the complete benchmark. `present` names the subsets in the data."""
        return {subset: size for subsets in self.sections.values() for subset, size in subsets.items()}
