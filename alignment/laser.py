"""LaSeR (arXiv 2510.14943): the policy learns to score its own response, in one token's log-prob after its end.

    align alignment/laser.py:Laser --model MODEL --data problems.jsonl --reward math --output runs/laser \\
        --reward-token '<|vision_start|>'

    self-reward = scale * (log p(reward token | prompt, response, stop token) - c)

From the authors' code: the squared error to the 0/1 reward, with balanced classes and no truncated responses; the
blend into the advantage; and the defaults. They set c by hand. We measure it, as the mean over the first step's
finished responses. In the blend, we give a truncated response a self-reward of 0.

OUTPUT, and its best/, open as a `self-reward`. Above 0.5 means right.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from rewardkit import InputError
from rewardkit.extend import (
    Example,
    Group,
    Grpo,
    GrpoSettings,
    Loss,
    PolicySample,
    Trajectory,
    require_binary_scores,
    with_default,
)


@dataclass(frozen=True)
class LaserSample(PolicySample):
    #: 1 or 0, or None for a truncated response.
    outcome: float | None = None
    error_weight: float = 0.0


class LaserAlgorithm(Grpo):
    settings: "Laser"
    offset: float | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.token_id = self.sampler.renderer.tokenizer.get_added_vocab().get(self.settings.reward_token)
        if self.token_id is None or self.token_id in self.sampler.renderer.stop_ids:
            raise InputError("`reward_token` must be one of the tokenizer's special tokens, and not a stop token.")

    def prepare_step(self, *arguments: Any) -> Any:
        if self.settings.blend_weight and self.settings.blend_after >= self.steps:
            raise InputError(f"the run ends at step {self.steps}. Lower `blend_after`, or set `blend_weight` to 0.")
        return super().prepare_step(*arguments)

    def token_logprobs(self, responses: list[Trajectory]) -> list[float]:
        """The reward token's log-prob after each response, with no gradient."""
        examples = [Example(response.prompt_ids + response.token_ids, [[self.token_id]]) for response in responses]
        return [float(logprobs) for logprobs in self.read_logprobs(examples)]

    def set_offset(self, offset: float) -> None:
        settings = self.settings
        if settings.reward_scale * -offset <= 1:
            cure = f"Choose a rarer `reward_token`, or a `reward_scale` well above {-1 / min(offset, -0.01):.2g}."
            raise InputError(f"the reward token's log-prob is {offset:.1f}, so a self-reward cannot reach 1. {cure}")
        self.offset = offset
        stored = {"token": settings.reward_token, "scale": settings.reward_scale, "temperature": settings.temperature}
        self.manifest["self_reward"] = stored | {"offset": offset}

    def advantages(self, groups: list[Group]) -> list[list[Tensor]]:
        advantages = super().advantages(groups)
        if self.offset is None or self.batch.step <= self.settings.blend_after:
            return advantages
        logprobs = iter(self.token_logprobs([response for group in groups for response in group.trajectories]))
        blend = self.settings.blend_weight
        for n, group in enumerate(groups):
            lifts = torch.tensor(
                [(next(logprobs) - self.offset) * response.finished for response in group.trajectories]
            )
            rewards = (self.settings.reward_scale * lifts).clamp(0, 1)
            if len(rewards) > 1 and rewards.std() > 0.1:
                own = (rewards - rewards.mean()) / rewards.std()
                advantages[n] = [(1 - blend) * plain + blend * z for plain, z in zip(advantages[n], own, strict=True)]
        return advantages

    def policy_sample(self, trajectory: Trajectory, *arguments: Any) -> LaserSample:
        outcome = float(trajectory.score.value == 1) if trajectory.finished else None
        return LaserSample(**vars(super().policy_sample(trajectory, *arguments)), outcome=outcome)

    def training_samples(self, groups: list[Group]) -> list[LaserSample]:
        require_binary_scores(groups, self.distributed)
        if self.offset is None:
            finished = [response for group in groups for response in group.trajectories if response.finished]
            if logprobs := self.distributed.concatenate(self.token_logprobs(finished)):
                self.set_offset(fmean(logprobs))
        samples = super().training_samples(groups)
        counts = Counter(self.distributed.concatenate(sample.outcome for sample in samples))
        # The loss is divided by this total. What is left is half the mean error of each class.
        total = sum(self.distributed.concatenate(map(self.count, samples)))
        weights = {outcome: total / (2 * count) for outcome, count in counts.items() if outcome is not None}
        return [replace(sample, error_weight=weights.get(sample.outcome, 0.0)) for sample in samples]

    def is_idle(self, sample: LaserSample) -> bool:
        return not sample.error_weight and super().is_idle(sample)

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """One pass reads each response, and the reward token after it."""
        longer = [Example(example.prompt, [[*example.responses[0], self.token_id]]) for example in examples]
        responses = super().logprobs(longer)
        self.last_logprobs = torch.stack([logprobs[-1] for logprobs in responses])
        return [logprobs[:-1] for logprobs in responses]

    def compute_loss(self, samples: Sequence[LaserSample]) -> Loss:
        loss = super().compute_loss(samples)
        rewards = self.settings.reward_scale * (self.last_logprobs - (self.offset or 0.0))
        outcomes, weights = rewards.new_tensor([(sample.outcome or 0, sample.error_weight) for sample in samples]).T
        error = (weights * (rewards - outcomes) ** 2).sum()
        return Loss(loss.total + self.settings.error_weight * error, loss.metrics | {"self_reward_error": error.item()})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"offset": self.offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state["offset"] is not None:
            self.set_offset(state["offset"])


class Laser(GrpoSettings):
    """GRPO on a 0/1 reward, in which the policy also learns to score its own responses."""

    algorithm_class = LaserAlgorithm

    reward_token: str = Field(description="A special token that no text uses. Its log-prob holds the self-reward.")
    reward_scale: float = Field(0.1, gt=0, description="The self-reward for each nat that this log-prob has risen.")
    error_weight: float = Field(0.1, gt=0, description="The weight of the self-reward's squared error in the loss.")
    blend_weight: float = Field(0.1, ge=0, le=1, description="The self-reward's fraction of the advantage.")
    blend_after: int = Field(200, ge=0, description="Steps before the self-reward enters the advantage.")
    beta: float = with_default(GrpoSettings, "beta", 0.0)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.has_episodes or self.masks_vocabulary or self.stop:
            raise ValueError("LaSeR takes no `environment`, `tools`, `stop`, `top_p` or `top_k`. Remove them.")
        return self
