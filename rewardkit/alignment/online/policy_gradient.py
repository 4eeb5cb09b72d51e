"""Policy gradients without a critic: a clipped loss on each token's advantage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rewardkit.alignment.online.algorithm import OnlineAlgorithm
from rewardkit.alignment.online.settings.shared import ClipSettings
from rewardkit.alignment.policy_losses import Tokens, clipped
from rewardkit.core.errors import InputError
from rewardkit.core.types import Span
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Loss
from rewardkit.rollouts.scoring import win_reward
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of


@dataclass(frozen=True)
class PolicySample:
    """One response. Tensors have an entry for each token that the policy wrote."""

    example: Example
    old_logprobs: Tensor
    ref_logprobs: Tensor
    advantages: Tensor
    group_logprob: float = 0.0
    is_guided: bool = False


class PolicyGradient(OnlineAlgorithm[PolicySample]):
    """Write `training_samples`, with `policy_sample`. The loss is summed over a response's tokens."""

    settings: ClipSettings

    def policy_sample(self, trajectory: Trajectory, advantages: Tensor | float, as_whole: bool = False) -> PolicySample:
        """The advantages are weighted for the score's uncertainty, and for a sampler that is not quite the policy."""
        old = trajectory.old_logprobs
        importance = 1.0 if self.settings.has_own_denominator else self.importance_weights(trajectory, as_whole)
        weights = torch.as_tensor(trajectory.weight * importance)
        weighted = (weights * advantages).expand_as(old)
        return PolicySample(trajectory.example, old, trajectory.ref_logprobs, weighted, is_guided=trajectory.is_guided)

    def read_logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """`logprobs` with no gradient, for any number of examples with one response each. Every process calls it."""
        read = partial(OnlineAlgorithm.logprobs, self)
        return self.distributed.work_apart(partial(self.network.infer, read), examples)

    def last_tokens(self, group: Group, trajectory: Trajectory, spans: Sequence[Span]) -> list[int]:
        """For each span of a response's text, the index of the sampled token that completes it: -1 within a prefix."""
        return self.sampler.last_tokens(group, trajectory, spans)

    def has_gradient(self, sample: PolicySample) -> bool:
        return bool(sample.advantages.any())

    def is_idle(self, sample: PolicySample) -> bool:
        return not self.has_gradient(sample)

    def tokens_of(self, samples: Sequence[PolicySample]) -> Iterator[Tokens]:
        """One forward pass, and one copy to the device, for the whole micro-batch."""
        responses = self.logprobs([sample.example for sample in samples])
        columns = [torch.stack([sample.old_logprobs, sample.ref_logprobs, sample.advantages], 1) for sample in samples]
        stored = torch.cat(columns).to(self.network.device).split(list(map(len, columns)))
        for sample, logprobs, table in zip(samples, responses, stored, strict=True):
            old, reference, advantages = table.T
            old = self.old_logprobs(logprobs, old)
            yield Tokens(logprobs, old, reference, advantages, sample.group_logprob, sample.is_guided)

    def compute_loss(self, samples: Sequence[PolicySample]) -> Loss:
        results = [clipped(tokens, clip=self.settings.clip) for tokens in self.tokens_of(samples)]
        fractions = torch.stack([is_clipped.float().mean() for _, is_clipped in results])
        return Loss(torch.stack([losses.sum() for losses, _ in results]).sum(), {"clipped": fractions.sum().item()})


def require_binary_scores(groups: Sequence[Group], distributed: DistributedContext) -> None:
    """For a method that takes a score to mean wrong or right. Every process calls it."""
    with distributed.failing_together():
        for group in groups:
            if others := {trajectory.score.value for trajectory in group.trajectories} - {0, 1, None}:
                raise InputError(
                    f"{group.prompt.row.where}: the reward gave {others.pop():g}, and this method needs 0 for a wrong "
                    "response and 1 for a right one. Give a verifier alone as --reward."
                )


class NashMd(PolicyGradient):
    """Nash-MD (arXiv 2312.00886): raise the probability of beating a blend of the policy and its reference."""

    def training_samples(self, groups: list[Group]) -> list[PolicySample]:
        samples = []
        for trajectory in trajectories_of(groups):
            kl_costs = self.batch.beta * (trajectory.old_logprobs - trajectory.ref_logprobs)
            samples.append(self.policy_sample(trajectory, win_reward(trajectory) - 0.5 - kl_costs))
        return samples
