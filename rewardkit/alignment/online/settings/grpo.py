"""The settings of GRPO and its relatives. A preset only changes defaults."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from rewardkit.alignment.online.settings.ppo import PpoSettings
from rewardkit.alignment.online.settings.shared import (
    NO_SPANS_IN_EPISODES,
    OnlineSettings,
    PolicyGradientSettings,
    RankFilter,
)
from rewardkit.alignment.plugins import ADVANTAGES, POLICY_LOSSES, BoundFunction, Choice
from rewardkit.alignment.settings import LOSS_OPTIONS_HELP
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.settings import Options, with_default
from rewardkit.rollouts.step_rewards import CUSTOM, Shaping

#: A built-in name, or anything else that `ADVANTAGES` resolves.
Advantage = Literal["group-std", "group-mean", "leave-one-out", "batch-std", "signed", "gigpo"] | Any
Averaging = Literal["sequence", "tokens", "fixed"]
KlTerm = Literal["weighted-k3", "k3", "reward"]
STEP_WEIGHTS = {"step-augmented": 0.4, "capo": 0.5, "progress": 3.0}


class Variant(NamedTuple):
    """The parts of GRPO that RLOO fixes. These defaults are RLOO's."""

    averaging: str = "sequence"
    ratio: str = "whole"
    kl_term: str = "reward"
    entropy_fraction: float = 1.0
    step_rewards: str = "off"
    step_weight: float = 0.0
    needs_pass_mark: bool = False


class GroupSettings(PolicyGradientSettings, OnlineSettings):
    """What GRPO and RLOO share."""

    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.grpo:Grpo"
    group_size: int = Field(4, ge=2, description="Responses sampled for each prompt.")
    clip_high: float | None = Field(None, gt=0, description="How far a probability ratio may rise. By default --clip.")
    drop_equal_groups: bool = Field(False, description="Leave zero-variance groups out of the update.")
    max_refills: int = Field(
        0, ge=0, description="With --drop-equal-groups, how often a step may sample further prompts to fill its batch."
    )
    rank_filter: RankFilter | None = with_default(PpoSettings, "rank_filter", None)
    overlong_share: float = Field(
        0.0, ge=0, le=1, description="Over this last fraction of --max-new-tokens, the reward falls by up to 1 (DAPO)."
    )
    positive_weight: float = Field(1.0, ge=0, description="The weight of advantages above 0.")
    negative_weight: float = Field(1.0, ge=0, description="The weight of advantages below 0.")

    @model_validator(mode="after")
    def _the_upper_clip_is_used(self) -> Self:
        if not self.has_own_denominator:
            self.refuse_with_one_update("clip_high")
        if not self.refills and self.max_refills:
            self.refuse_unused(["max_refills"], "unless groups are dropped for their equal scores")
        return self

    @property
    def refills(self) -> int:
        return self.max_refills if self.drop_equal_groups and self.variant.step_rewards == "off" else 0

    @property
    def variant(self) -> Variant:
        return Variant()

    @property
    def compares_within_groups(self) -> bool:
        return True

    def bind_functions(self) -> dict[str, BoundFunction]:
        return {
            "advantage": BoundFunction(Choice(ADVANTAGES, "leave-one-out"), self),
            "loss": BoundFunction(Choice(POLICY_LOSSES, "clipped", {"ratio": self.variant.ratio}), self),
        }


class RlooSettings(GroupSettings):
    """REINFORCE on whole responses, with the others' mean reward as each one's baseline."""


