"""Losses on preferences. Each gives one number for each pair; its keyword arguments are settings of the same names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.alignment.plugins import BoundFunction
from rewardkit.core.errors import InputError
from rewardkit.reward_models.losses import logistic


@dataclass(frozen=True)
class Pair:
    """A batch of preference pairs. Every tensor is (pairs,), and log-probs are summed over a response's tokens."""

    #: The policy's log-prob of each chosen response.
    chosen_logps: Tensor
    #: The policy's log-prob of each rejected response.
    rejected_logps: Tensor
    #: The reference model's log-prob of each chosen response.
    ref_chosen_logps: Tensor
    #: The reference model's log-prob of each rejected response.
    ref_rejected_logps: Tensor
    #: The number of tokens in each chosen response.
    chosen_length: Tensor
    #: The number of tokens in each rejected response.
    rejected_length: Tensor
    probability: Tensor  # that chosen really is better: 1, or less for a soft label or a tie
    reward_margin: Tensor  # chosen's reward less rejected's; NaN where they are not known

    @classmethod
    def of(cls, logps: Tensor, ref_logps: Tensor, lengths: Tensor, probability: Tensor, margin: Tensor) -> "Pair":
        """The first three are (pairs, 2), with the chosen response first."""
        sides = (side for both in (logps, ref_logps, lengths) for side in both.unbind(1))
        return cls(*sides, probability=probability, reward_margin=margin)  # type: ignore[misc]

    @property
    def chosen_log_ratio(self) -> Tensor:
        """`chosen_logps - ref_chosen_logps`."""
        return self.chosen_logps - self.ref_chosen_logps

    @property
    def rejected_log_ratio(self) -> Tensor:
        """`rejected_logps - ref_rejected_logps`."""
        return self.rejected_logps - self.ref_rejected_logps

    @property
    def margin(self) -> Tensor:
        """DPO's implicit reward margin, before it is multiplied by beta."""
        return self.chosen_log_ratio - self.rejected_log_ratio

    @property
    def margin_per_token(self) -> Tensor:
        return self.chosen_log_ratio / self.chosen_length - self.rejected_log_ratio / self.rejected_length

    def swapped(self) -> "Pair":
        return Pair(
            chosen_logps=self.rejected_logps,
            rejected_logps=self.chosen_logps,
            ref_chosen_logps=self.ref_rejected_logps,
            ref_rejected_logps=self.ref_chosen_logps,
            chosen_length=self.rejected_length,
            rejected_length=self.chosen_length,
            probability=1 - self.probability,
            reward_margin=-self.reward_margin,
        )


