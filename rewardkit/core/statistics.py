"""Accuracy, AUC, kappa, pass@k and their intervals."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

Z_95 = 1.959964
RESAMPLES = 1000
MAX_BLOCK_WEIGHTS = 1 << 22
#: Each block costs a pass over the rows, so ever smaller blocks would make the time quadratic.
MIN_BLOCK_SIZE = 16
Interval = tuple[float, float]
Prompts = Sequence[int] | np.ndarray


def auc(
    scores: Sequence[float] | np.ndarray, labels: Sequence[bool] | np.ndarray, weights: np.ndarray | None = None
) -> float:
    """P(a desirable response outscores an undesirable one), with ties counting half. NaN without both kinds."""
    _, level = np.unique(scores, return_inverse=True)
    desirable = np.asarray(labels, dtype=bool)
    weights = np.ones(len(desirable)) if weights is None else weights
    positives, negatives = (np.bincount(level, weights * kind) for kind in (desirable, ~desirable))
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else math.nan


def kappa(first: np.ndarray, second: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Cohen's kappa between two raters. NaN if both always give the same one label."""
    weights = np.ones(len(first)) if weights is None else weights
    total = weights.sum()
    observed = weights[first == second].sum() / total
    expected = sum(weights[first == vote].sum() * weights[second == vote].sum() for vote in np.unique(first)) / total**2
    return float((observed - expected) / (1 - expected)) if expected < 1 else math.nan


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of P(at least one of k responses passes): 1 - C(samples - passed, k) / C(samples, k)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def wilson(fraction: float, count: int) -> Interval:
    """Wilson's 95% interval for a fraction of `count` trials."""
    spread = Z_95**2 / count
    half = math.sqrt(spread * fraction * (1 - fraction) + spread**2 / 4)
    centre = fraction + spread / 2
    return max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread))


def resamples(prompts: Prompts) -> Iterator[np.ndarray]:
    """Blocks of row weights, (resamples, rows). Whole prompts are drawn: rows of one prompt are not independent."""
    unique, prompt_of_row = np.unique(np.asarray(prompts, dtype=np.uint64), return_inverse=True)
    random = np.random.default_rng(0)
    count = len(unique)
    block_size = max(MIN_BLOCK_SIZE, MAX_BLOCK_WEIGHTS // len(prompt_of_row))
    for done in range(0, RESAMPLES, block_size):
        block = np.empty((min(block_size, RESAMPLES - done), len(prompt_of_row)))
        for weights in block:
            # One resample at a time, in bytes, stays in the processor's cache. A prompt is drawn once on average.
            times_drawn = np.bincount(random.integers(count, size=count), minlength=count).astype(np.uint8)
            weights[:] = times_drawn.take(prompt_of_row)
        yield block


def percentiles(draws: np.ndarray, prompts: int) -> Interval:
    """A 95% interval from resampled values, widened by Student's t: with few prompts, a bootstrap is too narrow."""
    from scipy.special import ndtr, stdtrit

    tail = ndtr(stdtrit(prompts - 1, 0.025) * math.sqrt(prompts / (prompts - 1))) if prompts > 1 else 0.0
    low, high = np.nanquantile(draws, [tail, 1 - tail])
    return float(low), float(high)


def bootstrap(statistic: Callable[[np.ndarray], float], prompts: Prompts) -> Interval:
    """A 95% interval for `statistic(row weights)`."""
    draws = [statistic(weights) for block in resamples(prompts) for weights in block]
    return percentiles(np.array(draws), len(set(prompts)))


def mean_interval(values: Sequence[float], prompts: Prompts) -> Interval:
    array = np.asarray(values, dtype=float)
    return bootstrap(lambda weights: float(array @ weights / weights.sum()), prompts)


def accuracy_interval(credits: Sequence[float], prompts: Prompts) -> Interval:
    """The bootstrap interval, widened to Wilson's: a bootstrap collapses with one prompt, or with every row right."""
    return hull(mean_interval(credits, prompts), wilson(float(np.mean(credits)), len(credits)))


def auc_interval(scores: Sequence[float], labels: Sequence[bool], prompts: Sequence[int]) -> Interval:
    rarer = min(sum(labels), len(labels) - sum(labels))
    resampled = bootstrap(lambda weights: auc(scores, labels, weights), prompts)
    return hull(resampled, wilson(auc(scores, labels), rarer))


def hull(first: Interval, second: Interval) -> Interval:
    return min(first[0], second[0]), max(first[1], second[1])