class GrpoSettings(GroupSettings):
    """Group Relative Policy Optimization, with no critic."""

    of_step_rewards: ClassVar[tuple[str, ...]] = PpoSettings.of_step_rewards
    group_size: int = with_default(GroupSettings, "group_size", 8)
    beta: float = with_default(GroupSettings, "beta", 0.04)
    advantage: Advantage = Field(
        "group-std",
        description="group-std (a reward less its group's mean, over the group's standard deviation), group-mean (not "
        "divided), leave-one-out, batch-std (over the step's standard deviation), signed (1 for a pass, -1 for a "
        "fail), gigpo (credit for each turn of an episode), a plug-in's name, or file.py:function.",
    )
    advantage_options: Options = Field(None, description="Keyword arguments for --advantage, as in '{floor: 0.1}'.")
    loss: Any = Field("clipped", description="The loss on each token: clipped, a plug-in's name, or file.py:function.")
    loss_options: Options = Field(None, description=LOSS_OPTIONS_HELP)
    scale_rewards: bool = Field(
        True,
        description="Standardise rewards by their running standard deviation. The default holds for group-mean and "
        "leave-one-out; with your own --advantage it is off.",
    )
    averaging: Averaging = Field(
        "sequence", description="Token losses are averaged in each response, over the update, or by --max-new-tokens."
    )
    ratio: Literal["token", "sequence", "gepo"] = Field(
        "token",
        description="Clip each token's ratio, their mean (GSPO), or a response's probability over its group's "
        "expected one (GEPO, for stale batches, in place of importance weights).",
    )
    kl_term: KlTerm = Field(
        "weighted-k3", description="The KL as k3 times the ratio, as plain k3 (the paper's), or taken from the reward."
    )
    entropy_share: float = Field(
        1.0, gt=0, le=1, description="Train on this fraction of a step's tokens: those of the highest entropy."
    )
    step_rewards: Literal["off", "step-augmented", "selective", "capo", "progress", "custom"] = Field(
        "off",
        description="How a score's spans, one for each step, enter the advantages. "
        "custom leaves them to your own --advantage, as `trajectory.span_rewards`.",
    )
    step_threshold: float = Field(0.5, description="A step whose span has a lower reward than this is wrong.")
    step_weight: float | None = Field(
        None,
        gt=0,
        description="The weight of step rewards. By default 0.4 (step-augmented), 0.5 (capo) or 3 (progress).",
    )
    spans_replace_value: bool = with_default(PpoSettings, "spans_replace_value", False)

    @model_validator(mode="after")
    def _each_part_is_used(self) -> Self:
        unused = {
            "off": ["step_threshold", "step_weight", "spans_replace_value"],
            "selective": ["step_weight"],
            "progress": ["step_threshold"],
            "custom": ["step_threshold", "step_weight"],
            "capo": ["advantage", "advantage_options"],
        }
        self.refuse_unused(unused.get(self.step_rewards, ()), f"when `step_rewards` is {self.step_rewards}")
        if self.step_rewards == CUSTOM and self._has_built_in_advantage and isinstance(self.algorithm_class, str):
            raise ValueError("no built-in advantage reads custom `step_rewards`. Give your own as `advantage`.")
        if self.step_rewards == "step-augmented" and (self.step_weight or 0) > 1:
            raise ValueError("with step-augmented, `step_weight` is the steps' fraction of the reward: at most 1.")
        if self.has_episodes and self.step_rewards != "off":
            self.refuse_unused(["step_rewards"], NO_SPANS_IN_EPISODES)
        if self.advantage == "gigpo" and not self.has_episodes:
            raise ValueError("gigpo credits the turns of an episode, so it needs an `environment` or `tools`.")
        if self.standardises or self.advantage == "gigpo" or self.step_rewards != "off":
            if self.scale_rewards:
                self.refuse_unused(["scale_rewards"], "with this `advantage` or `step_rewards`")
            elif self.model_fields_set & {"advantage", "scale_rewards"} == {"scale_rewards"} and self.standardises:
                log.warning("advantages are still standardised. TRL's scale_rewards=False is --advantage group-mean")
            self.scale_rewards = False
        elif not self._has_built_in_advantage and "scale_rewards" not in self.model_fields_set:
            self.scale_rewards = False  # a user's function may compare rewards with fixed values
        if not self.beta:
            self.refuse_unused(["kl_term"], "when `beta` is 0")
        if self.has_own_denominator:
            self.refuse_unused(["importance_cap"], "when `ratio` is gepo")
        else:
            self.refuse_with_one_update("ratio")
        return self

    @property
    def has_own_denominator(self) -> bool:
        return self.ratio == "gepo"

    @property
    def _has_built_in_advantage(self) -> bool:
        return isinstance(self.advantage, str) and self.advantage in ADVANTAGES.built_in

    @property
    def variant(self) -> Variant:
        step_weight = self.step_weight or STEP_WEIGHTS.get(self.step_rewards, 0.0)
        is_signed = self.advantage == "signed"
        return Variant(
            self.averaging, self.ratio, self.kl_term, self.entropy_share, self.step_rewards, step_weight, is_signed
        )

    @property
    def standardises(self) -> bool:
        return self.advantage in ("group-std", "batch-std", "signed") or self.step_rewards == "capo"

    @property
    def compares_within_groups(self) -> bool:
        return self.advantage != "signed"

    @property
    def learns_from_reference(self) -> bool:
        """A user's function may read the reference's log-probs, whatever beta is."""
        return super().learns_from_reference or not self._has_built_in_advantage or self.loss != "clipped"

    @property
    def step_shaping(self) -> Shaping | None:
        if self.step_rewards == "off":
            return None
        # Clip leaves a wrong step below 0, whatever weight a sum then gives it.
        clips = self.step_rewards not in ("progress", CUSTOM)
        return Shaping(
            clips, False, self.step_threshold, replaces_value=self.spans_replace_value, label=self.step_rewards
        )

    def bind_functions(self) -> dict[str, BoundFunction]:
        loss = BoundFunction(Choice(POLICY_LOSSES, self.loss, self.loss_options), self)
        if unread := self.model_fields_set & {"clip", "clip_high", "ratio"} - loss.keywords.keys():
            raise InputError(f"`{min(unread)}` has no effect, as {loss.name} does not take it. Remove it.")
        return {
            "advantage": BoundFunction(Choice(ADVANTAGES, self.advantage, self.advantage_options), self),
            "loss": loss,
        }


class DrGrpoSettings(GrpoSettings):
    """GRPO that divides by neither a group's standard deviation nor a response's length."""

    advantage: Advantage = with_default(GrpoSettings, "advantage", "group-mean")
    averaging: Averaging = with_default(GrpoSettings, "averaging", "fixed")
    beta: float = with_default(GrpoSettings, "beta", 0.0)


class DapoSettings(GrpoSettings):
    """GRPO with a higher upper clip, a mean over tokens, zero-variance groups replaced, and a soft length limit."""

    format_1_defaults: ClassVar[dict[str, Any]] = GrpoSettings.format_1_defaults | {"max_refills": 0}
    max_refills: int = with_default(GrpoSettings, "max_refills", 3)
    averaging: Averaging = with_default(GrpoSettings, "averaging", "tokens")
    beta: float = with_default(GrpoSettings, "beta", 0.0)
    clip_high: float | None = with_default(GrpoSettings, "clip_high", 0.28)
    drop_equal_groups: bool = with_default(GrpoSettings, "drop_equal_groups", True)
    overlong_share: float = with_default(GrpoSettings, "overlong_share", 0.2)


class LitePpoSettings(GrpoSettings):
    """GRPO with the whole step's standard deviation, and a mean over tokens."""

    advantage: Advantage = with_default(GrpoSettings, "advantage", "batch-std")
    averaging: Averaging = with_default(GrpoSettings, "averaging", "tokens")
    beta: float = with_default(GrpoSettings, "beta", 0.0)
