"""The one training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rewardkit.core.console import log, progress
from rewardkit.core.errors import REWARD_ERRORS, StoppedError, TrainingError
from rewardkit.engine.artifacts.run_folder import RunFolder
from rewardkit.engine.distributed.strategies import Strategy
from rewardkit.engine.training import checkpoints
from rewardkit.engine.training.algorithm import Algorithm, Metrics
from rewardkit.engine.training.gradients import Accumulator
from rewardkit.engine.training.load_balance import open_balance
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.stopping import CTRL_C, StopRequest
from rewardkit.preference.disk_dataset import DiskDataset


class Loop:
    def __init__(self, method: Algorithm[Any], schedule: Schedule, learning_rate: float, strategy: Strategy) -> None:
        self.method = method
        self.schedule = schedule
        self.settings = schedule.settings
        self.learning_rate = learning_rate
        self.strategy = strategy
        self.distributed = strategy.distributed
        self._awaits_evaluation = False
        self._accumulator = Accumulator(method, strategy, open_balance(method, self.settings))
        strategy.start(method.weight_groups(learning_rate), self.settings)

    def resume(self, folder: RunFolder) -> int:
        """Go back to the last checkpoint, if there is one. Returns the steps that are done."""
        state = checkpoints.restore(folder.path / "checkpoints", self.method, self.strategy)
        folder.rewind(state["logs"] if state else {})
        if state is None:
            self._awaits_evaluation = self.method.has_baseline
            return 0
        self.method.recall(state["method"])
        self.method.network.version += 1
        self._awaits_evaluation = state.get("awaits_evaluation", False)
        log.info(f"resuming after step {state['step']}")
        return state["step"]

    def run(self, data: DiskDataset[Any], folder: RunFolder, done: int, stop: StopRequest) -> None:
        if self._awaits_evaluation:
            self._evaluate(done, folder)
        with progress(folder.command, self.schedule.steps, done) as advance:
            for step in range(done + 1, self.schedule.steps + 1):
                if self.method.has_stopped:
                    return
                with self._saving_if_reward_fails(step - 1, folder):
                    metrics = self.step([data[row] for row in self.schedule.batch(step)], step)
                folder.append("metrics.jsonl", [metrics])
                advance(step, _brief({name: metrics.get(name) for name in ("loss", "accuracy", "reward", "kl")}))
                if self.schedule.evaluates(step) or self.method.has_stopped:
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
        began = time.perf_counter()
        factor = self.schedule.rate_factor(step)
        plan = self.method.prepare_step(batch, step)
        updates = [self._update(units, step, factor) for units in plan.updates if units]
        means = {name: fmean(update[name] for update in updates) for name in (updates[0] if updates else ())}
        return {
            **{"step": step, "loss": None, "grad_norm": None, **means, **plan.metrics},
            "learning_rate": self.learning_rate * factor,
            "seconds": time.perf_counter() - began,
        }

    def accumulate(self, units: list[Any]) -> dict[str, float]:
        """Add the gradient of the mean loss over `units`, and return the mean metrics."""
        return self._accumulator(units)

    def _update(self, units: list[Any], step: int, rate_factor: float) -> dict[str, float]:
        metrics: dict[str, float] = {"loss": 0.0}
        for stage in self.method.stages(units):
            found = self.accumulate(stage)
            metrics |= found | {"loss": metrics["loss"] + found["loss"]}
        norm = math.hypot(*self.strategy.step(rate_factor)) if math.isfinite(metrics["loss"]) else math.nan
        if not math.isfinite(norm):
            raise TrainingError(
                f"step {step} gave a loss of {metrics['loss']:g} and a gradient norm of {norm:g}, and "
                "was not applied. Start anew, with --overwrite and a lower --learning-rate or --precision fp32."
            )
        self.method.network.version += 1
        return {**metrics, "grad_norm": norm}

    def _evaluate(self, step: int, folder: RunFolder) -> None:
        with self._saving_if_reward_fails(step, folder, awaits_evaluation=True):
            metrics = self.method.evaluate(step)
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
        state = {"step": step, "logs": folder.log_sizes(), "method": self.method.memory()}
        state["awaits_evaluation"] = awaits_evaluation
        checkpoints.save(folder.path / "checkpoints", self.method, self.strategy, state)


def _brief(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float))
