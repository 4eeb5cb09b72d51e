"""The true worth of the response that is picked out of n, averaged over every way to draw n of a row's responses."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np

from rewardkit.benchmarks.cases import Answer, ItemMetrics

#: Where there are more ways than this, a vote or a tournament is averaged over this many random ones.
MOST_DRAWS = 512
CURVES = ("reward", "majority vote", "oracle", "random")


def sizes_up_to(most: int) -> list[int]:
    return sorted({*range(1, min(most, 8) + 1), *(2**power for power in range(most.bit_length())), most})


def marks(answer: Answer, truths: Sequence[float], finals: Sequence[str | None] | None, most: int) -> ItemMetrics:
    """`finals` are the responses' final answers, where they can vote."""
    worth = np.array(truths, dtype=float)
    found: ItemMetrics = {}
    for n in sizes_up_to(most):
        drawn = _draws(len(worth), n)
        by_reward = _picked(merits(answer, drawn), worth) if answer.verdicts else top_of(_values(answer), worth, n)
        by_vote = None if finals is None else _picked(_votes(finals, drawn), worth)
        figures = (by_reward, by_vote, top_of(worth, worth, n), float(worth.mean()))
        found |= {f"{curve}@{n}": figure for curve, figure in zip(CURVES, figures, strict=True)}
    return found


def merits(answer: Answer, drawn: np.ndarray) -> np.ndarray:
    """Each response's standing in each draw: its score, or its mean chance against the others. Lowest if it failed."""
    if not answer.verdicts:
        return np.where(drawn, _values(answer), -np.inf)
    places = range(drawn.shape[1])
    chances = np.array([[None if i == j else answer.verdict(i, j).probability for i in places] for j in places], float)
    played = drawn @ (~np.isnan(chances) * 1.0)
    standing = np.where(played > 0, drawn @ np.nan_to_num(chances) / np.maximum(played, 1), -1)
    return np.where(drawn, standing.round(12), -np.inf)


def _values(answer: Answer) -> np.ndarray:
    return np.array([np.finfo(float).min if score is None else score for score in answer.scores])


def top_of(values: np.ndarray, worth: np.ndarray, n: int) -> float:
    """Exact. The top of a draw lies among the k lowest values in C(k, n) draws, and equal values share it."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    at_most = [math.comb(k, n) / math.comb(len(values), n) for k in [0, *counts.cumsum().tolist()]]
    return float(np.diff(at_most) @ (np.bincount(level, worth) / counts))


def _votes(finals: Sequence[str | None], drawn: np.ndarray) -> np.ndarray:
    agree = np.array([[first is not None and first == second for first in finals] for second in finals], float)
    return np.where(drawn, drawn @ agree, -np.inf)


def _picked(merit: np.ndarray, worth: np.ndarray) -> float:
    top = merit == merit.max(1, keepdims=True)
    return float(np.mean(top @ worth / top.sum(1)))


@lru_cache(maxsize=64)
def _draws(responses: int, n: int) -> np.ndarray:
    """(draws, responses): whether each response is drawn."""
    if math.comb(responses, n) <= MOST_DRAWS:
        return np.array(
            [[place in chosen for place in range(responses)] for chosen in combinations(range(responses), n)]
        )
    return np.random.default_rng(0).permuted(np.tile(np.arange(responses) < n, (MOST_DRAWS, 1)), axis=1)
