"""Losses, an advantage, an algorithm and a kind of reward model."""

from statistics import median
from typing import Any

from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.extend import BradleyTerrySettings, BradleyTerryTrainer, DpoSettings, Group, Pair, Tokens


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


class HingeTrainer(BradleyTerryTrainer):
    def pair_loss(self, chosen: Tensor, rejected: Tensor, row: Any) -> Tensor:
        """`row.p_first` is the probability that chosen is better: 1, or 0.5 for a tie."""
        lead = self.settings.lead
        return row.p_first * (lead - chosen + rejected).relu() + (1 - row.p_first) * (lead + chosen - rejected).relu()


class HingeRewardModel(BradleyTerrySettings):
    """`train-rm --kind hinge --lead 2`."""

    trainer = HingeTrainer
    lead: float = Field(1.0, gt=0, description="The lead in reward at which a pair has no loss.")
