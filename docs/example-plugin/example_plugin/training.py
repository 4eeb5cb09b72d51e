"""Losses, an advantage and an algorithm."""

from statistics import median
from typing import Any

from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.extend import DpoSettings, Group, Pair, Tokens


def exponential(pair: Pair, *, beta: float) -> Tensor:
    """`align dpo --loss exponential`."""
    return (-beta * pair.margin).exp()


def truncated_reinforce(tokens: Tokens, *, max_ratio: float = 2.0) -> Tensor:
    """`align grpo --loss truncated-reinforce`. The ratio is a weight with no gradient, so no token is dropped."""
    return -tokens.ratio.detach().clamp(max=max_ratio) * tokens.advantages * tokens.logprobs


def median_baseline(group: Group) -> list[float]:
    """`align grpo --advantage median`."""
    return [reward - median(group.rewards) for reward in group.rewards]


def with_margin(pair: Pair, *, beta: float, margin: float) -> Tensor:
    return -logsigmoid(beta * pair.margin - margin)


class MarginDpo(DpoSettings):
    """DPO in which the chosen response must lead by a margin."""

    loss: Any = Field(with_margin, description="The loss on each pair.")
    margin: float = Field(1.0, ge=0, description="The lead in implicit reward that the chosen response should have.")
