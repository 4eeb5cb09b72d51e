"""Win rates, raw and length-controlled, and statistics of the responses."""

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
    """sigmoid(a), from the fit P(win) = sigmoid(a + b tanh(longer_by / std(longer_by))) of arXiv 2404.04475."""
    outcomes = np.array(wins)
    differences = np.array(longer_by, dtype=float)
    # Differences that are all equal say nothing about the effect of length.
    lengths = np.tanh(differences / differences.std()) if differences.std() else np.zeros(len(differences))
    score = float(_fit(outcomes, lengths, np.ones((1, len(outcomes))))[0])
    draws = np.concatenate([_fit(outcomes, lengths, weights) for weights in resamples(prompts)])
    return {"score": score, "interval": list(hull(percentiles(draws, len(set(prompts))), wilson(score, len(outcomes))))}


def _fit(outcomes: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The probability of a win at equal length, for each weighting of the rows."""
    from scipy.special import expit

    features = np.stack([np.ones(len(outcomes)), lengths])
    ridge = np.array([1e-6, RIDGE])
    products = (features[:, None] * features).reshape(4, -1).T
    coefficients = np.zeros((len(weights), 2))
    for _ in range(NEWTON_STEPS):
        probabilities = expit(coefficients @ features)
        gradient = (weights * (outcomes - probabilities)) @ features.T - ridge * coefficients
        hessian = ((weights * probabilities * (1 - probabilities)) @ products).reshape(-1, 2, 2) + np.diag(ridge)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        coefficients += step / np.maximum(1, abs(step).max(1, keepdims=True) / 2)
        if abs(step).max() < 1e-8:
            break
    return expit(coefficients[:, 0])


def response_statistics(responses: Sequence[str]) -> dict[str, Any]:
    """Length and diversity. `distinct_pairs` is distinct-2 over all responses; `repeated` is the fraction of trigrams
    that occurred earlier in the same response.
    """
    words = [response.split() for response in responses]
    bigrams = [bigram for text in words for bigram in pairwise(text)]
    trigrams = [list(zip(text, text[1:], text[2:], strict=False)) for text in words]
    return {
        "words": fmean(map(len, words)),
        "median_words": median(map(len, words)),
        "empty": sum(not text for text in words),
        "distinct_replies": len(set(responses)) / len(responses),
        "distinct_pairs": len(set(bigrams)) / max(len(bigrams), 1),
        "repeated": sum(len(ngrams) - len(set(ngrams)) for ngrams in trigrams) / max(sum(map(len, trigrams)), 1),
    }
