"""Keeping a reward model's scores on one scale while it learns.

A loss on pairs leaves the scores' offset free, and their spread grows with the model's confidence. So after each
update they are shifted and shrunk, until some of the first step's responses have their old mean and no more spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import fmean, pstdev, pvariance
from typing import Any

from rewardkit.core.joining import regroup
from rewardkit.core.types import Score
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.packing import Example
from rewardkit.reward_models.classifier import ClassifierReward


def mean_and_spread(groups: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The spread is the standard deviation within groups, if they have any: no label pins the gaps between prompts."""
    values = [value for group in groups for value in group]
    return fmean(values), sqrt(fmean(map(pvariance, groups))) or pstdev(values)


@dataclass
class Anchors:
    """Plain data, which a checkpoint keeps."""

    #: For each prompt, the (prompt ids, response ids) of its responses.
    groups: list[list[Any]]
    #: As the reward first scored them.
    mean: float
    spread: float
    #: A score is `offset + factor * logit`.
    offset: float = 0.0
    factor: float = 1.0


class AnchoredReward(ClassifierReward):
    """Every process calls `anchor` and `rescale`."""

    anchors: Anchors | None = None

    def anchor(self, groups: Sequence[Sequence[Example]], distributed: DistributedContext) -> None:
        ids = [[(example.prompt, example.responses[0]) for example in group] for group in groups]
        self.anchors = Anchors(ids, *mean_and_spread(self.logits(ids, distributed)))

    def rescale(self, distributed: DistributedContext) -> None:
        assert self.anchors
        anchors = self.anchors
        mean, spread = mean_and_spread(self.logits(anchors.groups, distributed))
        # Never stretched: a model may rightly come to think that those responses are all alike.
        anchors.factor = anchors.spread / spread if spread > anchors.spread > 0 else 1.0
        anchors.offset = anchors.mean - anchors.factor * mean

    def logits(self, groups: list[list[Any]], distributed: DistributedContext) -> list[list[float]]:
        examples = [Example(prompt, [response]) for group in groups for prompt, response in group]
        scores = distributed.map(lambda part: ClassifierReward._scores(self, list(part)), examples)
        return regroup([score.value or 0.0 for score in scores], groups)

    def logit_of(self, value: float) -> float:
        return value if self.anchors is None else (value - self.anchors.offset) / self.anchors.factor

    def _scores(self, examples: list[Example]) -> list[Score]:
        scores = super()._scores(examples)
        if (anchors := self.anchors) is None:
            return scores
        return [replace(score, value=anchors.offset + anchors.factor * (score.value or 0.0)) for score in scores]
