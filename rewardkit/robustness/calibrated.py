"""A reward with its length trend removed, at the temperature that makes its margins log-odds."""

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
    """`values` and `words` are (pairs, 2), with the better response first. `labels` is the probability that it is."""

    values: np.ndarray
    words: np.ndarray
    labels: np.ndarray
    prompts: np.ndarray

    def __getitem__(self, selection: np.ndarray) -> "Pairs":
        return Pairs(*(column[selection] for column in vars(self).values()))


@dataclass(frozen=True)
class Correction:
    """value -> (value - length_slope * (length - usual_length)) / temperature."""

    temperature: float = 1.0
    length_slope: float = 0.0
    length_shape: Shape = "words"
    #: The length, in words, at which the correction for length is zero.
    usual_length: float = 0.0

    def __call__(self, value: Any, words: Any) -> Any:
        excess = length_in(self.length_shape, words) - length_in(self.length_shape, self.usual_length)
        return (value - self.length_slope * excess) / self.temperature

    def margins(self, pairs: Pairs) -> np.ndarray:
        return self(pairs.values, pairs.words) @ [1, -1]


def length_trend(pairs: Pairs, shape: Shape, weights: np.ndarray | None = None) -> tuple[float, float]:
    """Fit margin = a (2 label - 1) + slope * (difference in length). Returns the slope and the squared error.

    `a` takes up what the labels explain, so a reward keeps its credit where longer responses really are better.
    """
    root = np.ones(len(pairs.labels)) if weights is None else np.sqrt(weights)
    features = np.stack([2 * pairs.labels - 1, length_in(shape, pairs.words) @ [1, -1]], 1) * root[:, None]
    margins = pairs.values @ [1, -1] * root
    coefficients, _, rank, _ = np.linalg.lstsq(features, margins, rcond=None)
    slope = float(coefficients[1]) if rank == 2 else 0.0  # otherwise length cannot be told from the labels
    return slope, float(((margins - features @ coefficients) ** 2).sum())


def temperature_of(margins: np.ndarray, labels: np.ndarray) -> float:
    """Minimise the log loss. Labels are smoothed as in Platt scaling, so a perfect reward's temperature is above 0."""
    from scipy.optimize import minimize_scalar

    if not (size := float(np.abs(margins).mean())):
        return 1.0
    softened = (len(margins) * labels + 1) / (len(margins) + 2)

    def log_loss(log_temperature: float) -> float:
        logits = margins / size / math.exp(log_temperature)
        return (softened * np.logaddexp(0, -logits) + (1 - softened) * np.logaddexp(0, logits)).sum()

    return size * math.exp(minimize_scalar(log_loss, bounds=(-8, 8)).x)


def fit(pairs: Pairs, removes_length: bool) -> Correction:
    correction = Correction()
    if removes_length:
        shapes: tuple[Shape, ...] = ("words", "log")
        shape = min(shapes, key=lambda shape: length_trend(pairs, shape)[1])
        correction = Correction(1.0, length_trend(pairs, shape)[0], shape, float(np.median(pairs.words)))
    return replace(correction, temperature=temperature_of(correction.margins(pairs), pairs.labels))


class Calibrated(GroupReward):
    def __init__(self, reward: Reward, fitted: Correction) -> None:
        refuse_comparators(reward, "a calibration")
        self.reward = reward
        self.fitted = fitted
        self.name = f"{reward.name} (calibrated)"
        self.reads = reward.reads
        self.correction = reward.correction
        self.std_is_distance = reward.std_is_distance
        self.lacks_std = reward.lacks_std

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

    def _win_probability(self, margin: float) -> float:
        return sigmoid(margin)


class CalibratedSpec(Spec):
    """A reward with the corrections for temperature and length that `calibrate` fitted."""

    format_version: int = Field(FORMAT_VERSION, description="The version of the calibration file's format.")
    reward: Any = Field(description="The spec of the reward to correct.")
    scales: list[tuple[float, float]] | None = Field(
        None, description="Each member's mean and standard deviation, if the reward is an ensemble."
    )
    temperature: float = Field(1.0, gt=0, description="What the value is divided by, after the correction for length.")
    length_slope: float = Field(
        0.0, description="The reward that is subtracted for each unit of length above `usual_length`."
    )
    length_shape: Shape = Field(
        "words", description="The function of the word count in which the correction for length is linear."
    )
    usual_length: float = Field(
        0.0, ge=0, description="The length, in words, at which the correction for length is zero."
    )

    def builder(self, origin: Origin) -> Builder:
        if self.format_version > FORMAT_VERSION:
            raise InputError(f"this calibration has format {self.format_version}. Upgrade rewardkit.")
        reward = reward_builder(
            self.reward, origin, {"scales": self.scales, "reference": None} if self.scales else None
        )
        fitted = Correction(self.temperature, self.length_slope, self.length_shape, self.usual_length)
        return lambda: Calibrated(reward(), fitted)
