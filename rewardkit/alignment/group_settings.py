"""The settings of the methods that set a prompt's responses against each other. A preset only changes defaults."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.alignment.settings import OnlineSettings, PpoSettings, RankFilter
from rewardkit.core.settings import with_default

Advantage = Literal["group-std", "group-mean", "leave-one-out", "batch-std", "signed"]
Averaging = Literal["sequence", "tokens", "fixed"]
KlTerm = Literal["weighted-k3", "k3", "reward"]


class GrpoSettings(OnlineSettings):
    """Group Relative Policy Optimization, with no critic."""

    group_size: int = Field(8, ge=2, description="Responses sampled for each prompt.")
    beta: float = with_default(OnlineSettings, "beta", 0.04)
    advantage: Advantage = Field(
        "group-std",
        description="A reward less its group's mean: over the group's deviation, as it is, less the others' mean, or "
        "over the step's deviation. signed is +1 for a pass and -1 for a fail.",
    )
    averaging: Averaging = Field(
        "sequence", description="Token losses are averaged in each response, over the update, or by --max-new-tokens."
    )
    ratio: Literal["token", "sequence"] = Field("token", description="Clip each token's ratio, or their mean (GSPO).")
    clip_high: float | None = Field(None, gt=0, description="How far a ratio may rise. By default --clip.")
    kl_term: KlTerm = Field(
        "weighted-k3", description="The KL as k3 times the ratio, as plain k3 (the paper's), or taken from the reward."
    )
    drop_equal_groups: bool = Field(False, description="Leave groups whose rewards are all equal out of the update.")
    rank_filter: RankFilter | None = with_default(PpoSettings, "rank_filter", None)
    overlong_share: float = Field(
        0.0, ge=0, le=1, description="Over this last share of --max-new-tokens, the reward falls by up to 1."
    )
    entropy_share: float = Field(1.0, gt=0, le=1, description="Train on this share of tokens: the least certain.")
    positive_weight: float = Field(1.0, ge=0, description="The weight of responses with an advantage above 0.")
    negative_weight: float = Field(1.0, ge=0, description="The weight of those below.")
    step_rewards: Literal["off", "step-augmented", "selective", "capo", "progress"] = Field(
        "off", description="How a score's spans, one for each step, enter the advantages."
    )
    step_threshold: float = Field(0.5, description="A step whose span has less than this is wrong.")
    step_weight: float | None = Field(
        None, gt=0, description="By default 0.4 (step-augmented), 0.5 (capo) or 3 (progress)."
    )
    spans_replace_value: bool = with_default(PpoSettings, "spans_replace_value", False)

    @property
    def standardises(self) -> bool:
        return self.advantage in ("group-std", "batch-std", "signed") or self.step_rewards == "capo"

    @model_validator(mode="after")
    def _each_part_is_used(self) -> Self:
        way = self.step_rewards
        unused = {
            "off": ["step_threshold", "step_weight", "spans_replace_value"],
            "selective": ["step_weight"],
            "progress": ["step_threshold"],
            "capo": ["advantage"],
        }
        self.refuse_unused(unused.get(way, ()), f"when `step_rewards` is {way}")
        if way == "step-augmented" and (self.step_weight or 0) > 1:
            raise ValueError("with step-augmented, `step_weight` is the steps' share of the reward: at most 1.")
        if self.standardises or way != "off":
            if self.scale_rewards:
                self.refuse_unused(["scale_rewards"], "with this `advantage` or `step_rewards`")
            self.scale_rewards = False
        if not self.beta:
            self.refuse_unused(["kl_term"], "when `beta` is 0")
        if self.updates_once:
            self.refuse_unused(["clip_high", "ratio"], "with one update in a step")
        return self


class DrGrpoSettings(GrpoSettings):
    """GRPO that divides by neither a group's deviation nor a response's length."""

    advantage: Advantage = with_default(GrpoSettings, "advantage", "group-mean")
    averaging: Averaging = with_default(GrpoSettings, "averaging", "fixed")
    beta: float = with_default(GrpoSettings, "beta", 0.0)


class DapoSettings(GrpoSettings):
    """GRPO with a higher upper clip, a mean over tokens, no equal groups, and a soft limit on length."""

    averaging: Averaging = with_default(GrpoSettings, "averaging", "tokens")
    beta: float = with_default(GrpoSettings, "beta", 0.0)
    clip_high: float | None = with_default(GrpoSettings, "clip_high", 0.28)
    drop_equal_groups: bool = with_default(GrpoSettings, "drop_equal_groups", True)
    overlong_share: float = with_default(GrpoSettings, "overlong_share", 0.2)


class LitePpoSettings(GrpoSettings):
    """GRPO with the whole step's deviation, and a mean over tokens."""

    advantage: Advantage = with_default(GrpoSettings, "advantage", "batch-std")
    averaging: Averaging = with_default(GrpoSettings, "averaging", "tokens")
    beta: float = with_default(GrpoSettings, "beta", 0.0)


class RlooSettings(GrpoSettings):
    """REINFORCE on whole responses, with the others' mean reward as each one's baseline."""

    without: ClassVar[set[str]] = {
        *("advantage", "averaging", "ratio", "kl_term", "entropy_share"),
        *("step_rewards", "step_threshold", "step_weight", "spans_replace_value"),
    }
    group_size: int = with_default(GrpoSettings, "group_size", 4)
    beta: float = with_default(GrpoSettings, "beta", 0.05)
    advantage: Advantage = "leave-one-out"
    ratio: Literal["whole"] = "whole"  # type: ignore[assignment]
    kl_term: KlTerm = "reward"
