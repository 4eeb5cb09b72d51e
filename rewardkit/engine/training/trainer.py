"""The life of a run outside the loop: check the data, load the models, and sum up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from rewardkit.core.console import muted
from rewardkit.engine.evaluation_sets import of_set
from rewardkit.engine.training.algorithm import Algorithm, Metrics
from rewardkit.engine.training.memory.requirements import MemoryRequirements
from rewardkit.engine.training.setup import Setup
from rewardkit.reports.summaries import SummaryRows

A = TypeVar("A", bound=Algorithm[Any])


@dataclass
class Outcome:
    manifest: dict[str, Any]  # the fields of `rewardkit.json`
    summary: dict[str, Any] = field(default_factory=dict)
    facts: SummaryRows = field(default_factory=list)  # printed, and shown in the report and the model card
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # for the report, by heading
    heads: dict[str, Tensor] = field(default_factory=dict)  # full tensors that the stock model has no place for


class Trainer(ABC, Generic[A]):
    """Its constructor tokenises and checks the data, and sets `requirements`. A dry run ends there.

    A trainer holds no weights. They belong to the algorithm, so that they are freed with it.
    """

    requirements: MemoryRequirements

    def __init__(self, setup: Setup, settings: Any) -> None:
        self.setup = setup
        self.settings = settings

    def planned_calls(self) -> dict[str, Any]:
        """The calls that the run would make to judges, for the summary of a dry run."""
        return {}

    @abstractmethod
    def load(self) -> A:
        """Load the models, and return the algorithm that trains them."""

    def before_first_step(self, algorithm: A) -> None:
        """Passes through the untrained models. A resumed run makes them too, before it restores its weights."""

    def evaluate(self, algorithm: A, step: int) -> Metrics:
        """The figures of all held-out data, and of each of its sets."""
        by_set: Metrics = {}
        pooled = self.setup.pooled_sets
        if pooled is not None:
            for name in pooled.ranges:
                # An algorithm may cache its held-out outputs for as long as the version stays the same.
                algorithm.network.version += 1
                with pooled.only(name):
                    by_set |= of_set(name, algorithm.evaluate(step))
            algorithm.network.version += 1
        # Last, as an algorithm keeps what it found for `finish`.
        return algorithm.evaluate(step) | by_set

    def checkpoint_outcome(self, algorithm: A, step: int, is_evaluated: bool) -> Outcome:
        """The `manifest` and `heads` of the model as it is now, for a checkpoint that is kept."""
        with muted():
            if not is_evaluated:
                algorithm.evaluate(step)
            return self.finish(algorithm)

    def after_going_back(self, algorithm: A, step: int, state: dict[str, Any]) -> None:
        """The weights are again those of `step`, when the algorithm had `state`. `finish` must describe these."""
        algorithm.evaluate(step)

    @abstractmethod
    def finish(self, algorithm: A) -> Outcome:
        """Called on every process, after the last step. It must not change the algorithm: see `checkpoint_outcome`."""
