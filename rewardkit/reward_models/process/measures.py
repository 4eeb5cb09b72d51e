"""How well verdicts agree with held-out labels."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rewardkit.core.statistics import auc, auc_interval, bootstrap
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.preference.rows import Row
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.process.verifying import THRESHOLD, Verdicts

EPSILON = 1e-12
#: A threshold is chosen only on at least this many solutions with an error, and as many without.
MIN_SOLUTIONS = 10


class _Outcome(NamedTuple):
    """A solution is judged correctly at any threshold with low < threshold <= high."""

    has_error: bool
    low: float
    high: float
    prompt: int


class StepAgreement:
    """A solution that could not be read counts as missed, and stays in the total."""

    def __init__(self) -> None:
        self._solutions: list[_Outcome] = []
        self._steps: list[tuple[float, float, int]] = []  # probability, label, prompt
        self._losses: list[float] = []
        self._truncated = 0

    def add(self, row: Row, verdicts: Verdicts | None) -> None:
        if row.first_error is not None:
            low, high = _correct_range(verdicts.steps, row.first_error) if verdicts else (0.0, 0.0)
            self._solutions.append(_Outcome(row.first_error >= 0, low, high, row.prompt_key))
        if verdicts:
            judged = [(p, y) for p, y in zip(verdicts.steps, row.step_labels or (), strict=True) if y is not None]
            self._steps += [(probability, label, row.prompt_key) for probability, label in judged]
            if row.desirable is not None and verdicts.final is not None:
                judged.append((verdicts.final, float(row.desirable)))
            self._losses += [
                -y * math.log(max(p, EPSILON)) - (1 - y) * math.log(max(1 - p, EPSILON)) for p, y in judged
            ]
            self._truncated += verdicts.is_truncated

    def metrics(self) -> Metrics:
        """Flat, for a training log. A figure needs both right and wrong cases."""
        metrics: Metrics = {"loss": fmean(self._losses)} if self._losses else {}
        if self._rarer_count():
            metrics |= self._first_errors(THRESHOLD)
        probabilities, labels, step_prompts = zip(*self._steps, strict=True) if self._steps else ((), (), ())
        if len(set(is_right := [label >= 0.5 for label in labels])) == 2:
            metrics |= {
                "step_auc": auc(probabilities, is_right),
                "step_auc_interval": auc_interval(probabilities, is_right, step_prompts),
            }
        return metrics

    def best_threshold(self) -> float | None:
        """The threshold with the highest first-error F1, and of equals the nearest to 0.5. None with too few rows."""
        if self._rarer_count() < MIN_SOLUTIONS:
            return None
        has_error, low, high, _ = map(np.array, zip(*self._solutions, strict=True))
        edges = np.unique([0.0, 1.0, *low, *high])
        candidates = np.append((edges[:-1] + edges[1:]) / 2, THRESHOLD)

        def accuracies(kind: np.ndarray) -> np.ndarray:
            entered, left = (np.searchsorted(np.sort(edge[kind & (low < high)]), candidates) for edge in (low, high))
            return (entered - left) / kind.sum()

        f1 = _harmonic_mean(accuracies(has_error), accuracies(~has_error))
        best = candidates[f1 == f1.max()]
        return float(best[np.abs(best - THRESHOLD).argmin()])

    def facts(self) -> SummaryRows:
        metrics = self.metrics()
        facts = []
        if "first_error_f1" in metrics:
            template = (
                "{first_error_f1:.1%} (95% interval {first_error_f1_interval[0]:.1%} to "
                "{first_error_f1_interval[1]:.1%}) on {rows:,} solutions, at a threshold of 0.5; "
                "{errors_found:.1%} of first errors found, {clean_passed:.1%} of clean solutions passed"
            )
            facts.append(("Held-out first-error F1", template.format(rows=len(self._solutions), **metrics)))
            facts.append(("Step threshold", self._describe_threshold()))
        if "step_auc" in metrics:
            template = "{step_auc:.3f} (95% interval {step_auc_interval[0]:.3f} to {step_auc_interval[1]:.3f})"
            facts.append(("Held-out step AUC", f"{template.format(**metrics)} on {len(self._steps):,} steps"))
        if self._truncated:
            facts.append(("Held-out truncated", f"{self._truncated:,} solutions, as when a rationale does not end"))
        return facts

    def _rarer_count(self) -> int:
        """The number of solutions with an error, or of those without, whichever is lower."""
        with_error = sum(solution.has_error for solution in self._solutions)
        return min(with_error, len(self._solutions) - with_error)

    def _first_errors(self, threshold: float) -> Metrics:
        has_error = np.array([solution.has_error for solution in self._solutions])
        hit = np.array([solution.low < threshold <= solution.high for solution in self._solutions])

        def f1(weights: np.ndarray) -> float:
            if not weights[has_error].sum() or not weights[~has_error].sum():
                return math.nan
            found, passed = (np.average(hit[kind], weights=weights[kind]) for kind in (has_error, ~has_error))
            return float(_harmonic_mean(found, passed))

        return {
            "first_error_f1": f1(np.ones(len(hit))),
            "first_error_f1_interval": bootstrap(f1, [solution.prompt for solution in self._solutions]),
            "errors_found": float(hit[has_error].mean()),
            "clean_passed": float(hit[~has_error].mean()),
        }

    def _describe_threshold(self) -> str:
        threshold = self.best_threshold()
        if threshold is None:
            return f"0.5. To have one chosen, hold out {MIN_SOLUTIONS} solutions with an error and as many without"
        f1 = self._first_errors(threshold)["first_error_f1"]
        return f"{threshold:.4g}, chosen on those solutions. Their F1 is then {f1:.1%}, which is optimistic"


def _correct_range(steps: Sequence[float], first_error: int) -> tuple[float, float]:
    """The first wrong step must score under the threshold, and no step before it may."""
    if first_error < 0:
        return 0.0, min(steps, default=1.0)
    return steps[first_error], min(steps[:first_error], default=1.0)


def _harmonic_mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return 2 * first * second / np.maximum(first + second, EPSILON)
