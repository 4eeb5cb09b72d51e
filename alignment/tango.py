"""RL Tango (arXiv 2505.15034): a generative verifier learns from outcomes alone, and its step marks reward the policy.

    align alignment/tango.py:Tango --model MODEL --data problems.jsonl --reward math --output runs/tango

From the authors' code: both models' advantages, the class weights, the schedules and the defaults. We differ: the
prompt is that of `step-judge`, the format reward is all or nothing, the policy is paid from one check of each response,
and the verifier takes one on-policy update in a step. OUTPUT/learners/verifier opens as a `step-judge`.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from rewardkit.extend import (
    Group,
    Grpo,
    GrpoSettings,
    Loss,
    PolicySample,
    Sampling,
    StepVerifier,
    require_binary_scores,
    with_default,
)

FORMAT_REWARD = 0.8
#: Of the moving average of each class's count.
MOMENTUM = 0.8


def standardised(values: Sequence[float]) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.float64)
    return ((tensor - tensor.mean()) / (tensor.std() + 1e-6) if len(values) > 1 else tensor * 0).float()


class Verifier(StepVerifier[PolicySample]):
    has_reference = True
    #: The wrong and the right responses in a step, as moving averages.
    class_counts: Sequence[float] = ()

    @property
    def model(self) -> str | None:
        return self.settings.verifier

    @property
    def learning_rate(self) -> float:
        return self.settings.verifier_learning_rate or super().learning_rate

    def sampling(self) -> Sampling:
        return Sampling(self.settings.verifier_tokens, self.settings.temperature)

    def trains_alone(self, step: int) -> bool:
        return step <= self.settings.verifier_warmup

    def is_due(self, step: int) -> bool:
        return self.trains_alone(step) or (step - self.settings.verifier_warmup) % self.settings.verifier_every == 0

    def observe(self, groups: list[Group]) -> None:
        require_binary_scores(groups, self.distributed)

    def class_weights(self, outcomes: list[bool]) -> list[float]:
        """For wrong and right responses: 1 / sqrt(the class's count), scaled to a mean of 1 over the step."""
        counts = [outcomes.count(False), outcomes.count(True)]
        pairs = zip(self.class_counts or counts, counts, strict=True)
        self.class_counts = [MOMENTUM * old + (1 - MOMENTUM) * new for old, new in pairs]
        weights = [count**-0.5 if count else 0.0 for count in self.class_counts]
        return [weight / fmean([weights[outcome] for outcome in outcomes] or [1]) for weight in weights]

    def training_samples(self, groups: list[Group]) -> list[PolicySample]:
        outcomes = [trajectory.score.value == 1 for group in groups for trajectory in group.trajectories]
        weights = self.class_weights(self.distributed.concatenate(outcomes))
        samples = []
        hits: list[tuple[bool, bool]] = []
        verified = self.verify(groups, self.settings.group_size, logprobs=self.settings.beta > 0)
        for outcome, checks in zip(outcomes, verified, strict=True):
            hits += [(outcome, check.final == outcome) for check in checks]
            rewards = [(check.final == outcome) + FORMAT_REWARD * (check.final is not None) for check in checks]
            for check, advantage in zip(checks, weights[outcome] * standardised(rewards), strict=True):
                answer = check.trajectory
                samples.append(PolicySample(answer.example, answer.old_logprobs, answer.ref_logprobs, advantage))
        hits = self.distributed.concatenate(hits)
        recalls = [[agrees for outcome, agrees in hits if outcome == side] for side in (False, True)]
        self.metrics["balanced_accuracy"] = fmean(map(fmean, recalls)) if all(recalls) else None
        return samples

    def compute_loss(self, samples: Sequence[PolicySample]) -> Loss:
        losses = []
        for sample, logprobs in zip(samples, self.logprobs([sample.example for sample in samples]), strict=True):
            log_ratio = (sample.ref_logprobs.to(logprobs.device) - logprobs).clamp(max=20)
            kl = log_ratio.expm1() - log_ratio
            losses.append((self.settings.beta * kl - float(sample.advantages) * logprobs).mean())
        return Loss(torch.stack(losses).sum())

    def state_dict(self) -> dict[str, Any]:
        return {"class_counts": list(self.class_counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.class_counts = state["class_counts"]


class TangoAlgorithm(Grpo):
    settings: "Tango"

    def advantages(self, groups: list[Group]) -> list[list[Tensor]]:
        settings = self.settings
        blend = self.metrics["marks_weight"] = settings.marks_weight * settings.marks_decay**self.progress
        checks = iter(self.learners["verifier"].verify(groups, 1))
        advantages = []
        for group, outcomes in zip(groups, super().advantages(groups), strict=True):
            marks = [[span for check in next(checks) for span in check.spans] for _ in group.trajectories]
            rewards = iter(standardised([(2 * span.reward - 1) / len(spans) for spans in marks for span in spans]))
            advantages.append([(1 - blend) * outcome for outcome in outcomes])
            for trajectory, spans, advantage in zip(group.trajectories, marks, advantages[-1], strict=True):
                for end in self.last_tokens(group, trajectory, spans):
                    advantage[: end + 1] += blend * next(rewards)
        return advantages


class Tango(GrpoSettings):
    """GRPO on a 0/1 reward and on step marks, from a generative verifier that learns alongside."""

    algorithm_class = TangoAlgorithm
    learner_classes: ClassVar[dict[str, Any]] = {"verifier": Verifier}

    verifier: Any = Field(None, description="The model that the verifier starts from. By default --model.")
    verifier_learning_rate: float | None = Field(None, gt=0, description="The verifier's. By default the policy's.")
    verifier_tokens: int = Field(1024, ge=1, description="The most tokens in one check of a response.")
    verifier_warmup: int = Field(40, ge=0, description="Steps at the start in which only the verifier learns.")
    verifier_every: int = Field(3, ge=1, description="After those, the verifier learns once in this many steps.")
    marks_weight: float = Field(0.1, ge=0, le=1, description="The step marks' fraction of the advantage, at first.")
    marks_decay: float = Field(0.01, gt=0, le=1, description="That falls exponentially over the run, by this factor.")
    group_size: int = with_default(GrpoSettings, "group_size", 5)
    beta: float = with_default(GrpoSettings, "beta", 0.001)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.has_episodes:
            raise ValueError("Tango's verifier reads one response, so it takes no `environment` or `tools`.")
        return self
