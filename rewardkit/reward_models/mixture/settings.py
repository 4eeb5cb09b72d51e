"""The settings of `train-rm --kind mixture`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import Names, PathText, with_default
from rewardkit.preference.reader import needs_preferences
from rewardkit.preference.rows import Row
from rewardkit.reward_models.mixture.columns import ratings_of
from rewardkit.reward_models.settings import BradleyTerrySettings, OutcomeSettings

DEFAULT_HEADS = 5
HEAD_LEARNING_RATE = 2e-3


class MixtureSettings(OutcomeSettings):
    trainer: ClassVar[Any] = "rewardkit.reward_models.mixture.training:MixtureTrainer"
    saved_as: ClassVar[str] = "mixture"
    free_on_resume: ClassVar[set[str]] = OutcomeSettings.free_on_resume | {"feature_cache"}

    stage: int = Field(
        1, ge=1, le=2, description="1 trains heads and a router. 2 adapts the router of the mixture in --model."
    )
    heads: int | None = Field(
        None, ge=0, description="Reward heads that learn from preferences alone. By default 5, or 0 with --attributes."
    )
    attributes: Names = Field(
        [], description="Columns of ratings, as in helpfulness,humor. Each trains a head of its name."
    )
    context_column: str | None = Field(None, description="A column of text that the router reads too.")
    user_column: str | None = Field(None, description="A column of user ids. The router learns a bias for each user.")
    train_backbone: bool = Field(False, description="Train the backbone too, as --lora-rank also does.")
    feature_cache: PathText | None = Field(None, description="A folder to keep a frozen backbone's features in.")
    head_learning_rate: float = Field(
        HEAD_LEARNING_RATE, ge=0, description="The learning rate of heads and router, if the backbone is trained."
    )
    router_entropy: float = Field(0.5, ge=0, description="The weight of stage 1's entropy bonus on the router.")
    consensus_rate: float = Field(
        0.1, gt=0, le=1, description="The learning rate of the heads' mean, relative to that of their differences."
    )
    router_temperature: float = Field(
        1.0, gt=0, description="The temperature of stage 2's targets: 1 is Bayes' rule, and near 0 picks one head."
    )
    input: Literal["pair", "joined", "response"] | None = with_default(BradleyTerrySettings, "input", None)

    @property
    def is_frozen(self) -> bool:
        return not (self.train_backbone or self.lora_rank)

    @property
    def head_names(self) -> list[str]:
        """Those with ratings come first. The others are named by their place."""
        free = (0 if self.attributes else DEFAULT_HEADS) if self.heads is None else self.heads
        return self.attributes + [f"head_{len(self.attributes) + n}" for n in range(free)]

    @model_validator(mode="after")
    def _fits_its_stage(self) -> Self:
        if self.stage == 2:
            fixed = ["heads", "attributes", "input", "lora_rank", "router_entropy", "consensus_rate"]
            self.refuse_unused(fixed + ["train_backbone"] * self.train_backbone, "in stage 2, which trains the router")
            if self.weight_decay:
                raise ValueError("`weight_decay` in stage 2 would change the scores of other users too. Remove it.")
            self.epochs = self.epochs or (None if self.max_steps else 10)
            self.batch_size = self.batch_size if "batch_size" in self.model_fields_set else 32
        else:
            self.refuse_unused(["router_temperature"], "in stage 1")
        if self.is_frozen:
            unused = ["head_learning_rate"] + ["activation_checkpointing"] * self.activation_checkpointing
            self.refuse_unused(unused, "while the backbone is frozen")
        else:
            self.refuse_unused(["feature_cache"], "while the backbone is trained")
            if not self.train_backbone:
                self.refuse_unused(["train_backbone"], "when it is off beside `lora_rank`")
        names = self.head_names
        if not names:
            raise ValueError("a mixture needs a head. Raise `heads`, or give `attributes`.")
        if len({*names, *(f"{name}_weight" for name in names)}) < 2 * len(names):
            raise ValueError(f"the heads {', '.join(names)} need names that differ. Change `attributes`.")
        if len(names) - len(self.attributes) < 2:
            self.refuse_unused(["consensus_rate"], "without two heads that find their own tastes")
        if len(names) == 1:
            self.refuse_unused(["context_column", "user_column", "router_entropy"], "with one head")
        return self

    def learning_rate_for(self, weights: int) -> float:
        is_for_heads = self.is_frozen and self.learning_rate is None
        return HEAD_LEARNING_RATE if is_for_heads else super().learning_rate_for(weights)

    def validate_row(self, row: Row) -> str | None:
        if any(ratings_of(row, self.attributes)) or not (fault := needs_preferences(row)):
            return None
        return fault + (f"; or a rating of {' or '.join(self.attributes)}" if self.attributes else "")
