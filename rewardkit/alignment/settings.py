"""The settings of `align`: a class for each algorithm, so that a setting which it does not use cannot be given."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from rewardkit.core.settings import PathText
from rewardkit.engine.settings import NEW_TOKENS_HELP, Schedule, TrainSettings
from rewardkit.generation.settings import FREE_ON_RESUME, GeneratorSettings
from rewardkit.preference.rows import Row


class PolicySettings(TrainSettings):
    #: Balancing would move the policy from its reference, for no reward.
    usual_router_aux_loss_coef: ClassVar[float] = 0.0
    report_samples: int = Field(4, ge=0, description="Prompts whose responses the report shows from before and after.")
    offload_frozen: bool = Field(False, description="Keep reference and reward models in the host's memory.")

    def validate_row(self, row: Row) -> str | None:
        """What a row lacks for this algorithm. Any row has a prompt."""
        return None


class OfflineSettings(PolicySettings):
    uses_reference: ClassVar[bool] = False
    reward: Any = Field(
        None, description="A reward that decides which response is better, in place of the data's labels."
    )

    def validate_row(self, row: Row) -> str | None:
        if len(row.responses) < 2:
            return "two responses are needed, such as chosen and rejected"
        return (
            None
            if row.has_preference or self.reward is not None
            else "their order is needed, from a label or from --reward"
        )


class SftSettings(OfflineSettings):
    """Imitate each row's best response."""

    base_learning_rate: ClassVar[float] = 1e-4
    usual_router_aux_loss_coef: ClassVar[float] = TrainSettings.usual_router_aux_loss_coef
    all_turns: bool = Field(False, description="Learn the assistant's turns in the prompt too, as in a whole dialogue.")

    def validate_row(self, row: Row) -> str | None:
        if not row.responses:
            return "a response is needed"
        return None if len(row.responses) == 1 and self.reward is None else super().validate_row(row)


class DpoSettings(OfflineSettings):
    """Direct Preference Optimization, on pairs."""

    base_learning_rate: ClassVar[float] = 1e-5
    uses_reference: ClassVar[bool] = True
    beta: float = Field(0.1, gt=0, description="The KL weight: higher keeps the policy nearer its start.")
    reference_cache: PathText | None = Field(
        None,
        description="A folder in which to keep the reference's log-probs, so that it needs no copy or second pass.",
    )


class RpoSettings(DpoSettings):
    """Regularized, reasoning or reward-aware preference optimisation."""

    variant: Literal["regularized", "regularized-sum", "reasoning", "reward-aware"] = Field(
        "regularized", description="Which of the methods that are called RPO."
    )
    beta: float = Field(None, gt=0, description="The KL weight. By default the variant's own.")  # type: ignore[assignment]
    eta: float | None = Field(
        None, ge=0, description="The weight of imitation, or the scale of the reward gap. By default the variant's own."
    )
    distance: Literal["squared", "backward-kl", "forward-kl"] | None = Field(
        None, description="How reward-aware RPO compares its two gaps. By default backward-kl."
    )

    @model_validator(mode="after")
    def _fill_in_the_variant(self) -> Self:
        if self.variant == "reward-aware":
            self.distance = self.distance or "backward-kl"
        else:
            self.refuse_unused(["distance"], "unless `variant` is reward-aware")
        beta, eta = RPO_DEFAULTS[self.variant]
        self.beta = self.beta or beta
        self.eta = eta if self.eta is None else self.eta
        return self

    def validate_row(self, row: Row) -> str | None:
        if self.variant == "reward-aware" and row.scores is None and self.reward is None:
            return "reward-aware RPO needs rewards, from chosen_score and rejected_score or from --reward"
        return super().validate_row(row)


#: (beta, eta), as each method's authors set them.
RPO_DEFAULTS = {
    "regularized": (0.5, 0.2),
    "regularized-sum": (0.01, 0.005),
    "reasoning": (0.1, 1.0),
    "reward-aware": (0.2, 1.0),
}


