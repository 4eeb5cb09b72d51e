"""align alignment/oreo.py:Oreo --model MODEL --data responses.jsonl --output runs/oreo

OREO (arXiv 2412.16145): offline RL on single responses with rewards, with no pairs. The policy and a value model V
learn to agree with the soft Bellman equation. With lr the log-ratio of a token, policy over reference:

    e_t = V(the prefix before t) + beta * (the sum of lr from t to the end) - reward
    value loss  = the mean of e_t^2, with the policy fixed
    policy loss = the mean of e_t^2, with a gradient only through lr_t, + kl_weight * the mean of the exact KL

With --level step, t runs over steps. The losses and defaults are from the authors' code. It is our choice that the stop
token is a step of its own, so that V also learns the value of a whole response. RUN/learners/value opens as a reward.

A row needs `scores`, or a true or false `label` (a reward of 1 or 0). Or give a --reward to score its responses.
"""

from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from rewardkit.extend import Loss, Row, ValueAlgorithm, ValuedResponse, ValueSettings, with_default


def residuals(values: Tensor, log_ratios: Tensor, reward: float, beta: float) -> tuple[Tensor, Tensor]:
    """e_t for each action, twice: with a gradient through V alone, and through the action's own log-ratio alone."""
    fixed = log_ratios.detach()
    targets = reward - beta * fixed.flip(0).cumsum(0).flip(0)
    return values - targets, values.detach() - targets + beta * (log_ratios - fixed)


class SoftBellman(ValueAlgorithm):
    def response_loss(self, response: ValuedResponse) -> Loss:
        settings = self.settings
        row = response.row
        reward = row.scores[0] if row.scores else float(row.desirable)
        log_ratios = response.logprobs - response.ref_logprobs
        values = response.values[:-1]
        if settings.level == "step":
            edges = sorted({0, *response.step_ends, len(log_ratios)})
            log_ratios = torch.stack([log_ratios[start:end].sum() for start, end in pairwise(edges)])
            values = values[edges[:-1]]
        value_loss, policy_loss = (
            errors.square().mean() for errors in residuals(values, log_ratios, reward, settings.beta)
        )
        kl = response.kl.mean()
        metrics = {"value_loss": value_loss.item(), "kl": response.kl.sum().item()}
        return Loss(value_loss + policy_loss + settings.kl_weight * kl, metrics)


class Oreo(ValueSettings):
    """A policy and a value model, by the soft Bellman equation on responses with rewards."""

    algorithm_class: ClassVar[Any] = SoftBellman
    uses_reference: ClassVar[bool] = True
    base_learning_rate: ClassVar[float] = 5e-6
    large_model_factor: ClassVar[float] = 1.0

    critic: Any = with_default(ValueSettings, "critic", "policy")
    batch_size: int = with_default(ValueSettings, "batch_size", 128)
    beta: float = Field(0.03, gt=0, description="The KL weight in the Bellman equation, in the reward's units.")
    kl_weight: float = Field(0.01, ge=0, description="The weight of a further loss on each token's exact KL.")
    level: Literal["token", "step"] = Field("token", description="What counts as one action.")

    def validate_row(self, row: Row) -> str | None:
        if self.reward is None and row.scores is None and row.desirable is None:
            return "rewards are needed, from `scores`, from a true or false `label`, or from --reward"
        return super().validate_row(row)
