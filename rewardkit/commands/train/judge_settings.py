"""The settings of `judge train`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import PythonOnly
from rewardkit.engine.evaluation_sets import is_named
from rewardkit.engine.settings import EpochSettings, RunSettings, TrainSettings


class JudgeTrainSettings(EpochSettings, RunSettings):
    format_1_defaults: ClassVar[dict[str, Any]] = TrainSettings.format_1_defaults | {"show_reasoning": True}

    mode: Literal["pairwise", "reference"] | None = Field(
        None, description="The judge's mode; by default from the data."
    )
    rubric: str | None = Field(None, description="What the judge is told to look for.")
    show_reasoning: bool = Field(False, description="Let the judge read a response's reasoning, as well as its answer.")
    openers: float = Field(
        0.0, ge=0, le=1, description="Add a bare opener, as a bad response, to this fraction of rows. Try 0.125."
    )
    max_eval_rows: int | None = Field(200, ge=1, description="Check each stage on at most this many held-out rows.")
    learning_rate: float | None = Field(None, ge=0, description="SFT's learning rate; by default from model size.")
    dpo: bool = Field(True, description="After SFT, run DPO against the wrong verdicts that the model gives.")
    dpo_examples: int | None = Field(
        None, ge=1, description="Examples on which verdicts are sampled. By default all that --max-steps could cover."
    )
    dpo_learning_rate: float | None = Field(None, ge=0, description="DPO's learning rate; by default automatic.")
    group_size: int = Field(4, ge=1, description="Verdicts sampled for each example.")
    beta: float = Field(0.1, gt=0, description="DPO's KL weight.")
    eval_every: Annotated[None, PythonOnly] = Field(None, description="A judge is checked after each stage.")

    @model_validator(mode="after")
    def _has_stages(self) -> Self:
        if self.keep_checkpoints:
            raise ValueError("`keep_checkpoints` is not for a judge. The model of each stage is kept in stages/.")
        self.refuse_unused(["early_stopping"], "on a judge, which is checked only after each stage")
        if is_named(self.eval_data):
            raise ValueError("a judge is checked on all of `eval_data` together. Give a list of sets, with no names.")
        return self

    @model_validator(mode="after")
    def _dpo_settings_are_used(self) -> Self:
        if not self.dpo:
            self.refuse_unused(["dpo_examples", "dpo_learning_rate", "group_size", "beta"], "without `dpo`")
        else:
            self.refuse_own_adapter("in two stages")
        return self
