"""A user's Python function as a reward."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewardkit.core.errors import BudgetError, InputError, ScoringError, first_line
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score

#: What code raises when it meets input that it did not expect, as `int(response)` does.
_INPUT_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)


def failed_score(error: BaseException) -> Score:
    """The score for an exception in a user's reward. Only `_INPUT_ERRORS` are blamed on the response."""
    response_fault = isinstance(error, _INPUT_ERRORS) and not isinstance(error, InputError | OSError)
    return Score(None, first_line(error), response_fault=response_fault)


class FunctionReward(Reward):
    """A function of one Sample. An exception fails that sample alone, and becomes its `reason`."""

    def __init__(self, function: Callable[[Sample], Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self._source = _source_digest(function)
        if inspect.iscoroutinefunction(function):
            raise InputError(f"the reward function {self.name} is async. Write it as a plain function of one Sample.")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise InputError(
                f"the reward function {self.name} must take one argument: a Sample, with .prompt and .response"
            ) from None
        except ValueError:
            pass  # some built-in functions do not tell their signature

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [self._score_one(sample) for sample in samples]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "source": self._source}

    def _score_one(self, sample: Sample) -> Score:
        try:
            result = self.function(sample)
        except BudgetError:
            raise
        except Exception as error:
            return failed_score(error)
        if isinstance(result, Score):
            return result
        if result is None or hasattr(result, "__float__"):
            with suppress(TypeError, ValueError, RuntimeError):
                return Score(result)
        raise ScoringError(f"{self.name} returned {result!r:.60}. Return one number, None or a Score.")


def _source_digest(function: Callable[..., Any]) -> str | None:
    with suppress(TypeError, OSError):
        return f"{digest(Path(inspect.getfile(function)).read_text(errors='replace')):016x}"
    return None


def as_reward(value: Any) -> Reward:
    if isinstance(value, type) and issubclass(value, Reward):
        try:
            return value()
        except TypeError as error:
            raise InputError(f"cannot make a {value.__name__} ({first_line(error)}). Give an instance.") from error
    if isinstance(value, Reward):
        return value
    if not callable(value):
        raise InputError(f"{value!r:.60} is neither a function nor a Reward")
    return FunctionReward(value)
