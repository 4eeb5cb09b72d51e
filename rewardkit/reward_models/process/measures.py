"""How well verdicts agree with held-out labels."""

import math
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.core.statistics import auc, auc_interval, bootstrap
from rewardkit.preference.rows import Row
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.process.verifying import THRESHOLD, Verdicts

EPSILON = 1e-12


class StepAgreement:
    """A solution that could not be read counts as missed, and stays in the total."""

    def __init__(self) -> None:
        self._solutions: list[tuple[bool, bool, int]] = []  # has an error, was judged rightly, prompt
        self._steps: list[tuple[float, float, int]] = []  # probability, label, prompt
        self._losses: list[float] = []
        self._truncated = 0

    def add(self, row: Row, verdicts: Verdicts | None) -> None:
        if row.first_error is not None:
            first = verdicts and next((n for n, p in enumerate(verdicts.steps) if p < THRESHOLD), -1)
            self._solutions.append((row.first_error >= 0, first == row.first_error, row.prompt_key))
        if verdicts:
            judged = [(p, y) for p, y in zip(verdicts.steps, row.step_labels or (), strict=True) if y is not None]
            self._steps += [(probability, label, row.prompt_key) for probability, label in judged]
            if row.desirable is not None and verdicts.final is not None:
                judged.append((verdicts.final, float(row.desirable)))
            self._losses += [
                -y * math.log(max(p, EPSILON)) - (1 - y) * math.log(max(1 - p, EPSILON)) for p, y in judged
            ]
            self._truncated += verdicts.is_truncated

    def metrics(self) -> dict[str, Any]:
        """Flat, for a training log. A figure needs both right and wrong cases."""
        metrics: dict[str, Any] = {"loss": fmean(self._losses)} if self._losses else {}
        if len({has_error for has_error, _, _ in self._solutions}) == 2:
            *flags, prompts = zip(*self._solutions, strict=True)
            has_error, hit = map(np.array, flags)

            def f1(weights: np.ndarray) -> float:
                if not weights[has_error].sum() or not weights[~has_error].sum():
                    return math.nan
                caught, passed = (np.average(hit[kind], weights=weights[kind]) for kind in (has_error, ~has_error))
                return float(2 * caught * passed / (caught + passed)) if caught + passed else 0.0

            metrics |= {"first_error_f1": f1(np.ones(len(hit))), "first_error_f1_interval": bootstrap(f1, prompts)}
            metrics |= {"errors_found": float(hit[has_error].mean()), "clean_passed": float(hit[~has_error].mean())}
        probabilities, labels, step_prompts = zip(*self._steps, strict=True) if self._steps else ((), (), ())
        if len(set(is_right := [label >= 0.5 for label in labels])) == 2:
            metrics |= {
                "step_auc": auc(probabilities, is_right),
                "step_auc_interval": auc_interval(probabilities, is_right, step_prompts),
            }
        return metrics

    def facts(self) -> SummaryRows:
        metrics = self.metrics()
        facts = []
        if "first_error_f1" in metrics:
            template = (
                "{first_error_f1:.1%} (95% interval {first_error_f1_interval[0]:.1%} to "
                "{first_error_f1_interval[1]:.1%}) on {rows:,} solutions; {errors_found:.1%} of first errors found, "
                "{clean_passed:.1%} of clean solutions passed"
            )
            facts.append(("Held-out first-error F1", template.format(rows=len(self._solutions), **metrics)))
        if "step_auc" in metrics:
            template = "{step_auc:.3f} (95% interval {step_auc_interval[0]:.3f} to {step_auc_interval[1]:.3f})"
            facts.append(("Held-out step AUC", f"{template.format(**metrics)} on {len(self._steps):,} steps"))
        if self._truncated:
            facts.append(("Held-out truncated", f"{self._truncated:,} solutions, as when a rationale does not end"))
        return facts