def with_soft_labels(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The expected loss over which response really is better: p * loss(pair) + (1 - p) * loss(swapped pair)."""

    @wraps(loss)
    def expected(pair: Pair, **options: Any) -> Tensor:
        certain = torch.ones_like(pair.probability)
        as_given, swapped = (loss(replace(side, probability=certain), **options) for side in (pair, pair.swapped()))
        return pair.probability * as_given + (1 - pair.probability) * swapped

    return expected


def pair_losses(loss: BoundFunction, pair: Pair) -> Tensor:
    """A user's loss is written for certain labels, so ties and soft labels are handled for it."""
    if loss.is_built_in:
        return loss(pair)

    def checked(pair: Pair) -> Tensor:
        return loss.checked(loss(pair), pair.chosen_logps, "pair")

    return checked(pair) if bool((pair.probability == 1).all()) else with_soft_labels(checked)(pair)


def dpo(pair: Pair, *, beta: float) -> Tensor:
    """Direct Preference Optimization (arXiv 2305.18290): -log sigmoid(beta * margin)."""
    return logistic(beta * pair.margin, pair.probability)


def rpo(pair: Pair, *, variant: str, beta: float, eta: float, distance: str) -> Tensor:
    if variant == "reward-aware":
        return reward_aware(pair, beta=beta, eta=eta, distance=distance)
    return (regularized_sum if variant == "regularized-sum" else regularized)(pair, beta=beta, eta=eta)


def regularized(pair: Pair, *, beta: float, eta: float) -> Tensor:
    """DPO plus the mean NLL of the chosen response (arXiv 2405.16436's mean form, and arXiv 2404.19733)."""
    return dpo(pair, beta=beta) - eta * pair.chosen_logps / pair.chosen_length


def regularized_sum(pair: Pair, *, beta: float, eta: float) -> Tensor:
    """DPO plus the summed NLL: the form behind the main results of arXiv 2405.16436."""
    return dpo(pair, beta=beta) - eta * beta * pair.chosen_logps


def reward_aware(pair: Pair, *, beta: float, eta: float, distance: str) -> Tensor:
    """Match the policy's implicit reward margin to the true one (NeMo-Aligner's RPO)."""
    implicit = beta * pair.margin
    target = eta * pair.reward_margin
    if distance == "squared":
        return (implicit - target) ** 2
    return _bernoulli_kl(target, implicit) if distance == "backward-kl" else _bernoulli_kl(implicit, target)


def _bernoulli_kl(p_logit: Tensor, q_logit: Tensor) -> Tensor:
    def term(p: Tensor, q: Tensor) -> Tensor:
        return p.sigmoid() * (logsigmoid(p) - logsigmoid(q))

    return term(p_logit, q_logit) + term(-p_logit, -q_logit)


@with_soft_labels
def ipo(pair: Pair, *, beta: float, per_token: bool = True) -> Tensor:
    """arXiv 2310.12036."""
    return ((pair.margin_per_token if per_token else pair.margin) - 1 / (2 * beta)) ** 2


def cdpo(pair: Pair, *, beta: float, flip_rate: float = 0.1) -> Tensor:
    """DPO with label smoothing."""
    return logistic(beta * pair.margin, flip_rate + (1 - 2 * flip_rate) * pair.probability)


def rdpo(pair: Pair, *, beta: float, flip_rate: float = 0.1) -> Tensor:
    """arXiv 2403.00409. It undoes the smoothing that flips cause, so a label can lie beyond 1."""
    return logistic(beta * pair.margin, (pair.probability - flip_rate) / (1 - 2 * flip_rate))


@with_soft_labels
def hinge(pair: Pair, *, beta: float) -> Tensor:
    """SLiC's loss on DPO's margin (arXiv 2309.06657)."""
    return (1 - beta * pair.margin).relu()


@with_soft_labels
def simpo(pair: Pair, *, beta: float, gamma: float) -> Tensor:
    """arXiv 2405.14734."""
    margin = pair.chosen_logps / pair.chosen_length - pair.rejected_logps / pair.rejected_length
    return -logsigmoid(beta * margin - gamma)


@with_soft_labels
def odds_ratio(pair: Pair) -> Tensor:
    """ORPO's preference term (arXiv 2403.07691): -log sigmoid(log odds(chosen) - log odds(rejected))."""
    chosen_log_odds = _log_odds(pair.chosen_logps / pair.chosen_length)
    rejected_log_odds = _log_odds(pair.rejected_logps / pair.rejected_length)
    return -logsigmoid(chosen_log_odds - rejected_log_odds)


def _log_odds(logps: Tensor) -> Tensor:
    """log(p / (1 - p)). A response that has been learnt by heart has p = 1 in fp32, and would give infinity."""
    logps = logps.clamp(max=-torch.finfo(logps.dtype).eps)
    return logps - torch.log(-torch.expm1(logps))


@with_soft_labels
def apo(pair: Pair, *, beta: float, variant: str = "zero") -> Tensor:
    """arXiv 2408.06266."""
    if variant == "zero":
        return (-beta * pair.chosen_log_ratio).sigmoid() + (beta * pair.rejected_log_ratio).sigmoid()
    if variant == "down":
        return (beta * pair.chosen_log_ratio).sigmoid() + (-beta * pair.margin).sigmoid()
    raise InputError(f"APO has no variant {variant!r}. Use zero or down.")


def mm_dpo(pair: Pair, *, beta: float, beta_range: float, gap_rate: float, eta: float) -> Tensor:
    """arXiv 2502.10391."""
    scaled_beta = beta * (1 - beta_range * torch.expm1(-gap_rate * pair.reward_margin.relu()))
    return logistic(scaled_beta * pair.margin, pair.probability) - eta * pair.chosen_logps / pair.chosen_length


def copg(pair: Pair, *, beta: float) -> Tensor:
    """arXiv 2406.19185. It is zero for every pair at the optimum."""
    return (pair.reward_margin - beta * pair.margin) ** 2


def kto(log_ratios: Tensor, desirable: Tensor, kl: float, *, beta: float) -> Tensor:
    """arXiv 2402.01306, for each response."""
    return (beta * torch.where(desirable, kl - log_ratios, log_ratios - kl)).sigmoid()


def pro(logps: Tensor, lengths: Tensor, margins: Tensor, *, eta: float) -> Tensor:
    """arXiv 2306.17492, for one ranking, best first. `margins[k, i]` is how far response k leads response i."""
    count = len(logps)
    means = logps / lengths
    loss = -eta * (count - 1) ** 2 * logps[0]
    for k in range(count - 1):
        if (is_worse := margins[k] > 0).any():
            winner = margins[k].max() * means[k : k + 1]
            losers = (margins[k] * means)[is_worse]
            loss = loss - torch.cat([winner, losers]).log_softmax(0)[0]
    return loss


def a_lol(logps: Tensor, ref_logps: Tensor, advantages: Tensor, *, clip: float) -> Tensor:
    """arXiv 2305.14718, for each response."""
    return -advantages * (logps.detach() - ref_logps).exp().clamp(1 - clip, 1 + clip) * logps
