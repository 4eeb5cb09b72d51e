"""Online methods that imitate one response of each group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rewardkit.alignment.online import OnlineMethod
from rewardkit.alignment.online_pairs import reward_of
from rewardkit.alignment.rollouts import Group, Rollout
from rewardkit.core.reward import passes
from rewardkit.engine.models.networks import by_response
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss


@dataclass(frozen=True)
class Imitated:
    example: Example
    weight: float

    @classmethod
    def of(cls, group: Group, rollout: Rollout, weight: float = 1.0) -> "Imitated":
        return cls(Example(group.prompt.example.prompt, [rollout.ids]), weight * rollout.weight)


class BestResponses(OnlineMethod[Imitated]):
    def forward(self, units: Sequence[Imitated]) -> Loss:
        examples = [unit.example for unit in units]
        responses = by_response(self.network(examples, self.settings.temperature), examples)
        return Loss(-torch.stack([it.weight * own.sum() for it, own in zip(units, responses, strict=True)]).sum())


class RejectionSampling(BestResponses):
    """RAFT (arXiv 2304.06767). A group of equal rewards teaches nothing, unless a verifier has passed them all."""

    def count(self, unit: Imitated) -> float:
        return len(unit.example.responses[0])

    def units(self, groups: list[Group]) -> list[Imitated]:
        kept = (it for it in groups if it.is_contest or (self.reward.bounds and passes(self.reward, it.rewards[0])))
        candidates = [(group, [rollout for rollout in group.rollouts if not rollout.is_penalised]) for group in kept]
        return [Imitated.of(group, max(rollouts, key=reward_of)) for group, rollouts in candidates if rollouts]
