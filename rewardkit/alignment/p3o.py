"""P3O: every two responses to a prompt are a pair."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch

from rewardkit.alignment.online import OnlineMethod
from rewardkit.alignment.online_objectives import SampledPairs, importance, p3o_joint, p3o_separate
from rewardkit.alignment.rollouts import Group, rollouts_of
from rewardkit.alignment.settings import P3oSettings
from rewardkit.core.joining import regroup
from rewardkit.engine.models.networks import by_response
from rewardkit.engine.training.algorithm import Loss


class P3o(OnlineMethod[Group]):
    settings: P3oSettings
    learns_from_groups = True

    @classmethod
    def compares_within_groups(cls, settings: P3oSettings) -> bool:
        return True

    def units(self, groups: list[Group]) -> list[Group]:
        return [group for group in groups if len(group.rollouts) > 1]

    def count(self, unit: Group) -> float:
        return math.comb(len(unit.rollouts), 2)

    def forward(self, units: Sequence[Group]) -> Loss:
        settings = self.settings
        examples = [group.example for group in units]
        rollouts = rollouts_of(units)
        logprobs = torch.stack(
            [response.sum() for response in by_response(self.network(examples, settings.temperature), examples)]
        )
        members = regroup(range(len(rollouts)), [group.rollouts for group in units])
        places = torch.tensor([pair for group in members for pair in combinations(group, 2)], device=logprobs.device)
        known = logprobs.new_tensor([[float(r.old.sum()), float(r.reference.sum()), r.reward] for r in rollouts])
        old, reference, rewards = known[places].unbind(-1)
        pairs = SampledPairs(logprobs[places], self.old(logprobs[places], old), reference, rewards)
        if settings.clipping == "joint":
            losses, clipped = p3o_joint(pairs, beta=self.beta, clip=settings.clip, ratio_limit=settings.ratio_limit)
        else:
            losses, clipped = p3o_separate(pairs, beta=self.beta, clip=settings.clip)
        weights = torch.stack(
            [r.weight * importance(r.old.sum(), r.sampled.sum(), cap=settings.importance_cap) for r in rollouts]
        )
        return Loss((losses * weights.to(losses.device)[places].prod(1)).sum(), {"clipped": clipped.sum().item()})
