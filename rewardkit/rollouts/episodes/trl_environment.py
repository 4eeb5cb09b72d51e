"""TRL's environments: an object with `reset(**row)`, an optional `get_reward()`, and public methods as tools."""

import inspect
from collections.abc import Callable
from typing import Any

from rewardkit.core import event_loop
from rewardkit.core.errors import InputError, first_line
from rewardkit.core.messages import read_conversation
from rewardkit.core.types import Score
from rewardkit.rollouts.episodes.environments import Environment
from rewardkit.rollouts.episodes.policy import EpisodePolicy, Shared
from rewardkit.rollouts.episodes.threads import CallThread


class _Instance:
    """One object, the thread that its plain methods run on, and its tools."""

    def __init__(self, target: Any, thread: CallThread, shared: Shared) -> None:
        self.target = target
        self.thread = thread
        names = [name for name, _ in inspect.getmembers(type(target), inspect.isfunction) if name[0] != "_"]
        methods = {name: getattr(target, name) for name in names}
        self.reset = methods.pop("reset", None)
        self.get_reward = methods.pop("get_reward", None)
        # With arguments, `close` is an action, such as closing a door.
        closers = (name for name in ("aclose", "close") if name in methods and not _parameters(methods[name]))
        self.closers = [methods.pop(name) for name in list(closers)]
        own_tools = (shared.toolbox.of_function(method, thread) for method in methods.values())
        self.tools = shared.toolbox.open([*shared.tools, *own_tools])

    async def reward(self) -> Any:
        try:
            return await self.thread.call(self.get_reward) if self.get_reward else None
        except Exception as error:
            if not self.thread.was_interrupted:
                raise
            # The policy's slow call has left the object half changed, and on another thread.
            return Score(None, f"after a call timed out, get_reward raised {first_line(error)}", response_fault=True)

    async def close(self) -> None:
        try:
            for closer in self.closers[:1]:
                await self.thread.call(closer)
        finally:
            self.thread.close()


class TrlEnvironment(Environment):
    """As in TRL, an object is reset and used again. One that has a `close()` is closed after each episode instead."""

    def __init__(self, factory: Callable[[], Any], name: str, shared: Shared) -> None:
        self.factory = factory
        self.shared = shared
        self._idle: list[_Instance] = []
        try:
            instance = event_loop.run(self._probe(), event_loop.ENVIRONMENTS)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot make the environment {name} ({first_line(error)}).") from error
        if instance.reset is None:
            raise InputError(f"the environment {name} has no `reset`. Add one, or give a function of (row, policy).")
        self.gives_rewards = instance.get_reward is not None
        self.offers_tools = bool(instance.tools)

    async def play(self, row: dict[str, Any], policy: EpisodePolicy) -> Any:
        instance = self._idle.pop() if self._idle else await self._new_instance()
        is_sound = False
        try:
            assert instance.reset
            messages = read_conversation(row["prompt"])
            observation = await instance.thread.call(instance.reset, **_taken_by(instance.reset, row))
            if observation is not None:
                [observed] = read_conversation([{"role": "user", "content": observation}])
                messages[-1]["content"] += observed["content"]
            await policy.use_tools(messages, instance.tools)
            reward = await instance.reward()
            is_sound = not instance.thread.was_interrupted
            return reward
        finally:
            if is_sound and not instance.closers:
                self._idle.append(instance)
            else:
                await instance.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _probe(self) -> _Instance:
        instance = await self._new_instance()
        await instance.close()
        return instance

    async def _new_instance(self) -> _Instance:
        thread = CallThread()
        try:
            return _Instance(await thread.call(self.factory), thread, self.shared)
        except BaseException:
            thread.close()
            raise


class RoutedEnvironments(Environment):
    """TRL's dict of environments, of which a row's `environment` column names one."""

    def __init__(self, environments: dict[str, Environment]) -> None:
        self.environments = environments
        self.gives_rewards = any(environment.gives_rewards for environment in environments.values())
        self.offers_tools = any(environment.offers_tools for environment in environments.values())

    async def play(self, row: dict[str, Any], policy: EpisodePolicy) -> Any:
        if (name := row.pop("environment", None)) not in self.environments:
            raise InputError(f"the row's `environment` is {name!r}. Use {', '.join(self.environments)}.")
        return await self.environments[name].play(row, policy)

    async def close(self) -> None:
        for environment in self.environments.values():
            await environment.close()


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())


def _taken_by(method: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = _parameters(method)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return row
    return {parameter.name: row[parameter.name] for parameter in parameters if parameter.name in row}
