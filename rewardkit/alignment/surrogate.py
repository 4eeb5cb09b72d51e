"""What the policy gradients without a critic share: a clipped loss on each token's advantage."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rewardkit.alignment.online import OnlineMethod
from rewardkit.alignment.online_objectives import importance, k3, ratio, surrogate
from rewardkit.alignment.rollouts import Group, Rollout
from rewardkit.engine.models.networks import by_response
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss


@dataclass(frozen=True)
class Advantaged:
    """One response. Tensors have an entry for each token."""

    example: Example
    old: Tensor
    reference: Tensor
    advantages: Tensor


@dataclass(frozen=True)
class Form:
    """The parts of the loss. With these defaults it is REINFORCE, clipped as in PPO."""

    averaging: str = "sum"
    level: str = "token"
    clip_high: float | None = None
    kl_term: str | None = None


class Surrogate(OnlineMethod[Advantaged]):
    form = Form()

    def unit(self, group: Group, rollout: Rollout, advantages: Tensor | float) -> Advantaged:
        old, sampled = (it.sum() if self.form.level == "whole" else it for it in (rollout.old, rollout.sampled))
        weights = rollout.weight * importance(old, sampled, cap=self.settings.importance_cap)
        example = Example(group.prompt.example.prompt, [rollout.ids])
        return Advantaged(example, rollout.old, rollout.reference, (weights * advantages).expand_as(rollout.old))

    def teaches(self, unit: Advantaged) -> bool:
        return bool(unit.advantages.any())

    def is_idle(self, unit: Advantaged) -> bool:
        return not self._has_kl_term and not self.teaches(unit)

    @property
    def _has_kl_term(self) -> bool:
        return bool(self.beta) and self.form.kl_term in ("k3", "weighted-k3")

    def count(self, unit: Advantaged) -> float:
        return {"tokens": len(unit.old), "fixed": self.settings.max_new_tokens}.get(self.form.averaging, 1)

    def forward(self, units: Sequence[Advantaged]) -> Loss:
        form = self.form
        clip = self.settings.clip
        examples = [unit.example for unit in units]
        responses = by_response(self.network(examples, self.settings.temperature), examples)
        totals = []
        shares = []
        # One copy to the device for the whole micro-batch.
        known = torch.cat([torch.stack([unit.old, unit.reference, unit.advantages], 1) for unit in units])
        for unit, logprobs, own in zip(
            units, responses, by_response(known.to(self.network.device), examples), strict=True
        ):
            stored, reference, advantages = own.T
            old = self.old(logprobs, stored)
            losses, clipped = surrogate(
                logprobs, old, advantages, level=form.level, clip=clip, clip_high=form.clip_high
            )
            if self._has_kl_term:
                # Times the ratio, its gradient is that of the KL from the reference. Plain k3's is of the reverse.
                weights = ratio(logprobs - old) if form.kl_term == "weighted-k3" else 1.0
                losses = losses + self.beta * weights * k3(logprobs, reference)
            totals.append(losses.mean() if form.averaging == "sequence" else losses.sum())
            shares.append(clipped.float().mean() * self.count(unit))
        return Loss(torch.stack(totals).sum(), {"clipped": torch.stack(shares).sum().item()})
