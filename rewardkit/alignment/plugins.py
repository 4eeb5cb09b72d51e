"""Losses and advantages by name, with their keyword arguments filled in. This file must stay free of torch."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import is_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rewardkit.core.errors import InputError, RewardkitError, first_line, is_out_of_memory
from rewardkit.core.loading.imports import source_digest
from rewardkit.core.loading.registry import Registry, plug_in_fields
from rewardkit.core.settings import Settings, as_flag, suggestion

if TYPE_CHECKING:
    from torch import Tensor

Function = Callable[..., Any]
#: Settings that are there for a loss to read.
OF_LOSSES = {"beta", "clip", "clip_high", "ratio", "eta", "flip_rate"}


def _built_in(module: str, *names: str) -> dict[str, str]:
    return {name: f"rewardkit.alignment.{module}:{name.replace('-', '_')}" for name in names}


PAIR_LOSSES = Registry[Function](
    "loss", "rewardkit.losses", _built_in("losses", "dpo", "ipo", "hinge", "cdpo", "rdpo", "apo")
)
POLICY_LOSSES = Registry[Function]("loss", "rewardkit.policy_losses", _built_in("policy_losses", "clipped"))
ADVANTAGES = Registry[Function](
    "advantage",
    "rewardkit.advantages",
    _built_in("advantages", "group-std", "group-mean", "leave-one-out", "batch-std", "signed", "gigpo"),
)


class Choice(NamedTuple):
    """A function as the settings name it."""

    registry: Registry[Function]
    function: Any
    options: Mapping[str, Any] | None = None


class BoundFunction:
    """A function of one argument. Each of its keyword-only ones is an option, or else the setting of that name."""

    def __init__(self, choice: Choice, settings: Settings) -> None:
        self.function = choice.registry.resolve(choice.function)
        noun = choice.registry.noun
        self.name = f"the {noun} {getattr(self.function, '__name__', type(self.function).__name__)}"
        self.is_built_in = getattr(self.function, "__module__", "").startswith("rewardkit.alignment.")
        signature = inspect.signature(self.function)
        defaults = {name: item.default for name, item in signature.parameters.items() if item.kind is item.KEYWORD_ONLY}
        options = choice.options or {}
        values = dict(settings)
        for name in options:
            if name not in defaults:
                accepted = f"It takes {', '.join(defaults)}" if defaults else "Add it to the function, after a `*`"
                raise InputError(
                    f"{self.name} has no keyword-only argument `{name}`. {accepted}.{suggestion(name, defaults)}"
                )
            if name in values:
                raise InputError(
                    f"`{name}` is the name of a setting. Give it as {as_flag(name)}, or rename the argument."
                )
        if not self.is_built_in:
            self._refuse_overridden_defaults(defaults, settings)
        values |= options
        self.keywords = {name: values[name] for name in defaults if name in values}
        try:
            signature.bind(None, **self.keywords)
        except TypeError as error:
            raise InputError(
                f"{self.name} cannot be called ({error}). It must take one argument. Any others come after a `*`, and "
                f"are filled from the settings or from --{noun}-options."
            ) from None
        # Taken now: by a checkpoint, its file may have been edited.
        self.source_digest = None if self.is_built_in else source_digest(self.function)

    def _refuse_overridden_defaults(self, defaults: Mapping[str, Any], settings: Settings) -> None:
        """An argument may share its name with one of a hundred settings by accident, as `temperature` does."""
        meant = plug_in_fields(type(settings)) | (OF_LOSSES & settings.model_fields_set)
        for name, value in settings:
            default = defaults.get(name, inspect.Parameter.empty)
            if name not in meant and default not in (inspect.Parameter.empty, value):
                raise InputError(
                    f"{self.name} would get {name}={value!r} from the setting {as_flag(name)}, and not its default of "
                    f"{default!r}. Rename the argument; or remove its default, to take the setting."
                )

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.keywords.items())})"

    def with_values(self, **values: Any) -> Self:
        """For a setting that changes as the run goes."""
        changed = copy(self)
        changed.keywords = {name: values.get(name, value) for name, value in self.keywords.items()}
        return changed

    def __call__(self, argument: Any) -> Any:
        try:
            return self.function(argument, **self.keywords)
        except Exception as error:
            if self.is_built_in or isinstance(error, RewardkitError) or is_out_of_memory(error):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            frame = frames[min(1, len(frames) - 1)]
            owner = error.obj if isinstance(error, AttributeError) and is_dataclass(error.obj) else None
            known = [name for name in dir(owner) if not name.startswith("_")] if owner else []
            raise InputError(
                f"{self.name} raised {first_line(error)} ({frame.filename}, line {frame.lineno})."
                + f" It has: {', '.join(known)}." * bool(known)
            ) from error

    def checked(self, losses: Any, logprobs: "Tensor", noun: str) -> "Tensor":
        """A loss's result. A mean over a micro-batch would weigh samples by how they happened to be packed."""
        shape = getattr(losses, "shape", None)
        if not isinstance(losses, type(logprobs)) or shape != logprobs.shape:
            returned = f"{losses!r:.60}" if shape is None else f"a {type(losses).__name__} of shape {tuple(shape)}"
            raise InputError(
                f"{self.name} returned {returned}. Return one loss for each {noun}, in a tensor of shape "
                f"{tuple(logprobs.shape)}: the trainer takes the mean."
            )
        if logprobs.requires_grad and not losses.requires_grad:
            raise InputError(f"{self.name} has no gradient. Compute it from the policy's log-probs, with torch.")
        return losses


def refuse_unread_fields(settings: Settings, functions: Iterable[BoundFunction]) -> None:
    """A plug-in's flag that nothing reads would give the same run for every value."""
    read = {name for function in functions for name in function.keywords}
    if unread := plug_in_fields(type(settings)) - read:
        raise InputError(
            f"nothing reads the setting `{min(unread)}` of {type(settings).__name__}. "
            f"Give its loss or advantage an argument of that name, as in `*, {min(unread)}`."
        )
