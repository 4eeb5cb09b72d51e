"""An OpenEnv server as an environment. The schema of its action says how the policy acts."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from rewardkit.core import event_loop
from rewardkit.core.errors import EpisodeOver, GenerationError, InfrastructureError, InputError, first_line
from rewardkit.core.loading.extras import require
from rewardkit.core.messages import read_conversation
from rewardkit.core.storage.files import to_json
from rewardkit.core.types import Score
from rewardkit.generation.hosted.endpoint import Endpoint
from rewardkit.generation.hosted.keys import key_for
from rewardkit.rollouts.episodes.environments import Environment
from rewardkit.rollouts.episodes.policy import EpisodePolicy, Shared
from rewardkit.rollouts.episodes.settings import EpisodeSettings
from rewardkit.rollouts.episodes.tools.calls import ToolError, result_text
from rewardkit.rollouts.episodes.tools.toolbox import Arguments, Tool

_MCP_FIELDS = {"type", "tool_name", "arguments"}
#: The codes with which a server blames an action. Its client quotes them in a RuntimeError.
_ACTION_FAULTS = ("(code: VALIDATION_ERROR)", "(code: EXECUTION_ERROR)")
_IS_FULL = "(code: CAPACITY_REACHED)"
_RETRY_SECONDS = 0.5


class OpenEnvServer(Environment):
    """An MCP server's tools are the policy's. An action of one text field is its turn's text. Any other is a tool."""

    def __init__(self, url: str, settings: EpisodeSettings, shared: Shared) -> None:
        require("openenv", "openenv", "an OpenEnv server as `environment`")
        from openenv.core.generic_client import GenericEnvClient

        self.url = url
        self.shared = shared
        self.reset_options = settings.environment_options or {}
        self.timeout = settings.environment_timeout
        self.connect = partial(GenericEnvClient, url, message_timeout_s=self.timeout + settings.tool_timeout)
        self.action = _action_schema(url)
        fields = self.action["properties"]
        self.is_mcp = fields.keys() <= _MCP_FIELDS
        is_text = len(fields) == 1 and all(field.get("type") == "string" for field in fields.values())
        self.text_field = next(iter(fields)) if is_text and not self.is_mcp else None
        self.offers_tools = self.text_field is None
        if shared.tools and self.text_field:
            raise InputError(f"`tools` has no effect, as each turn's text is an action of {url}. Remove it.")
        self._released = asyncio.Condition()
        self._held = 0
        self._held_at = time.monotonic()

    async def play(self, row: dict[str, Any], policy: EpisodePolicy) -> Score | float | None:
        reset = json.loads(to_json({"seed": policy.seed, **row, **self.reset_options}))
        async with self._session(reset, policy) as (client, first):
            game = _Game(client, policy, self.shared)
            messages = read_conversation(row["prompt"])
            texts = (messages[-1]["content"], _observation_text(first.observation))
            messages[-1]["content"] = "\n\n".join(filter(None, texts))
            tools = [*self.shared.tools, *await self._tools(game)]
            with suppress(EpisodeOver):
                while not game.is_done:
                    messages.append(await policy.chat(messages, tools))
                    if self.text_field:
                        text = await game.answer({self.text_field: messages[-1]["content"]})
                        messages.append({"role": "user", "content": text})
                    elif answers := await policy.call_tools(messages[-1]):
                        messages += answers
                    else:
                        break
        if game.timed_out:
            return Score(None, "a step took more than --tool-timeout", response_fault=True)
        # Its turns have their rewards already. An episode that earned none has 0, unless the server withheld a verdict.
        return None if game.is_done and not game.has_rewards else 0.0

    async def _tools(self, game: "_Game") -> list[Tool]:
        if self.text_field:
            return []
        if not self.is_mcp:
            return [Tool(_schema("step", self.action.get("description") or "Act.", self.action), game.act)]
        listed = (await game.client.step({"type": "list_tools"})).observation["tools"]
        return [
            Tool(_schema(tool["name"], tool["description"], tool["input_schema"]), partial(game.call, tool["name"]))
            for tool in listed
        ]

    @asynccontextmanager
    async def _session(self, reset: Mapping[str, Any], policy: EpisodePolicy) -> AsyncIterator[tuple[Any, Any]]:
        """A server takes only so many sessions, so an episode queues for one. It gives it back however it ends."""
        began = time.monotonic()
        while True:
            async with AsyncExitStack() as session:
                try:
                    client = await session.enter_async_context(self.connect())
                    first = await client.reset(**reset)
                except RuntimeError as error:
                    if _IS_FULL not in str(error):
                        raise
                else:
                    self._held += 1
                    try:
                        yield client, first
                        return
                    finally:
                        await session.aclose()
                        await self._release()
            if not self._held and time.monotonic() - max(began, self._held_at) > self.timeout:
                raise InfrastructureError(f"{self.url} has no free session. Raise its max_concurrent_envs")
            with policy.queueing(), suppress(TimeoutError):
                async with self._released, asyncio.timeout(None if self._held else _RETRY_SECONDS):
                    await self._released.wait()

    async def _release(self) -> None:
        self._held -= 1
        self._held_at = time.monotonic()
        async with self._released:
            # With none of our sessions left to wait for, all must poll: another process may hold them.
            self._released.notify(1 if self._held else sys.maxsize)


