"""A cascade of rewards, such as a rule and then a judge for the responses that the rule cannot score."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin, Spec, reward_builder
from rewardkit.core.reward import Combination, Groups, Reward, checked_scores, passes
from rewardkit.core.types import Sample, Score
from rewardkit.judges.combinations.panel import on_one_scale


class Cascade(Combination):
    """Asks each member only about the responses that earlier members left unscored, or with `appeal`, did not pass."""

    def __init__(self, members: Sequence[Reward], appeal: bool) -> None:
        members, self.bounds = on_one_scale(members)
        super().__init__(members)
        self.name = "cascade"
        self.appeal = appeal
        if self.relative:
            raise InputError("a cascade scores single responses, so none of its members can be pairwise.")

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        member_scores: list[list[Score]] = [[] for _ in samples]
        pending = list(range(len(samples)))
        for member in self.members:
            batch = [samples[n] for n in pending]
            scores = checked_scores(member, member.score(batch), len(batch)) if batch else []
            for n, score in zip(pending, scores, strict=True):
                member_scores[n].append(score)
            pending = [n for n in pending if not self._settles(member_scores[n][-1])]
        return list(map(self.combine, member_scores))

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        return Reward.score_groups(self, groups)

    def combine(self, scores: Sequence[Score]) -> Score:
        """The scores are those of the members that were asked. The last one decides."""
        last = scores[-1]
        joined = self._joined(scores, last.value, std=last.std, spans=last.spans)
        return replace(joined, response_fault=last.response_fault)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "appeal": self.appeal}

    def _settles(self, score: Score) -> bool:
        return score.value is not None and (not self.appeal or passes(self, score.value))


class CascadeSpec(Spec):
    """Tries several rewards in order, and passes on to the next the responses that one cannot score."""

    members: list[Any] = Field(
        min_length=2, description="The specs of the rewards, in the order in which they are tried."
    )
    appeal: bool = Field(False, description="Whether responses that do not pass a member also go on to the next.")

    def builder(self, origin: Origin) -> Builder:
        members = [reward_builder(member, origin) for member in self.members]
        return lambda: Cascade([build() for build in members], self.appeal)
