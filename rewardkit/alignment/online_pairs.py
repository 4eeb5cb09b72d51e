"""Online methods that learn from pairs of responses: online and iterative DPO, self-play, and TRPA."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.alignment import offline_objectives as objectives
from rewardkit.alignment.contest_settings import TrpaSettings
from rewardkit.alignment.offline_objectives import PairLogProbs
from rewardkit.alignment.online import OnlineMethod
from rewardkit.alignment.online_objectives import k3
from rewardkit.alignment.rollouts import Group, Rollout, rollouts_of
from rewardkit.core.loading.specs import RewardBuilder, load
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score, as_text
from rewardkit.engine.models.networks import by_response
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss
from rewardkit.engine.training.setup import Setup

Pair = tuple[Rollout, Rollout]


@dataclass(frozen=True)
class Paired:
    """A prompt's responses, and the places of (the better, the worse) in each pair of them."""

    group: Group
    pairs: list[tuple[int, int]]

    @classmethod
    def of(cls, group: Group, pairs: Sequence[Pair]) -> "Paired":
        used = {id(rollout): rollout for pair in pairs for rollout in pair}
        places = {key: place for place, key in enumerate(used)}
        return cls(Group(group.prompt, list(used.values())), [(places[id(a)], places[id(b)]) for a, b in pairs])

    @property
    def example(self) -> Example:
        return self.group.example


def reward_of(rollout: Rollout) -> float:
    return rollout.reward or 0.0


class OnlineDpo(OnlineMethod[Paired]):
    """arXiv 2402.04792. In rounds, the RLHF Workflow (arXiv 2405.07863), or reasoning RPO (arXiv 2404.19733)."""

    settings: Any
    learns_from_groups = True

    @classmethod
    def compares_within_groups(cls, settings: Any) -> bool:
        return True

    def pairs(self, group: Group) -> list[Pair]:
        return [(max(group.rollouts, key=reward_of), min(group.rollouts, key=reward_of))] if group.is_contest else []

    def units(self, groups: list[Group]) -> list[Paired]:
        return [Paired.of(group, pairs) for group in groups if (pairs := self.pairs(group))]

    def count(self, unit: Paired) -> float:
        return len(unit.pairs)

    def forward(self, units: Sequence[Paired]) -> Loss:
        examples = [unit.example for unit in units]
        rollouts = rollouts_of([unit.group for unit in units])
        responses = by_response(self.network(examples, self.settings.temperature), examples)
        logprobs = torch.stack([response.sum() for response in responses])
        starts = [0]
        for unit in units:
            starts.append(starts[-1] + len(unit.group.rollouts))
        pairs = [(start + a, start + b) for unit, start in zip(units, starts, strict=False) for a, b in unit.pairs]
        places = torch.tensor(pairs, device=logprobs.device)
        moves = getattr(self.settings, "moving_reference", False)
        known = [(float((r.old if moves else r.reference).sum()), len(r.ids), reward_of(r), r.weight) for r in rollouts]
        reference, lengths, rewards, weights = logprobs.new_tensor(known)[places].unbind(-1)
        sure = logprobs.new_ones(len(pairs))
        pair = PairLogProbs.of(logprobs[places], reference, lengths, sure, rewards[:, 0] - rewards[:, 1])
        losses = self.losses(pair, rewards[:, 0])
        if trust := getattr(self.settings, "trust_weight", 0):
            drift = [k3(own, self.old(own, r.old)).mean() for own, r in zip(responses, rollouts, strict=True)]
            losses = losses + trust * torch.stack(drift)[places].mean(1)
        return Loss((losses * weights.prod(1)).sum(), {"reward_gap": self.beta * pair.log_ratio_gap.sum().item()})

    def losses(self, pair: PairLogProbs, winners: Tensor) -> Tensor:
        """`winners` are the better responses' rewards."""
        flip_rate, eta = (getattr(self.settings, name, 0.0) for name in ("flip_rate", "eta"))
        return objectives.regularized(replace(pair, chance=pair.chance - flip_rate), beta=self.beta, eta=eta)


class Trpa(OnlineDpo):
    """arXiv 2504.04524. Responses with equal rewards are one level."""

    settings: TrpaSettings

    def pairs(self, group: Group) -> list[Pair]:
        return [(one, other) for one, other in permutations(group.rollouts, 2) if reward_of(one) > reward_of(other)]

    def losses(self, pair: PairLogProbs, winners: Tensor) -> Tensor:
        beta = self.beta * torch.where(winners >= self.settings.top_reward, self.settings.top_factor, 1.0)
        return -logsigmoid(beta * pair.gap_per_token)


class Spin(OnlineDpo):
    """arXiv 2401.01335. No reward decides anything: the data's response always wins."""

    @classmethod
    def compares_within_groups(cls, settings: Any) -> bool:
        return False

    @classmethod
    def plan_reward(cls, setup: Setup, settings: Any) -> RewardBuilder:
        return (
            RewardBuilder(lambda: Resemblance(setup))
            if settings.reward is None
            else super().plan_reward(setup, settings)
        )

    def _set_rewards(self, groups: list[Group]) -> None:
        for rollout in rollouts_of(groups):
            rollout.reward = 0.0

    def units(self, groups: list[Group]) -> list[Paired]:
        prompts = [group.prompt for group in groups]
        shown = rollouts_of(self.sampler.given(prompts, [prompt.row.best_response or "" for prompt in prompts]))
        pairs = [
            [(best, it) for it in own.rollouts if it.ids != best.ids] for own, best in zip(groups, shown, strict=True)
        ]
        return [Paired.of(group, own) for group, own in zip(groups, pairs, strict=True) if own]


class Resemblance(Reward):
    """The overlap in words with the data's response to the same prompt."""

    def __init__(self, setup: Setup) -> None:
        rows = (row for part in (setup.rows, setup.held_out) for row in part)
        self.responses = {digest(row.prompt): as_text(row.best_response or "", "assistant") for row in rows}
        self.name = "overlap with the data"
        self.overlap = load("f1")

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return self.overlap.score([replace(it, reference=self.responses[digest(it.prompt)]) for it in samples])
