"""PPO, with the details of arXiv 2403.17031."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment.advantages import gae, token_rewards, whitened
from rewardkit.alignment.critics import critic_learning_rate
from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.critic import choose_critic, open_critic
from rewardkit.alignment.online.settings.ppo import PpoSettings
from rewardkit.alignment.online.trainer import OnlineTrainer
from rewardkit.alignment.policy_losses import Tokens, clipped, value_loss
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.engine.models.value_head import RAW_UNITS, Critic, ValueHead
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss, TrainedModel, Update
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of, under_loss_mask


@dataclass(frozen=True, eq=False)
class PpoSample:
    """One response. Tensors have an entry for each token that the policy wrote."""

    example: Example
    old_logprobs: Tensor
    rewards: Tensor
    weights: Tensor
    #: These are empty until the critic has read the response.
    old_values: Tensor = torch.empty(0)  # noqa: RUF009 - never changed in place
    advantages: Tensor = torch.empty(0)  # noqa: RUF009
    returns: Tensor = torch.empty(0)  # noqa: RUF009

    def by_sequence(self) -> list["PpoSample"]:
        """Once an episode has its advantages, its sequences need not share a pass: the loss is a mean over tokens."""
        example = self.example
        if len(example.responses) == 1:
            return [self]
        lengths = list(map(sum, example.response_masks))
        columns = {name: value.split(lengths) for name, value in vars(self).items() if name != "example"}
        kept = example.vocabulary_masks
        sequences = [
            Example(example.prompt, [ids], [mask], vocabulary_masks=kept and [kept[n]])
            for n, (ids, mask) in enumerate(zip(example.responses, example.response_masks, strict=True))
        ]
        return [
            PpoSample(sequence, **{name: parts[n] for name, parts in columns.items()})
            for n, sequence in enumerate(sequences)
        ]


class Ppo(OnlineAlgorithm[PpoSample]):
    settings: PpoSettings

    def __init__(self, sampler: Sampler, settings: PpoSettings, critic: Critic | ValueHead, is_reward: bool) -> None:
        """A bare head is a critic that reads the policy's states. With `is_reward`, it is the reward model's copy."""
        super().__init__(sampler, settings, {})
        self.critic = critic
        self.critic_is_the_reward = is_reward
        #: With one update in a step, the critic's training pass also gives the values that the policy's needs.
        self.critic_goes_first = isinstance(critic, Critic) and settings.updates_once and not settings.has_episodes
        self.head = critic.head if isinstance(critic, Critic) else critic
        self.critic_rate = critic_learning_rate(settings, critic)

    def trained_models(self, learning_rate: float) -> dict[str, TrainedModel]:
        return super().trained_models(learning_rate) | {"critic": TrainedModel(self.critic, self.critic_rate)}

    def training_samples(self, groups: list[Group]) -> list[PpoSample]:
        # Values must be in the units of the rewards that they predict, which the first scores settle.
        if self.critic_is_the_reward and self.batch.reward_std and tuple(self.head.units) == RAW_UNITS:
            self.head.units = (self.batch.reward_mean, self.batch.reward_std)
        if self.settings.rank_filter:
            picks = zip(groups, self.picks_by_rank(groups, self.settings.rank_filter), strict=True)
            groups = [replace(group, trajectories=[group.trajectories[index]]) for group, index in picks]
        samples = list(map(self._with_token_rewards, trajectories_of(groups)))
        if self.critic_goes_first:
            return samples
        samples = self._with_advantages(samples, self.sampler.reader.per_token(self._values, groups))
        return [sequence for sample in samples for sequence in sample.by_sequence()]

    def _with_token_rewards(self, trajectory: Trajectory) -> PpoSample:
        old = trajectory.old_logprobs
        scale = self.batch.reward_std or 1.0
        steps = [(position, reward / scale) for position, reward in trajectory.step_rewards]
        reward = trajectory.reward or 0.0
        # A turn's reward is part of the episode's. It moves from the last token to that of its turn.
        for turn, end in zip(trajectory.turns, accumulate(turn.length for turn in trajectory.turns), strict=True):
            if turn.reward:
                steps.append((end - 1, turn.reward / scale))
                reward -= turn.reward / scale
        rewards = token_rewards(reward, old, trajectory.ref_logprobs, beta=self.batch.beta, steps=steps)
        return PpoSample(trajectory.example, old, rewards, trajectory.weight * self.importance_weights(trajectory))

    def _with_advantages(self, samples: Sequence[PpoSample], values: Sequence[Tensor]) -> list[PpoSample]:
        estimates = list(map(self._gae, samples, values))
        advantages = whitened(estimates, self.distributed.concatenate) if self.settings.whiten_advantages else estimates
        # The weights are positive, so scaling an advantage scales its token's clipped loss.
        return [
            replace(sample, old_values=value, advantages=sample.weights * advantage, returns=estimate + value)
            for sample, value, estimate, advantage in zip(samples, values, estimates, advantages, strict=True)
        ]

    def _gae(self, sample: PpoSample, values: Tensor) -> Tensor:
        return gae(sample.rewards, values, gamma=self.settings.gamma, lam=self.settings.gae_lambda)

    def updates_on(self, samples: list[PpoSample], count: float) -> Iterator[Update[Any]]:
        if isinstance(self.critic, Critic) and self.critic_goes_first:
            values: dict[PpoSample, Tensor] = {}
            yield Update(self.critic, partial(self._critic_loss, values), samples, count, steps_optimizer=False)
            samples = self._with_advantages(samples, [values[sample] for sample in samples])
        yield Update(self.network, self.compute_loss, samples, count, trains_model=not self.is_warming_up)

    def count(self, sample: PpoSample) -> float:
        return len(sample.old_logprobs)

    def compute_loss(self, samples: Sequence[PpoSample]) -> Loss:
        settings = self.settings
        examples = [sample.example for sample in samples]
        columns = [
            torch.stack([sample.old_logprobs, sample.old_values, sample.advantages, sample.returns])
            for sample in samples
        ]
        stored, old_values, advantages, returns = torch.cat(columns, 1).to(self.network.device)
        with torch.set_grad_enabled(not self.is_warming_up):
            outputs, states = self.network(examples, settings.temperature, "both")
        logprobs = _joined(outputs, examples)
        old = self.old_logprobs(logprobs, stored)
        tokens = Tokens(logprobs, old, old, advantages)  # the KL from the reference is in the rewards already
        policy_losses, is_clipped = clipped(tokens, clip=settings.clip)
        logged = {"policy_loss": policy_losses, "clipped": is_clipped, "ratio": tokens.ratio}
        total = policy_losses.sum()
        if not self.critic_goes_first:
            values = _joined(self.critic(examples if isinstance(self.critic, Critic) else states), examples)
            logged["value_loss"] = value_loss(values, old_values, returns, clip=settings.value_clip)
            total = total + settings.value_weight * logged["value_loss"].sum()
        sums = torch.stack([tensor.sum().float() for tensor in logged.values()]).tolist()
        return Loss(total, dict(zip(logged, sums, strict=True)))

    def _critic_loss(self, values_by_sample: dict[PpoSample, Tensor], samples: Sequence[PpoSample]) -> Loss:
        examples = [sample.example for sample in samples]
        values = _joined(self.critic(examples), examples)
        on_host = values.detach().cpu().split([len(sample.rewards) for sample in samples])
        values_by_sample.update(zip(samples, (value.clone() for value in on_host), strict=True))
        returns = torch.cat([self._gae(sample, value) + value for sample, value in zip(samples, on_host, strict=True)])
        total = value_loss(values, values.detach(), returns.to(values.device), clip=self.settings.value_clip).sum()
        return Loss(self.settings.value_weight * total, {"value_loss": total.item()})

    def _values(self, examples: Sequence[Example]) -> Tensor:
        return self.critic(examples if isinstance(self.critic, Critic) else self.network(examples, give="states"))

    @property
    def is_warming_up(self) -> bool:
        return self.batch.step <= self.settings.critic_warmup

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"value_units": self.head.units}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.head.units = state["value_units"]


def _joined(outputs: Tensor, examples: Sequence[Example]) -> Tensor:
    """The outputs at the tokens that the policy wrote, response after response."""
    return torch.cat(under_loss_mask(outputs, examples)) if any(example.loss_mask for example in examples) else outputs


class PpoTrainer(OnlineTrainer):
    settings: PpoSettings

    def further_models(self) -> list[ModelFootprint]:
        if self.settings.critic_warmup >= (steps := self.schedule.steps):
            raise InputError(f"`critic_warmup` takes all {steps} steps, so the policy would learn nothing. Lower it.")
        self.critic = choose_critic(self.setup, self.settings, self.reward)
        return [ModelFootprint("critic", self.critic.source, "", trained=True)] if self.critic.source else []

    def check_reward(self, reward: Reward) -> None:
        super().check_reward(reward)
        if reward.correction and self.settings.whiten_advantages:
            log.warning("whitening keeps only a correction's weight against the KL: see --no-whiten-advantages")

    def build_algorithm(self, sampler: Sampler) -> Ppo:
        critic = open_critic(self.setup, self.settings, self.critic, sampler.policy)
        algorithm = self.algorithm_class(sampler, self.settings, critic, self.critic.name == "reward")
        self.setup.automatic["critic_learning_rate"] = algorithm.critic_rate
        return algorithm
