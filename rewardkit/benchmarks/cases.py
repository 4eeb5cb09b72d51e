"""One row of a benchmark, and what a reward made of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewardkit.core.comparing import from_the_other_side
from rewardkit.core.margins import credit
from rewardkit.core.storage.files import digest
from rewardkit.core.types import CHANCES, Sample, Span, Verdict, Winner, winner
from rewardkit.preference.rows import Row

Pair = tuple[int, int]
#: The numbers that a row gives to its benchmark's rule. None is left out of a mean.
ItemMetrics = dict[str, float | None]


@dataclass(frozen=True)
class Case:
    row: Row
    subset: str
    #: The places of (the better response, the worse), with the chance that it really is better.
    pairs: Mapping[Pair, float] = field(default_factory=dict)
    #: Whatever else the rule must know. The reward never sees it.
    truth: Any = None
    id: Any = None
    #: Whether the rule picks one response among all, so that a comparator must judge every two.
    is_tournament: bool = False
    #: Cases that share it are resampled together. By default it is the prompt.
    family: str | None = None
    #: What the reward is given, where the row's columns cannot say how each response was sampled.
    samples: Sequence[Sample] | None = None

    @property
    def key(self) -> str:
        """The same wherever, and in whatever order, the data is read."""
        row = self.row
        return f"{digest([row.prompt, row.responses, row.reference, sorted(self.pairs.items()), self.truth]):016x}"

    @property
    def prompt_key(self) -> int:
        return self.row.prompt_key if self.family is None else digest(self.family)


@dataclass(frozen=True)
class Answer:
    """A score for each response, or verdicts on pairs of them."""

    scores: Sequence[float | None] = ()
    verdicts: Mapping[Pair, Verdict] = field(default_factory=dict)
    #: From a lead in score to the chance of being the better response.
    link: Callable[[float], float] = credit
    #: Some benchmarks treat a language model's ties and failures more kindly.
    from_a_judge: bool = False
    spans: Sequence[Span] = ()
    #: Where another tool kept only its own marks.
    marks: ItemMetrics | None = None
    reason: str | None = None
    critique: str | None = None
    truncated: bool = False

    def verdict(self, first: int, second: int) -> Verdict:
        """Always with two orders, each named as in (first, second)."""
        if (second, first) in self.verdicts:
            return from_the_other_side(self.verdict(second, first))
        if (first, second) in self.verdicts:
            given = self.verdicts[first, second]
            if len(given.orders) == 2:
                return given
            return Verdict(
                given.probability, orders=[None if given.probability is None else winner(given.probability)] * 2
            )
        ahead = self.scores[first]
        behind = self.scores[second]
        if ahead is None or behind is None:
            return Verdict(None, orders=(None, None))
        return Verdict(self.link(ahead - behind), orders=[winner(credit(ahead - behind))] * 2)

    def credit(self, better: int, worse: int) -> float | None:
        """1, 0.5 for a tie, 0, or None for a failure."""
        verdict = self.verdict(better, worse)
        if verdict.probability is None:
            return None
        return CHANCES[winner(verdict.probability)] if self.verdicts else self.credits(better, worse)[0]

    def credits(self, better: int, worse: int) -> list[float | None]:
        """The credit of each order."""
        return [None if order is None else CHANCES[order] for order in self.verdict(better, worse).orders]


def recorded_verdict(orders: Sequence[Winner | None], probability: float | None = None) -> Verdict:
    """From another tool's winner in each order. A failure in either leaves no probability."""
    chances = [CHANCES[order] for order in orders if order is not None]
    if len(chances) < len(orders):
        return Verdict(None, orders=orders)
    return Verdict(sum(chances) / len(chances) if probability is None else probability, orders=orders)
