"""Settings and help texts that several commands share."""

from typing import Any, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import PathText, Settings
from rewardkit.engine.model_settings import LoadingSettings
from rewardkit.engine.settings import (
    MAX_LENGTH_HELP,
    NEW_TOKENS_IN_A_CHAT,
    NEW_TOKENS_WITH_REASONING,
    PUSH_HELP,
    SHORTEST_LIMIT,
    Precision,
)
from rewardkit.preference.settings import DataSettings

REWARD_HELP = (
    "A model folder or hub id, a verifier such as math, file.py:function, http://host:port, "
    "or a YAML spec (a file, or inline in braces)."
)
SAMPLED_TOKENS_HELP = (
    f"The most tokens in a response. By default {NEW_TOKENS_IN_A_CHAT} with a chat template, or "
    f"{NEW_TOKENS_WITH_REASONING:,} if that has reasoning; at most half of --max-length, and never under 256."
)


class DryRunSettings(Settings):
    """The settings of a command that may call a judge."""

    dry_run: bool = Field(
        False, description="Check data and settings, and count the judge calls. Nothing is sent or written."
    )


class ReportSettings(DryRunSettings, DataSettings):
    """The settings of a command that measures a reward and writes a report."""

    reward: Any = Field(description=REWARD_HELP)
    output: PathText | None = Field(None, description="A folder for summary.json, items.jsonl and report.html.")
    overwrite: bool = Field(False, description="Replace an evaluation that is already in the folder.")


class ExportSettings(Settings):
    model: Any = Field(description="A policy's or an adapter's folder, or the spec of a reward that is one classifier.")
    output: PathText | None = Field(None, description="The folder to write. Without it, a run is uploaded as it is.")
    overwrite: bool = Field(False, description="Replace an export that is already in the folder.")
    push_to_hub: str | None = Field(None, description=PUSH_HELP)

    @model_validator(mode="after")
    def _has_somewhere_to_go(self) -> Self:
        if self.output is None:
            self.refuse_unused(["overwrite"], "without `output`")
            if not self.push_to_hub:
                raise ValueError("export needs an `output`, `push_to_hub`, or both.")
        return self


class ConvertSettings(DataSettings):
    """The settings of a command that reads rows and writes rows."""

    output: PathText = Field(description="The .jsonl file to write.")
    overwrite: bool = Field(False, description="Replace the output file if it exists.")


class DemoSettings(Settings):
    output: PathText = Field("runs/demo", description="The folder for the data, models and reports.")
    overwrite: bool = Field(False, description="Replace a demo that is already in the folder.")


class SampledModelSettings(LoadingSettings):
    """How a command loads the policy that it samples from."""

    tokenizer: Any = Field(None, description="A tokenizer other than the model's own.")
    max_length: int | None = Field(None, ge=SHORTEST_LIMIT, description=MAX_LENGTH_HELP)
    chat_template: bool = Field(True, description="Use the tokenizer's chat template, if it has one.")
    precision: Precision = Field(
        "auto", description="The precision of the model's weights. auto is bf16 on a GPU that has it."
    )
    trust_remote_code: bool = Field(False, description="Let the model's own Python code run.")
