"""PRIME (arXiv 2502.01456): a second language model learns from outcomes, and its log-ratios reward each token.

    align alignment/prime.py:Prime --model MODEL --data problems.jsonl --reward math --output runs/prime

From the authors' code: the PRM's loss, both terms of the advantage with equal weights, the filter on accuracy, rewards
from the PRM before its update, and the defaults. Their learning rates at 7B are 5e-7, and 1e-6 for the PRM; ours follow
the model's size, in that ratio. We differ in two ways: the PRM takes one update in a step, and filtered prompts are not
replaced unless you give --drop-equal-groups --max-refills N.

OUTPUT/learners/prm opens as an `implicit` reward, whose score is the logit that it was trained on. The reward
reads a whole text and a stop token, so the two differ for a truncated response, and for one with a given prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from rewardkit.extend import (
    Example,
    Group,
    Grpo,
    GrpoSettings,
    LanguageModelLearner,
    Loss,
    PolicySample,
    Sampling,
    require_binary_scores,
    whitened,
    with_default,
)


@dataclass(frozen=True)
class LabelledResponse:
    example: Example
    ref_logprobs: Tensor
    is_right: bool


class ImplicitPrm(LanguageModelLearner[LabelledResponse]):
    has_reference = True

    @property
    def learning_rate(self) -> float:
        return self.settings.prm_learning_rate or 2 * super().learning_rate

    def sampling(self) -> Sampling:
        return Sampling(max_new_tokens=1, temperature=1.0)  # it only reads, whatever the policy's temperature

    def observe(self, groups: list[Group]) -> None:
        require_binary_scores(groups, self.distributed)

    def log_ratios(self, groups: list[Group]) -> list[list[Tensor]]:
        """log(PRM / reference) for each token. The PRM goes on to learn from these same responses."""
        read = [group.trajectories for group in self.reread(groups)]
        responses = [response for group in read for response in group]
        self.samples = [LabelledResponse(r.example, r.ref_logprobs, r.score.value == 1) for r in responses]
        return [[response.old_logprobs - response.ref_logprobs for response in group] for group in read]

    def training_samples(self, groups: list[Group]) -> list[LabelledResponse]:
        return self.samples

    def compute_loss(self, samples: Sequence[LabelledResponse]) -> Loss:
        pairs = zip(self.logprobs([sample.example for sample in samples]), samples, strict=True)
        sums = torch.stack([(logprobs - sample.ref_logprobs.to(logprobs.device)).sum() for logprobs, sample in pairs])
        labels = sums.new_tensor([sample.is_right for sample in samples])
        return Loss(binary_cross_entropy_with_logits(self.settings.prm_beta * sums, labels, reduction="sum"))

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"kind": "implicit", "beta": self.settings.prm_beta}


def to_go(rewards: Tensor) -> Tensor:
    """For each token, the sum from there to the end."""
    return rewards.flip(0).cumsum(0).flip(0)


def process_returns(log_ratios: list[Tensor]) -> list[Tensor]:
    """For one group: the return of each token, with a leave-one-out baseline from the responses' mean log-ratios."""
    size = len(log_ratios)
    total = sum(response.mean() for response in log_ratios)
    return [to_go((size * response - total) / max(1, size - 1)) for response in log_ratios]


class PrimeAlgorithm(Grpo):
    settings: "Prime"

    def training_samples(self, groups: list[Group]) -> list[PolicySample]:
        def is_kept(group: Group) -> bool:
            accuracy = fmean(trajectory.score.value == 1 for trajectory in group.trajectories)
            return self.settings.min_accuracy <= accuracy <= self.settings.max_accuracy

        kept = list(filter(is_kept, groups))
        self.metrics["kept_prompts"] = sum(self.distributed.gather(len(kept)))
        return super().training_samples(kept)

    def advantages(self, groups: list[Group]) -> list[list[Tensor]]:
        log_ratios = self.learners["prm"].log_ratios(groups)
        peaks = (float(to_go(response).abs().max()) for group in log_ratios for response in group)
        largest = max(self.distributed.concatenate(peaks), default=0.0) or 1.0
        returns = [
            outcome + process / largest
            for outcomes, group in zip(super().advantages(groups), log_ratios, strict=True)
            for outcome, process in zip(outcomes, process_returns(group), strict=True)
        ]
        advantages = iter(whitened(returns, self.distributed.concatenate))
        return [[next(advantages) for _ in group.trajectories] for group in groups]


class Prime(GrpoSettings):
    """RLOO on a 0/1 reward, plus token rewards from an implicit process reward model (PRM) that learns alongside."""

    algorithm_class = PrimeAlgorithm
    learner_classes: ClassVar[dict[str, Any]] = {"prm": ImplicitPrm}

    prm_beta: float = Field(0.05, gt=0, description="The PRM's logit is this times its log-ratio to the reference.")
    prm_learning_rate: float | None = Field(None, gt=0, description="The PRM's. By default twice the policy's.")
    min_accuracy: float = Field(0.2, ge=0, le=1, description="Leave out a prompt if fewer of its responses are right.")
    max_accuracy: float = Field(0.8, ge=0, le=1, description="Leave out a prompt if more of its responses are right.")
    group_size: int = with_default(GrpoSettings, "group_size", 4)
    beta: float = with_default(GrpoSettings, "beta", 0.0)
    advantage: Any = with_default(GrpoSettings, "advantage", "leave-one-out")
    averaging: Literal["sequence", "tokens", "fixed"] = with_default(GrpoSettings, "averaging", "tokens")
    scale_rewards: bool = Field(False, description="Standardise outcomes, which raises their weight against the PRM's.")

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.has_episodes:
            raise ValueError("PRIME's reward reads one response, so it takes no `environment` or `tools`.")
        if not any(self.min_accuracy <= n / self.group_size <= self.max_accuracy for n in range(self.group_size + 1)):
            raise ValueError("no group's accuracy can lie between `min_accuracy` and `max_accuracy`. Widen them.")
        return self
