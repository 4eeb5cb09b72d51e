"""An environment plays episodes with the policy. The plainest is a function, `async episode(row, policy)`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.rollouts.episodes.policy import EpisodePolicy
from rewardkit.rollouts.episodes.threads import CallThread


class Environment(ABC):
    """Its coroutines run on the `ENVIRONMENTS` loop."""

    #: Whether it may reward an episode itself.
    gives_rewards = True
    #: Whether it is sure to offer tools.
    offers_tools = False

    @abstractmethod
    async def play(self, row: dict[str, Any], policy: EpisodePolicy) -> Any:
        """One episode. Returns a number, a Score, or None."""

    async def close(self) -> None:  # noqa: B027 - most hold nothing between episodes
        """Called once, after the last episode."""


class ToolLoop(Environment):
    """`--tools` alone."""

    gives_rewards = False
    offers_tools = True

    async def play(self, row: dict[str, Any], policy: EpisodePolicy) -> None:
        await policy.use_tools(row["prompt"])


class EpisodeFunction(Environment):
    """A plain function gets a thread, so it can use a blocking OpenAI client."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.function = function
        self.options = options
        try:
            inspect.signature(function).bind(None, None, **options)
        except TypeError as error:
            raise InputError(
                f"the environment {getattr(function, '__name__', function)} must take (row, policy), and any "
                f"--environment-options as keywords ({error})."
            ) from None

    async def play(self, row: dict[str, Any], policy: EpisodePolicy) -> Any:
        with closing(CallThread()) as thread:
            return await thread.call(self.function, row, policy, **self.options)
