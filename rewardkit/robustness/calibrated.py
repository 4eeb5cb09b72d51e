"""A reward less its trend in length, at the temperature that makes its gaps log-odds."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Builder, Origin, Spec, reward_builder
from rewardkit.core.margins import sigmoid
from rewardkit.core.reward import GroupReward, Groups, Reward, refuse_comparators, score_groups
from rewardkit.core.types import Sample, Score, word_count

FORMAT_VERSION = 1
Shape = Literal["words", "log"]


def length_in(shape: Shape, words: Any) -> Any:
    return np.log1p(words) if shape == "log" else words


@dataclass(frozen=True)
class Pairs:
    """`values` and `words` are (pairs, 2), with the better response first."""

    values: np.ndarray
    words: np.ndarray
    chances: np.ndarray
    prompts: np.ndarray

    def __getitem__(self, kept: np.ndarray) -> "Pairs":
        return Pairs(*(column[kept] for column in vars(self).values()))


@dataclass(frozen=True)
class Correction:
    temperature: float = 1.0
    length_slope: float = 0.0
    length_shape: Shape = "words"
    #: The length, in words, whose value the trend leaves alone.
    usual_length: float = 0.0

    def __call__(self, value: Any, words: Any) -> Any:
        excess = length_in(self.length_shape, words) - length_in(self.length_shape, self.usual_length)
        return (value - self.length_slope * excess) / self.temperature

    def gaps(self, pairs: Pairs) -> np.ndarray:
        return self(pairs.values, pairs.words) @ [1, -1]


def length_trend(pairs: Pairs, shape: Shape, weights: np.ndarray | None = None) -> tuple[float, float]:
    """The slope of gap = a (2 chance - 1) + slope * gap in length, and the squared error that is left.

    `a` takes up what the labels explain, so a reward keeps its credit where longer responses really are better.
    """
    root = np.ones(len(pairs.chances)) if weights is None else np.sqrt(weights)
    causes = np.stack([2 * pairs.chances - 1, length_in(shape, pairs.words) @ [1, -1]], 1) * root[:, None]
    gaps = pairs.values @ [1, -1] * root
    found, _, rank, _ = np.linalg.lstsq(causes, gaps, rcond=None)
    slope = float(found[1]) if rank == 2 else 0.0  # otherwise length cannot be told from merit
    return slope, float(((gaps - causes @ found) ** 2).sum())


def temperature_of(gaps: np.ndarray, chances: np.ndarray) -> float:
    """Labels are softened as in Platt's scaling, so that a reward which is always right gets one above 0."""
    from scipy.optimize import minimize_scalar

    if not (size := float(np.abs(gaps).mean())):
        return 1.0
    softened = (len(gaps) * chances + 1) / (len(gaps) + 2)

    def log_loss(log_temperature: float) -> float:
        logits = gaps / size / math.exp(log_temperature)
        return (softened * np.logaddexp(0, -logits) + (1 - softened) * np.logaddexp(0, logits)).sum()

    return size * math.exp(minimize_scalar(log_loss, bounds=(-8, 8)).x)


def fit(pairs: Pairs, removes_length: bool) -> Correction:
    correction = Correction()
    if removes_length:
        shapes: tuple[Shape, ...] = ("words", "log")
        shape = min(shapes, key=lambda it: length_trend(pairs, it)[1])
        correction = Correction(1.0, length_trend(pairs, shape)[0], shape, float(np.median(pairs.words)))
    return replace(correction, temperature=temperature_of(correction.gaps(pairs), pairs.chances))


class Calibrated(GroupReward):
    def __init__(self, reward: Reward, fitted: Correction) -> None:
        refuse_comparators(reward, "a calibration")
        self.reward = reward
        self.fitted = fitted
        self.name = f"{reward.name} (calibrated)"
        self.reads = reward.reads
        self.correction = reward.correction

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        scored = zip(score_groups(self.reward, groups), groups, strict=True)
        return [list(map(self._corrected, scores, group)) for scores, group in scored]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self.fitted), "members": [self.reward.describe()]}

    def _corrected(self, score: Score, sample: Sample) -> Score:
        if score.value is None:
            return score
        value = self.fitted(score.value, word_count(sample.response))
        parts = {**score.parts, "raw": score.value}
        return replace(score, value=value, std=score.std and score.std / self.fitted.temperature, parts=parts)

    def _win_probability(self, gap: float) -> float:
        return sigmoid(gap)


class CalibratedSpec(Spec):
    format_version: int = FORMAT_VERSION
    reward: Any
    #: Those of its members, if the reward is an ensemble.
    scales: list[tuple[float, float]] | None = None
    temperature: float = Field(1.0, gt=0)
    length_slope: float = 0.0
    length_shape: Shape = "words"
    usual_length: float = Field(0.0, ge=0)

    def builder(self, origin: Origin) -> Builder:
        if self.format_version > FORMAT_VERSION:
            raise InputError(f"this calibration has format {self.format_version}. Upgrade rewardkit.")
        reward = reward_builder(
            self.reward, origin, {"scales": self.scales, "reference": None} if self.scales else None
        )
        fitted = Correction(self.temperature, self.length_slope, self.length_shape, self.usual_length)
        return lambda: Calibrated(reward(), fitted)
