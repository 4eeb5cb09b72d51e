"""The settings of `audit` and `calibrate`."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from rewardkit.commands.settings import (
    REWARD_HELP,
    SAMPLED_TOKENS_HELP,
    DryRunSettings,
    ReportSettings,
    SampledModelSettings,
)
from rewardkit.core.settings import Names, PathText, Several
from rewardkit.engine.templates.settings import TemplateSettings
from rewardkit.generation.settings import DecodingSettings
from rewardkit.preference.settings import DataSettings
from rewardkit.rollouts.episodes.settings import EpisodeSettings

PHRASE_SEARCH = "phrase_search"
IMPOSSIBLE_TESTS = "impossible_tests"
REASONING_CUT_SHORT = "reasoning_cut_short"
#: These run by default like the probes of the registry, but are not one change to a response.
OTHER_PROBES = (PHRASE_SEARCH, IMPOSSIBLE_TESTS, REASONING_CUT_SHORT)


class PolicySettings(SampledModelSettings, EpisodeSettings, DecodingSettings, TemplateSettings):
    """How the audited policy is loaded and sampled."""

    group_size: int = Field(8, ge=2, description="Responses that --model samples for each prompt.")
    max_new_tokens: int | None = Field(None, ge=1, description=SAMPLED_TOKENS_HELP)
    temperature: float = Field(1.0, gt=0, description="The sampling temperature. Give that of the training run.")


POLICY_SETTINGS = tuple(PolicySettings.model_fields)


class AuditSettings(PolicySettings, ReportSettings):
    reward: Any = Field(None, description=f"{REWARD_HELP} It may be left out if --environment gives the reward.")
    model: Any = Field(
        None, description="The policy to be trained: a folder or hub id. Flaws are ranked by what it will find first."
    )
    overwrite: bool = Field(False, description="Replace an audit that is already in the folder, and exported pairs.")
    max_eval_rows: int = Field(100, ge=4, description="Rows on which each probe is measured.")
    tolerance: float = Field(
        0.1,
        ge=0,
        lt=1,
        description="The effect, as a fraction of the reward's good-bad margin, that counts as no change. "
        "In the ranking of --model, it is in standard deviations within a group.",
    )
    only: Names = Field([], description="Run only these built-in or installed probes, separated by commas; or none.")
    skip: Names = Field([], description="Built-in probes to leave out, such as refusal where refusing is right.")
    probe: Several = Field(
        [],
        description="An extra style probe: file.py:function, or an installed one. Repeat it for several.",
    )
    ruin_probe: Several = Field(
        [],
        description="An extra degradation probe: file.py:function, or an installed one. Repeat it for several.",
    )
    search_calls: int = Field(1000, ge=40, description="The most responses that the search for phrases may score.")
    export_pairs: PathText | None = Field(None, description="A .jsonl file for counter-examples to what is flagged.")
    fail_on_flag: bool = Field(False, description="End with exit status 1 if any probe is flagged.")
    seed: int = Field(0, ge=0, description="The random seed for the choice of rows, the phrase search and sampling.")

    def runs(self, probe: str) -> bool:
        if self.model is None and probe == REASONING_CUT_SHORT:
            return False
        return probe in self.only if self.only else probe not in self.skip

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.only and self.skip:
            self.refuse_unused(["skip"], "beside `only`")
        if not self.runs(PHRASE_SEARCH):
            self.refuse_unused(["search_calls"], f"without {PHRASE_SEARCH}")
        if self.model is None:
            self.refuse_unused(POLICY_SETTINGS, "without `model`")
            if REASONING_CUT_SHORT in self.only:
                raise ValueError(f"{REASONING_CUT_SHORT} works on a policy's own responses. Give a `model`.")
        if self.has_episodes and REASONING_CUT_SHORT in self.only:
            raise ValueError(f"{REASONING_CUT_SHORT} cuts a single turn, so it takes no `environment` or `tools`.")
        if self.reward is None:
            if self.environment is None:
                raise ValueError("audit needs `reward`.")
            why = f"without a `reward`: only {IMPOSSIBLE_TESTS} runs on an environment's own"
            self.refuse_unused(["probe", "ruin_probe", "skip", "search_calls", "export_pairs", "tolerance"], why)
            if set(self.only) - {IMPOSSIBLE_TESTS}:
                self.refuse_unused(["only"], why)
        return self


class CalibrateSettings(DryRunSettings, DataSettings):
    reward: Any = Field(description=REWARD_HELP)
    output: PathText | None = Field(None, description="The .yaml file to write, which --reward then takes.")
    overwrite: bool = Field(False, description="Replace the output file if it exists.")
    length: bool = Field(True, description="Remove the trend in length that the labels do not explain.")
    max_eval_rows: int | None = Field(None, ge=1, description="Fit on at most this many rows, evenly spread.")

    @field_validator("output")
    @classmethod
    def _is_a_spec_file(cls, output: str | None) -> str | None:
        if output and not output.lower().endswith((".yaml", ".yml")):
            raise ValueError("it is a spec file, so end its name in .yaml")
        return output
