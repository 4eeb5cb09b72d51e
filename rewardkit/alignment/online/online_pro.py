"""Preference Ranking Optimization (arXiv 2306.17492) on the policy's own responses."""

from collections.abc import Sequence

import torch

from rewardkit.alignment.losses import pro
from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.engine.training.algorithm import Loss
from rewardkit.rollouts.trajectory import Group


class OnlinePro(OnlineAlgorithm[Group]):
    """Write `training_samples`: each is a group whose trajectories are ranked, best first. The settings need `eta`."""

    learns_from_groups = True

    def compute_loss(self, samples: Sequence[Group]) -> Loss:
        logps = torch.stack([response.sum() for response in self.logprobs([group.example for group in samples])])
        losses = []
        for group, ranking in zip(samples, logps.split([len(group.trajectories) for group in samples]), strict=True):
            lengths = ranking.new_tensor([trajectory.length for trajectory in group.trajectories])
            margins = ranking.new_ones(len(ranking), len(ranking)).triu(1)
            losses.append(pro(ranking, lengths, margins, eta=self.settings.eta))
        return Loss(torch.stack(losses).sum())
