"""What every second learner has: an objective, data, a schedule and a checkpoint of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic

import numpy as np

from rewardkit.alignment.minibatches import SampleSize, minibatches
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest
from rewardkit.engine.artifacts.run_files import LEARNER_LOG
from rewardkit.engine.models.networks import Network
from rewardkit.engine.training.algorithm import Loss, Metrics, TrainingSample, Update
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup
from rewardkit.generation.generator import Generator
from rewardkit.judges.counting import CallCount
from rewardkit.preference.rows import Row
from rewardkit.reports.summaries import SummaryRows
from rewardkit.rollouts.sampling.sampler import RngStream, Sampler
from rewardkit.rollouts.trajectory import Group


class Learner(ABC, Generic[TrainingSample]):
    """Write `training_samples` and `compute_loss`. Every process makes every call, with its own groups.

    The constructor loads no weights, as a dry run ends after it.
    """

    #: The model that the learner trains.
    network: Network
    #: Whether the run's reward changes as this learns.
    moves_reward = False
    #: False for a model that only follows the policy. It is checkpointed, but not saved at the end.
    has_loss = True

    def __init__(self, name: str, setup: Setup, settings: Any, reward: RewardBuilder) -> None:
        self.name = name
        self.setup = setup
        self.settings = settings
        self.distributed = setup.distributed
        #: The step in progress.
        self.step = 0
        #: The training samples of all steps and processes so far.
        self.trained_on = 0
        #: Figures for this step's line of metrics.jsonl, logged as `name/key`. Every process must set the same.
        self.metrics: Metrics = {}

    @abstractmethod
    def footprints(self) -> list[ModelFootprint]:
        """Its models, for the run's memory plan."""

    def check_run(self, schedule: Schedule, calls: CallCount, visits: Iterable[tuple[Row, int]]) -> None:
        """Check the run's length, and count calls to judges. `visits` has each row that is left, and how often."""

    def build_reward(self, build: Callable[[], Reward]) -> Reward:
        """The run's reward. `build` makes the one that the settings name. The policy is not loaded yet."""
        return build()

    @abstractmethod
    def load(self, policy_sampler: Sampler) -> None:
        """Set `network`."""

    def policy_generator(self, generator: Generator) -> Generator:
        """What samples the policy's responses. `generator` is the one that the settings name."""
        return generator

    @property
    def learning_rate(self) -> float:
        """By default, what the policy would get if it had this many weights."""
        return self.settings.learning_rate_for(self.network.weight_count)

    def is_due(self, step: int) -> bool:
        """Whether it learns in this step. The first is 1."""
        return True

    def trains_alone(self, step: int) -> bool:
        """Whether the policy waits in this step."""
        return False

    def minibatch_count(self, samples: int) -> int:
        """The optimiser steps that it takes on a step's training samples."""
        return 1

    def observe(self, groups: list[Group]) -> None:
        """Ask any judge or verifier here. If that fails, the step is taken again, so change no lasting state yet.

        Trajectories have their `score`, whose value may be None, and no `reward`.
        """

    @abstractmethod
    def training_samples(self, groups: list[Group]) -> Sequence[TrainingSample]:
        """What to learn from this process's groups. Each has an `example`: the tokens that its loss reads."""

    @abstractmethod
    def compute_loss(self, samples: Sequence[TrainingSample]) -> Loss:
        """The summed loss of one micro-batch."""

    def count(self, sample: TrainingSample) -> float:
        """What a sample adds to the loss's denominator."""
        return 1

    def begin_step(self, step: int) -> None:
        """Sets the step number and clears the metrics, at the start of each step."""
        self.step = step
        self.metrics = {}

    def stream(self, use: str) -> tuple[int, ...]:
        """For a seed. It is the same on every process and after a resume, and differs for each step and `use`."""
        return (RngStream.LEARNERS, self.step, digest([self.name, use]))

    def random(self, use: str) -> np.random.Generator:
        """A random generator for the RNG stream named `use`, seeded from the run's seed."""
        return np.random.default_rng([self.settings.seed, *self.stream(use)])

    def log(self, lines: Iterable[dict[str, Any]]) -> None:
        """Add this process's lines to learners.jsonl. Not in `observe`, which may be repeated."""
        heading = {"step": self.step, "learner": self.name}
        self.setup.folder.append(LEARNER_LOG, [heading | line for line in self.distributed.concatenate(lines)])

    def updates(self, groups: list[Group]) -> Iterator[Update[Any]]:
        """The training samples are made at once, and the updates as the loop takes them."""
        samples = self.training_samples(groups) if self.is_due(self.step) else []
        sizes = self.distributed.concatenate(
            SampleSize(sample.example.tokens, self.count(sample)) for sample in samples
        )
        self.trained_on += len(sizes)
        count = max(1, self.minibatch_count(len(sizes)))
        parts = minibatches(self.distributed, samples, sizes, count, self.random("minibatches"))
        return (Update(self.network, self.compute_loss, *part, learner=self.name) for part in parts)

    def state_dict(self) -> dict[str, Any]:
        """Plain data that a checkpoint must keep, besides the weights. The main process's is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the finished model."""

    def summary(self) -> dict[str, Any]:
        """Its entry in summary.json, under `learners`."""
        return {}

    def findings(self) -> SummaryRows:
        """Rows for the run's closing table and its report."""
        return []
