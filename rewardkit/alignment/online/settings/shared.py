"""The parts of the online algorithms' settings. An algorithm's class takes the parts that it uses.

Where two bases define one setting, pydantic takes the first. So a part that changes a default comes first.
"""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.alignment.learners.settings import LabelerSettings
from rewardkit.alignment.settings import BETA_HELP, PolicySettings
from rewardkit.engine.settings import EpochSettings, RunSettings, Saving, Schedule, TrainSettings
from rewardkit.generation.settings import FREE_ON_RESUME
from rewardkit.rollouts.episodes.settings import FREE_EPISODE_SETTINGS
from rewardkit.rollouts.rewards import RewardRules
from rewardkit.rollouts.settings import IMPORTANCE_CAP, KlPenalty, RolloutSettings

#: AReaL's (arXiv 2505.24298).
STALE_IMPORTANCE_CAP = 5.0
NO_SPANS_IN_EPISODES = "in episodes, whose turns the environment rewards with `policy.reward`"
RankFilter = Literal["best", "best-random", "best-worst"]


class SamplingSettings(RolloutSettings, PolicySettings):
    """What every online algorithm takes, whatever its reward."""

    free_on_resume: ClassVar[set[str]] = (
        TrainSettings.free_on_resume | FREE_ON_RESUME | FREE_EPISODE_SETTINGS | {"max_engine_gap", "max_failure_rate"}
    )
    format_1_defaults: ClassVar[dict[str, Any]] = TrainSettings.format_1_defaults | {
        "response_faults": "skip",
        "max_new_tokens": 128,
    }
    base_learning_rate: ClassVar[float] = 3e-5
    large_model_factor: ClassVar[float] = 0.25
    needs_held_out: ClassVar[set[str]] = TrainSettings.needs_held_out | {"eval_samples", "eval_temperature"}

    eval_every: int | None = Field(
        None, ge=1, description="Steps between evaluations. By default a quarter of the run; with --monitor, a tenth."
    )
    schedule: Schedule = Field("constant", description="How the learning rate falls after its warm-up.")
    warmup_steps: int | None = Field(0, ge=0, description="Steps of rising learning rate.")
    max_eval_rows: int | None = Field(64, ge=1, description="Evaluate on at most this many held-out prompts.")
    average_with: Any = Field(None, description="A model whose weights are averaged into the reference (SALSA).")
    average_share: float = Field(
        0.5, ge=0, le=1, description="The fraction of each reference weight that comes from --average-with."
    )
    update_epochs: int = Field(1, ge=1, description="Passes over each step's responses.")

    @model_validator(mode="after")
    def _each_online_setting_is_used(self) -> Self:
        if self.lora_dropout:
            raise ValueError(
                "online methods take no `lora_dropout`: it makes a token's old and new log-probs differ before any "
                "update, and the sampler's too. Remove it."
            )
        if not self.learns_from_reference:
            self.refuse_unused(["average_with"], "where the loss does not read the reference")
        if self.average_with is None:
            self.refuse_unused(["average_share"], "without `average_with`")
        if self.generator == "local":
            self.refuse_unused(["max_engine_gap"], "when `generator` is local")
        if self.eval_temperature == 0:
            if self.eval_samples not in (None, 1):
                raise ValueError("at `eval_temperature` 0 a prompt has only one response. Remove `eval_samples`.")
            vars(self)["eval_samples"] = 1
        if self.needs_sampler_masks and self.generator != "local" and not self.top_k:
            raise ValueError(
                "with `max_staleness`, vLLM must list the tokens that `top_p` kept, and `top_k` bounds that list. "
                "Give a `top_k` too, such as 50, or remove one of the others."
            )
        if self.has_episodes and self.opponents:
            raise ValueError(
                "this algorithm sets each response against an opponent's single turn, so it takes no `environment` "
                "or `tools`. Choose grpo, ppo, p3o or online-dpo."
            )
        return self

    def minibatch_count(self, samples: int) -> int:
        """The optimiser steps in one pass over a step's training samples."""
        return 1

    @property
    def standardises(self) -> bool:
        """Whether the algorithm itself takes away the rewards' scale."""
        return False

    @property
    def holds_reference(self) -> bool:
        return not self.lora_rank or self.average_with is not None

    @property
    def sampling_engine(self) -> str | None:
        return self.generator

    def memory_savings(self) -> list[Saving]:
        on_a_server = Saving("--generator vllm-server", {"generator": "vllm-server"}, needs_gpu=True)
        return [on_a_server] * (self.generator != "vllm-server") + super().memory_savings()

    def memory_advice(self) -> list[str]:
        advice = ["--generator vllm"] * (self.generator == "local" and self.strategy in ("fsdp", "zero3"))
        return advice + ["another --vllm-memory-share"] * (self.generator == "vllm") + super().memory_advice()


