"""Calling a user's callbacks on the main process, while the others stand by to gather the model for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
        with _keeping_modes(self.network) if self._has_objects else nullcontext():
            for callback in self.callbacks:
                _call(callback, metrics, evaluation, state)
        is_calling = False
        if self._has_objects:
            # The other processes join a gather for each True that `fetch_model` has sent, until the main one gets here.
            while self.distributed.broadcast(False):
                self._gathered()
            self.has_stopped |= self.distributed.broadcast(state.is_stopping)

    def _gathered(self) -> Any:
        weights = {name: weight.cpu() for name, weight in sampling_weights(self.network) if self.distributed.is_main}
        return stock_copy(self.network, weights) if self.distributed.is_main else None


def _call(callback: Any, metrics: Metrics | None, evaluation: Metrics | None, state: TrainingState) -> None:
    if isinstance(callback, Callback):
        if metrics:
            callback.on_step(dict(metrics), state)
        if evaluation:
            callback.on_evaluation(dict(evaluation), state)
    elif metrics:
        callback(metrics)


@contextmanager
def _keeping_modes(network: Network) -> Iterator[None]:
    """Undo any `model.train()`. It turns dropout on, and transformers then replaces the `forward` of some layers."""
    before = {module: (module.training, vars(module).get("forward")) for module in network.modules()}
    yield
    for module, (is_training, forward) in before.items():
        module.training = is_training
        vars(module).pop("forward", None)
        if forward:
            module.forward = forward
