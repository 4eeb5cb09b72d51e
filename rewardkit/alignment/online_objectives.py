"""Losses on sampled responses. The policy losses also say which entries were clipped."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Bounded before `exp`, so that one wild token cannot make a loss or a gradient infinite.
LARGEST_LOG_RATIO = 20.0


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()


def importance(old: Tensor, sampled: Tensor, *, cap: float) -> Tensor:
    """Truncated importance weights, for tokens or whole responses that an engine sampled in the policy's place."""
    return ratio(old - sampled).clamp(max=cap)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of each token's KL that is never negative."""
    z = (reference - logprobs).clamp(max=LARGEST_LOG_RATIO)
    return (torch.expm1(z) - z).clamp(min=0)


def _pessimistic(loss: Tensor, clipped_loss: Tensor) -> tuple[Tensor, Tensor]:
    is_clipped = clipped_loss > loss
    return torch.where(is_clipped, clipped_loss, loss), is_clipped


def ppo_value(values: Tensor, old: Tensor, returns: Tensor, *, clip: float) -> Tensor:
    """The clipped squared error, for each token."""
    return 0.5 * _pessimistic((values - returns) ** 2, (values.clamp(old - clip, old + clip) - returns) ** 2)[0]


@dataclass(frozen=True)
class SampledPairs:
    """Each tensor is (pairs, 2). Log-probs are summed over a response's tokens."""

    logprobs: Tensor
    old: Tensor
    reference: Tensor
    rewards: Tensor

    def gap(self, beta: float) -> Tensor:
        """How much better the first response is, after its KL cost. It is zero for every pair at the optimum."""
        worth = self.rewards - beta * (self.logprobs.detach() - self.reference)
        return worth[:, 0] - worth[:, 1]


def p3o_joint(pairs: SampledPairs, *, beta: float, clip: float, ratio_limit: float) -> tuple[Tensor, Tensor]:
    """P3O V2 (arXiv 2310.00212), for each pair."""
    moved = pairs.logprobs - pairs.old
    weight = moved.detach().sum(1).clamp(-math.log(ratio_limit), math.log(ratio_limit)).exp()
    lead, old_lead = (logprobs[:, 0] - logprobs[:, 1] for logprobs in (pairs.logprobs, pairs.old))
    push = pairs.gap(beta) * weight / 2
    return _pessimistic(-push * lead, -push * lead.clamp(old_lead - clip, old_lead + clip))


def p3o_separate(pairs: SampledPairs, *, beta: float, clip: float) -> tuple[Tensor, Tensor]:
    """P3O V1, for each pair. Clipping the partner's ratio as well is our own reading."""
    gap = pairs.gap(beta)
    gaps = torch.stack([gap, -gap], 1)
    rho = ratio(pairs.logprobs - pairs.old)
    held = rho.clamp(1 - clip, 1 + clip)
    losses, is_clipped = _pessimistic(-gaps * rho.detach().flip(1) * rho, -gaps * held.detach().flip(1) * held)
    return losses.mean(1), is_clipped.float().mean(1)


def surrogate(
    logprobs: Tensor,
    old: Tensor,
    advantages: Tensor,
    *,
    clip: float,
    level: str = "token",
    clip_high: float | None = None,
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss for each token, with its own ratio, or with the mean or product of one response's."""
    moved = logprobs - old
    if level == "sequence":  # GSPO's form for single tokens (arXiv 2507.18071), which lets their advantages differ
        moved = moved.mean().detach() + moved - moved.detach()
    rho = ratio(moved.sum() if level == "whole" else moved)
    return _pessimistic(-advantages * rho, -advantages * rho.clamp(1 - clip, 1 + (clip_high or clip)))
