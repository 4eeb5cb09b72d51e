"""GRPO (arXiv 2402.03300) and its relatives: Dr. GRPO, DAPO, GSPO, Lite PPO and RLOO.

    advantage = (reward - mean(the group's rewards)) / std(the group's rewards)
    loss      = max(-advantage * ratio, -advantage * clamp(ratio)) + beta * KL,  for each token

`training_samples` finds the advantages, once for each step. `compute_loss` is called on each micro-batch.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment import step_advantages
from rewardkit.alignment.online.policy_gradient import PolicyGradient, PolicySample
from rewardkit.alignment.online.settings.grpo import GroupSettings
from rewardkit.alignment.policy_losses import expected_logprob
from rewardkit.alignment.step_advantages import Steps
from rewardkit.core.errors import InputError
from rewardkit.core.joining import regroup
from rewardkit.engine.training.algorithm import Loss
from rewardkit.rollouts.records import k3
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of, with_fields

#: Entropies this many floats apart are a tie. A group's first tokens share one, which processes may round differently.
ROUNDING_STEPS = 8


class Grpo(PolicyGradient):
    """Group relative policy optimisation (GRPO), whose advantages compare the responses to one prompt."""

    settings: GroupSettings

    def training_samples(self, groups: list[Group]) -> list[PolicySample]:
        settings = self.settings
        advantages = self.advantages(groups)
        if settings.drop_equal_groups:
            has_steps = settings.variant.step_rewards != "off"
            kept = [
                n
                for n, group in enumerate(groups)
                if (torch.cat(advantages[n]).any() if has_steps else group.has_variance)
            ]
            groups = [groups[n] for n in kept]
            advantages = [advantages[n] for n in kept]
        masks = self._entropy_masks(groups)
        picks = self.picks_by_rank(groups, settings.rank_filter) if settings.rank_filter else None
        samples = []
        for n, group in enumerate(groups):
            sampled = [trajectory.sampler_logprobs for trajectory in group.trajectories]
            group_logprob = expected_logprob(sampled) if settings.has_own_denominator else 0.0
            for index, trajectory in enumerate(group.trajectories):
                # As in DAPO and TRL, a response that is left out here has still counted in its group's mean.
                if (picks and picks[n] != index) or (settings.mask_truncated and not trajectory.finished):
                    continue
                advantage = advantages[n][index]
                weights = torch.where(advantage > 0, settings.positive_weight, settings.negative_weight)
                as_whole = settings.variant.ratio == "whole"
                sample = self.policy_sample(trajectory, advantage * weights * masks[n][index], as_whole)
                samples.append(replace(sample, group_logprob=group_logprob))
        return samples

    def advantages(self, groups: list[Group]) -> list[list[Tensor]]:
        """For each trajectory of each group, an advantage for each token."""
        groups = with_fields(groups, reward=map(self._net_reward, trajectories_of(groups)))
        batch_rewards = self.distributed.concatenate(reward for group in groups for reward in group.rewards)
        pass_mark = fmean(self.batch.reward_bounds or (0, 1))
        with self.distributed.failing_together():
            return [
                self._of_group(replace(group, batch_rewards=batch_rewards, pass_mark=pass_mark)) for group in groups
            ]

    def _net_reward(self, trajectory: Trajectory) -> float:
        """The reward, with any part that its steps earn, less the costs of its KL and its length."""
        settings = self.settings
        variant = settings.variant
        reward = trajectory.reward or 0.0
        if variant.step_rewards == "step-augmented":
            reward = step_advantages.augmented(reward, Steps.of(trajectory), weight=variant.step_weight)
        if variant.needs_pass_mark and trajectory.is_penalised:  # even the lowest score of a step may pass
            reward = (self.batch.reward_bounds or (0, 1))[0]
        kl_cost = self.batch.beta * trajectory.kl if variant.kl_term == "reward" else 0.0
        limits = [(turn.length, settings.max_new_tokens) for turn in trajectory.turns]
        limits.append((trajectory.length, settings.max_response_tokens))
        return reward - (kl_cost + max(overlong_penalty(*limit, settings.overlong_share) for limit in limits))

    def _of_group(self, group: Group) -> list[Tensor]:
        variant = self.settings.variant
        steps = [] if variant.step_rewards == "off" else list(map(Steps.of, group.trajectories))
        if variant.step_rewards == "capo":
            return step_advantages.capo(group.rewards, steps, weight=variant.step_weight)
        advantage = self.functions["advantage"]
        advantages = _per_token(advantage.name, advantage(group), group)
        if variant.step_rewards == "progress":
            return step_advantages.with_progress(advantages, steps, weight=variant.step_weight)
        if variant.step_rewards == "selective":
            return list(map(step_advantages.selective, advantages, steps))
        return advantages

    def _entropy_masks(self, groups: list[Group]) -> list[list[Any]]:
        """Which tokens are among the step's least certain (arXiv 2506.01939)."""
        fraction = self.settings.variant.entropy_fraction
        if fraction == 1:
            return [[True] * len(group.trajectories) for group in groups]
        temperature = self.settings.temperature
        entropies = self.sampler.reader.per_token(
            lambda examples: self.network(examples, temperature, "entropy"), groups
        )
        # Floats that are not negative sort as their bits do. So bisection finds the quantile, and only counts travel.
        keys = [entropy.clamp(min=0).view(torch.int32) for entropy in entropies]
        local_keys = torch.cat([torch.empty(0, dtype=torch.int32), *keys])

        def count_up_to(key: int) -> int:
            return sum(self.distributed.gather(int((local_keys <= key).sum())))

        largest = torch.iinfo(torch.int32).max
        rank = math.ceil((1 - fraction) * (count_up_to(largest) - 1) - 1e-6)
        threshold = bisect_left(range(largest), rank + 1, key=count_up_to) - ROUNDING_STEPS
        return regroup([key >= threshold for key in keys], [group.trajectories for group in groups])

    def compute_loss(self, samples: Sequence[PolicySample]) -> Loss:
        variant = self.settings.variant
        loss = self.functions["loss"]
        totals = []
        clipped_counts = []
        for sample, tokens in zip(samples, self.tokens_of(samples), strict=True):
            losses = loss(tokens)
            if isinstance(losses, tuple):
                losses, is_clipped = losses
                clipped_counts.append(is_clipped.float().mean() * self.count(sample))
            losses = loss.checked(losses, tokens.logprobs, "token")
            if self._has_kl_term:
                # Times the ratio, its gradient is that of the KL from the reference. Plain k3's is of the reverse.
                weights = tokens.ratio if variant.kl_term == "weighted-k3" else 1.0
                losses = losses + self.batch.beta * weights * k3(tokens.logprobs, tokens.ref_logprobs)
            totals.append(losses.mean() if variant.averaging == "sequence" else losses.sum())
        metrics = {"clipped": torch.stack(clipped_counts).sum().item()} if clipped_counts else {}
        return Loss(torch.stack(totals).sum(), metrics)

    def count(self, sample: PolicySample) -> float:
        """The loss is a mean over responses, over tokens, or over the most tokens that each could have."""
        counts = {"sequence": 1, "tokens": len(sample.advantages), "fixed": self.settings.max_response_tokens}
        return counts[self.settings.variant.averaging]

    def is_idle(self, sample: PolicySample) -> bool:
        """A user's loss may have a term, such as an entropy bonus, that needs no advantage."""
        return self.functions["loss"].is_built_in and not self._has_kl_term and not self.has_gradient(sample)

    def without_truncated(self, groups: list[Group]) -> list[Group]:
        """They count in their group's mean, so `training_samples` leaves them out later."""
        return groups

    @property
    def _has_kl_term(self) -> bool:
        return bool(self.batch.beta) and self.settings.variant.kl_term != "reward"


