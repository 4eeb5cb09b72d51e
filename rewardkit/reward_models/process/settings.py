"""The settings of `train-rm --kind process` and `--kind value`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rewardkit.core.settings import with_default
from rewardkit.core.steps import BLANK_LINE, checked_separator
from rewardkit.judges.steps.values import Aggregate
from rewardkit.preference.rows import STEP_VALUES, Row
from rewardkit.reward_models.settings import RewardModelSettings

Separator = Annotated[str, AfterValidator(checked_separator)]


class StepModelSettings(RewardModelSettings):
    saved_as: ClassVar[str] = "process"
    head: Literal["generative", "classifier"] = Field(
        "generative", description="Whether a verdict is a word that the model writes, or the output of a new head."
    )
    separator: Separator = Field(
        BLANK_LINE, description="A regular expression, at which the trained model splits the responses that it scores."
    )
    aggregate: Aggregate = Field("min", description="How the trained model makes one value from a response's verdicts.")


class ProcessSettings(StepModelSettings):
    trainer: ClassVar[Any] = "rewardkit.reward_models.process.training:ProcessTrainer"
    rationales: bool | None = Field(
        None, description="Write a rationale before each step's verdict. By default on, if the data has any."
    )

    @model_validator(mode="after")
    def _rationales_need_a_generative_head(self) -> Self:
        if self.head == "classifier":
            self.refuse_unused(["rationales"], "with a classifier head, which writes nothing")
        return self

    def validate_row(self, row: Row) -> str | None:
        if row.layout == STEP_VALUES:
            return "a process model learns verdicts, and `step_values` are for --kind value"
        return "steps are needed: `completions` with their `labels`" if row.step_labels is None else None


class ValueSettings(StepModelSettings):
    trainer: ClassVar[Any] = "rewardkit.reward_models.process.values:ValueTrainer"
    aggregate: Aggregate = with_default(StepModelSettings, "aggregate", "last")
    loss: Literal["cross-entropy", "squared"] = Field(
        "cross-entropy", description="The loss on each step's value. Both are lowest at the mean of its targets."
    )

    def validate_row(self, row: Row) -> str | None:
        return "steps are needed: `completions` with their `step_values`" if row.step_labels is None else None
