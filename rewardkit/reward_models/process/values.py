"""Training a value model: a process model whose number for a step is the value of the response up to there."""

import math
from statistics import fmean, pstdev
from typing import Any

from torch import Tensor

from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.setup import Setup
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.process.measures import StepAgreement
from rewardkit.reward_models.process.settings import ValueSettings
from rewardkit.reward_models.process.training import Process, ProcessTrainer


class ValueAgreement(StepAgreement):
    """A low value is no error, so there is no first error to find."""

    def metrics(self) -> dict[str, Any]:
        if not self._steps:
            return {}
        error = math.sqrt(fmean((value - target) ** 2 for value, target, _ in self._steps))
        return {"loss": fmean(self._losses), "value_rmse": error}

    def best_threshold(self) -> None:
        return None

    def facts(self) -> SummaryRows:
        if not self._steps:
            return []
        constant = pstdev(target for _, target, _ in self._steps)
        error = (
            f"{self.metrics()['value_rmse']:.3f} on {len(self._steps):,} steps; the best constant has {constant:.3f}"
        )
        return [("Held-out RMSE", error)]


class Value(Process):
    agreement_class = ValueAgreement


class SquaredValue(Value):
    def evaluate(self, step: int) -> Metrics:
        metrics = super().evaluate(step)
        return metrics and {**metrics, "loss": metrics["value_rmse"] ** 2}

    def verdict_losses(self, wrong: Tensor, right: Tensor, targets: Tensor) -> Tensor:
        return ((right - wrong).sigmoid() - targets) ** 2


class ValueTrainer(ProcessTrainer):
    def __init__(self, setup: Setup, settings: ValueSettings) -> None:
        super().__init__(setup, settings)
        self.algorithm_class = SquaredValue if settings.loss == "squared" else Value

    def learnt_from(self) -> str:
        counts = self.counts
        return f"{counts['steps']:,} steps, with a mean value of {counts['right'] / counts['steps']:.3f}"
