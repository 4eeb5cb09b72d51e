"""Ask a judge only when a rule cannot tell."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from rewardkit.core.combinators import Combination
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin, Spec, reward_builder
from rewardkit.core.reward import Groups, Reward, checked_scores, passes
from rewardkit.core.types import Sample, Score
from rewardkit.judges.panel import on_one_scale


class Cascade(Combination):
    def __init__(self, members: Sequence[Reward], appeal: bool) -> None:
        members, self.bounds = on_one_scale(members)
        super().__init__(members)
        self.name = "cascade"
        self.appeal = appeal
        if self.relative:
            raise InputError("a cascade scores single responses, so none of its members can be pairwise.")

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        heard: list[list[Score]] = [[] for _ in samples]
        unsettled = list(range(len(samples)))
        for member in self.members:
            asked = [samples[n] for n in unsettled]
            scores = checked_scores(member, member.score(asked), len(asked)) if asked else []
            for n, score in zip(unsettled, scores, strict=True):
                heard[n].append(score)
            unsettled = [n for n in unsettled if not self._settles(heard[n][-1])]
        return list(map(self.combine, heard))

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        return Reward.score_groups(self, groups)

    def combine(self, scores: Sequence[Score]) -> Score:
        """From the members that were asked. The last of them decides."""
        last = scores[-1]
        joined = self._joined(scores, last.value, std=last.std, spans=last.spans)
        return replace(joined, response_fault=last.response_fault)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "appeal": self.appeal}

    def _settles(self, score: Score) -> bool:
        return score.value is not None and (not self.appeal or passes(self, score.value))


class CascadeSpec(Spec):
    members: list[Any] = Field(min_length=2)
    appeal: bool = False

    def builder(self, origin: Origin) -> Builder:
        members = [reward_builder(member, origin) for member in self.members]
        return lambda: Cascade([build() for build in members], self.appeal)
