"""A user's Python function as a reward."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any

from rewardkit.core.errors import BudgetError, InputError, ScoringError, first_line
from rewardkit.core.loading.imports import source_digest
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score

#: The most calls of an async function that one batch has under way.
MAX_CONCURRENT_CALLS = 64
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


def batched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare that a reward function, plain or async, takes a list of Samples and returns one result for each."""
    if not inspect.isfunction(function):  # a bound method takes no attribute
        function = update_wrapper(partial(function), function, updated=())
    vars(function)["_rewardkit_batched"] = True
    return function


def is_batched(function: Callable[..., Any]) -> bool:
    if isinstance(function, partial) and is_batched(function.func):
        return True
    return any(getattr(marked, "_rewardkit_batched", None) is True for marked in (function, type(function).__call__))


class FunctionReward(Reward):
    """A function of one Sample, or of a list if it is `batched`. `options` are its keyword arguments.

    An exception fails only the sample that caused it, and becomes its `reason`.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any] | None = None) -> None:
        self.function = function
        self.options = options or {}
        self.name = getattr(function, "__name__", type(function).__name__)
        self._source = source_digest(function)
        self._is_batched = is_batched(function)
        self._check_signature()

    def _check_signature(self) -> None:
        try:
            inspect.signature(self.function).bind(None, **self.options)
        except TypeError as error:
            argument = "a list of Samples" if self._is_batched else "a Sample, with .prompt and .response"
            raise InputError(
                f"the reward function {self.name} must take one argument: {argument} ({error}). "
                "Give any further parameter a default, or a value in the spec."
            ) from None
        except ValueError:
            pass  # some built-in functions do not tell their signature

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        if not self._is_batched:
            return list(map(self._as_score, self._call_each(samples)))
        if not samples:
            return []
        [results] = self._call_each([list(samples)])
        if not isinstance(results, _Raised):
            return self._as_scores(results, len(samples))
        if len(samples) > 1 and isinstance(results.error, _INPUT_ERRORS) and not isinstance(results.error, OSError):
            return [score for sample in samples for score in self.score([sample])]  # to find the sample at fault
        return [failed_score(results.error)] * len(samples)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "source": self._source}

    def _call_each(self, arguments: Sequence[Any]) -> list[Any]:
        """The function's result for each argument, or a `_Raised`. Async calls run concurrently."""
        results = list(map(self._call, arguments))
        if not any(map(inspect.isawaitable, results)):
            return results
        from rewardkit.core import event_loop

        return event_loop.run(_await_all(results), event_loop.USER_CODE)

    def _bound(self, argument: Any) -> Callable[[], Any]:
        return partial(self.function, argument, **self.options)

    def _call(self, argument: Any) -> Any:
        call = self._bound(argument)
        try:
            return call()
        except BudgetError:
            raise
        except Exception as error:
            return _Raised(error)

    def _as_score(self, result: Any) -> Score:
        if isinstance(result, Score):
            return result
        if isinstance(result, _Raised):
            return failed_score(result.error)
        if result is None or hasattr(result, "__float__"):
            with suppress(TypeError, ValueError, RuntimeError):
                return Score(result)
        raise ScoringError(f"{self.name} returned {result!r:.60}. Return one number, None or a Score.")

    def _as_scores(self, results: Any, count: int) -> list[Score]:
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple):
            raise ScoringError(f"{self.name} is batched, and returned {results!r:.60}. Return a list.")
        if len(results) != count:
            raise ScoringError(
                f"{self.name} returned {len(results)} results for {count} samples. "
                "Return one for each, in order, with None where there is no score."
            )
        return list(map(self._as_score, results))


def constant(value: float) -> Reward:
    """The same value for every sample."""
    reward = FunctionReward(lambda sample: value)
    reward.name = str(value)
    reward._source = "421652f554dace71"  # fixed, as stored fingerprints hold it: an edit here must not stop a resume
    return reward


class _Raised:
    """The exception of a call, in place of its result."""

    def __init__(self, error: BaseException) -> None:
        self.error = error.with_traceback(None)  # its frames could hold tensors while the next sample is scored


async def _await_all(results: Sequence[Awaitable[Any] | Any]) -> list[Any]:
    import asyncio

    from rewardkit.core.event_loop import gather

    slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    async def awaited(result: Any) -> Any:
        try:
            async with slots:
                return await result if inspect.isawaitable(result) else result
        except BudgetError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            return _Raised(error)
        finally:
            if inspect.iscoroutine(result):
                result.close()  # or one that was cancelled while it waited for a slot would warn

    return await gather(map(awaited, results))
