"""Calling a user's callbacks on the main process, while the others stand by to gather the model for it."""

from collections.abc import Sequence
from typing import Any

from rewardkit.engine.callbacks import Callback, TrainingState
from rewardkit.engine.models.export import sampling_weights, stock_copy
from rewardkit.engine.models.networks import Network
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.engine.training.setup import Setup


class Callbacks:
    def __init__(self, setup: Setup, network: Network, steps: int) -> None:
        self.setup = setup
        self.distributed = setup.distributed
        self.network = network
        self.steps = steps
        #: A script may give callbacks to the main process alone.
        self.callbacks: Sequence[Any] = setup.settings.callbacks if self.distributed.is_main else ()
        self._has_objects = self.distributed.broadcast(any(isinstance(each, Callback) for each in self.callbacks))
        #: The same on every process.
        self.has_stopped = False

    def __call__(self, step: int, metrics: Metrics | None, evaluation: Metrics | None) -> None:
        """Every process calls it, with whichever of the two this step has just logged."""
        is_calling = True

        def fetch_model() -> Any:
            if not self.network.is_sharded:
                return self.network.model
            if not is_calling:
                raise RuntimeError("a sharded model can be gathered only while the callback is being called")
            self.distributed.broadcast(True)
            return self._gathered()

        state = TrainingState(step, self.steps, self.setup.folder.path, self.setup.source.tokenizer, fetch_model)
        modes = {module: module.training for module in self.network.modules()} if self._has_objects else {}
        for callback in self.callbacks if metrics else ():
            if isinstance(callback, Callback):
                callback.on_step(dict(metrics or {}), state)
            else:
                callback(metrics)
        for callback in self.callbacks if evaluation else ():
            if isinstance(callback, Callback):
                callback.on_evaluation(dict(evaluation or {}), state)
        is_calling = False
        if self._has_objects:
            # Each request of `fetch_model` is one turn here. The main process's own False ends them.
            while self.distributed.broadcast(False):
                self._gathered()
            self.has_stopped |= self.distributed.broadcast(state.is_stopping)
        # A callback's `model.train()` would turn dropout on for the rest of the run.
        for module, is_training in modes.items():
            module.training = is_training

    def _gathered(self) -> Any:
        weights = {name: weight.cpu() for name, weight in sampling_weights(self.network) if self.distributed.is_main}
        return stock_copy(self.network, weights) if self.distributed.is_main else None
