"""A panel: the mean or median of several judges."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median, stdev
from typing import Any, Literal

from pydantic import Field

from rewardkit.core.comparing import Comparator, in_both_orders
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import Builder, Origin, Spec, reward_builder
from rewardkit.core.reward import Combination, Groups, Pairs, Reward
from rewardkit.core.types import WIN_PROBABILITIES, Sample, Score, Verdict, Winner, winner


def on_one_scale(members: Sequence[Reward]) -> tuple[list[Reward], tuple[float, float] | None]:
    """The members and their common bounds. If their scales differ, each is mapped to 0 to 1."""
    if len({member.bounds for member in members}) == 1:
        return list(members), members[0].bounds
    return [member if member.bounds == (0, 1) else _Rescaled(member) for member in members], (0.0, 1.0)


class _Rescaled(Combination):
    """A member, mapped from its bounds to 0 to 1."""

    def __init__(self, member: Reward) -> None:
        super().__init__([member])
        self.name = member.name

    def combine(self, scores: Sequence[Score]) -> Score:
        [score] = scores
        low, high = self.members[0].bounds or (0, 1)
        if not self.members[0].bounds and not 0 <= (score.value or 0) <= 1:
            raise ScoringError(f"beside a judge, {self.name} must score from 0 to 1, and gave {score.value:g}.")
        value = None if score.value is None else (score.value - low) / (high - low)
        return replace(score, value=value, std=score.std and score.std / (high - low))


class Panel(Combination):
    """Scores a response if at least `quorum` members do. Its `std` is that of their scores."""

    def __init__(self, members: Sequence[Reward], combine: str, quorum: int) -> None:
        if not isinstance(self, Comparator):
            members, self.bounds = on_one_scale(members)
        super().__init__(members)
        self.name = "panel"
        self.aggregate = combine
        self.quorum = quorum

    def combine(self, scores: Sequence[Score]) -> Score:
        values = [score.value for score in scores if score.value is not None]
        if len(values) < self.quorum:
            # The response is not blamed where the quorum could have been reached but for an outage.
            response_fault = sum(not score.response_fault for score in scores) < self.quorum
            return replace(self._joined(scores, None), response_fault=response_fault)
        return self._joined(scores, self._aggregated(values), std=stdev(values) if len(values) > 1 else None)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "combine": self.aggregate, "quorum": self.quorum}

    def _aggregated(self, values: Sequence[float]) -> float:
        return fmean(values) if self.aggregate == "mean" else median(values)


class PairwisePanel(Panel, Comparator):
    """A panel with a pairwise member. The members vote in each of the two orders."""

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return Comparator.score(self, samples)

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        return Comparator.score_groups(self, groups)

    def compare(self, pairs: Pairs) -> list[Verdict]:
        return list(map(self._verdict, zip(*(in_both_orders(member, pairs) for member in self.members), strict=True)))

    def _verdict(self, verdicts: Sequence[Verdict]) -> Verdict:
        scores = [
            Score(verdict.probability, verdict.reason, critique=verdict.critique, response_fault=verdict.response_fault)
            for verdict in verdicts
        ]
        score = self.combine(scores)
        votes = [
            verdict.orders or [winner(verdict.probability)] * 2
            for verdict in verdicts
            if verdict.probability is not None
        ]
        orders: list[Winner | None] = [
            None
            if score.value is None
            else winner(self._aggregated([WIN_PROBABILITIES[vote[n] or "tie"] for vote in votes]))
            for n in range(2)
        ]
        # A member's probability belongs to the first response, and parts are given to both, so they hold only failures.
        parts = {"failed_members": len(verdicts) - len(votes)} if len(votes) < len(verdicts) else {}
        truncated = any(verdict.truncated for verdict in verdicts)
        return Verdict(
            score.value, score.reason, orders, score.std, parts, score.critique, score.response_fault, truncated
        )


class PanelSpec(Spec):
    """Combines the scores or verdicts of several judges."""

    members: list[Any] = Field(min_length=2, description="The specs of the judges.")
    combine: Literal["mean", "median"] = Field("mean", description="How the members' values become one.")
    quorum: int | None = Field(None, ge=1, description="How many members must give a value, by default all.")

    def builder(self, origin: Origin) -> Builder:
        if (quorum := self.quorum or len(self.members)) > len(self.members):
            raise InputError(f"a panel of {len(self.members)} cannot reach a `quorum` of {quorum}. Lower it.")
        builders = [reward_builder(member, origin) for member in self.members]

        def build() -> Reward:
            members = [build() for build in builders]
            panel_class = PairwisePanel if any(member.relative for member in members) else Panel
            return panel_class(members, self.combine, quorum)

        return build
