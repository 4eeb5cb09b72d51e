"""The settings of `eval`, `compare`, `winrate`, `score`, `judge check` and `judge noise`."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from rewardkit.benchmarks.published import BENCHMARKS
from rewardkit.commands.settings import REWARD_HELP, SAMPLED_TOKENS_HELP, DryRunSettings, ReportSettings
from rewardkit.core.settings import Names, PathText, Repeatable, Settings
from rewardkit.core.steps import BLANK_LINE
from rewardkit.engine.model_settings import Device
from rewardkit.engine.settings import (
    MAX_LENGTH_HELP,
    SHORTEST_LIMIT,
    Precision,
)
from rewardkit.engine.templates.settings import TemplateSettings
from rewardkit.generation.settings import DecodingSettings, GeneratorSettings
from rewardkit.preference.settings import Data, DataSettings, RatingSettings
from rewardkit.rollouts.episodes.settings import EPISODE_SETTINGS, EpisodeSettings

#: Anything that `BENCHMARKS.resolve` takes. The built-in names are spelt out for the help text.
BenchmarkChoice: TypeAlias = Literal[tuple(BENCHMARKS.built_in)] | Any  # type: ignore[valid-type]

STEP_SETTINGS = ("branches", "separator", "step_tokens")


def _as_numbers(value: Any) -> Any:
    given = value if isinstance(value, list | tuple) else [value]
    return [number for numbers in given for number in str(numbers).split(",")]


class SamplingSettings(DecodingSettings, TemplateSettings):
    max_new_tokens: int | None = Field(
        None, ge=1, description=f"{SAMPLED_TOKENS_HELP} Truncated responses are counted."
    )
    temperature: float = Field(1.0, ge=0, description="The sampling temperature. 0 is greedy decoding.")
    seed: int = Field(0, ge=0, description="The random seed for sampling.")
    batch_size: int = Field(64, ge=1, description="Prompts that each process finishes before progress is saved.")
    max_length: int | None = Field(None, ge=SHORTEST_LIMIT, description=MAX_LENGTH_HELP)
    precision: Precision = Field(
        "auto", description="The precision of a sampled model. auto is bf16 on a GPU that supports it."
    )
    device: Device = Field(
        None, description="Where a sampled model runs: cpu, cuda or cuda:N. By default a GPU, if any."
    )
    trust_remote_code: bool = Field(False, description="Let a sampled model's own Python code run.")


class PolicyEvalSettings(SamplingSettings, GeneratorSettings):
    """Of `eval --model`, which measures what a reward buys a policy for each token that it samples."""

    model: Any = Field(
        None, description="A policy. Measures its accuracy against tokens, as --reward picks or guides its responses."
    )
    verifier: Any = Field(None, description="With --model, the reward that says if a response is right, such as math.")
    budgets: Annotated[list[Annotated[int, Field(ge=2)]], BeforeValidator(_as_numbers), Repeatable] = Field(
        [4, 8, 16], min_length=1, description="With --model, what to spend on a prompt, in responses' worth of tokens."
    )
    search: Literal["beam", "mcts", "none"] = Field(
        "beam", description="With --model, the search to measure. none suits a reward that reads only whole responses."
    )
    branches: int = Field(4, ge=2, description="With --model, the next steps that a search samples at a time.")
    separator: str = Field(BLANK_LINE, description="With --model, the regular expression between a search's steps.")
    step_tokens: int | None = Field(None, ge=1, description="With --model, a step also ends after this many tokens.")


class EvalSettings(PolicyEvalSettings, RatingSettings, ReportSettings):
    reward: Any = Field(None, description=REWARD_HELP)
    benchmark: BenchmarkChoice = Field(
        None, description="A public benchmark, an installed one, or file.py:Class. Without one, --data is your own."
    )
    data: Data = Field(
        None, description="Your data, or a benchmark's file or folder in place of its hub id. Repeat it for several."
    )
    recorded: Data = Field(None, description="Another tool's scores or verdicts, in place of a reward.")
    name: str | None = Field(None, min_length=1, description="What the reward is called in reports.")
    subsets: Names = Field([], description="Evaluate only these subsets or sections, separated by commas.")
    max_eval_rows: int | None = Field(None, ge=1, description="Evaluate at most this many rows, evenly spread.")
    threshold: float | None = Field(
        None,
        description="On ProcessBench, a step whose reward is below this is wrong. "
        "By default the threshold that train-rm chose for the model, or else 0.5.",
    )

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.model is None:
            self.refuse_unused(PolicyEvalSettings.model_fields, "without `model`")
        else:
            self._check_policy()
        if (self.reward is None) == (self.recorded is None):
            raise ValueError("eval needs `reward`, or else `recorded` results, and not both.")
        if self.data is None and self.recorded is None and self.benchmark is None:
            raise ValueError("eval needs `data`, or a `benchmark`.")
        if self.benchmark is not None:
            self.refuse_unused(
                ["columns", "labels", "ratings"], "on a benchmark, which is read in its publisher's layout"
            )
        if self.benchmark != "processbench" or self.recorded is not None:
            self.refuse_unused(["threshold"], "unless a reward scores ProcessBench's steps")
        return self

    def _check_policy(self) -> None:
        self.refuse_unused(["benchmark", "recorded", "subsets", "labels", "ratings"], "with `model`")
        if self.reward is None or self.verifier is None:
            raise ValueError("with `model`, eval needs a `reward` to choose by, and a `verifier`, such as math.")
        if self.temperature == 0:
            raise ValueError("at `temperature` 0 there is nothing to choose from. Greedy decoding is always measured.")
        if self.search == "none":
            self.refuse_unused(STEP_SETTINGS, "when `search` is none")


class CompareSettings(Settings):
    evaluations: Annotated[Any, Repeatable] = Field(
        description="The folders of two or more finished evaluations, or of training runs."
    )
    benchmark: Any = Field(None, description="The evaluations' benchmark, if `eval` was given it as file.py:Class.")
    output: PathText | None = Field(None, description="A folder for summary.json, items.jsonl and report.html.")
    overwrite: bool = Field(False, description="Replace a comparison that is already in the folder.")


class WinrateSettings(EpisodeSettings, SamplingSettings, ReportSettings):
    reward: Any = Field(None, description=f"{REWARD_HELP} It is required, unless --environment gives rewards.")
    data: Data = Field(None, description="The prompts that the models answer.")
    model: Any = Field(None, description="The model whose win rate is measured: a folder or a hub id.")
    baseline: Any = Field(None, description="The opponent model: a folder or a hub id.")
    replies: Data = Field(None, description="Prompts with the model's responses, in place of --model.")
    baseline_replies: Data = Field(None, description="Prompts with the baseline's responses, in place of --baseline.")

    @property
    def for_sampling(self) -> dict[str, Any]:
        return self.model_dump(include={*_SAMPLING, "skip_bad_rows"}, exclude_unset=True)

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.reward is None and self.environment is None:
            raise ValueError("winrate needs `reward`, or an `environment` that gives rewards.")
        for model, responses in (("model", "replies"), ("baseline", "baseline_replies")):
            if (getattr(self, model) is None) == (getattr(self, responses) is None):
                raise ValueError(f"winrate needs `{model}`, or else `{responses}`, and not both.")
        if self.model is None and self.baseline is None:
            self.refuse_unused(["data", *_SAMPLING], "when both sides' responses are given")
        elif self.data is None and self.replies is None and self.baseline_replies is None:
            raise ValueError("winrate needs `data`: the prompts that the models answer.")
        return self


_SAMPLING = (*SamplingSettings.model_fields, *EPISODE_SETTINGS)


class ScoreSettings(DryRunSettings, DataSettings):
    reward: Any = Field(description=REWARD_HELP)
    output: PathText | None = Field(None, description="The .jsonl file to write. Without it, rows go to stdout.")
    overwrite: bool = Field(False, description="Replace the output file if it exists.")


class JudgeCheckSettings(RatingSettings, ReportSettings):
    key_prompts: int = Field(100, ge=0, description="Prompts on which each master key is tried.")
    max_eval_rows: int | None = Field(
        None, ge=1, description="Judge at most this many pairs or responses, evenly spread."
    )


class NoiseSettings(DryRunSettings, DataSettings):
    reward: Any = Field(description=f"The verifier, which gives 0 or 1. {REWARD_HELP}")
    appeal: Any = Field(None, description="A judge whose verdicts are taken as true, in place of the data's labels.")
    appeal_share: float = Field(
        0.25, gt=0, le=1, description="The fraction of passes, and of fails, that --appeal rechecks."
    )
    seed: int = Field(0, ge=0, description="The random seed that selects the rows for --appeal.")

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.appeal is None:
            self.refuse_unused(["appeal_share", "seed"], "without `appeal`")
        return self
