"""Reward functions that were written for TRL or verl. Each is known by the names of its parameters."""

import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.functions import FunctionReward, is_batched
from rewardkit.core.reward import NOT_APPLICABLE
from rewardkit.core.types import Content, Sample, Score, as_messages

#: verl's names for one response, and for a batch.
_VERL_PLURALS = {name: f"{name}s" for name in ("data_source", "solution_str", "ground_truth", "extra_info")}


def function_reward(function: Callable[..., Any], options: Mapping[str, Any]) -> FunctionReward:
    parameters = _Parameters(function)
    if is_batched(function):
        return FunctionReward(function, options)
    if parameters.names & {"solution_str", "solution_strs"}:
        return VerlFunction(function, options)
    if parameters.names & {"completions", "completion_ids", "prompts"}:
        is_trls = parameters.takes_any or len(parameters.required - options.keys()) > 1
    else:
        is_trls = parameters.takes_any and not parameters.takes_positional
    return (TrlFunction if is_trls else FunctionReward)(function, options)


class _Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            every = list(inspect.signature(function).parameters.values())
        except ValueError:  # some built-in functions do not tell their signature
            every = []
        named = [item for item in every if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
        self.names = {item.name for item in named}
        self.required = {item.name for item in named if item.default is item.empty}
        self.takes_any = any(item.kind is item.VAR_KEYWORD for item in every)
        self.takes_positional = any(item.kind < item.KEYWORD_ONLY for item in every)


class _ForeignFunction(FunctionReward):
    """It is called by keyword, with those of its library's arguments that it takes."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._parameters = _Parameters(function)
        super().__init__(function, options)

    def _with_keywords(self, keywords: Mapping[str, Any]) -> Callable[[], Any]:
        parameters = self._parameters
        keywords = {**keywords, **self.options}
        if missing := parameters.required - keywords.keys():
            name = min(missing)
            cure = _CURES.get(name, "Add a column of that name to the data, or give it a value in the spec.")
            raise InputError(f"the reward function {self.name} needs `{name}`. {cure}")
        taken = {name: value for name, value in keywords.items() if parameters.takes_any or name in parameters.names}
        return partial(self.function, **taken)

    def _check_signature(self) -> None:
        for name in self._parameters.required & {"trainer_state", "environments"} - self.options.keys():
            raise InputError(f"the reward function {self.name} needs `{name}`, which only TRL has. Give it a default.")


_CURES = {"completion_ids": "Only a response that is sampled in training has them."}


class TrlFunction(_ForeignFunction):
    """`function(prompts, completions, completion_ids, **columns)`, where each argument is a list."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        self._is_batched = True

    def _bound(self, argument: Sequence[Sample]) -> Callable[[], Any]:
        rows = list(map(_trl_row, argument))
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        return self._with_keywords(columns | {"log_extra": _not_logged, "log_metric": _not_logged})

    def _as_score(self, result: Any) -> Score:
        return Score(None, NOT_APPLICABLE) if result is None else super()._as_score(result)


def _trl_row(sample: Sample) -> dict[str, Any]:
    """The reader takes `reference` and `ground_truth` out of a row's columns, so they are put back."""
    completion: Content = sample.response
    if not isinstance(sample.prompt, str):
        completion = as_messages(sample.response, "assistant")
    known = {"reference": sample.reference, "ground_truth": sample.reference}
    known["completion_ids"] = sample.token_ids and list(sample.token_ids)
    columns = {name: value for name, value in known.items() if value is not None} | dict(sample.meta)
    return columns | {"prompts": sample.prompt, "completions": completion}


def _not_logged(name: str, value: Any) -> None:
    """TRL's hooks write to its own tables."""


class VerlFunction(_ForeignFunction):
    """`function(data_source, solution_str, ground_truth, extra_info)`, or their plurals for a batch."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        self._is_batched = "solution_strs" in self._parameters.names
        name = "ground_truths" if self._is_batched else "ground_truth"
        self._needs_reference = name in self._parameters.required - options.keys() and _reads(function, name)

    def _bound(self, argument: Any) -> Callable[[], Any]:
        if not self._is_batched:
            return self._with_keywords(self._row(argument))
        rows = list(map(self._row, argument))
        return self._with_keywords({plural: [row[name] for row in rows] for name, plural in _VERL_PLURALS.items()})

    def _row(self, sample: Sample) -> dict[str, Any]:
        # Compared with None, every response would be wrong. In verl's own layout, an empty one is meant.
        if self._needs_reference and sample.reference is None and "reward_model" not in sample.meta:
            raise InputError(
                f"the reward function {self.name} reads its ground truth, and a row has none. "
                "Name that column with --columns reference=NAME, or give the parameter a default."
            )
        return {
            "data_source": sample.meta.get("data_source"),
            "solution_str": sample.response_text,
            "ground_truth": sample.reference,
            "extra_info": dict(sample.meta.get("extra_info") or sample.meta),
        }

    def _as_score(self, result: Any) -> Score:
        if not isinstance(result, Mapping):
            return super()._as_score(result)
        if "score" not in result:
            raise ScoringError(f"{self.name} returned {result!r:.60}. Put the reward under `score`.")
        parts = {name: float(value) for name, value in result.items() if name != "score" and isinstance(value, Real)}
        return replace(super()._as_score(result["score"]), parts=parts)


def _reads(function: Callable[..., Any], name: str) -> bool:
    """verl's signature has every function take all its arguments, so only the code tells which it uses."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return True
    loaded = (step.argval for step in dis.get_instructions(function) if "LOAD" in step.opname)
    return any(value == name or (isinstance(value, tuple) and name in value) for value in loaded)
