"""The settings that every kind of reward model has, and those of Bradley-Terry."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import Several
from rewardkit.engine.settings import EpochSettings, RunSettings, TrainSettings, TruncationSettings
from rewardkit.preference.layouts.columns import key_for
from rewardkit.preference.layouts.ratings import RATING
from rewardkit.preference.reader import needs_preferences
from rewardkit.preference.rows import Row

#: The kinds of manifest that rewardkit itself writes. Any other names a plug-in's reward type, and so is code.
BUILT_IN_MANIFESTS = {
    *("bradley-terry", "regression", "mixture", "critique", "process", "heads"),
    *("ensemble", "backbone", "policy", "judge", "study"),
}


class RewardModelSettings(EpochSettings, RunSettings):
    #: The `kind` in the manifest, which tells `load` how to open the model. The default is a stock classifier.
    #: A plug-in may name a reward type of its own, such as "package.module:Class", which is given the folder as `path`.
    saved_as: ClassVar[str] = "bradley-terry"

    kind: str = Field(
        "bradley-terry", description="The kind of reward model. It may also be a plug-in's name, or file.py:Class."
    )
    members: int = Field(1, ge=1, description="Train an ensemble with this many members.")
    ensemble: Literal["models", "adapters", "heads", "averaged"] = Field(
        "models",
        description="An ensemble's members: whole models, adapters on one backbone, heads on one trunk (BRME), "
        "or models whose weights are averaged into one (WARM).",
    )
    combine: Literal["mean", "worst", "uwo", "lcb", "brme"] | None = Field(
        None, description="How an ensemble combines its members' rewards. By default lcb; for heads, brme."
    )
    backbone: Several = Field(
        [], description="Another model for an ensemble's members to start from, in turn with --model. Repeat it."
    )
    bootstrap: bool = Field(
        False, description="Train on prompts drawn with replacement. Each member of an ensemble draws its own."
    )
    center_members: bool = Field(
        False, description="Take each member's level on a prompt out of its rewards, by scoring four fixed responses."
    )

    @property
    def member_models(self) -> list[Any]:
        return [self.model, *self.backbone]

    @model_validator(mode="after")
    def _each_backbone_is_used(self) -> Self:
        if not self.backbone:
            return self
        if self.ensemble != "models":
            raise ValueError(f"the members of `ensemble` {self.ensemble} share one model. Remove `backbone`.")
        if self.members < len(self.member_models):
            raise ValueError(
                f"`model` and each `backbone` need a member. Raise `members` to {len(self.member_models)}."
            )
        if self.tokenizer is not None or self.revision or self.trains_own_adapter:
            raise ValueError(
                "a `tokenizer`, a `revision` or a PeftModel's adapter is that of one model, so it cannot go with "
                "`backbone`. Save each model in a folder, with its tokenizer."
            )
        return self

    @model_validator(mode="after")
    def _members_can_differ(self) -> Self:
        centring = ["center_members"] * self.center_members
        if self.bootstrap and self.ensemble == "heads":
            raise ValueError("each of the heads already learns from its own part of the pairs. Remove `bootstrap`.")
        if self.members == 1:
            self.refuse_unused(["ensemble", "combine", *centring], "without `members`")
        elif self.saved_as not in BUILT_IN_MANIFESTS and not self.trust_remote_code:
            raise ValueError(f"an ensemble opens its members with {self.saved_as}, so it needs `trust_remote_code`.")
        if self.ensemble != "models" and self.saved_as != "bradley-terry":
            raise ValueError(f"`ensemble` {self.ensemble} is for Bradley-Terry models. Choose models.")
        if self.members > 1 and self.ensemble != "models":
            self.refuse_own_adapter(f"with `ensemble` {self.ensemble}")
        if self.ensemble == "averaged":
            self.refuse_unused(["combine", *centring], "on averaged weights")
            if not self.shuffle:
                raise ValueError("averaged members differ only in the order of their data, so they need `shuffle`.")
        return self

    def validate_row(self, row: Row) -> str | None:
        """What is wrong with a row for this training, if anything."""
        if self.ensemble == "heads" and row.kind == "thumb":
            return "heads learn from pairs, not from binary feedback"
        if (problem := needs_preferences(row)) and row.kind == "reply" and not key_for(row.meta, RATING):
            return f"{problem}; or, for ratings, --kind regression with --ratings NAME"
        return problem


class OutcomeSettings(RewardModelSettings):
    """The settings of an outcome reward model, which scores a whole response."""

    format_1_defaults: ClassVar[dict[str, Any]] = TrainSettings.format_1_defaults | {"show_reasoning": None}
    show_reasoning: bool = Field(
        False, description="Let the model read reasoning too, which puts pressure on a policy's reasoning."
    )

    @property
    def reads_reasoning(self) -> bool | None:
        return self.show_reasoning


class BradleyTerrySettings(TruncationSettings, OutcomeSettings):
    """The settings for training a Bradley-Terry reward model."""

    trainer: ClassVar[Any] = "rewardkit.reward_models.bradley_terry:BradleyTerryTrainer"
    center_rewards: float = Field(
        0.0, ge=0, description="The weight of a loss that keeps each pair's rewards near zero."
    )
    input: Literal["pair", "joined", "response"] | None = Field(
        None,
        description="What an encoder reads: prompt and response as two texts (the default), as one, or the response.",
    )
    freeze_backbone: bool = Field(False, description="Train the head alone: a linear probe.")
    whole_rankings: bool = Field(False, description="Learn from a list as one ranking (Plackett-Luce), not its pairs.")
    length_head: bool = Field(
        False, description="Train a second head to absorb length bias, and do not save it (ODIN)."
    )
    length_weight: float = Field(
        1.0, gt=0, description="The weight of the loss that moves length bias into --length-head."
    )
    noise_rate: float = Field(
        0.0, ge=0, lt=0.5, description="The fraction of wrong labels. Two models then filter each other's pairs (CRM)."
    )
    review_warmup: int | None = Field(
        None, ge=0, description="Steps until --noise-rate is reached. By default a quarter of the run."
    )
    off_topic_pairs: float = Field(
        0.0,
        ge=0,
        le=14,
        description="Pairs to add for each row, made with other prompts' responses: the row's own response wins, "
        "and two off-topic ones tie (RRM).",
    )

    @model_validator(mode="after")
    def _each_option_is_used(self) -> Self:
        if not self.length_head:
            self.refuse_unused(["length_weight"], "without `length_head`")
        elif self.batch_size < 2:
            raise ValueError("`length_head` measures correlations within a step, so `batch_size` must be at least 2.")
        if self.freeze_backbone and (self.lora_rank or self.ensemble in ("adapters", "heads")):
            raise ValueError("`freeze_backbone` trains the head alone, so it cannot go with adapters or heads.")
        if self.off_topic_pairs and self.input == "response":
            raise ValueError("with `input` response the model cannot tell what is off-topic. Remove `off_topic_pairs`.")
        if not self.noise_rate:
            self.refuse_unused(["review_warmup"], "without `noise_rate`")
        return self


class BrmeSettings(TruncationSettings, OutcomeSettings):
    """The second stage of `--ensemble heads`."""

    trainer: ClassVar[Any] = "rewardkit.reward_models.brme:BrmeTrainer"
    saved_as: ClassVar[str] = "heads"
    heads: int
