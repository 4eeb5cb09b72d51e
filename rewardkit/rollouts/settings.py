"""The settings that a rollout source reads. Each algorithm's settings override the properties that it needs."""

import sys
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from rewardkit.engine.settings import NEW_TOKENS_HELP, TrainSettings
from rewardkit.generation.settings import DecodingSettings, GeneratorSettings
from rewardkit.rollouts.episodes.settings import EpisodeSettings
from rewardkit.rollouts.rewards import RewardRules
from rewardkit.rollouts.step_rewards import Shaping

IMPORTANCE_CAP = 2.0


class KlPenalty(NamedTuple):
    beta: float = 0.0
    target: float | None = None
    horizon: int = 1


class Opponents(NamedTuple):
    """Responses from outside a group, against which its own are scored."""

    #: The reference's weight in the blend of logits that writes them.
    reference_fraction: float
    #: Whether a group has one opponent, which is the row's own response if it has one. If not, each response has one.
    is_baseline: bool = False


class TaskKind(NamedTuple):
    """A kind of task that an algorithm derives from its rollouts."""

    #: The most that a step takes.
    per_step: int
    #: Anything that `reward` takes. None is the run's.
    reward: Any = None


class RolloutSettings(EpisodeSettings, DecodingSettings, GeneratorSettings, TrainSettings):
    #: The settings that have an effect only if the reward gives spans.
    of_step_rewards: ClassVar[tuple[str, ...]] = ()

    group_size: int = Field(2, ge=1, description="Responses sampled for each prompt.")
    max_new_tokens: int = Field(None, ge=1, description=NEW_TOKENS_HELP)  # type: ignore[assignment]
    temperature: float = Field(1.0, gt=0, description="The temperature of sampling, and of every log-prob.")
    eval_samples: int | None = Field(
        None, ge=1, description="Responses to each held-out prompt. By default --group-size."
    )
    eval_temperature: float | None = Field(
        None,
        ge=0,
        description="The temperature of held-out responses. By default --temperature. "
        "0 is greedy decoding, with one response to each prompt.",
    )
    max_failure_rate: float = Field(
        0.5, ge=0, lt=1, description="Stop when over this fraction of responses gets no score, three steps in a row."
    )
    max_engine_gap: float = Field(
        0.3, gt=0, description="Stop when the mean mismatch between vLLM's and the trainer's log-probs exceeds this."
    )

    @property
    def kl_penalty(self) -> KlPenalty:
        return KlPenalty()

    @property
    def reward_rules(self) -> RewardRules | None:
        """None if the reward is only measured."""
        return None

    @property
    def step_shaping(self) -> Shaping | None:
        """How a score's spans become step rewards. None if only its value is used."""
        return None

    @property
    def opponents(self) -> Opponents | None:
        return None

    @property
    def compares_within_groups(self) -> bool:
        """Whether only the differences between a group's rewards matter."""
        return False

    @property
    def learns_from_reference(self) -> bool:
        return self.kl_penalty.beta > 0

    @property
    def updates_once(self) -> bool:
        """Whether a step has one update, which therefore sees the weights that sampled."""
        return False

    @property
    def max_importance_weight(self) -> float:
        return IMPORTANCE_CAP

    @property
    def staleness(self) -> int:
        """How many steps ahead of training a batch is sampled."""
        return 0

    @property
    def needs_sampler_masks(self) -> bool:
        return self.masks_vocabulary and self.staleness > 0

    @property
    def refills(self) -> int:
        """How often a step may sample further prompts, to take the place of zero-variance groups."""
        return 0

    @property
    def added_prompts(self) -> int:
        """How many more prompts the algorithm's `step_prompts` may return than it gets."""
        return 0

    @property
    def task_kinds(self) -> dict[str, TaskKind]:
        """By name, what the algorithm's `derive_tasks` may return."""
        return {}

    @property
    def max_response_tokens(self) -> int:
        """The most that the policy writes in one response or episode."""
        if not self.has_episodes:
            return self.max_new_tokens
        return min(self.max_episode_tokens or sys.maxsize, self.max_turns * self.max_new_tokens)

    @property
    def scorer_name(self) -> str:
        return "the environment or the reward" if self.has_episodes else "the reward"
