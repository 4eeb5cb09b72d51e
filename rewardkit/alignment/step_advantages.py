"""Step scores in a group method's advantages. A response with no steps keeps its outcome's alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from rewardkit.alignment.advantages import whitened
from rewardkit.rollouts.trajectory import Trajectory


@dataclass(frozen=True)
class Steps:
    """One response's steps. `ends` holds the index of each one's last token. Clip has left a wrong one below 0."""

    scores: Sequence[float]
    ends: Sequence[int]
    tokens: int

    @classmethod
    def of(cls, trajectory: Trajectory) -> "Steps":
        steps = sorted(trajectory.step_rewards, key=lambda step: step.position)
        return cls([step.reward for step in steps], [step.position for step in steps], trajectory.length)

    @property
    def are_wrong(self) -> list[bool]:
        return [score < 0 for score in self.scores]

    def by_token(self, values: Sequence[float]) -> Tensor:
        """What lies between two steps belongs to the next, and what follows the last, to that."""
        if not values:
            return torch.zeros(self.tokens)
        indices = torch.searchsorted(torch.tensor(self.ends), torch.arange(self.tokens)).clamp(max=len(values) - 1)
        return torch.tensor(values, dtype=torch.float32)[indices]


def augmented(outcome: float, steps: Steps, *, weight: float) -> float:
    """SPARK (arXiv 2512.03244): part of the reward is the fraction of steps that are right."""
    return (1 - weight) * outcome + weight * (1 - fmean(steps.are_wrong or [True]))


def selective(advantages: Tensor, steps: Steps) -> Tensor:
    """SPARK: a good response's wrong steps earn nothing, and a bad response's right steps lose nothing."""
    is_wrong = steps.by_token(steps.are_wrong).bool()
    return advantages * (is_wrong != (advantages >= 0)) if steps.scores else advantages


def capo(outcomes: Sequence[float], group: Sequence[Steps], *, weight: float) -> list[Tensor]:
    """arXiv 2508.02298: the tokens of wrong steps pay, and all of a group's tokens are standardised together."""
    return whitened(
        [outcome - weight * steps.by_token(steps.are_wrong) for outcome, steps in zip(outcomes, group, strict=True)]
    )


def with_progress(advantages: Sequence[Tensor], group: Sequence[Steps], *, weight: float) -> list[Tensor]:
    """PAV (arXiv 2410.08146): a step scores the probability of success after it, and earns its rise.

    The probability at the start is the mean over the group's first steps.
    """
    start = fmean([steps.scores[0] for steps in group if steps.scores] or [0.0])
    progress = (
        [now - then for then, now in zip([start, *steps.scores], steps.scores, strict=False)] for steps in group
    )
    return [
        advantage + weight * steps.by_token(gains)
        for advantage, steps, gains in zip(advantages, group, progress, strict=True)
    ]
