"""Losses on sampled responses. The clipped ones also say which entries were clipped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rewardkit.rollouts.records import LARGEST_LOG_RATIO


@dataclass(frozen=True)
class Tokens:
    """The tokens that the policy wrote in one response. Every tensor is (tokens,); only `logprobs` has a gradient."""

    #: Each token's log-prob under the current policy.
    logprobs: Tensor
    #: Each token's log-prob under the policy before this batch's updates.
    old_logprobs: Tensor
    #: Each token's log-prob under the reference model.
    ref_logprobs: Tensor
    #: Each token's advantage.
    advantages: Tensor
    #: For GEPO: the log of its group's expected probability under the sampler.
    group_logprob: float = 0.0
    #: Whether it was sampled with a hint or a critique in context. The log-probs are those of the plain prompt.
    is_guided: bool = False

    @property
    def ratio(self) -> Tensor:
        """The policy's probability of each token, over that under the weights that sampled."""
        return bounded_exp(self.logprobs - self.old_logprobs)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, *, cap: float, masks: bool = False) -> Tensor:
    """For tokens or whole responses that an engine, or an earlier policy, sampled in the old policy's place.

    A weight above `cap` is truncated to it. With `masks` it is 0, as in AReaL's decoupled loss (arXiv 2505.24298).
    """
    weights = bounded_exp(old_logprobs - sampler_logprobs)
    return torch.where(weights > cap, 0.0 if masks else cap, weights)


def expected_logprob(sampler_logprobs: Sequence[Tensor]) -> float:
    """GEPO (arXiv 2508.17850): log(sum(q ** 2) / sum(q)) over a group, with q = exp(a response's mean log-prob)."""
    log_q = torch.stack([logprobs.mean() for logprobs in sampler_logprobs])
    return float((2 * log_q).logsumexp(0) - log_q.logsumexp(0))


def _pessimistic(loss: Tensor, clipped_loss: Tensor) -> tuple[Tensor, Tensor]:
    is_clipped = clipped_loss > loss
    return torch.where(is_clipped, clipped_loss, loss), is_clipped


def clipped(
    tokens: Tokens, *, clip: float, clip_high: float | None = None, ratio: str = "token"
) -> tuple[Tensor, Tensor]:
    """PPO's loss for each token: max(-A r, -A clamp(r, 1 - clip, 1 + clip_high)).

    r is the token's own ratio, the geometric mean over the `sequence`, or the product over the `whole` response.
    `gepo` is `sequence`, with the group's expected probability in place of the old policy's.
    """
    log_ratio = tokens.logprobs - (tokens.group_logprob if ratio == "gepo" else tokens.old_logprobs)
    if ratio in ("sequence", "gepo"):
        # GSPO's form for single tokens (arXiv 2507.18071), which lets their advantages differ.
        log_ratio = log_ratio.mean().detach() + log_ratio - log_ratio.detach()
    r = bounded_exp(log_ratio.sum() if ratio == "whole" else log_ratio)
    return _pessimistic(-tokens.advantages * r, -tokens.advantages * r.clamp(1 - clip, 1 + (clip_high or clip)))


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float) -> Tensor:
    """PPO's clipped squared error, for each token."""
    clipped_values = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * _pessimistic((values - returns) ** 2, (clipped_values - returns) ** 2)[0]


@dataclass(frozen=True)
class SampledPairs:
    """Each tensor is (pairs, 2). Log-probs are summed over a response's tokens."""

    logprobs: Tensor
    old_logprobs: Tensor
    ref_logprobs: Tensor
    rewards: Tensor

    def margin(self, beta: float) -> Tensor:
        """How much better the first response is, after its KL cost. It is zero for every pair at the optimum."""
        returns = self.rewards - beta * (self.logprobs.detach() - self.ref_logprobs)
        return returns[:, 0] - returns[:, 1]


def p3o_joint(pairs: SampledPairs, *, beta: float, clip: float, ratio_limit: float) -> tuple[Tensor, Tensor]:
    """P3O V2 (arXiv 2310.00212), for each pair."""
    log_ratios = pairs.logprobs - pairs.old_logprobs
    weight = log_ratios.detach().sum(1).clamp(-math.log(ratio_limit), math.log(ratio_limit)).exp()
    lead, old_lead = (logprobs[:, 0] - logprobs[:, 1] for logprobs in (pairs.logprobs, pairs.old_logprobs))
    advantage = pairs.margin(beta) * weight / 2
    return _pessimistic(-advantage * lead, -advantage * lead.clamp(old_lead - clip, old_lead + clip))


def p3o_separate(pairs: SampledPairs, *, beta: float, clip: float) -> tuple[Tensor, Tensor]:
    """P3O V1, for each pair. Clipping the partner's ratio as well is our own reading."""
    margin = pairs.margin(beta)
    margins = torch.stack([margin, -margin], 1)
    ratios = bounded_exp(pairs.logprobs - pairs.old_logprobs)
    bounded = ratios.clamp(1 - clip, 1 + clip)
    losses, is_clipped = _pessimistic(
        -margins * ratios.detach().flip(1) * ratios, -margins * bounded.detach().flip(1) * bounded
    )
    return losses.mean(1), is_clipped.float().mean(1)
