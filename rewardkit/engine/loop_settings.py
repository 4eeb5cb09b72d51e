"""What the training loop does between steps: it evaluates, saves and reports."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import Names, PythonOnly, Settings
from rewardkit.preference.settings import Data

#: These may differ when a run is resumed.
FREE_LOOP_SETTINGS = {"save_every", "callbacks", "track"}


class LoopSettings(Settings):
    needs_held_out: ClassVar[set[str]] = {"eval_every", "max_eval_rows"}

    eval_data: Data = Field(None, description="Held-out data, less any prompts of --data. By default a part of --data.")
    eval_fraction: float | None = Field(
        None, ge=0, lt=1, description="The fraction of prompts to hold out. By default 5%, if there are 200 or more."
    )
    eval_every: int | None = Field(
        None, ge=1, description="Steps between evaluations. By default a quarter of the run, or 10."
    )
    max_eval_rows: int | None = Field(None, ge=1, description="Evaluate on at most this many held-out rows.")
    save_every: int = Field(100, ge=0, description="Steps between checkpoints. 0 turns them off.")
    track: Names = Field([], description="Copy metrics, samples and alarms to wandb, to tensorboard, or to both.")
    callbacks: Annotated[list[Callable[[dict[str, Any]], Any]], PythonOnly] = Field(
        [], description="Functions that are called with each step's metrics."
    )

    @model_validator(mode="after")
    def _each_loop_setting_is_used(self) -> Self:
        if unknown := set(self.track) - {"wandb", "tensorboard"}:
            raise ValueError(f"`track` takes wandb and tensorboard, not {min(unknown)}.")
        if self.eval_data is not None and self.eval_fraction:
            self.refuse_unused(["eval_fraction"], "beside `eval_data`")
        return self
