"""P3O (arXiv 2310.00212): every two responses to a prompt are a pair."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.settings.ppo import P3oSettings
from rewardkit.alignment.policy_losses import SampledPairs, p3o_joint, p3o_separate
from rewardkit.core.joining import regroup
from rewardkit.engine.training.algorithm import Loss
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of


class P3o(OnlineAlgorithm[Group]):
    settings: P3oSettings
    learns_from_groups = True

    def training_samples(self, groups: list[Group]) -> list[Group]:
        return [group for group in groups if len(group.trajectories) > 1]

    def count(self, sample: Group) -> float:
        return math.comb(len(sample.trajectories), 2)

    def compute_loss(self, samples: Sequence[Group]) -> Loss:
        settings = self.settings
        trajectories = trajectories_of(samples)
        logprobs = torch.stack([response.sum() for response in self.logprobs([group.example for group in samples])])
        members = regroup(range(len(trajectories)), [group.trajectories for group in samples])
        indices = torch.tensor([pair for group in members for pair in combinations(group, 2)], device=logprobs.device)
        stored = [
            [float(trajectory.old_logprobs.sum()), float(trajectory.ref_logprobs.sum()), trajectory.reward]
            for trajectory in trajectories
        ]
        old, reference, rewards = logprobs.new_tensor(stored)[indices].unbind(-1)
        pairs = SampledPairs(logprobs[indices], self.old_logprobs(logprobs[indices], old), reference, rewards)
        beta = self.batch.beta
        if settings.clipping == "joint":
            losses, is_clipped = p3o_joint(pairs, beta=beta, clip=settings.clip, ratio_limit=settings.ratio_limit)
        else:
            losses, is_clipped = p3o_separate(pairs, beta=beta, clip=settings.clip)
        weights = torch.stack(list(map(self._weight, trajectories))).to(losses.device)
        return Loss((losses * weights[indices].prod(1)).sum(), {"clipped": is_clipped.sum().item()})

    def _weight(self, trajectory: Trajectory) -> Tensor:
        return trajectory.weight * self.importance_weights(trajectory, as_whole=True)
