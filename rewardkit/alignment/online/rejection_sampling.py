"""Online algorithms that take an SFT loss on one response of each group."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.online_dpo import reward_of
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss
from rewardkit.rollouts.trajectory import Group, Trajectory


@dataclass(frozen=True)
class SftSample:
    example: Example
    length: int
    weight: float

    @classmethod
    def of(cls, trajectory: Trajectory, weight: float = 1.0) -> "SftSample":
        return cls(trajectory.example, trajectory.length, weight * trajectory.weight)


class WeightedSft(OnlineAlgorithm[SftSample]):
    def compute_loss(self, samples: Sequence[SftSample]) -> Loss:
        responses = zip(samples, self.logprobs([sample.example for sample in samples]), strict=True)
        return Loss(-torch.stack([sample.weight * logprobs.sum() for sample, logprobs in responses]).sum())


class RejectionSampling(WeightedSft):
    """RAFT (arXiv 2304.06767). A zero-variance group teaches nothing, unless a verifier has passed all of it."""

    def training_samples(self, groups: list[Group]) -> list[SftSample]:
        bounds = self.batch.reward_bounds
        useful = (group for group in groups if group.has_variance or (bounds and group.rewards[0] > fmean(bounds)))
        candidates = (group.where(lambda trajectory: not trajectory.is_penalised).trajectories for group in useful)
        return [SftSample.of(max(trajectories, key=reward_of)) for trajectories in candidates if trajectories]

    def count(self, sample: SftSample) -> float:
        return sample.length
