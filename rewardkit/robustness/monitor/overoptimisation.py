"""Gold reward against d = sqrt(KL) from the starting policy, with the curves of Gao et al. (arXiv 2210.10760)."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

Method = Literal["best_of_n", "rl"]


def best_of_n_kl(n: int) -> float:
    """The KL of best-of-n from its policy, log n - (n - 1) / n. It is an upper bound where responses repeat."""
    return math.log(n) - (n - 1) / n


def curve(method: Method, a: float, b: float, distance: Any) -> Any:
    """d (a - b d) for best-of-n, and d (a - b log d) for RL."""
    return distance * (a - b * (distance if method == "best_of_n" else np.log(np.maximum(distance, 1e-12))))


def fit(method: Method, kl: Sequence[float], gains: Sequence[float]) -> dict[str, Any] | None:
    """Fit `curve` by least squares. `peak_kl` is None for a curve that never turns down after a rise."""
    distance = np.sqrt(np.maximum(kl, 0))
    if len(set(distance[distance > 0])) < 2:
        return None
    terms = np.stack([curve(method, 1, 0, distance), curve(method, 0, 1, distance)], 1)
    a, b = map(float, np.linalg.lstsq(terms, gains, rcond=None)[0])
    peak = None
    if b > 0 and (a > 0 if method == "best_of_n" else a / b < 100):
        peak = a / (2 * b) if method == "best_of_n" else math.exp(a / b - 1)
    return {
        "a": a,
        "b": b,
        "error": float(np.sqrt(np.mean((terms @ [a, b] - gains) ** 2))),
        "peak_kl": peak and peak**2,
        "peak_gold": peak and float(curve(method, a, b, peak)),
        "curve": [(d, float(curve(method, a, b, d))) for d in np.linspace(0, distance.max(), 50).tolist()],
    }


def mean_curve(method: Method, seeds: Sequence[Sequence[dict[str, float]]]) -> dict[str, Any]:
    """The mean curve over seeds, with its peak and fit.

    Each seed has its points at the same steps, or the same n, with `kl`, `gold` and `proxy` measured from the start.
    """
    means = [
        {name: float(np.mean([point[name] for point in points])) for name in points[0]}
        for points in zip(*seeds, strict=True)
    ]
    all_points = [point for points in seeds for point in points]
    return {
        "points": means,
        "by_seed": seeds,
        "last": means[-1],
        "peak": max(means, key=lambda point: point["gold"]),
        "fit": fit(method, [point["kl"] for point in all_points], [point["gold"] for point in all_points]),
    }
