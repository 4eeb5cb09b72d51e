"""The one training loop."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from torch import nn

from rewardkit.core.console import log, progress
from rewardkit.core.errors import REWARD_ERRORS, StoppedError, TrainingError
from rewardkit.engine.artifacts.run_folder import RunFolder
from rewardkit.engine.distributed.strategies import Strategy
from rewardkit.engine.training import checkpoints
from rewardkit.engine.training.algorithm import Algorithm, Metrics, Update
from rewardkit.engine.training.gradients import Accumulator
from rewardkit.engine.training.load_balance import open_balance
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.stopping import CTRL_C, StopRequest
from rewardkit.preference.disk_dataset import DiskDataset


class Loop:
    def __init__(self, algorithm: Algorithm[Any], schedule: Schedule, learning_rate: float, strategy: Strategy) -> None:
        self.algorithm = algorithm
        self.schedule = schedule
        self.settings = schedule.settings
        self.learning_rate = learning_rate
        self.strategy = strategy
        self.distributed = strategy.distributed
        trained = algorithm.trained_models(learning_rate)
        self.models = nn.ModuleDict({name: model.module for name, model in trained.items()})
        self._awaits_evaluation = False
        balance = open_balance(algorithm, self.settings)
        self._accumulator = Accumulator(self.models, strategy, algorithm.reads_examples, balance)
        strategy.start(list(trained.values()), self.settings)

    def resume(self, folder: RunFolder) -> int:
        """Go back to the last checkpoint, if there is one. Returns the steps that are done."""
        state = checkpoints.restore(folder.path / "checkpoints", self.models, self.strategy)
        folder.rewind(state["logs"] if state else {})
        if state is None:
            self._awaits_evaluation = self.algorithm.has_baseline
            return 0
        self.algorithm.load_state_dict(state["method"])
        self.algorithm.network.version += 1
        self._awaits_evaluation = state.get("awaits_evaluation", False)
        log.info(f"resuming after step {state['step']}")
        return state["step"]

    def run(self, data: DiskDataset[Any], folder: RunFolder, done: int, stop: StopRequest) -> None:
        if self._awaits_evaluation:
            self._evaluate(done, folder)
        with progress(folder.command, self.schedule.steps, done) as advance:
            for step in range(done + 1, self.schedule.steps + 1):
                if self.algorithm.has_stopped:
                    return
                with self._saving_if_reward_fails(step - 1, folder):
                    metrics = self.step([data[row] for row in self.schedule.batch(step)], step)
                folder.append("metrics.jsonl", [metrics])
                advance(step, _brief({name: metrics.get(name) for name in ("loss", "accuracy", "reward", "kl")}))
                if self.schedule.evaluates(step) or self.algorithm.has_stopped:
                    self._evaluate(step, folder)
                if is_saved := bool(self.settings.save_every and step % self.settings.save_every == 0):
                    self._save(step, folder)
                for callback in self.settings.callbacks if self.distributed.is_main else ():
                    callback(metrics)
                if cause := next(filter(None, self.distributed.gather(stop.cause)), None):
                    if not is_saved:
                        self._save(step, folder)
                    message = f"stopped by {cause}, and saved after step {step}. The same command goes on."
                    raise KeyboardInterrupt(message) if cause == CTRL_C else StoppedError(message)

    def step(self, batch: list[Any], step: int) -> Metrics:
        """The metrics are means over the step's optimiser steps."""
        began = time.perf_counter()
        rate_factor = self.schedule.rate_factor(step)
        step_batch = self.algorithm.prepare_step(batch, step)
        applied = []
        pending: Counter[str] = Counter()
        for update in step_batch.updates:
            pending.update(self.accumulate(update))
            if update.steps_optimizer:
                applied.append({**pending, "grad_norm": self._step_optimizer(pending["loss"], step, rate_factor)})
                pending.clear()
        means = {name: fmean(metrics[name] for metrics in applied) for name in (applied[0] if applied else ())}
        timing = {"learning_rate": self.learning_rate * rate_factor, "seconds": time.perf_counter() - began}
        return {"step": step, "loss": None, "grad_norm": None} | means | step_batch.metrics | timing

    def accumulate(self, update: Update[Any]) -> dict[str, float]:
        """Add the update's gradient, and return its mean loss and metrics."""
        return self._accumulator(update)

    def _step_optimizer(self, loss: float, step: int, rate_factor: float) -> float:
        """Returns the gradient's norm."""
        norm = math.hypot(*self.strategy.step(rate_factor)) if math.isfinite(loss) else math.nan
        if not math.isfinite(norm):
            raise TrainingError(
                f"step {step} gave a loss of {loss:g} and a gradient norm of {norm:g}, and "
                "was not applied. Start anew, with --overwrite and a lower --learning-rate or --precision fp32."
            )
        self.algorithm.network.version += 1
        return norm

    def _evaluate(self, step: int, folder: RunFolder) -> None:
        with self._saving_if_reward_fails(step, folder, awaits_evaluation=True):
            metrics = self.algorithm.evaluate(step)
        if metrics:
            folder.append("evaluations.jsonl", [{"step": step, **metrics}])
            log.info(f"held-out at step {step}: {_brief(metrics)}")

    @contextmanager
    def _saving_if_reward_fails(self, done: int, folder: RunFolder, awaits_evaluation: bool = False) -> Iterator[None]:
        """A reward fails, or spends its budget, while responses are scored: the step has changed nothing yet."""
        try:
            yield
        except REWARD_ERRORS as error:
            if done:
                self._save(done, folder, awaits_evaluation)
                error.args = (f"{error} The run is saved after step {done}.",)
            raise

    def _save(self, step: int, folder: RunFolder, awaits_evaluation: bool = False) -> None:
        state = {"step": step, "logs": folder.log_sizes(), "method": self.algorithm.state_dict()}
        state["awaits_evaluation"] = awaits_evaluation
        checkpoints.save(folder.path / "checkpoints", self.models, self.strategy, state)


def _brief(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float))
