"""Which rows and what learning rate a step gets. Both follow from the step's number, so resuming is exact."""

import math
from functools import lru_cache

import numpy as np

from rewardkit.engine.settings import TrainSettings

#: The time scale of inverse-sqrt in a run with no warm-up, as in transformers.
INVERSE_SQRT_STEPS = 10_000


class Schedule:
    """Steps count from 1."""

    def __init__(self, settings: TrainSettings, rows: int) -> None:
        self.settings = settings
        self.rows = rows
        self.size = settings.rows_in_a_step(rows)
        self.steps_per_epoch = math.ceil(rows / self.size)
        epochs = settings.epoch_limit()
        self.steps = min(filter(None, (settings.max_steps, math.ceil((epochs or 0) * self.steps_per_epoch))))
        self.warmup_steps = self.steps // 20 if settings.warmup_steps is None else settings.warmup_steps
        if settings.warmup_ratio is not None:
            self.warmup_steps = math.ceil(self.steps * settings.warmup_ratio)
        eval_every = self.steps_per_epoch if settings.eval_every == "epoch" else settings.eval_every
        self.eval_every = eval_every or settings.default_eval_every(self.steps)

    def batch(self, step: int) -> list[int]:
        """An epoch's last batch may be short; no row is left out."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        order = _permutation(self.settings.seed, epoch, self.rows) if self.settings.shuffle else range(self.rows)
        return [int(row) for row in order[index * self.size : (index + 1) * self.size]]

    def rate_factor(self, step: int) -> float:
        settings = self.settings
        if step <= self.warmup_steps:
            return (step - 1) / self.warmup_steps if settings.warmup_from_zero else step / (self.warmup_steps + 1)
        since_warmup = step - 1 - self.warmup_steps
        if settings.schedule == "inverse-sqrt":
            return (1 + since_warmup / (self.warmup_steps or INVERSE_SQRT_STEPS)) ** -0.5
        progress = since_warmup / (self.steps - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return settings.min_rate_ratio + (1 - settings.min_rate_ratio) * factors[settings.schedule]

    def evaluates(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.steps


@lru_cache(maxsize=1)
def _permutation(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)
