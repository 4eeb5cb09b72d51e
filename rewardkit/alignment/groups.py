"""GRPO (arXiv 2402.03300), RLOO (arXiv 2402.14740) and their relatives, from named parts."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardkit.alignment import step_advantages
from rewardkit.alignment.advantages import drawn_by_rank, in_groups
from rewardkit.alignment.group_settings import GrpoSettings
from rewardkit.alignment.policy import RngStream
from rewardkit.alignment.rollouts import Group, Rollout, rollouts_of
from rewardkit.alignment.step_advantages import Steps
from rewardkit.alignment.step_rewards import Shaping
from rewardkit.alignment.surrogate import Advantaged, Form, Surrogate
from rewardkit.core.joining import regroup

STEP_WEIGHTS = {"step-augmented": 0.4, "capo": 0.5, "progress": 3.0}


def overlong_penalty(tokens: int, most: int, share: float) -> float:
    """DAPO's (arXiv 2503.14476)."""
    return max(0.0, 1 - (most - tokens) / (share * most)) if share else 0.0


class Grpo(Surrogate):
    settings: GrpoSettings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self.settings
        self.form = Form(settings.averaging, settings.ratio, settings.clip_high, settings.kl_term)

    @classmethod
    def compares_within_groups(cls, settings: GrpoSettings) -> bool:
        return settings.advantage != "signed"

    @classmethod
    def shaping(cls, settings: GrpoSettings) -> Shaping | None:
        if settings.step_rewards == "off":
            return None
        # Clip leaves a wrong step below 0, whatever weight a sum then gives it.
        judges = settings.step_rewards != "progress"
        return Shaping(judges, False, settings.step_threshold, replaces_value=settings.spans_replace_value)

    def units(self, groups: list[Group]) -> list[Advantaged]:
        settings = self.settings
        found = list(zip(groups, regroup(self._advantages(groups), [it.rollouts for it in groups]), strict=True))
        if settings.drop_equal_groups:
            has_steps = settings.step_rewards != "off"
            found = [(it, own) for it, own in found if (torch.cat(own).any() if has_steps else it.is_contest)]
        if not found:
            return []
        groups = [group for group, _ in found]
        rollouts = rollouts_of(groups)
        advantages = [it * self._side_weight(it) for _, own in found for it in own]
        if settings.entropy_share < 1:
            entropies = self.sampler.per_token(self.network, groups, settings.temperature, "entropy")
            least = np.quantile(torch.cat(entropies).numpy(), 1 - settings.entropy_share)
            advantages = [own * (entropy >= least) for own, entropy in zip(advantages, entropies, strict=True)]
        owners = [group for group in groups for _ in group.rollouts]
        places = list(range(len(rollouts)))
        if settings.rank_filter:
            picks = drawn_by_rank([it.rewards for it in groups], settings.rank_filter, self.random(RngStream.FILTER))
            places = [own[n] for own, n in zip(regroup(places, [it.rollouts for it in groups]), picks, strict=True)]
        kept = (place for place in places if rollouts[place].finished or not settings.mask_truncated)
        return [self.unit(owners[place], rollouts[place], advantages[place]) for place in kept]

    def without_masked(self, groups: list[Group]) -> list[Group]:
        """As in DAPO and TRL, a masked response still counts in its group's mean, so `units` leaves it out."""
        return groups

    def _advantages(self, groups: list[Group]) -> list[Tensor]:
        settings = self.settings
        like = [group.rollouts for group in groups]
        way = self.settings.step_rewards
        rollouts = rollouts_of(groups)
        weight = settings.step_weight or STEP_WEIGHTS.get(way, 0.0)
        steps = list(map(_steps, rollouts, self.last_tokens(groups)))
        rewards = [rollout.reward or 0.0 for rollout in rollouts]
        if way == "step-augmented":
            rewards = [step_advantages.augmented(*it, weight=weight) for it in zip(rewards, steps, strict=True)]
        bounds = self.reward.bounds or (0, 1)
        passing = fmean(bounds)
        if settings.advantage == "signed":  # even the lowest score of a step may pass
            penalised = (rollout.is_penalised for rollout in rollouts)
            rewards = [bounds[0] if failed else reward for reward, failed in zip(rewards, penalised, strict=True)]
        grouped = regroup([reward - self._costs(it) for reward, it in zip(rewards, rollouts, strict=True)], like)
        found: list[Tensor] = []
        for own_rewards, plain, own_steps in zip(
            grouped, in_groups(grouped, settings.advantage, passing), regroup(steps, like), strict=True
        ):
            found += _by_token(way, own_rewards, plain, own_steps, weight)
        return found

    def _costs(self, rollout: Rollout) -> float:
        settings = self.settings
        kl_cost = self.beta * rollout.kl if settings.kl_term == "reward" else 0.0
        return kl_cost + overlong_penalty(len(rollout.ids), settings.max_new_tokens, settings.overlong_share)

    def _side_weight(self, advantages: Tensor) -> Tensor:
        return torch.where(advantages > 0, self.settings.positive_weight, self.settings.negative_weight)


def _steps(rollout: Rollout, ends: list[int]) -> Steps:
    order = sorted(range(len(ends)), key=ends.__getitem__)
    return Steps([rollout.score.spans[n].reward for n in order], sorted(ends), len(rollout.ids), threshold=0.0)


def _by_token(
    way: str, rewards: list[float], plain: list[float], steps: Sequence[Steps], weight: float
) -> list[Tensor]:
    if way == "capo":
        return step_advantages.capo(rewards, steps, weight=weight)
    if way == "progress":
        return step_advantages.with_progress(plain, steps, weight=weight)
    if way == "selective":
        return list(map(step_advantages.selective, plain, steps))
    return [torch.full([own.tokens], advantage) for advantage, own in zip(plain, steps, strict=True)]