class _Game:
    """One session's steps."""

    def __init__(self, client: Any, policy: EpisodePolicy, shared: Shared) -> None:
        self.client = client
        self.policy = policy
        self.max_output = shared.toolbox.max_output
        self.is_done = False
        self.has_rewards = False
        self.time_limit = shared.toolbox.time_limit
        self.timed_out = False

    async def answer(self, action: Arguments) -> str:
        """The observation, or the error that the action caused."""
        try:
            return result_text(await self.act(action), self.max_output)
        except ToolError as error:
            return result_text(f"Error: {error}", self.max_output)

    async def act(self, action: Arguments) -> str:
        return _observation_text(await self._step(action))

    async def call(self, name: str, arguments: Arguments) -> Any:
        observation = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        if error := observation.get("error"):
            raise (InfrastructureError if error["error_type"] == "transport_error" else ToolError)(error["message"])
        result = observation.get("result")
        if not isinstance(result, Mapping) or not isinstance(result.get("content"), list):
            return result
        text = "\n".join(part.get("text", "") for part in result["content"])
        if result.get("is_error"):
            raise ToolError(text)
        return text

    async def _step(self, action: Arguments) -> dict[str, Any]:
        if self.is_done:
            raise ToolError("the episode is over")
        try:
            result = await self.time_limit.wait(self.client.step(dict(action)))
        except ToolError:
            # The late answer would be taken for the next step's, so the session cannot go on.
            self.timed_out = True
            self.is_done = True
            raise
        except Exception as error:
            if isinstance(error, RuntimeError) and str(error).endswith(_ACTION_FAULTS):
                raise ToolError(str(error)) from error
            raise InfrastructureError(f"the OpenEnv server failed: {first_line(error)}") from error
        if result.reward is not None:
            self.policy.reward(result.reward)
            self.has_rewards = True
        self.is_done = result.done
        return result.observation


def _action_schema(url: str) -> dict[str, Any]:
    endpoint = Endpoint(url, key_for(url, None), timeout=30, concurrency=1)
    try:
        action = event_loop.run(endpoint.get("/schema"))["action"]
        fields = {name: field for name, field in action["properties"].items() if name != "metadata"}
    except (GenerationError, KeyError, TypeError) as error:
        raise InputError(f"found no OpenEnv server at `environment`: {error}") from error
    finally:
        endpoint.close()
    return action | {"properties": fields}


def _schema(name: str, description: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _observation_text(observation: Mapping[str, Any]) -> str:
    """Without `metadata`, which is for the trainer and may hold the answer. A lone text stands as it is."""
    fields = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")}
    values = list(fields.values())
    if not values or (len(values) == 1 and isinstance(values[0], str)):
        return "".join(values)
    return to_json(fields)
