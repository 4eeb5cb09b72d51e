"""The settings of the commands that join, pick and divide rows."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.benchmarks.published import BENCHMARKS
from rewardkit.commands.settings import REWARD_HELP, CallingSettings, ConvertSettings
from rewardkit.core.settings import Names, PathText
from rewardkit.preference.settings import Data


class AggregateSettings(ConvertSettings):
    method: Literal["majority", "reliability", "fuzzy"] = Field(
        "reliability",
        description="How votes become a label: by their fraction, weighted by each rater's estimated reliability, "
        "or from fuzzy support and opposition.",
    )
    rater_column: str = Field(
        "rater", description="For data with a row for each vote: the column that names the rater."
    )
    raters: Names = Field(
        [], description="For data with a row for each pair: the columns of votes, with commas between them."
    )
    operator: Literal["mean", "product"] = Field(
        "mean", description="With --method fuzzy, how the raters' support and opposition are combined."
    )

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.method != "fuzzy":
            self.refuse_unused(["operator"], "unless `method` is fuzzy")
        if self.raters:
            self.refuse_unused(["rater_column"], "beside `raters`")
        return self


class SelectSettings(CallingSettings, ConvertSettings):
    reward: Any = Field(description=REWARD_HELP)
    count: int = Field(ge=1, description="The number of pairs to select.")
    by: Literal["uncertainty", "disagreement"] = Field(
        "uncertainty",
        description="Select the pairs with the smallest reward margins (uncertainty), or those on whose margins an "
        "ensemble's members differ most (disagreement).",
    )
    per_prompt: int | None = Field(None, ge=1, description="Select at most this many pairs of one prompt.")


class SuspectsSettings(CallingSettings, ConvertSettings):
    reward: Any = Field(description=f"A reward that was not trained on these rows. {REWARD_HELP}")
    below: float = Field(
        0.25, gt=0, le=0.5, description="List a pair if the reward gives its label a probability below this."
    )


class DividingSettings(ConvertSettings):
    """The settings of a command that keeps some rows and leaves out the rest."""

    rest: PathText | None = Field(None, description="A .jsonl file for the rows that are left out.")


class FilterSettings(CallingSettings, DividingSettings):
    reward: Any = Field(
        None, description=f"The reward that scores the pairs, in place of the rows' own scores. {REWARD_HELP}"
    )
    min_gap: float | None = Field(
        None, description="Keep pairs whose margin (chosen score - rejected score) is at least this."
    )
    max_gap: float | None = Field(
        None, description="Keep pairs whose margin (chosen score - rejected score) is below this."
    )

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        if self.min_gap is None and self.max_gap is None:
            raise ValueError("data filter needs `min_gap` or `max_gap`.")
        if self.min_gap is not None and self.max_gap is not None and self.min_gap >= self.max_gap:
            raise ValueError("`min_gap` must lie below `max_gap`.")
        return self


class SplitSettings(ConvertSettings):
    output: PathText = Field(description="The folder for train.jsonl and test.jsonl.")
    test_fraction: float = Field(
        0.1, gt=0, lt=1, description="The fraction of prompts, or of groups, that go to test.jsonl."
    )
    by: str | None = Field(
        None, description="Keep rows with the same value in this column together. By default, those of one prompt."
    )
    seed: int = Field(0, ge=0, description="The seed that decides which prompts or groups go to test.jsonl.")


class OverlapSettings(DividingSettings):
    benchmark: Literal[tuple(BENCHMARKS)] | None = Field(  # type: ignore[valid-type]
        None, description="A public benchmark whose prompts are removed, read from its hub id or from --against."
    )
    against: Data = Field(
        None, description="Your own test data whose prompts are removed, or the files of --benchmark."
    )
    share: float = Field(
        0.5,
        gt=0,
        le=1,
        description="A row overlaps if its prompt holds at least this fraction of a test prompt's text.",
    )

    @model_validator(mode="after")
    def _has_a_test_set(self) -> Self:
        if self.against is None and not (self.benchmark and BENCHMARKS[self.benchmark].hub):
            raise ValueError("data overlap needs `against`, or a `benchmark` that has a hub id.")
        return self


class LabelSettings(CallingSettings, ConvertSettings):
    reward: Any = Field(description=f"The judge. {REWARD_HELP}")
