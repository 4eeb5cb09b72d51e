"""What a benchmark says of itself: how its rows are read, and its rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from rewardkit.benchmarks import sources
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics
from rewardkit.benchmarks.records import Record
from rewardkit.benchmarks.table import Figure, Rows
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score, word_count
from rewardkit.preference.readers.formats import NO_HINTS, read_file


class Benchmark(ABC):
    """A new one writes `case`, `marks` and `recorded`, and `rule` unless its score is the mean credit of its rows."""

    name: ClassVar[str]
    title: ClassVar[str]
    metric = "accuracy"
    #: How a tie and a failure count, in words.
    ties: ClassVar[str]
    failures: ClassVar[str] = "counted as wrong"
    #: What the rule cannot do without.
    needs: ClassVar[str] = "untied pairs, or thumbs both up and down"
    #: The publisher's hub id, with each split to read.
    hub: ClassVar[Sequence[str]] = ()
    #: Regular expressions for the data's files in the publisher's folder. The first that finds any is taken, or all.
    files: ClassVar[Sequence[str]] = ()
    recorded_files: ClassVar[Sequence[str]] = ()
    #: The columns that tell which row a recorded result belongs to. Without any, its place does.
    identity: ClassVar[Sequence[str]] = ("id",)
    #: Each section's subsets, with their published numbers of rows. A benchmark without sections has one called "".
    layout: ClassVar[Mapping[str, Mapping[str, int]]] = {}
    #: Whether its publisher's scripts write a file with only each subset's score.
    has_totals: ClassVar[bool] = False
    #: What the user has said of its files, such as their encoding.
    hints = NO_HINTS
    #: Reads one of its files.
    read = staticmethod(read_file)

    @abstractmethod
    def case(self, record: Record) -> Case:
        """Raises BadRow for a fault."""

    def note(self, case: Case) -> None:  # noqa: B027 - most mark each case by itself
        """Told of every case in the chosen subsets, before any is marked."""

    @abstractmethod
    def marks(self, case: Case, answer: Answer) -> ItemMetrics:
        """`credit` is what the row earns."""

    @abstractmethod
    def recorded(self, case: Case, record: Record) -> Answer:
        """What another tool wrote for this row."""

    def rule(self, rows: Rows) -> dict[str, Figure]:
        """`score`, and any further figures. It is applied to all rows, to each section and to each subset."""
        return {"score": rows.mean("credit")}

    def baselines(self, case: Case) -> dict[str, ItemMetrics]:
        longer = self.marks(case, Answer([word_count(response) for response in case.row.responses]))
        return {"chance": self.chance(case), "longer": longer}

    def chance(self, case: Case) -> ItemMetrics:
        """The expected marks of scores drawn at random."""
        return {"credit": 0.5}

    def refuse(self, reward: Reward, case: Case) -> None:  # noqa: B027 - most take any reward
        """Raise an InputError if the reward has no meaning on this case."""

    def check(self, reward: Reward, scores: Sequence[Score]) -> None:  # noqa: B027
        """The same, where only its scores can show it."""

    def records(self, data: Any, is_recorded: bool = False) -> Iterator[Record]:
        patterns = self.recorded_files if is_recorded else self.files
        return sources.records(self.hub if data is None else data, patterns, self.read, self.hints)

    def section(self, subset: str) -> str:
        return next((section for section, subsets in self.layout.items() if subset in subsets), "")

    def sizes(self, present: Sequence[str]) -> dict[str, int]:
        """The rows that each subset has in the whole set."""
        return {subset: size for subsets in self.layout.values() for subset, size in subsets.items()}
