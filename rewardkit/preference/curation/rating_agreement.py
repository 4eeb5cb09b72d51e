"""How well scores agree with numeric ratings: rank correlation, linear correlation and error."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rewardkit.core.statistics import percentiles, resamples
from rewardkit.core.types import word_count
from rewardkit.preference.rows import Row

#: With fewer prompts, most resamples would have no correlation at all.
MIN_PROMPTS_FOR_INTERVAL = 5


def pearson(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    """NaN if either is constant over the rows that have weight."""
    if not weights.any() or not all(np.ptp(values[weights > 0]) for values in (first, second)):
        return math.nan
    first, second = (values - np.average(values, weights=weights) for values in (first, second))
    covariance = (weights * first) @ second
    return float(np.clip(covariance / math.sqrt((weights @ first**2) * (weights @ second**2)), -1, 1))


def _ranks(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Ranks, with ties at their mean, as if each row stood `weights` times. `levels` number the distinct values."""
    counts = np.bincount(levels, weights)
    return (counts.cumsum() - counts / 2)[levels]


@dataclass
class _Attribute:
    """The scored responses that have a rating of one attribute."""

    rows: "array[int]" = field(default_factory=lambda: array("q"))
    ratings: "array[float]" = field(default_factory=lambda: array("d"))
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    words: "array[float]" = field(default_factory=lambda: array("d"))

    @cached_property
    def _levels(self) -> list[np.ndarray]:
        return [np.unique(values, return_inverse=True)[1] for values in (self.ratings, self.scores, self.words)]

    def statistics(self, row_weights: np.ndarray) -> dict[str, float]:
        weights = row_weights[np.asarray(self.rows)]
        ratings = np.asarray(self.ratings)
        scores = np.asarray(self.scores)
        rating_ranks, score_ranks, length_ranks = (_ranks(levels, weights) for levels in self._levels)
        spearman = pearson(rating_ranks, score_ranks, weights)
        longer = pearson(rating_ranks, length_ranks, weights)
        total = weights.sum() or math.nan
        return {
            "spearman": spearman,
            "spearman_of_longer": longer,
            "spearman_over_longer": spearman - longer,
            "length_bias": pearson(score_ranks, length_ranks, weights) - longer,
            "pearson": pearson(ratings, scores, weights),
            "mae": float(weights @ abs(scores - ratings) / total),
            "rmse": math.sqrt(weights @ (scores - ratings) ** 2 / total),
        }

    def facts(self) -> dict[str, Any]:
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
        values = self._statistics(np.ones(len(self)))
        blocks = resamples(self._prompts) if prompts >= MIN_PROMPTS_FOR_INTERVAL else ()
        draws = [self._statistics(weights) for block in blocks for weights in block]

        def estimates(attribute: str | None) -> dict[str, Any]:
            result: dict[str, Any] = {}
            for name, value in values[attribute].items():
                resampled = np.array([draw[attribute][name] for draw in draws])
                result[name] = None if math.isnan(value) else value
                has_interval = not np.isnan(resampled).all()
                result[f"{name}_interval"] = list(percentiles(resampled, prompts)) if has_interval else None
            return result

        attributes = {name: estimates(name) | attribute.facts() for name, attribute in self._attributes.items()}
        return {**estimates(None), "scored": len(self), "prompts": prompts, "attributes": attributes}

    def _statistics(self, weights: np.ndarray) -> dict[str | None, dict[str, float]]:
        """By attribute, and under None the correlations' means. Errors on different scales have no mean."""
        by_attribute: dict[str | None, dict[str, float]] = {
            name: attribute.statistics(weights) for name, attribute in self._attributes.items()
        }
        correlations = ("spearman", "spearman_of_longer", "spearman_over_longer", "length_bias", "pearson")
        count = len(by_attribute) or math.nan
        means = {name: sum(values[name] for values in by_attribute.values()) / count for name in correlations}
        return by_attribute | {None: means}
