"""PPO, with the details of arXiv 2403.17031."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment.advantages import drawn_by_rank, gae, token_rewards, whitened
from rewardkit.alignment.critic import Critic, CriticPlan, ValueHead, open_critic, plan_critic
from rewardkit.alignment.held_out import HeldOut
from rewardkit.alignment.online import OnlineMethod
from rewardkit.alignment.online_objectives import importance, ppo_value, ratio, surrogate
from rewardkit.alignment.policy import RngStream
from rewardkit.alignment.rollouts import Group, Sampler, rollouts_of
from rewardkit.alignment.settings import PpoSettings
from rewardkit.alignment.step_rewards import Shaping
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.engine.models.networks import by_response
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss
from rewardkit.engine.training.memory import ModelFootprint
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup

# Adam moves every weight by about the learning rate, so a head's output moves by about that times its width.
BARE_HEAD_STEP = 0.2


@dataclass(frozen=True)
class Rewarded:
    """One response, before the critic has read it. Tensors have an entry for each token."""

    place: int  # among the step's responses
    example: Example
    old: Tensor
    rewards: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Trajectory:
    """One response. Tensors have an entry for each token."""

    example: Example
    old: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class Ppo(OnlineMethod[Any]):
    settings: PpoSettings

    def __init__(
        self, setup: Setup, settings: PpoSettings, sampler: Sampler, held_out: HeldOut, critic: CriticPlan
    ) -> None:
        super().__init__(setup, settings, sampler, held_out)
        self.critic = open_critic(setup, settings, critic, self.network)
        self.critic_is_the_reward = critic.choice == "reward"
        #: In a lone update, the critic's training pass also gives the values that the policy's needs.
        self.critic_goes_first = isinstance(self.critic, Critic) and settings.updates_once
        self._values_found: dict[int, Tensor] = {}
        if isinstance(self.critic, Critic):
            usual_rate = settings.learning_rate_for(self.critic.weight_count)
        else:
            usual_rate = BARE_HEAD_STEP / self.critic.in_features
        self.critic_rate = setup.automatic["critic_learning_rate"] = settings.critic_learning_rate or usual_rate

    @classmethod
    def plan_models(
        cls, setup: Setup, settings: PpoSettings, reward: RewardBuilder
    ) -> tuple[Callable[..., "Ppo"], list[ModelFootprint]]:
        if settings.critic_warmup >= (steps := Schedule(settings, len(setup.rows)).steps):
            raise InputError(f"`critic_warmup` takes all {steps} steps, so the policy would learn nothing. Lower it.")
        critic = plan_critic(setup, settings, reward)
        held = [ModelFootprint("critic", critic.source, "", trained=True)] if critic.source else []
        return partial(cls, critic=critic), held

    @classmethod
    def shaping(cls, settings: PpoSettings) -> Shaping | None:
        if (way := settings.step_rewards) == "off":
            return None
        return Shaping(
            "clip" in way, "delta" in way, settings.step_threshold, settings.step_weight, settings.spans_replace_value
        )

    def weight_groups(self, learning_rate: float) -> list[tuple[ShardedModule, float]]:
        return [(self.network, learning_rate), (self.critic, self.critic_rate)]

    def units(self, groups: list[Group]) -> list[Rewarded] | list[Trajectory]:
        if way := self.settings.rank_filter:
            picks = drawn_by_rank([group.rewards for group in groups], way, self.random(RngStream.FILTER))
            groups = [Group(group.prompt, [group.rollouts[n]]) for group, n in zip(groups, picks, strict=True)]
        prompts = [group.prompt.example.prompt for group in groups for _ in group.rollouts]
        responses: list[Rewarded] = []
        for prompt, rollout, steps in zip(prompts, rollouts_of(groups), self._step_rewards(groups), strict=True):
            old = rollout.old
            rewards = token_rewards(rollout.reward or 0.0, old, rollout.reference, beta=self.beta, steps=steps)
            weights = rollout.weight * importance(old, rollout.sampled, cap=self.settings.importance_cap)
            responses.append(Rewarded(len(responses), Example(prompt, [rollout.ids]), old, rewards, weights))
        if self.critic_goes_first:
            return responses
        return self._trajectories(responses, self.sampler.per_token(self._values, groups))

    def stages(self, units: list[Any]) -> Iterator[list[Any]]:
        self._values_found = {}
        yield units
        if self.critic_goes_first:
            values = {
                place: own
                for found in self.sampler.distributed.gather(self._values_found)
                for place, own in found.items()
            }
            yield self._trajectories(units, [values[unit.place] for unit in units])

    def trains_network(self, units: Sequence[Any]) -> bool:
        return isinstance(units[0], Trajectory) and self.step > self.settings.critic_warmup

    def count(self, unit: Rewarded | Trajectory) -> float:
        return len(unit.old)

    def forward(self, units: Sequence[Any]) -> Loss:
        if isinstance(units[0], Rewarded):
            return self._critic_loss(units)
        settings = self.settings
        examples = [unit.example for unit in units]
        columns = [torch.stack([unit.old, unit.values, unit.advantages, unit.returns]) for unit in units]
        old, old_values, advantages, returns = torch.cat(columns, 1).to(self.network.device)
        with torch.set_grad_enabled(self.trains_network(units)):
            logprobs, states = self.network(examples, settings.temperature, "both")
        old = self.old(logprobs, old)
        policy_losses, clipped = surrogate(logprobs, old, advantages, clip=settings.clip)
        logged = {"policy_loss": policy_losses, "clipped": clipped, "ratio": ratio(logprobs - old)}
        total = policy_losses.sum()
        if not self.critic_goes_first:
            values = self.critic(examples if isinstance(self.critic, Critic) else states)
            logged["value_loss"] = ppo_value(values, old_values, returns, clip=settings.value_clip)
            total = total + settings.value_weight * logged["value_loss"].sum()
        sums = torch.stack([tensor.sum().float() for tensor in logged.values()]).tolist()
        return Loss(total, dict(zip(logged, sums, strict=True)))

    def _critic_loss(self, units: Sequence[Rewarded]) -> Loss:
        examples = [unit.example for unit in units]
        values = self.critic(examples)
        returns = []
        for unit, own in zip(units, by_response(values.detach().cpu(), examples), strict=True):
            self._values_found[unit.place] = own.clone()
            returns.append(self._advantages(unit, own) + own)
        targets = torch.cat(returns).to(values.device)
        total = ppo_value(values, values.detach(), targets, clip=self.settings.value_clip).sum()
        return Loss(self.settings.value_weight * total, {"value_loss": total.item()})

    def _advantages(self, response: Rewarded, values: Tensor) -> Tensor:
        return gae(response.rewards, values, gamma=self.settings.gamma, lam=self.settings.gae_lambda)

    def _trajectories(self, responses: Sequence[Rewarded], values: Sequence[Tensor]) -> list[Trajectory]:
        advantages = list(map(self._advantages, responses, values))
        scaled = whitened(advantages) if self.settings.whiten_advantages else advantages
        # The weights are positive, so scaling an advantage scales its token's clipped loss.
        return [
            Trajectory(response.example, response.old, own, response.weights * whitened_own, advantage + own)
            for response, own, advantage, whitened_own in zip(responses, values, advantages, scaled, strict=True)
        ]

    def _step_rewards(self, groups: list[Group]) -> list[list[tuple[int, float]]]:
        """Each rollout's (place of a token, reward)s, in the units of the scaled outcome."""
        deviation = self.scale.deviation or 1.0
        return [
            [(place, span.reward / deviation) for place, span in zip(places, rollout.score.spans, strict=True)]
            for rollout, places in zip(rollouts_of(groups), self.last_tokens(groups), strict=True)
        ]

    def _set_rewards(self, groups: list[Group]) -> None:
        had_scale = self.scale.deviation
        super()._set_rewards(groups)
        if self.critic_is_the_reward and self.scale.deviation and not had_scale:
            self._head.units = (self.scale.mean, self.scale.deviation)

    def memory(self) -> dict[str, Any]:
        return super().memory() | {"value_units": self._head.units}

    def recall(self, memory: dict[str, Any]) -> None:
        super().recall(memory)
        self._head.units = memory["value_units"]

    @property
    def _head(self) -> ValueHead:
        return self.critic.head if isinstance(self.critic, Critic) else self.critic

    def _values(self, examples: Sequence[Example]) -> Tensor:
        return self.critic(examples if isinstance(self.critic, Critic) else self.network(examples, give="states"))
