"""From scores to the rewards that are trained on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rewardkit.core.types import Score

Rewards = list[list[float | None]]
LARGEST_SCALED_REWARD = 10.0


@dataclass(frozen=True)
class RewardRules:
    #: Whether a response that made its own scoring fail gets the lowest reward. If not, it is left out.
    penalises_faults: bool = True
    scales: bool = False
    truncation_penalty: float = 0.0
    masks_truncated: bool = False
    uncertainty_weight: float = 0.0

    def weights(self, scores: Sequence[Score]) -> list[float]:
        """1 / (1 + uncertainty_weight * (a score's std / the std of all the values) ** 2)."""
        spread = float(np.std([score.value for score in scores if score.value is not None] or [0])) or 1.0
        stds = (0.0 if score.value is None else score.std or 0.0 for score in scores)
        return [1 / (1 + self.uncertainty_weight * (std / spread) ** 2) for std in stds]


def with_lowest_rewards(groups: Sequence[Sequence[Score]], within_groups: bool) -> Rewards:
    """Each score's value. A `response_fault` gets the lowest of its group, and other failures stay None.

    Left out, such a response would never be pushed down, and a policy would keep whatever a judge refuses to rate.
    Where responses are not compared `within_groups`, the lowest is that of all the groups. So it is in a group of two,
    where the only other reward would make a tie. If none of several responses scored, the prompt is the likely cause.
    """
    lowest_of_step = _lowest(score for group in groups for score in group)
    rewards = []
    for group in groups:
        lowest = _lowest(group)
        if len(group) == 1 or (lowest is not None and (len(group) == 2 or not within_groups)):
            lowest = lowest_of_step
        rewards.append([lowest if score.value is None and score.response_fault else score.value for score in group])
    return rewards


def _lowest(scores: Iterable[Score]) -> float | None:
    """Penalties on steps count too, as a failed response has no spans and would otherwise avoid them."""
    totals = [
        score.value + min(0.0, sum(span.reward for span in score.spans)) for score in scores if score.value is not None
    ]
    return min(totals, default=None)


def without_surplus(groups: Rewards, wanted: int) -> Rewards:
    """The groups that follow the first `wanted` whose rewards vary are left out."""
    kept: Rewards = []
    for rewards in groups:
        kept.append(rewards if wanted > 0 else [None] * len(rewards))
        wanted -= len(set(rewards) - {None}) > 1
    return kept


@dataclass
class RewardScale:
    """The mean and standard deviation of all rewards so far. A checkpoint stores these fields."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.count) if self.squares else 0.0

    def standardise(self, groups: Rewards, within_groups: bool, squared_step_rewards: float = 0.0) -> Rewards:
        """`within_groups` measures only differences inside a group, so a shift for each prompt changes nothing.

        Step rewards widen the standard deviation, so that they have a scale even where every value is the same.
        """
        self.squares += squared_step_rewards
        if within_groups:
            groups = list(map(_centred, groups))
        for reward in (reward for group in groups for reward in group if reward is not None):
            self.count += 1
            surprise = reward - self.mean
            self.mean += surprise / self.count
            self.squares += surprise * (reward - self.mean)
        return [[None if reward is None else self._scaled(reward) for reward in group] for group in groups]

    def _scaled(self, reward: float) -> float:
        scaled = (reward - self.mean) / self.std if self.squares else 0.0
        return max(-LARGEST_SCALED_REWARD, min(LARGEST_SCALED_REWARD, scaled))


def _centred(rewards: list[float | None]) -> list[float | None]:
    mean = fmean([reward for reward in rewards if reward is not None] or [0.0])
    return [None if reward is None else reward - mean for reward in rewards]
