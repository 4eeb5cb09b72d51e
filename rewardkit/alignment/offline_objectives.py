"""Offline losses. An objective's keyword arguments are filled from the settings of the same names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.reward_models.losses import logistic


@dataclass(frozen=True)
class PairLogProbs:
    """Every tensor has one entry for each pair. Log-probs are summed over a response's tokens."""

    chosen: Tensor
    rejected: Tensor
    reference_chosen: Tensor
    reference_rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor
    chance: Tensor  # that chosen really is better: 1, or less for a soft label or a tie
    reward_gap: Tensor  # chosen's reward less rejected's; NaN where they are not known

    @classmethod
    def of(cls, logprobs: Tensor, reference: Tensor, lengths: Tensor, chance: Tensor, gap: Tensor) -> "PairLogProbs":
        """The first three are (pairs, 2), with the chosen response first."""
        sides = (side for both in (logprobs, reference, lengths) for side in both.unbind(1))
        return cls(*sides, chance=chance, reward_gap=gap)  # type: ignore[misc]

    @property
    def chosen_ratio(self) -> Tensor:
        return self.chosen - self.reference_chosen

    @property
    def rejected_ratio(self) -> Tensor:
        return self.rejected - self.reference_rejected

    @property
    def log_ratio_gap(self) -> Tensor:
        return self.chosen_ratio - self.rejected_ratio

    @property
    def gap_per_token(self) -> Tensor:
        return self.chosen_ratio / self.chosen_length - self.rejected_ratio / self.rejected_length

    def swapped(self) -> "PairLogProbs":
        return PairLogProbs(
            *(self.rejected, self.chosen, self.reference_rejected, self.reference_chosen),
            *(self.rejected_length, self.chosen_length, 1 - self.chance, -self.reward_gap),
        )


def with_soft_labels(objective: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The mean of a loss over which response really is better."""

    @wraps(objective)
    def expected(pair: PairLogProbs, **settings: Any) -> Tensor:
        return pair.chance * objective(pair, **settings) + (1 - pair.chance) * objective(pair.swapped(), **settings)

    return expected


def dpo(pair: PairLogProbs, *, beta: float) -> Tensor:
    """Direct Preference Optimization (arXiv 2305.18290)."""
    return logistic(beta * pair.log_ratio_gap, pair.chance)


def rpo(pair: PairLogProbs, *, variant: str, beta: float, eta: float, distance: str) -> Tensor:
    if variant == "reward-aware":
        return reward_aware(pair, beta=beta, eta=eta, distance=distance)
    return (regularized_sum if variant == "regularized-sum" else regularized)(pair, beta=beta, eta=eta)


def regularized(pair: PairLogProbs, *, beta: float, eta: float) -> Tensor:
    """DPO plus imitation of the chosen response (arXiv 2405.16436's mean form, and arXiv 2404.19733)."""
    return dpo(pair, beta=beta) - eta * pair.chosen / pair.chosen_length


def regularized_sum(pair: PairLogProbs, *, beta: float, eta: float) -> Tensor:
    """The form behind the main results of arXiv 2405.16436."""
    return dpo(pair, beta=beta) - eta * beta * pair.chosen


def reward_aware(pair: PairLogProbs, *, beta: float, eta: float, distance: str) -> Tensor:
    """Match the policy's implied reward gap to the true one (NeMo-Aligner's RPO)."""
    implied = beta * pair.log_ratio_gap
    target = eta * pair.reward_gap
    if distance == "squared":
        return (implied - target) ** 2
    return _bernoulli_kl(target, implied) if distance == "backward-kl" else _bernoulli_kl(implied, target)


def _bernoulli_kl(p_logit: Tensor, q_logit: Tensor) -> Tensor:
    def term(p: Tensor, q: Tensor) -> Tensor:
        return p.sigmoid() * (logsigmoid(p) - logsigmoid(q))

    return term(p_logit, q_logit) + term(-p_logit, -q_logit)


@with_soft_labels
def ipo(pair: PairLogProbs, *, beta: float, per_token: bool) -> Tensor:
    """arXiv 2310.12036."""
    return ((pair.gap_per_token if per_token else pair.log_ratio_gap) - 1 / (2 * beta)) ** 2


def cdpo(pair: PairLogProbs, *, beta: float, flip_rate: float) -> Tensor:
    """DPO with smoothed labels."""
    return logistic(beta * pair.log_ratio_gap, flip_rate + (1 - 2 * flip_rate) * pair.chance)


def rdpo(pair: PairLogProbs, *, beta: float, flip_rate: float) -> Tensor:
    """arXiv 2403.00409. It undoes the smoothing that flips cause, so a label can lie beyond 1."""
    return logistic(beta * pair.log_ratio_gap, (pair.chance - flip_rate) / (1 - 2 * flip_rate))


@with_soft_labels
def hinge(pair: PairLogProbs, *, beta: float) -> Tensor:
    """SLiC's loss on DPO's gap (arXiv 2309.06657)."""
    return (1 - beta * pair.log_ratio_gap).relu()


@with_soft_labels
def simpo(pair: PairLogProbs, *, beta: float, gamma: float) -> Tensor:
    """arXiv 2405.14734."""
    return -logsigmoid(beta * (pair.chosen / pair.chosen_length - pair.rejected / pair.rejected_length) - gamma)


@with_soft_labels
def apo(pair: PairLogProbs, *, beta: float, variant: str) -> Tensor:
    """arXiv 2408.06266."""
    if variant == "zero":
        return (-beta * pair.chosen_ratio).sigmoid() + (beta * pair.rejected_ratio).sigmoid()
    return (beta * pair.chosen_ratio).sigmoid() + (-beta * pair.log_ratio_gap).sigmoid()


def mm_dpo(pair: PairLogProbs, *, beta: float, beta_range: float, gap_rate: float, eta: float) -> Tensor:
    """arXiv 2502.10391."""
    own_beta = beta * (1 - beta_range * torch.expm1(-gap_rate * pair.reward_gap.relu()))
    return logistic(own_beta * pair.log_ratio_gap, pair.chance) - eta * pair.chosen / pair.chosen_length


def copg(pair: PairLogProbs, *, beta: float) -> Tensor:
    """arXiv 2406.19185. It is zero for every pair at the optimum."""
    return (pair.reward_gap - beta * pair.log_ratio_gap) ** 2


def kto(log_ratios: Tensor, desirable: Tensor, kl: float, *, beta: float) -> Tensor:
    """arXiv 2402.01306, for each response."""
    return (beta * torch.where(desirable, kl - log_ratios, log_ratios - kl)).sigmoid()


def pro(logprobs: Tensor, lengths: Tensor, gaps: Tensor, *, eta: float) -> Tensor:
    """arXiv 2306.17492, for one ranking, best first. `gaps[k, i]` is how far response k leads response i."""
    count = len(logprobs)
    means = logprobs / lengths
    loss = -eta * (count - 1) ** 2 * logprobs[0]
    for k in range(count - 1):
        if (is_worse := gaps[k] > 0).any():
            own = gaps[k].max() * means[k : k + 1]
            others = (gaps[k] * means)[is_worse]
            loss = loss - torch.cat([own, others]).log_softmax(0)[0]
    return loss


def a_lol(logprobs: Tensor, reference: Tensor, advantages: Tensor, *, clip: float) -> Tensor:
    """arXiv 2305.14718, for each response."""
    return -advantages * (logprobs.detach() - reference).exp().clamp(1 - clip, 1 + clip) * logprobs
