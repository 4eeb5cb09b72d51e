"""What a training method tells the loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.tokens.packing import HasExample

Metrics = dict[str, Any]
Unit = TypeVar("Unit", bound=HasExample)


@dataclass
class Loss:
    """Sums over a micro-batch. The loop divides them by the count of the whole update, over all processes."""

    total: Tensor
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass
class StepBatch(Generic[Unit]):
    """One step's work, the same on every process: the units of each optimiser update."""

    updates: list[list[Unit]]
    metrics: Metrics = field(default_factory=dict)


class Algorithm(nn.Module, ABC, Generic[Unit]):
    """A unit is what has a loss of its own: a response, a pair or a group. Trained models are sub-modules."""

    #: The model that the run is for. It decides how units are cut into micro-batches.
    network: Network
    #: Whether to evaluate before the first step too.
    has_baseline = False
    #: Whether `forward` gives `network` the units' own examples, and reaches no other trained weights from a unit with
    #: several responses. Such a unit can then be split over passes.
    reads_examples = True

    @property
    def has_stopped(self) -> bool:
        """Whether the run should end here, as a finished one."""
        return False

    @abstractmethod
    def forward(self, units: Sequence[Unit]) -> Loss:
        """The summed loss of one micro-batch."""

    def count(self, unit: Unit) -> float:
        """What a unit adds to the loss's denominator."""
        return 1

    def is_idle(self, unit: Unit) -> bool:
        """Whether its loss, metrics and gradient are sure to be zero. It then counts, but is not computed."""
        return False

    def prepare_step(self, batch: list[Any], step: int) -> StepBatch[Unit]:
        """Sampling, and any pass over the whole step that needs no gradient."""
        return StepBatch([batch])

    def stages(self, units: list[Unit]) -> Iterator[list[Unit]]:
        """An update's units, in turns that train different models. A turn may use what the last one's passes found."""
        yield units

    def trains_network(self, units: Sequence[Unit]) -> bool:
        """Whether these give `network` a gradient."""
        return True

    def weight_groups(self, learning_rate: float) -> list[tuple[ShardedModule, float]]:
        """Each trained model and its learning rate. Their gradients are clipped apart."""
        return [(self.network, learning_rate)]

    def evaluate(self, step: int) -> Metrics:
        """Figures on held-out data; empty if there is none."""
        return {}

    def memory(self) -> dict[str, Any]:
        """Plain data that a checkpoint must keep, besides weights."""
        return {}

    def recall(self, memory: dict[str, Any]) -> None:
        """Take back what `memory` gave."""
