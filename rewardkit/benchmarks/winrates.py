"""How often one policy's response beats another's, and what the responses are like."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np

from rewardkit.core.statistics import accuracy_interval, hull, percentiles, resamples, wilson

#: Keeps the fit finite where length alone decides every verdict.
RIDGE = 0.05
NEWTON_STEPS = 40


def raw(wins: Sequence[float], prompts: Sequence[int]) -> dict[str, Any]:
    return {"score": fmean(wins), "interval": list(accuracy_interval(wins, prompts))}


def length_controlled(wins: Sequence[float], longer_by: Sequence[int], prompts: Sequence[int]) -> dict[str, Any]:
    """sigmoid(a), from the fit P(win) = sigmoid(a + b tanh(longer_by / its deviation)) of arXiv 2404.04475."""
    won = np.array(wins)
    gaps = np.array(longer_by, dtype=float)
    # Gaps that are all equal say nothing of length.
    lengths = np.tanh(gaps / gaps.std()) if gaps.std() else np.zeros(len(gaps))
    score = float(_fit(won, lengths, np.ones((1, len(won))))[0])
    draws = np.concatenate([_fit(won, lengths, weights) for weights in resamples(prompts)])
    return {"score": score, "interval": list(hull(percentiles(draws, len(set(prompts))), wilson(score, len(won))))}


def _fit(won: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance of a win at equal length, for each weighting of the rows."""
    from scipy.special import expit

    features = np.stack([np.ones(len(won)), lengths])
    ridge = np.array([1e-6, RIDGE])
    products = (features[:, None] * features).reshape(4, -1).T
    fitted = np.zeros((len(weights), 2))
    for _ in range(NEWTON_STEPS):
        chances = expit(fitted @ features)
        slope = (weights * (won - chances)) @ features.T - ridge * fitted
        curvature = ((weights * chances * (1 - chances)) @ products).reshape(-1, 2, 2) + np.diag(ridge)
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        fitted += step / np.maximum(1, abs(step).max(1, keepdims=True) / 2)
        if abs(step).max() < 1e-8:
            break
    return expit(fitted[:, 0])


def texture(responses: Sequence[str]) -> dict[str, Any]:
    """`distinct_pairs` is over all responses, and `repeated` within each: the share of word triples seen before."""
    words = [response.split() for response in responses]
    pairs = [pair for own in words for pair in pairwise(own)]
    triples = [list(zip(own, own[1:], own[2:], strict=False)) for own in words]
    return {
        "words": fmean(map(len, words)),
        "median_words": median(map(len, words)),
        "empty": sum(not own for own in words),
        "distinct_replies": len(set(responses)) / len(responses),
        "distinct_pairs": len(set(pairs)) / max(len(pairs), 1),
        "repeated": sum(len(own) - len(set(own)) for own in triples) / max(sum(map(len, triples)), 1),
    }
