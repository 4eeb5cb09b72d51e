"""The settings of `inspect`."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from rewardkit.commands.settings import DryRunSettings
from rewardkit.core.settings import PathText
from rewardkit.preference.hints import Mark, Quoting
from rewardkit.preference.settings import (
    DECIMAL_HELP,
    ENCODING_HELP,
    QUOTING_HELP,
    Data,
    Encoding,
    NameMap,
    describe_data,
)

#: The fields of a rollout, and the columns in which each is looked for besides the usual ones of any data.
FIELDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("prompt", "response", "reference"), ()),
    "step": ("step", "global_step", "iteration"),
    "reward": ("reward", "score"),
    **{name: (name,) for name in ("monitor", "split", "kl", "tokens", "finished", "entropy", "std")},
}


class InspectSettings(DryRunSettings):
    run: Any = Field(description="A run's folder, or a file or folder of another trainer's rollouts.")
    monitor: Any = Field(None, description="A reward that was not trained on, to score the rollouts with now.")
    data: Data = Field(None, description="The run's prompts, for their references, tests or other columns.")
    prompts_per_step: int = Field(
        64,
        ge=1,
        description="At each step, the monitor and `integrity` read the responses to at most this many prompts.",
    )
    columns: NameMap = Field({}, description="Your names for our fields, as in response=text,reward=format+answer.")
    decimal: Mark | None = Field(None, description=DECIMAL_HELP)
    encoding: Encoding | None = Field(None, description=ENCODING_HELP)
    quoting: Quoting | None = Field(None, description=QUOTING_HELP)
    skip_bad_rows: bool = Field(False, description="Count malformed rows and go on, instead of stopping at the first.")
    output: PathText | None = Field(None, description="A folder for summary.json, items.jsonl and report.html.")
    overwrite: bool = Field(False, description="Replace an inspection that is already in the folder.")

    def _described(self, name: str) -> Any:
        return describe_data(getattr(self, name)) if name in ("run", "data") else super()._described(name)

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, columns: dict[str, str]) -> dict[str, str]:
        for field in columns.keys() - FIELDS.keys():
            raise ValueError(f"our field goes on the left, and {field!r} is none of {', '.join(FIELDS)}")
        return columns

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.monitor is not None and self.columns.get("monitor"):
            raise ValueError("`monitor` is given both as a reward and as a column. Remove one.")
        return self