def overlong_penalty(tokens: int, max_tokens: int, fraction: float) -> float:
    """DAPO's (arXiv 2503.14476): it rises from 0 to 1 over the last `fraction` of `max_tokens`."""
    return max(0.0, 1 - (max_tokens - tokens) / (fraction * max_tokens)) if fraction else 0.0


def _per_token(name: str, advantages: Any, group: Group) -> list[Tensor]:
    """From an advantage function's result: a number, or one for each token, for each trajectory."""
    try:
        tensors = [torch.as_tensor(advantage, dtype=torch.float32).detach() for advantage in advantages]
    except (TypeError, ValueError, RuntimeError):
        tensors = []
    lengths = [trajectory.length for trajectory in group.trajectories]
    cure = "a number, or `trajectory.length` numbers with no padding."
    if len(tensors) != len(lengths):
        raise InputError(
            f"{name} returned {advantages!r:.60}. Return an entry for each of the group's {len(lengths)} "
            f"trajectories: {cure}"
        )
    for index, (tensor, length) in enumerate(zip(tensors, lengths, strict=True)):
        if tensor.shape not in ((), (length,)):
            raise InputError(f"entry {index} of {name} has {tensor.numel()} numbers, for {length} tokens. Give {cure}")
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise InputError(f"{name} is not finite for the rewards {group.rewards}. Guard against a division by zero.")
    return [tensor.expand(length) for tensor, length in zip(tensors, lengths, strict=True)]
