"""Gold reward against d = sqrt(KL) from the starting policy, with the curves of Gao et al. (arXiv 2210.10760)."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

Way = Literal["best_of_n", "rl"]


def best_of_n_kl(n: int) -> float:
    """An upper bound where responses repeat."""
    return math.log(n) - (n - 1) / n


def curve(way: Way, a: float, b: float, distance: Any) -> Any:
    return distance * (a - b * (distance if way == "best_of_n" else np.log(np.maximum(distance, 1e-12))))


def fit(way: Way, kl: Sequence[float], gains: Sequence[float]) -> dict[str, Any] | None:
    """By least squares. `peak_kl` is None for a curve that never turns down after a rise."""
    distance = np.sqrt(np.maximum(kl, 0))
    if len(set(distance[distance > 0])) < 2:
        return None
    terms = np.stack([curve(way, 1, 0, distance), curve(way, 0, 1, distance)], 1)
    a, b = map(float, np.linalg.lstsq(terms, gains, rcond=None)[0])
    peak = None
    if b > 0 and (a > 0 if way == "best_of_n" else a / b < 100):
        peak = a / (2 * b) if way == "best_of_n" else math.exp(a / b - 1)
    return {
        **{"a": a, "b": b, "error": float(np.sqrt(np.mean((terms @ [a, b] - gains) ** 2)))},
        **{"peak_kl": peak and peak**2, "peak_gold": peak and float(curve(way, a, b, peak))},
        "curve": [(it, float(curve(way, a, b, it))) for it in np.linspace(0, distance.max(), 50).tolist()],
    }


def course(way: Way, seeds: Sequence[Sequence[dict[str, float]]]) -> dict[str, Any]:
    """From each seed's points, which have `kl`, `gold` and `proxy`, measured from the start, at the same places."""
    means = [{name: float(np.mean([it[name] for it in own])) for name in own[0]} for own in zip(*seeds, strict=True)]
    every = [point for own in seeds for point in own]
    return {
        **{"points": means, "by_seed": seeds, "last": means[-1], "peak": max(means, key=lambda point: point["gold"])},
        "fit": fit(way, [point["kl"] for point in every], [point["gold"] for point in every]),
    }
