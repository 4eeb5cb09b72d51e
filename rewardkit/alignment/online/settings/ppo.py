"""The settings of PPO, and of its pairwise relative P3O."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.alignment.online.settings.shared import (
    NO_SPANS_IN_EPISODES,
    OnlineSettings,
    PolicyGradientSettings,
    RankFilter,
)
from rewardkit.rollouts.step_rewards import Shaping


class PpoSettings(PolicyGradientSettings, OnlineSettings):
    """Proximal Policy Optimization, with a critic."""

    trainer: ClassVar[str] = "rewardkit.alignment.online.ppo:PpoTrainer"
    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.ppo:Ppo"
    of_step_rewards: ClassVar[tuple[str, ...]] = (
        "step_threshold",
        "step_weight",
        "spans_replace_value",
        "step_rewards",
    )
    critic: Any = Field(
        "auto",
        description="reward (a copy of the reward model), policy (a copy of the policy), shared (a head on the policy) "
        "or a model's path. auto is reward where that reads the policy's tokens, and otherwise shared.",
    )
    critic_learning_rate: float | None = Field(
        None, gt=0, description="The critic's learning rate. By default the policy's, or more for a bare head."
    )
    critic_warmup: int = Field(0, ge=0, description="Steps at the start in which only the critic learns.")
    rank_filter: RankFilter | None = Field(
        None, description="Learn from one response of each group, drawn by its rank (PF-PPO)."
    )
    gamma: float = Field(1.0, ge=0, le=1, description="The discount for each token.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="GAE's lambda: 1 trusts returns, 0 trusts the critic.")
    value_clip: float = Field(0.2, gt=0, description="How far a value may move in a step.")
    value_weight: float = Field(0.1, gt=0, description="The weight of the critic's loss.")
    whiten_advantages: bool = Field(True, description="Standardise each step's advantages over its tokens.")
    adam_epsilon: float = Field(1e-5, gt=0, description="AdamW's epsilon.")
    step_rewards: Literal["clip-delta", "clip", "delta", "raw", "off"] = Field(
        "clip-delta", description="How a score's spans become rewards for steps. raw pays for every further step."
    )
    step_threshold: float | None = Field(
        None, description="Clip's threshold, in the spans' own units. By default the mean over a prompt's responses."
    )
    step_weight: float = Field(1.0, gt=0, description="The weight of step rewards against the score's value.")
    spans_replace_value: bool = Field(
        False, description="Count a reward that gives spans by those alone, as for a process model beside a verifier."
    )

    @model_validator(mode="after")
    def _each_ppo_setting_is_used(self) -> Self:
        self.refuse_with_one_update("value_clip")
        if self.has_episodes and self.step_rewards != "off":
            self.refuse_unused(self.of_step_rewards, NO_SPANS_IN_EPISODES)
        if self.group_size == 1:
            self.refuse_unused(["rank_filter"], "with one response in a group")
        if "clip" not in self.step_rewards:
            self.refuse_unused(["step_threshold"], f"when `step_rewards` is {self.step_rewards}")
        if self.step_rewards == "off":
            self.refuse_unused(["step_weight", "spans_replace_value"], "when `step_rewards` is off")
        return self

    @property
    def step_shaping(self) -> Shaping | None:
        if self.step_rewards == "off" or self.has_episodes:
            return None
        clips = "clip" in self.step_rewards
        takes_deltas = "delta" in self.step_rewards
        return Shaping(clips, takes_deltas, self.step_threshold, self.step_weight, self.spans_replace_value)


class P3oSettings(PolicyGradientSettings, OnlineSettings):
    """Pairwise Proximal Policy Optimization, with no critic."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.p3o:P3o"
    group_size: int = Field(2, ge=2, description="Responses sampled for each prompt. Every two of them are a pair.")
    clipping: Literal["joint", "separate"] = Field(
        "joint", description="Clip a pair's ratio (V2), or each response's (V1)."
    )
    ratio_limit: float = Field(10.0, ge=1, description="Joint clipping keeps a pair's weight within this factor of 1.")

    @model_validator(mode="after")
    def _each_p3o_setting_is_used(self) -> Self:
        self.refuse_with_one_update("clipping", "ratio_limit")
        if self.clipping == "separate":
            self.refuse_unused(["ratio_limit"], "with separate clipping")
        return self

    @property
    def compares_within_groups(self) -> bool:
        return True