class OnlineSettings(SamplingSettings, LabelerSettings, RunSettings):
    """The reward of a run, and its monitor."""

    trainer: ClassVar[str] = "rewardkit.alignment.online.trainer:OnlineTrainer"
    needs_reward: ClassVar[bool] = True
    reward: Any = Field(
        None,
        description="The reward to raise: a model, a verifier, file.py:function or a YAML spec. "
        "It is required, unless --environment gives rewards.",
    )
    monitor: Any = Field(None, description="A second reward, which is never trained on. It shows when quality falls.")
    on_alarm: Literal["warn", "stop", "stop-on-suspicion"] = Field(
        "warn", description="At a sign of reward hacking: go on; stop when --monitor has fallen; or stop at any alarm."
    )

    @model_validator(mode="after")
    def _has_its_rewards(self) -> Self:
        if self.needs_reward and self.reward is None and self.environment is None:
            raise ValueError("this algorithm needs `reward`, or an `environment` that gives rewards.")
        if self.labeler is not None and self.reward is None:
            raise ValueError("`labeler` trains the reward model, so it needs one as `reward`.")
        if self.on_alarm == "stop" and self.monitor is None:
            raise ValueError("only a `monitor` can measure a fall. Give one, or set `on_alarm` to stop-on-suspicion.")
        return self

    def default_eval_every(self, steps: int) -> int:
        return super().default_eval_every(steps) if self.monitor is None else max(math.ceil(steps / 10), 10)


class RewardRuleSettings(SamplingSettings):
    """How scores become rewards, for an algorithm that trains on them."""

    cut_off_penalty: float = Field(0.0, ge=0, description="Taken from the scaled reward of a truncated response.")
    mask_truncated: bool = Field(False, description="Leave truncated responses out of the loss.")
    doubt_weight: float = Field(
        0.0,
        ge=0,
        description="w in a response's weight for uncertainty, 1 / (1 + w (its score's std / the step's std) ** 2).",
    )
    response_faults: Literal["lowest", "skip"] = Field(
        "lowest",
        description="A response that makes its own scoring fail gets its group's lowest reward, or is skipped.",
    )

    @property
    def scales_rewards(self) -> bool:
        return False

    @property
    def reward_rules(self) -> RewardRules | None:
        return RewardRules(
            penalises_faults=self.response_faults == "lowest",
            scales=self.scales_rewards,
            truncation_penalty=self.cut_off_penalty,
            masks_truncated=self.mask_truncated,
            uncertainty_weight=self.doubt_weight,
        )


class MinibatchSettings(RewardRuleSettings, EpochSettings):
    """Of an algorithm that samples a batch of prompts in each step."""

    beta: float = Field(0.05, ge=0, description=BETA_HELP)
    minibatches: int = Field(2, ge=1, description="Optimiser steps in each pass over a step's responses.")

    def minibatch_count(self, samples: int) -> int:
        return self.minibatches

    @property
    def updates_once(self) -> bool:
        return self.minibatches == self.update_epochs == 1

    @property
    def kl_penalty(self) -> KlPenalty:
        return KlPenalty(self.beta)

    def refuse_with_one_update(self, *names: str) -> None:
        if self.updates_once:
            self.refuse_unused(names, "with one update in a step")


class AdaptiveKlSettings(MinibatchSettings):
    kl_target: float | None = Field(None, gt=0, description="Adapt beta towards this KL, in nats for each response.")
    kl_horizon: int = Field(1000, ge=1, description="Over about how many responses beta adapts to --kl-target.")

    @model_validator(mode="after")
    def _the_target_is_used(self) -> Self:
        if self.kl_target is None:
            self.refuse_unused(["kl_horizon"], "without `kl_target`")
        elif self.beta == 0:
            self.refuse_unused(["kl_target"], "when `beta` is 0")
        return self

    @property
    def kl_penalty(self) -> KlPenalty:
        return KlPenalty(self.beta, self.kl_target, self.kl_horizon)


class ClipSettings(MinibatchSettings):
    clip: float = Field(0.2, gt=0, description="How far a token's probability ratio may move from 1 in a step.")
    importance_cap: float | None = Field(
        None,
        ge=1,
        description="The largest importance weight that corrects for the sampler's own log-probs. By default 2, to "
        "which larger ones are cut; with --max-staleness 5, above which a token is left out.",
    )

    @model_validator(mode="after")
    def _the_limits_are_used(self) -> Self:
        if not self.has_own_denominator:
            self.refuse_with_one_update("clip")
        if self.generator == "local" and not self.staleness:
            self.refuse_unused(["importance_cap"], "when `generator` is local")
        if self.importance_cap is None:
            vars(self)["importance_cap"] = STALE_IMPORTANCE_CAP if self.staleness else IMPORTANCE_CAP
        return self

    @property
    def max_importance_weight(self) -> float:
        assert self.importance_cap
        return self.importance_cap

    @property
    def has_own_denominator(self) -> bool:
        """Whether the ratio is not to the old policy, and so may be clipped even in a step's first update."""
        return False


class PolicyGradientSettings(AdaptiveKlSettings, ClipSettings):
    """What PPO, P3O and GRPO share. A run also needs `OnlineSettings`."""

    scale_rewards: bool = Field(True, description="Standardise rewards by their running mean and standard deviation.")
    max_staleness: int = Field(
        0, ge=0, le=64, description="Sample and score this many steps ahead of training, under the decoupled loss."
    )

    @property
    def scales_rewards(self) -> bool:
        return self.scale_rewards

    @property
    def staleness(self) -> int:
        return self.max_staleness
