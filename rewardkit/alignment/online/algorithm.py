"""An online algorithm turns scored groups into training samples, and says what their loss is."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from rewardkit.alignment.advantages import drawn_by_rank
from rewardkit.alignment.learners.learner import Learner
from rewardkit.alignment.minibatches import SampleSize, minibatches
from rewardkit.alignment.plugins import BoundFunction
from rewardkit.alignment.policy import PolicyAlgorithm
from rewardkit.alignment.policy_losses import importance_weights
from rewardkit.core.storage.files import digest
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Metrics, StepBatch, TrainedModel, TrainingSample, Update
from rewardkit.rollouts.guidance import Guide
from rewardkit.rollouts.sampling.sampler import RngStream, Sampler
from rewardkit.rollouts.sharing import map_over_step
from rewardkit.rollouts.source import RolloutBatch, RolloutSource
from rewardkit.rollouts.trajectory import Group, Trajectory, under_loss_mask


class OnlineAlgorithm(PolicyAlgorithm[TrainingSample], Guide):
    """Write `training_samples` and `compute_loss`. Both can be called without a `source`, as a test does."""

    source: RolloutSource
    has_baseline = True
    #: Whether a training sample may hold a whole group, and not one response.
    learns_from_groups = False

    def __init__(self, sampler: Sampler, settings: Any, functions: Mapping[str, BoundFunction]) -> None:
        super().__init__(sampler.policy, sampler.distributed, settings, functions)
        self.sampler = sampler
        #: The step in progress.
        self.batch = RolloutBatch([], beta=settings.kl_penalty.beta)
        #: Further figures for this step's line of metrics.jsonl. Every process must set the same.
        self.metrics: Metrics = {}
        #: The other models that this run trains, by name.
        self.learners: dict[str, Any] = {}

    @abstractmethod
    def training_samples(self, groups: list[Group]) -> Sequence[TrainingSample]:
        """What to learn from this process's groups. Every process calls it, even with none."""

    def has_gradient(self, sample: TrainingSample) -> bool:
        """Whether the reward pushes the policy at all. A run warns if it never does."""
        return True

    def is_idle(self, sample: TrainingSample) -> bool:
        """Whether its loss, metrics and gradient are sure to be zero. It then counts, but is not computed."""
        return False

    def prepare_step(self, batch: list[EncodedRow], step: int) -> StepBatch:
        """All training samples are made before any model is updated. The policy then learns first."""
        learners: list[Learner[Any]] = list(self.learners.values())
        self.metrics = {}
        self.batch = RolloutBatch([], step, self.source.kl.beta)
        for learner in learners:
            learner.begin_step(step)
        self.batch, metrics = self.source.collect(batch, step, [learner.observe for learner in learners])
        is_waiting = any(learner.trains_alone(step) for learner in learners)
        if is_waiting or self.is_warming_up:
            self.source.kl.beta = self.batch.beta  # a KL of 0 is then no reason to lower it
        samples = [] if is_waiting else self.training_samples(self.without_truncated(self.batch.groups))
        sizes = self.distributed.concatenate(
            SampleSize(sample.example.tokens, self.count(sample), self.is_idle(sample), self.has_gradient(sample))
            for sample in samples
        )
        self.source.counts.teaching_units += sum(size.has_gradient for size in sizes)
        groups = [group for group in self.batch.groups if not group.task]
        updates = [self._updates(samples, sizes), *(learner.updates(groups) for learner in learners)]
        metrics |= {"units": len(sizes)} | self.metrics
        for learner in learners:
            metrics |= {f"{learner.name}/{key}": value for key, value in learner.metrics.items()}
        return StepBatch(chain(*updates), metrics)

    def trained_models(self, learning_rate: float) -> dict[str, TrainedModel]:
        models = super().trained_models(learning_rate)
        for name, learner in self.learners.items():
            models[name] = TrainedModel(learner.network, learner.learning_rate)
        return models

    @property
    def is_warming_up(self) -> bool:
        """Whether only a critic learns in this step."""
        return False

    def without_truncated(self, groups: list[Group]) -> list[Group]:
        """Less the truncated responses, if those are left out of the loss."""
        rules = self.settings.reward_rules
        if not (rules and rules.masks_truncated):
            return groups
        finished = (group.where(lambda trajectory: trajectory.finished) for group in groups)
        return [group for group in finished if group.trajectories]

    def _updates(self, samples: Sequence[TrainingSample], sizes: list[SampleSize]) -> Iterator[Update[Any]]:
        random = self.random(RngStream.MINIBATCHES)
        count = self.settings.minibatch_count(len(sizes))
        for _ in range(self.settings.update_epochs):
            for local_samples, denominator in minibatches(self.distributed, samples, sizes, count, random):
                yield from self.updates_on(local_samples, denominator)

    def updates_on(self, samples: list[TrainingSample], count: float) -> Iterator[Update[Any]]:
        """One optimiser step, on this process's part of a minibatch."""
        yield Update(self.network, self.compute_loss, samples, count)

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each response, the log-prob of each token that the policy wrote."""
        return under_loss_mask(self.network(examples, self.settings.temperature), examples)

    def old_logprobs(self, logprobs: Tensor, stored: Tensor) -> Tensor:
        """With one update in a step, the weights that sampled are still in place."""
        return logprobs.detach() if self.settings.updates_once else stored.to(logprobs.device)

    def importance_weights(self, trajectory: Trajectory, as_whole: bool = False) -> Tensor:
        """For each token, or for the whole response: they correct for a sampler that is not quite the old policy."""
        both = (trajectory.old_logprobs, trajectory.sampler_logprobs)
        old, sampled = (logprobs.sum() if as_whole else logprobs for logprobs in both)
        return importance_weights(
            old, sampled, cap=self.settings.max_importance_weight, masks=self.settings.staleness > 0
        )

    def stream(self, use: str) -> tuple[int, ...]:
        """For a seed. It is the same on every process and after a resume, and differs for each step and `use`."""
        return (RngStream.ALGORITHM, self.batch.step, digest(use))

    def random(self, use: str | RngStream) -> np.random.Generator:
        """A random generator for the RNG stream `use` at this step, seeded from the run's seed."""
        stream = self.stream(use) if isinstance(use, str) else (use, self.batch.step)
        return np.random.default_rng([self.settings.seed, *stream])

    def picks_by_rank(self, groups: Sequence[Group], rank_filter: str) -> list[int]:
        """The index of one trajectory in each group."""
        random = self.random(RngStream.FILTER)
        rewards = [group.rewards for group in groups]
        return map_over_step(self.distributed, lambda every: drawn_by_rank(every, rank_filter, random), rewards)

    @property
    def steps(self) -> int:
        """How many the whole run takes."""
        return self.source.supply.schedule.steps

    @property
    def progress(self) -> float:
        """The fraction of the run's steps that were taken before this one."""
        return (self.batch.step - 1) / self.steps

    @property
    def has_stopped(self) -> bool:
        return self.source.monitor.stopped is not None

    def evaluate(self, step: int) -> Metrics:
        return self.source.evaluate(step)

    def state_dict(self) -> dict[str, Any]:
        learners = {
            name: learner.state_dict() | {"trained_on": learner.trained_on} for name, learner in self.learners.items()
        }
        return super().state_dict() | self.source.state_dict() | ({"learners": learners} if learners else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.source.load_state_dict(state)
        for name, learner in self.learners.items():
            learner.load_state_dict(state["learners"][name])
            learner.trained_on = state["learners"][name].get("trained_on", 0)
