"""The one training loop."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from rewardkit.core.console import log, progress
from rewardkit.core.errors import REWARD_ERRORS, StoppedError, TrainingError
from rewardkit.engine.artifacts import run_files
from rewardkit.engine.artifacts.model_folder import write_manifest
from rewardkit.engine.models.export import save_heads
from rewardkit.engine.training import checkpoints
from rewardkit.engine.training.adapters import lora_dropout
from rewardkit.engine.training.algorithm import Algorithm, Metrics, Update
from rewardkit.engine.training.calling_back import Callbacks
from rewardkit.engine.training.early_stopping import EarlyStopping
from rewardkit.engine.training.gradients import Accumulator
from rewardkit.engine.training.load_balance import open_balance
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.stopping import CTRL_C, StopRequest
from rewardkit.engine.training.trainer import Outcome, Trainer
from rewardkit.reports.metrics import evaluation_sets, of_set


class Loop:
    def __init__(
        self, trainer: Trainer[Any], algorithm: Algorithm[Any], schedule: Schedule, learning_rate: float
    ) -> None:
        self.trainer = trainer
        self.algorithm = algorithm
        self.schedule = schedule
        settings = schedule.settings
        self.settings = settings
        self.learning_rate = learning_rate
        self.folder = trainer.setup.folder
        self.strategy = trainer.setup.strategy
        self.distributed = self.strategy.distributed
        trained = algorithm.trained_models(learning_rate)
        self.models = nn.ModuleDict({name: model.module for name, model in trained.items()})
        self.callbacks = Callbacks(trainer.setup, algorithm.network, schedule.steps)
        patience = settings.early_stopping
        self.early_stopping = EarlyStopping(patience, settings.early_stopping_metric) if patience else None
        #: Called with the step, whenever the run's logs are worth looking at again.
        self.refresh_report: Callable[[int], None] = lambda step: None
        #: The steps that are done.
        self.done = 0
        self._evaluated_step: int | None = None
        self._saved_step: int | None = None
        self._awaits_evaluation = False
        balance = open_balance(algorithm, settings)
        self._accumulator = Accumulator(self.models, self.strategy, algorithm.reads_examples, balance)
        self.strategy.start(list(trained.values()), settings)

    def resume(self) -> None:
        """Go back to the last checkpoint, if there is one."""
        saved = self.distributed.broadcast(run_files.checkpoints_in(self.folder.path / "checkpoints"))
        state = self._restore(saved[-1]) if saved else None
        self.folder.rewind(state["logs"] if state else {})
        if state is None:
            self._awaits_evaluation = self.algorithm.has_baseline
            return
        self.algorithm.load_state_dict(state["method"])
        self.done = state["step"]
        self._awaits_evaluation = state.get("awaits_evaluation", False)
        # This step is saved again if its evaluation is still to come, or if it must be kept and holds no model.
        is_kept = state["format_version"] > 1
        if not self._awaits_evaluation and (is_kept or not self.settings.keep_checkpoints):
            self._saved_step = self.done
        log.info(f"resuming after step {self.done}")
        if self.early_stopping:
            earlier = EarlyStopping(**state["early_stopping"])
            if earlier.best_step in (None, *map(run_files.step_of, saved)):
                self.early_stopping = earlier
            else:
                log.warning(f"the best checkpoint, step-{earlier.best_step}, is gone, so early stopping begins anew")

    def run(self, stop: StopRequest) -> None:
        """Take the remaining steps. With early stopping, the weights are then those of the best evaluation."""
        data = self.trainer.requirements.data
        if self._awaits_evaluation:
            self.callbacks(self.done, None, self._evaluate())
        elif self.early_stopping and self.early_stopping.metric and not self.done:
            # A misspelt metric is found now, and not a quarter of the way through the run.
            self.early_stopping.choose_metric(self.trainer.evaluate(self.algorithm, 0))
        with progress(self.folder.command, self.schedule.steps, self.done) as advance:
            while self.done < self.schedule.steps and not self._has_stopped:
                step = self.done + 1
                with self._saving_if_reward_fails():
                    metrics = self.step([data[row] for row in self.schedule.batch(step)], step)
                self.done = step
                self.folder.append("metrics.jsonl", [metrics])
                advance(step, _brief({name: metrics.get(name) for name in ("loss", "accuracy", "reward", "kl")}))
                self._after_step(metrics)
                cause = next(filter(None, self.distributed.gather(stop.cause)), None)
                if cause and not self.callbacks.has_stopped:
                    self._save()
                    self.refresh_report(step)
                    message = f"stopped by {cause}, and saved after step {step}. The same command goes on."
                    raise KeyboardInterrupt(message) if cause == CTRL_C else StoppedError(message)
        if self.settings.keep_checkpoints:
            self._save()
        if self.best_step not in (None, self.done):
            state = self._restore(self.folder.path / "checkpoints" / f"step-{self.best_step}")
            self.trainer.after_going_back(self.algorithm, state["step"], state["method"])

    @property
    def best_step(self) -> int | None:
        return self.early_stopping.best_step if self.early_stopping else None

    @property
    def _has_stopped(self) -> bool:
        is_past_best = self.early_stopping is not None and self.early_stopping.has_stopped
        return self.algorithm.has_stopped or is_past_best or (self.callbacks.has_stopped and self.done > 0)

    def _after_step(self, metrics: Metrics) -> None:
        step = self.done
        evaluation = self._evaluate() if self.schedule.evaluates(step) or self._has_stopped else None
        every = self.settings.save_every
        if every and step % (self.schedule.steps_per_epoch if every == "epoch" else every) == 0:
            self._save()
        self.callbacks(step, metrics, evaluation)
        if self.callbacks.has_stopped and evaluation is None:
            self.callbacks(step, None, self._evaluate())

    def step(self, batch: list[Any], step: int) -> Metrics:
        """The metrics are means over the step's optimiser steps."""
        began = time.perf_counter()
        rate_factor = self.schedule.rate_factor(step)
        step_batch = self.algorithm.prepare_step(batch, step)
        applied: dict[str, list[float]] = defaultdict(list)
        pending: Counter[str] = Counter()
        for update in step_batch.updates:
            with lora_dropout(self.models, self.settings.seed, step):
                pending.update(self.accumulate(update))
            if update.steps_optimizer:
                norm = self._step_optimizer(update, pending["loss"], step, rate_factor)
                for name, value in {**pending, "grad_norm": norm}.items():
                    applied[f"{update.learner}/{name}" if update.learner else name].append(value)
                pending.clear()
        means = {name: fmean(values) for name, values in applied.items()}
        timing = {"learning_rate": self.learning_rate * rate_factor, "seconds": time.perf_counter() - began}
        return {"step": step, "loss": None, "grad_norm": None} | means | step_batch.metrics | timing

    def accumulate(self, update: Update[Any]) -> dict[str, float]:
        """Add the update's gradient, and return its mean loss and metrics."""
        return self._accumulator(update)

    def _step_optimizer(self, update: Update[Any], loss: float, step: int, rate_factor: float) -> float:
        """Returns the gradient's norm."""
        rate_factor = 1.0 if update.learner else rate_factor
        norm = math.hypot(*self.strategy.step(rate_factor)) if math.isfinite(loss) else math.nan
        if not math.isfinite(norm):
            owner = f" in `{update.learner}`" if update.learner else ""
            rate = "learning rate for it" if update.learner else "--learning-rate"
            raise TrainingError(
                f"step {step} gave a loss of {loss:g} and a gradient norm of {norm:g}{owner}, and "
                f"was not applied. Start anew, with --overwrite and a lower {rate} or --precision fp32."
            )
        (update.model if update.learner else self.algorithm.network).version += 1
        return norm

    def _evaluate(self) -> Metrics:
        """The line that is logged; empty if nothing is held out."""
        step = self.done
        with self._saving_if_reward_fails(awaits_evaluation=True):
            metrics = self.trainer.evaluate(self.algorithm, step)
        self._evaluated_step = step
        line = {"step": step, **metrics} if metrics else {}
        if line:
            self.folder.append("evaluations.jsonl", [line])
            _log_evaluation(metrics, step)
        if self.early_stopping:
            self.early_stopping.choose_metric(metrics)
            if step:
                self.early_stopping.observe(metrics, step)
        if self.best_step == step:
            self._saved_step = None  # a checkpoint from before this evaluation does not record it as the best
            self._save()
        self.refresh_report(step)
        return line

    @contextmanager
    def _saving_if_reward_fails(self, awaits_evaluation: bool = False) -> Iterator[None]:
        """A reward fails, or spends its budget, while responses are scored: the step has changed nothing yet."""
        try:
            yield
        except REWARD_ERRORS as error:
            if self.done:
                self._save(awaits_evaluation)
                error.args = (f"{error} The run is saved after step {self.done}.",)
            raise

    def _save(self, awaits_evaluation: bool = False) -> None:
        """Save this step, unless that is done. Older checkpoints go only once the new one is complete."""
        step = self.done
        keep = self.settings.keep_checkpoints
        if self._saved_step != step:
            state = {"step": step, "logs": self.folder.log_sizes(), "method": self.algorithm.state_dict()}
            state["awaits_evaluation"] = awaits_evaluation
            if self.early_stopping:
                state["early_stopping"] = asdict(self.early_stopping)
            write_model = None
            if keep:
                outcome = self.trainer.checkpoint_outcome(self.algorithm, step, self._evaluated_step == step)
                write_model = partial(self._write_model, outcome)
            checkpoints.save(self.folder.path / "checkpoints", self.models, self.strategy, state, write_model)
            self._saved_step = step
        if self.distributed.is_main:
            run_files.prune_checkpoints(self.folder.path, keep, self.best_step)
        self.distributed.wait()

    def _write_model(self, outcome: Outcome, folder: Path | None) -> None:
        self.trainer.setup.write_for_checkpoint(self.algorithm.network, folder)
        if folder:
            if outcome.heads:
                save_heads(outcome.heads, folder)
            write_manifest(folder, outcome.manifest)

    def _restore(self, checkpoint: Path) -> dict[str, Any]:
        state = checkpoints.restore(checkpoint, self.models, self.strategy)
        self.algorithm.network.version += 1
        return state


def _log_evaluation(metrics: Metrics, step: int) -> None:
    """A line for all held-out data, and one for each of its sets."""
    pooled = {key: value for key, value in metrics.items() if not key.startswith("sets/")}
    log.info(f"held-out at step {step}: {_brief(pooled)}")
    for name in evaluation_sets(metrics):
        log.info(f"  {name}: {_brief(of_set(metrics, name))}")


def _brief(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float))
