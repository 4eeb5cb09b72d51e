"""Early stopping: which evaluation was the best, and how long ago that was."""

import math
import re
from dataclasses import dataclass

from rewardkit.core.errors import InputError
from rewardkit.engine.training.algorithm import Metrics

#: The first of these that an evaluation has is followed, unless the user names another.
DEFAULT_METRICS = ("monitor", "reward", "loss")
_LOWER_IS_BETTER = re.compile(r"(sets/[^/]+/)?((\w+_)?loss|(mae|rmse)(/.+)?)")
_HIGHER_IS_BETTER = re.compile(
    r"(sets/[^/]+/)?((\w+[_/])?(accuracy|auc|f1)|(reward|spearman|pearson)(/.+)?|monitor|pass@\d+)"
)


@dataclass
class EarlyStopping:
    """Plain data, which a checkpoint keeps. The untrained model does not compete."""

    patience: int
    #: A key of an evaluation, perhaps after min: or max:.
    metric: str | None
    best_step: int | None = None
    best_value: float | None = None
    #: The evaluations since the best one.
    waited: int = 0

    @property
    def key(self) -> str:
        return re.sub(r"^(min|max):", "", self.metric or "")

    @property
    def has_stopped(self) -> bool:
        return self.waited >= self.patience

    def choose_metric(self, evaluation: Metrics) -> None:
        """Check that the metric is among an evaluation's, and that it is clear which way is better."""
        self.metric = self.metric or next(filter(evaluation.__contains__, DEFAULT_METRICS), "loss")
        keys = [key for key, value in evaluation.items() if value is None or isinstance(value, int | float)]
        if self.key not in keys:
            raise InputError(
                f"early stopping cannot follow `{self.key}`, as this run's evaluations have only: "
                f"{', '.join(keys) or 'nothing'}. Give one of them as --early-stopping-metric, with --overwrite."
            )
        if self.key == self.metric:
            if not (_LOWER_IS_BETTER.fullmatch(self.key) or _HIGHER_IS_BETTER.fullmatch(self.key)):
                raise InputError(
                    f"is a higher `{self.key}` better, or a lower one? "
                    f"Give --early-stopping-metric max:{self.key} or min:{self.key}, with --overwrite."
                )
            self.metric = f"{'min' if _LOWER_IS_BETTER.fullmatch(self.key) else 'max'}:{self.key}"

    def observe(self, evaluation: Metrics, step: int) -> None:
        """A tie is no improvement, and nor is a missing value."""
        value = evaluation.get(self.key)
        sign = -1 if str(self.metric).startswith("min:") else 1
        best = -math.inf if self.best_value is None else sign * self.best_value
        if value is not None and sign * value > best:
            self.best_step = step
            self.best_value = value
            self.waited = 0
        else:
            self.waited += 1
