"""What the training loop does between steps: it evaluates, saves and reports."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, InstanceOf, ValidationError, ValidationInfo, field_validator, model_validator

from rewardkit.core.settings import Names, PythonOnly, Settings
from rewardkit.engine.callbacks import Callback
from rewardkit.engine.evaluation_sets import describe_sets, is_named
from rewardkit.preference.settings import Data

#: These may differ when a run is resumed.
FREE_LOOP_SETTINGS = {"save_every", "keep_checkpoints", "callbacks", "track"}
#: The settings that take a count or a word: the lowest count, and the word.
_COUNTS = {"eval_every": (1, "epoch"), "save_every": (0, "epoch"), "keep_checkpoints": (0, "all")}


class LoopSettings(Settings):
    needs_held_out: ClassVar[set[str]] = {"eval_every", "max_eval_rows", "early_stopping"}

    eval_data: Data = Field(
        None,
        description="Held-out data, less any prompts of --data. By default a part of --data. "
        "Repeat it to have each set reported apart.",
    )
    eval_fraction: float | None = Field(
        None, ge=0, lt=1, description="The fraction of prompts to hold out. By default 5%, if there are 200 or more."
    )
    eval_every: int | Literal["epoch"] | None = Field(
        None, description="Steps between evaluations, or epoch. By default a quarter of the run, or 10."
    )
    max_eval_rows: int | None = Field(None, ge=1, description="Evaluate on at most this many held-out rows.")
    early_stopping: int | None = Field(
        None, ge=1, description="Stop after this many evaluations without improvement, and end with the best model."
    )
    early_stopping_metric: str | None = Field(
        None,
        description="The key of evaluations.jsonl that early stopping follows, such as accuracy or min:kl. "
        "By default the loss, or online the monitor or else the reward.",
    )
    save_every: int | Literal["epoch"] = Field(
        100, description="Steps between checkpoints, or epoch. 0 turns them off."
    )
    keep_checkpoints: int | Literal["all"] = Field(
        0,
        description="Keep this many of the newest checkpoints, or all, as models that open like the final one. "
        "The last step gets one, from which the run can be extended.",
    )
    track: Names = Field([], description="Copy metrics, samples and alarms to wandb, to tensorboard, or to both.")
    callbacks: Annotated[list[InstanceOf[Callback] | Callable[[dict[str, Any]], Any]], PythonOnly] = Field(
        [], description="Instances of `Callback`, or functions that are called with each step's metrics."
    )

    @field_validator(*_COUNTS, mode="wrap")
    @classmethod
    def _count_or_word(cls, value: Any, parse: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """One message, where pydantic would give one for each member of the union."""
        lowest, word = _COUNTS[info.field_name or ""]
        cure = f"give a whole number from {lowest} up, or {word}"
        try:
            parsed = parse(value)
        except ValidationError:
            if cls.model_fields[info.field_name or ""].annotation is type(None):
                raise
            raise ValueError(cure) from None
        if isinstance(parsed, int) and parsed < lowest:
            raise ValueError(cure)
        return parsed

    @field_validator("callbacks", mode="before")
    @classmethod
    def _callbacks_can_be_called(cls, callbacks: Any) -> Any:
        for callback in callbacks if isinstance(callbacks, list | tuple) else ():
            is_class = isinstance(callback, type)
            bases = (callback if is_class else type(callback)).__mro__
            if any(base.__name__ == "TrainerCallback" for base in bases):
                raise ValueError(
                    "a TrainerCallback is written for transformers' Trainer. Subclass rewardkit.Callback, whose "
                    "on_step and on_evaluation take (metrics, state). For early stopping, give `early_stopping`"
                )
            if is_class and Callback in bases:
                raise ValueError(f"give an instance, as in {callback.__name__}()")
            if not callable(callback) and Callback not in bases:
                raise ValueError("each must be a rewardkit.Callback, or a function of a step's metrics")
        return callbacks

    @model_validator(mode="after")
    def _each_loop_setting_is_used(self) -> Self:
        if unknown := set(self.track) - {"wandb", "tensorboard"}:
            raise ValueError(f"`track` takes wandb and tensorboard, not {min(unknown)}.")
        if self.eval_data is not None and self.eval_fraction:
            self.refuse_unused(["eval_fraction"], "beside `eval_data`")
        if self.early_stopping is None:
            self.refuse_unused(["early_stopping_metric"], "without `early_stopping`")
        return self

    def _described(self, name: str) -> Any:
        is_mapping = name == "eval_data" and is_named(self.eval_data)
        return describe_sets(self.eval_data) if is_mapping else super()._described(name)
