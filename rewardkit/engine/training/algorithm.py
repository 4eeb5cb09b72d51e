"""What a training algorithm gives the loop: for each step, some updates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.tokens.packing import HasExample, balanced_partition

Metrics = dict[str, Any]
#: Whatever has a loss of its own: a response, a pair or a group.
TrainingSample = TypeVar("TrainingSample", bound=HasExample)


@dataclass
class Loss:
    """Sums over a micro-batch. The loop divides them by the update's `count`."""

    total: Tensor
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Update(Generic[TrainingSample]):
    """The gradient of sum(objective(samples)) / count, added up over all processes."""

    #: It decides how samples are cut into micro-batches.
    model: Network
    objective: Callable[[Sequence[TrainingSample]], Loss]
    #: This process's own.
    samples: Sequence[TrainingSample]
    #: Over all processes.
    count: float
    #: If not, the gradient waits for the next update's optimiser step.
    steps_optimizer: bool = True
    #: False if the objective only reads `model`, and trains another.
    trains_model: bool = True
    #: The name of a second learner, whose metrics are logged under it. Its learning rate is constant.
    learner: str | None = None


@dataclass(frozen=True)
class StepBatch:
    """One step's work. `updates` may be a generator, so that an update can use what the last one's passes found."""

    updates: Iterable[Update[Any]]
    metrics: Metrics = field(default_factory=dict)


class TrainedModel(NamedTuple):
    module: ShardedModule
    learning_rate: float


class Algorithm(ABC, Generic[TrainingSample]):
    """`network` is the model that the run is for, and saves."""

    #: Whether to evaluate before the first step too.
    has_baseline = False
    #: Whether an objective gives its model the samples' own examples, and reaches no other trained weights from a
    #: sample with several responses. Such a sample can then be split over passes.
    reads_examples = True

    def __init__(self, network: Network, distributed: DistributedContext) -> None:
        self.network = network
        self.distributed = distributed
        #: Further fields for the `rewardkit.json` of an online run's policy. Change it in place.
        self.manifest: dict[str, Any] = {}

    @abstractmethod
    def compute_loss(self, samples: Sequence[TrainingSample]) -> Loss:
        """The summed loss of one micro-batch."""

    def count(self, sample: TrainingSample) -> float:
        """What a sample adds to the loss's denominator."""
        return 1

    def prepare_step(self, batch: list[Any], step: int) -> StepBatch:
        """Sampling, and any pass over the whole step that needs no gradient. Every process gets the same `batch`."""
        return StepBatch([self.update_on(batch)])

    def update_on(self, samples: Sequence[TrainingSample]) -> Update[TrainingSample]:
        """For samples that every process holds: each takes about an equal part of their tokens."""
        parts = balanced_partition([sample.example.tokens for sample in samples], self.distributed.size)
        local_samples = [samples[index] for index in parts[self.distributed.rank]]
        return Update(self.network, self.compute_loss, local_samples, sum(map(self.count, samples)))

    def trained_models(self, learning_rate: float) -> dict[str, TrainedModel]:
        """By the names that checkpoints give them. Each model's gradient is clipped on its own."""
        return {"network": TrainedModel(self.network, learning_rate)}

    def evaluate(self, step: int) -> Metrics:
        """Figures on held-out data; empty if there is none."""
        return {}

    @property
    def has_stopped(self) -> bool:
        """Whether the run should end here, as a finished one."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """Plain data that a checkpoint must keep, besides weights. The main process's is the one that is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
