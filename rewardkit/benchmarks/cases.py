"""One row of a benchmark, and the reward's output on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewardkit.core.comparing import from_the_other_side
from rewardkit.core.margins import credit
from rewardkit.core.storage.files import digest
from rewardkit.core.types import WIN_PROBABILITIES, Sample, Span, Verdict, Winner, winner
from rewardkit.preference.rows import Row

Pair = tuple[int, int]
#: One row's metrics by name. None is left out of a mean.
ItemMetrics = dict[str, float | None]


@dataclass(frozen=True)
class Case:
    """One row of a benchmark: the prompt and responses that the reward sees, and the labels that it does not."""

    row: Row
    #: Scores are also reported for each subset.
    subset: str = "all"
    #: Maps (index of the better response, index of the worse) to the probability that this label is right.
    pairs: Mapping[Pair, float] = field(default_factory=dict)
    #: Any further label, as plain data, for `Benchmark.item_metrics`.
    truth: Any = None
    id: Any = None
    #: Whether one response is selected among all, so that a comparator must judge every pair.
    is_tournament: bool = False
    #: Cases of one family are resampled together for intervals. By default, the family is the prompt.
    family: str | None = None
    #: What the reward is given, where the row's columns cannot say how each response was sampled.
    samples: Sequence[Sample] | None = None

    @property
    def key(self) -> str:
        """A hash of the content, which does not depend on the file or the order of the rows."""
        row = self.row
        return f"{digest([row.prompt, row.responses, row.reference, sorted(self.pairs.items()), self.truth]):016x}"

    @property
    def prompt_key(self) -> int:
        return self.row.prompt_key if self.family is None else digest(self.family)


@dataclass(frozen=True)
class Answer:
    """The reward's output on one case: a score for each response (None if it failed), or verdicts on pairs."""

    scores: Sequence[float | None] = ()
    verdicts: Mapping[Pair, Verdict] = field(default_factory=dict)
    #: Turns a margin between two scores into a win probability.
    link: Callable[[float], float] = credit
    #: Some benchmarks give an LLM judge partial credit for a tie or a failure.
    from_a_judge: bool = False
    spans: Sequence[Span] = ()
    #: The parts of a rated response's score.
    parts: Mapping[str, float | None] = field(default_factory=dict)
    #: Set if another tool recorded item metrics only, and no scores.
    metrics: ItemMetrics | None = None
    reason: str | None = None
    critique: str | None = None
    truncated: bool = False

    def verdict(self, first: int, second: int) -> Verdict:
        """The verdict on two responses. It always has two `orders`, whose winners are named as in (first, second)."""
        if (second, first) in self.verdicts:
            return from_the_other_side(self.verdict(second, first))
        if (first, second) in self.verdicts:
            verdict = self.verdicts[first, second]
            if len(verdict.orders) == 2:
                return verdict
            return Verdict(
                verdict.probability, orders=[None if verdict.probability is None else winner(verdict.probability)] * 2
            )
        first_score = self.scores[first]
        second_score = self.scores[second]
        if first_score is None or second_score is None:
            return Verdict(None, orders=(None, None))
        return Verdict(self.link(first_score - second_score), orders=[winner(credit(first_score - second_score))] * 2)

    def credit(self, better: int, worse: int) -> float | None:
        """1 if the reward prefers `better`, 0.5 for a tie, 0 if it prefers `worse`, or None if it failed."""
        verdict = self.verdict(better, worse)
        if verdict.probability is None:
            return None
        return WIN_PROBABILITIES[winner(verdict.probability)] if self.verdicts else self.credits(better, worse)[0]

    def credits(self, better: int, worse: int) -> list[float | None]:
        """The credit in each of the two orders of presentation."""
        return [None if order is None else WIN_PROBABILITIES[order] for order in self.verdict(better, worse).orders]


def recorded_verdict(orders: Sequence[Winner | None], probability: float | None = None) -> Verdict:
    """From another tool's winner in each order. A failure in either leaves no probability."""
    probabilities = [WIN_PROBABILITIES[order] for order in orders if order is not None]
    if len(probabilities) < len(orders):
        return Verdict(None, orders=orders)
    return Verdict(sum(probabilities) / len(probabilities) if probability is None else probability, orders=orders)
