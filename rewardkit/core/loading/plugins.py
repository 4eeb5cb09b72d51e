"""A user's `Reward` subclass or function as a reward type. Its parameters are its options."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import Field, create_model

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.loading.foreign_functions import function_reward
from rewardkit.core.loading.registry import subclass_of
from rewardkit.core.loading.unloaded import left_out
from rewardkit.core.reward import Reward
from rewardkit.core.settings import Settings


def plugin_builder(plugin: Any, fields: Mapping[str, Any], owner: str) -> tuple[Callable[[], Reward], str | None]:
    """Check a spec's `fields` against the plug-in's parameters. Returns what builds the reward, and its name."""
    is_class = subclass_of(Reward)(plugin)
    if is_class and inspect.isabstract(plugin):
        missing = ", ".join(sorted(plugin.__abstractmethods__))
        raise InputError(f"cannot make a {plugin.__name__}. Give an instance or a subclass that defines: {missing}.")
    parameters = [] if isinstance(plugin, Reward) else _parameters(plugin)[0 if is_class else 1 :]
    options = _checked_options(parameters, fields, owner, is_class)
    name = options.get("name")
    if not any(parameter.name == "name" and parameter.default is parameter.empty for parameter in parameters):
        options.pop("name", None)
    if is_class:
        # Once only: a command builds its reward twice, and a constructor may load a model.
        return cache(lambda: with_options(_construct(plugin, _copied(options)), options)), name
    reward = plugin if isinstance(plugin, Reward) else with_options(function_reward(plugin, _copied(options)), options)
    return lambda: reward, name


def with_options(reward: Reward, options: Mapping[str, Any]) -> Reward:
    """Put the options in the reward's fingerprint, whether or not it keeps them as attributes."""
    if options:
        vars(reward)["_plugin_options"] = {**reward._plugin_options, **options}
    return reward


def _parameters(plugin: Callable[..., Any]) -> list[inspect.Parameter]:
    for evaluates_annotations in (True, False):
        # An annotation may name what was never imported, and some built-in functions have no signature.
        with suppress(Exception):
            return list(inspect.signature(plugin, eval_str=evaluates_annotations).parameters.values())
    return []


def _checked_options(
    parameters: list[inspect.Parameter], fields: Mapping[str, Any], owner: str, is_class: bool
) -> dict[str, Any]:
    """The options that were given. `FunctionReward` reports those that a function lacks, with its own cure."""
    types: dict[str, Any] = {"name": str | None}
    required = set()
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            types = dict.fromkeys(map(str, fields), Any) | types
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            types.setdefault(parameter.name, _option_type(parameter))
            if is_class and parameter.default is parameter.empty:
                required.add(parameter.name)
    # Under aliases, as pydantic reserves names such as `copy` and `_private`.
    definitions: dict[str, Any] = {
        f"option_{name}": (annotation, Field(... if name in required else None, alias=name))
        for name, annotation in types.items()
    }
    parsed = create_model("Options", __base__=Settings, **definitions).parse(fields, owner)
    return {name: getattr(parsed, f"option_{name}") for name in fields}


def _option_type(parameter: inspect.Parameter) -> Any:
    """Switches, numbers and text are converted, as YAML's `no` is text, and so true. The rest is passed as it is."""
    annotation = parameter.annotation
    if annotation is parameter.empty and isinstance(parameter.default, bool):
        return bool
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return annotation if all(member in (bool, int, float, str, NoneType) for member in members) else Any


def _copied(value: Any) -> Any:
    """Lists and dicts are copied, so that a plug-in that changes one changes neither the spec nor the fingerprint."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


def _construct(cls: type[Reward], options: Mapping[str, Any]) -> Reward:
    token = left_out.set(None)  # the instance is kept, so the rewards that it loads must be real
    try:
        return cls(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot make a {cls.__name__} ({first_line(error)}). Check its options.") from error
    finally:
        left_out.reset(token)