class OnlineSettings(GeneratorSettings, PolicySettings):
    free_on_resume: ClassVar[set[str]] = (
        TrainSettings.free_on_resume | FREE_ON_RESUME | {"max_engine_gap", "max_failure_rate"}
    )
    format_1_defaults: ClassVar[dict[str, Any]] = TrainSettings.format_1_defaults | {
        "response_faults": "skip",
        "max_new_tokens": 128,
    }
    base_learning_rate: ClassVar[float] = 3e-5
    needs_held_out: ClassVar[set[str]] = TrainSettings.needs_held_out | {"eval_samples"}

    reward: Any = Field(description="The reward to raise: a model, a verifier, file.py:function or a YAML spec.")
    monitor: Any = Field(None, description="A second reward, which is never trained on. It shows when quality falls.")
    on_alarm: Literal["warn", "stop", "stop-on-suspicion"] = Field(
        "warn", description="At a sign of reward hacking: go on; stop when --monitor has fallen; or stop at any alarm."
    )
    eval_every: int | None = Field(
        None, ge=1, description="Steps between evaluations. By default a quarter of the run; with --monitor, a tenth."
    )
    schedule: Schedule = Field("constant", description="How the learning rate falls after its warm-up.")
    warmup_steps: int | None = Field(0, ge=0, description="Steps of rising learning rate.")
    max_eval_rows: int | None = Field(64, ge=1, description="Evaluate on at most this many held-out prompts.")
    eval_samples: int | None = Field(
        None, ge=1, description="Responses to each held-out prompt. By default --group-size."
    )
    group_size: int = Field(2, ge=1, description="Responses sampled for each prompt.")
    max_new_tokens: int = Field(None, ge=1, description=NEW_TOKENS_HELP)  # type: ignore[assignment]
    temperature: float = Field(1.0, gt=0, description="For sampling, and for every log-prob.")
    beta: float = Field(0.05, ge=0, description="The KL weight: higher keeps the policy nearer its start.")
    kl_target: float | None = Field(None, gt=0, description="Adapt beta towards this KL, in nats for each response.")
    kl_horizon: int = Field(1000, ge=1, description="Over about how many responses beta adapts.")
    scale_rewards: bool = Field(True, description="Standardise rewards as the run goes, so that their scale is moot.")
    cut_off_penalty: float = Field(
        0.0, ge=0, description="Taken from the scaled reward of a response that is truncated."
    )
    mask_truncated: bool = Field(False, description="Leave truncated responses out of the loss.")
    doubt_weight: float = Field(
        0.0, ge=0, description="A response's weight is 1 / (1 + this * (its score's std / the step's deviation) ** 2)."
    )
    average_with: Any = Field(None, description="A model whose weights are averaged into the reference (SALSA).")
    average_share: float = Field(0.5, ge=0, le=1, description="That model's share. With 1, it is the reference.")
    max_failure_rate: float = Field(
        0.5, ge=0, lt=1, description="Stop when more than this share of responses goes unscored, three steps in a row."
    )
    response_faults: Literal["lowest", "skip"] = Field(
        "lowest",
        description="A response that makes its own scoring fail gets its group's lowest reward, or is skipped.",
    )
    update_epochs: int = Field(1, ge=1, description="Passes over each step's responses.")
    minibatches: int = Field(2, ge=1, description="Optimiser updates in each pass.")
    clip: float = Field(0.2, gt=0, description="How far an update may move from the policy that sampled.")
    importance_cap: float = Field(2.0, ge=1, description="The largest weight that corrects for vLLM's own log-probs.")
    max_engine_gap: float = Field(
        0.3, gt=0, description="Stop when vLLM's and the trainer's log-probs differ by more, as a mean over tokens."
    )

    @model_validator(mode="after")
    def _each_online_setting_is_used(self) -> Self:
        if self.on_alarm == "stop" and self.monitor is None:
            raise ValueError("only a `monitor` can measure a fall. Give one, or set `on_alarm` to stop-on-suspicion.")
        if not self.learns_from_reference:
            self.refuse_unused(["average_with"], "where the loss does not read the reference")
        if self.average_with is None:
            self.refuse_unused(["average_share"], "without `average_with`")
        if self.kl_target is None:
            self.refuse_unused(["kl_horizon"], "without `kl_target`")
        elif self.beta == 0:
            self.refuse_unused(["kl_target"], "when `beta` is 0")
        if self.generator == "local":
            self.refuse_unused(["importance_cap", "max_engine_gap"], "when `generator` is local")
        if self.updates_once:
            unused = ["clip", "value_clip", "clipping", "ratio_limit", "trust_weight"]
            self.refuse_unused(unused, "with one update in a step")
        return self

    @property
    def learns_from_reference(self) -> bool:
        return self.beta > 0

    @property
    def updates_once(self) -> bool:
        """Whether every update finds the policy as it was when it sampled."""
        return self.minibatches == self.update_epochs == 1

    @property
    def standardises(self) -> bool:
        """Whether the method itself takes away the rewards' scale."""
        return False

    def updates_in_a_pass(self, units: int) -> int:
        return self.minibatches

    def usual_eval_every(self, steps: int) -> int:
        return super().usual_eval_every(steps) if self.monitor is None else max(math.ceil(steps / 10), 10)


RankFilter = Literal["best", "best-random", "best-worst"]
STEP_SETTINGS = ("step_threshold", "step_weight", "spans_replace_value", "step_rewards")


class PpoSettings(OnlineSettings):
    """Proximal Policy Optimization, with a critic."""

    critic: Any = Field(
        "auto",
        description="reward (a copy of the reward model), policy (a copy of the policy), shared (a head on the policy) "
        "or a model's path. auto is reward where that reads the policy's tokens, and otherwise shared.",
    )
    critic_learning_rate: float | None = Field(None, gt=0, description="By default the policy's; more for a bare head.")
    critic_warmup: int = Field(0, ge=0, description="Steps at the start in which only the critic learns.")
    rank_filter: RankFilter | None = Field(
        None, description="Learn from one response of each group, drawn by its rank (PF-PPO)."
    )
    gamma: float = Field(1.0, ge=0, le=1, description="The discount for each token.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="GAE's lambda: 1 trusts returns, 0 trusts the critic.")
    value_clip: float = Field(0.2, gt=0, description="How far an update may move a value.")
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

    @field_validator("step_rewards", mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        return "off" if value is False else value  # YAML reads a bare off as false

    @model_validator(mode="after")
    def _each_step_setting_is_used(self) -> Self:
        if self.group_size == 1:
            self.refuse_unused(["rank_filter"], "with one response in a group")
        if "clip" not in self.step_rewards:
            self.refuse_unused(["step_threshold"], f"when `step_rewards` is {self.step_rewards}")
        if self.step_rewards == "off":
            self.refuse_unused(["step_weight", "spans_replace_value"], "when `step_rewards` is off")
        return self


class P3oSettings(OnlineSettings):
    """Pairwise Proximal Policy Optimization, with no critic."""

    group_size: int = Field(2, ge=2, description="Responses sampled for each prompt. Every two of them are a pair.")
    clipping: Literal["joint", "separate"] = Field(
        "joint", description="Clip a pair's ratio (V2), or each response's (V1)."
    )
    ratio_limit: float = Field(10.0, ge=1, description="Joint clipping keeps a pair's weight within this factor of 1.")

    @model_validator(mode="after")
    def _limit_is_used(self) -> Self:
        if self.clipping == "separate":
            self.refuse_unused(["ratio_limit"], "with separate clipping")
        return self
