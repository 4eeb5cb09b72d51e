"""Best-of-n: the true score of the selected response, averaged over every way to draw n of a row's responses."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np

from rewardkit.benchmarks.cases import Answer, ItemMetrics

#: A vote or a tournament is averaged over at most this many draws, sampled at random if there are more.
MAX_DRAWS = 512
CURVES = ("reward", "majority vote", "oracle", "random")


def sizes_up_to(max_n: int) -> list[int]:
    return sorted({*range(1, min(max_n, 8) + 1), *(2**power for power in range(max_n.bit_length())), max_n})


def is_curve(metric: str) -> bool:
    """Whether it is a point such as `oracle@4`, and not a benchmark's own metric such as `pass@1`."""
    return metric.rpartition("@")[0] in CURVES


def item_metrics(
    answer: Answer, labels: Sequence[float], final_answers: Sequence[str | None] | None, max_n: int
) -> ItemMetrics:
    """`curve@n` for each of `CURVES`. Without `final_answers`, there is no majority vote."""
    true_scores = np.array(labels, dtype=float)
    metrics: ItemMetrics = {}
    for n in sizes_up_to(max_n):
        drawn = _draws(len(true_scores), n)
        by_reward = (
            _mean_of_winners(standings(answer, drawn), true_scores)
            if answer.verdicts
            else expected_best_of_n(_values(answer), true_scores, n)
        )
        by_vote = None if final_answers is None else _mean_of_winners(_votes(final_answers, drawn), true_scores)
        values = (by_reward, by_vote, expected_best_of_n(true_scores, true_scores, n), float(true_scores.mean()))
        metrics |= {f"{curve}@{n}": value for curve, value in zip(CURVES, values, strict=True)}
    return metrics


def standings(answer: Answer, drawn: np.ndarray) -> np.ndarray:
    """(draws, responses): each response's score, or its mean win probability against the others in the draw.

    A response that failed stands lowest.
    """
    if not answer.verdicts:
        return np.where(drawn, _values(answer), -np.inf)
    positions = range(drawn.shape[1])
    probabilities = np.array(
        [[None if i == j else answer.verdict(i, j).probability for i in positions] for j in positions], float
    )
    comparisons = drawn @ (~np.isnan(probabilities) * 1.0)
    standing = np.where(comparisons > 0, drawn @ np.nan_to_num(probabilities) / np.maximum(comparisons, 1), -1)
    return np.where(drawn, standing.round(12), -np.inf)


def _values(answer: Answer) -> np.ndarray:
    return np.array([np.finfo(float).min if score is None else score for score in answer.scores])


def expected_best_of_n(values: np.ndarray, true_scores: np.ndarray, n: int) -> float:
    """The exact mean true score of the response with the highest value among n drawn.

    The highest lies among the k lowest values in C(k, n) draws. Equal values are selected equally often.
    """
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    at_most = [math.comb(k, n) / math.comb(len(values), n) for k in [0, *counts.cumsum().tolist()]]
    return float(np.diff(at_most) @ (np.bincount(level, true_scores) / counts))


def _votes(final_answers: Sequence[str | None], drawn: np.ndarray) -> np.ndarray:
    agree = np.array(
        [[first is not None and first == second for first in final_answers] for second in final_answers], float
    )
    return np.where(drawn, drawn @ agree, -np.inf)


def _mean_of_winners(standing: np.ndarray, true_scores: np.ndarray) -> float:
    is_winner = standing == standing.max(1, keepdims=True)
    return float(np.mean(is_winner @ true_scores / is_winner.sum(1)))


@lru_cache(maxsize=64)
def _draws(responses: int, n: int) -> np.ndarray:
    """(draws, responses): whether each response is drawn."""
    if math.comb(responses, n) <= MAX_DRAWS:
        return np.array([[index in drawn for index in range(responses)] for drawn in combinations(range(responses), n)])
    return np.random.default_rng(0).permuted(np.tile(np.arange(responses) < n, (MAX_DRAWS, 1)), axis=1)
