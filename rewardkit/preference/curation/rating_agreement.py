"""How well scores agree with numeric ratings: rank correlation, linear correlation and error."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rewardkit.core.statistics import percentiles, resamples
from rewardkit.core.types import word_count
from rewardkit.preference.rows import Row

#: With fewer prompts, most resamples would have no correlation at all.
MIN_PROMPTS_FOR_INTERVAL = 5
#: Each statistic's value under each weighting of the rows.
Statistics = dict[str, np.ndarray]


def _pearson(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The correlation under each row of `weights`, which sums to 1. NaN where either side is constant."""

    def centred(values: np.ndarray) -> np.ndarray:
        # Taking off one of the values first leaves a constant at exactly zero, whatever the rounding.
        values = values - np.take_along_axis(np.broadcast_to(values, weights.shape), weights.argmax(1)[:, None], 1)
        return values - (weights * values).sum(1, keepdims=True)

    first = centred(first)
    second = centred(second)
    variances = (weights * first**2).sum(1) * (weights * second**2).sum(1)
    return np.clip((weights * first * second).sum(1) / np.sqrt(variances), -1, 1)


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Ranks under each row of `weights`, as if each value stood that many times. Ties get their mean rank."""
    _, levels, sizes = np.unique(values, return_inverse=True, return_counts=True)
    counts = np.add.reduceat(weights[:, np.argsort(levels)], sizes.cumsum() - sizes, axis=1)
    return (counts.cumsum(1) - counts / 2)[:, levels]


@dataclass
class _Attribute:
    """The scored responses that have a rating of one attribute."""

    rows: "array[int]" = field(default_factory=lambda: array("q"))
    ratings: "array[float]" = field(default_factory=lambda: array("d"))
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    words: "array[float]" = field(default_factory=lambda: array("d"))

    def statistics(self, row_weights: np.ndarray) -> Statistics:
        counts = row_weights[:, np.asarray(self.rows)]
        weights = counts / counts.sum(1, keepdims=True)
        ratings, scores, words = map(np.asarray, (self.ratings, self.scores, self.words))
        rating_ranks, score_ranks, length_ranks = (_ranks(values, counts) for values in (ratings, scores, words))
        spearman = _pearson(rating_ranks, score_ranks, weights)
        longer = _pearson(rating_ranks, length_ranks, weights)
        return {
            "spearman": spearman,
            "spearman_of_longer": longer,
            "spearman_over_longer": spearman - longer,
            "spearman_over_shorter": spearman + longer,
            "length_bias": _pearson(score_ranks, length_ranks, weights) - longer,
            "pearson": _pearson(ratings, scores, weights),
            "mae": weights @ abs(scores - ratings),
            "rmse": np.sqrt(weights @ (scores - ratings) ** 2),
        }

    def descriptive_statistics(self) -> dict[str, Any]:
        ratings = np.asarray(self.ratings)
        return {
            "scored": len(ratings),
            "mean_rating": float(ratings.mean()),
            "mean_score": float(np.mean(self.scores)),
            # The least error that any constant score could have.
            "mae_of_constant": float(abs(ratings - np.median(ratings)).mean()),
            "rmse_of_constant": float(ratings.std()),
        }


class RatingAgreement:
    """Agreement on each attribute, and its mean over them. The length baseline is the response's word count."""

    def __init__(self) -> None:
        self._attributes: dict[str, _Attribute] = defaultdict(_Attribute)
        self._prompts = array("Q")

    def __len__(self) -> int:
        return len(self._prompts)

    def add(self, row: Row, scores: Mapping[str, float]) -> None:
        """Add a rated response, with its score on each attribute that it has a rating of."""
        for name, rating in (row.ratings or {}).items():
            attribute = self._attributes[name]
            attribute.rows.append(len(self._prompts))
            attribute.ratings.append(rating)
            attribute.scores.append(scores[name])
            attribute.words.append(word_count(row.responses[0]))
        self._prompts.append(row.prompt_key)

    def summary(self) -> dict[str, Any]:
        """Each statistic with its 95% `_interval`, from resampling whole prompts. One that is undefined is None.

        All share the same resamples, so `spearman_over_longer` is a paired difference.
        """
        prompts = len(set(self._prompts))
        values = self._statistics(np.ones((1, len(self))))
        blocks = resamples(self._prompts) if prompts >= MIN_PROMPTS_FOR_INTERVAL else ()
        draws = list(map(self._statistics, blocks))

        def estimates(attribute: str | None) -> dict[str, Any]:
            result: dict[str, Any] = {}
            for name, [value] in values[attribute].items():
                resampled = np.concatenate([[], *(draw[attribute][name] for draw in draws)])
                result[name] = None if math.isnan(value) else float(value)
                has_interval = not np.isnan(resampled).all()
                result[f"{name}_interval"] = list(percentiles(resampled, prompts)) if has_interval else None
            return result

        attributes = {
            name: estimates(name) | attribute.descriptive_statistics() for name, attribute in self._attributes.items()
        }
        return {**estimates(None), "scored": len(self), "prompts": prompts, "attributes": attributes}

    def _statistics(self, weights: np.ndarray) -> dict[str | None, Statistics]:
        """By attribute, and under None the correlations' means. Errors on different scales have no mean."""
        correlations = (
            "spearman",
            "spearman_of_longer",
            "spearman_over_longer",
            "spearman_over_shorter",
            "length_bias",
            "pearson",
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            parts: dict[str | None, Statistics] = {
                name: attribute.statistics(weights) for name, attribute in self._attributes.items()
            }
            zeros = np.zeros(len(weights))
            means = {name: sum((part[name] for part in parts.values()), zeros) / len(parts) for name in correlations}
        return parts | {None: means}
