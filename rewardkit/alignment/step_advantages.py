"""Step scores in a group method's advantages. A response with no steps keeps its outcome's alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from rewardkit.alignment.advantages import whitened


@dataclass(frozen=True)
class Steps:
    """One response's. `ends` holds the place of each step's last token."""

    scores: Sequence[float]
    ends: Sequence[int]
    tokens: int
    threshold: float = 0.5

    @property
    def are_wrong(self) -> list[bool]:
        return [score < self.threshold for score in self.scores]

    def by_token(self, values: Sequence[float]) -> Tensor:
        """What lies between two steps belongs to the next, and what follows the last, to that."""
        if not values:
            return torch.zeros(self.tokens)
        places = torch.searchsorted(torch.tensor(self.ends), torch.arange(self.tokens)).clamp(max=len(values) - 1)
        return torch.tensor(values, dtype=torch.float32)[places]


def augmented(outcome: float, steps: Steps, *, weight: float) -> float:
    """SPARK (arXiv 2512.03244): part of the reward is the share of steps that are right."""
    return (1 - weight) * outcome + weight * (1 - fmean(steps.are_wrong or [True]))


def selective(advantage: float, steps: Steps) -> Tensor:
    """SPARK: a good response's wrong steps earn nothing, and a bad response's right steps lose nothing."""
    return advantage * (1 - steps.by_token([is_wrong == (advantage >= 0) for is_wrong in steps.are_wrong]))


def capo(outcomes: Sequence[float], group: Sequence[Steps], *, weight: float) -> list[Tensor]:
    """arXiv 2508.02298: the tokens of wrong steps pay, and all of a group's tokens are standardised together."""
    return whitened([it - weight * steps.by_token(steps.are_wrong) for it, steps in zip(outcomes, group, strict=True)])


def with_progress(advantages: Sequence[float], group: Sequence[Steps], *, weight: float) -> list[Tensor]:
    """PAV (arXiv 2410.08146): a step scores the chance of success after it, and the start, the first steps' mean."""
    start = fmean([steps.scores[0] for steps in group if steps.scores] or [0.0])
    progress = ([now - then for then, now in zip([start, *it.scores], it.scores, strict=False)] for it in group)
    return [own + weight * steps.by_token(gains) for own, steps, gains in zip(advantages, group, progress, strict=True)]
