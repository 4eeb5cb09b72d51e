"""What an environment is given to talk to."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

from rewardkit.core import event_loop
from rewardkit.core.errors import EpisodeOver, InputError
from rewardkit.core.messages import read_conversation
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content, Message
from rewardkit.rollouts.episodes.session import Session
from rewardkit.rollouts.episodes.tools.toolbox import Tool, Toolbox


class Shared:
    """What all the episodes of a process have in common."""

    def __init__(self, toolbox: Toolbox, tools: list[Tool], tokenizer: Any) -> None:
        self.toolbox = toolbox
        #: Those of `--tools`.
        self.tools = tools
        #: The episodes under way, by their keys.
        self.sessions: dict[str, Session] = {}
        self._tokenizer = tokenizer
        self._endpoint: asyncio.Task[Any] | None = None

    async def endpoint_url(self) -> str:
        """The endpoint starts when an episode first asks for it."""
        from rewardkit.rollouts.episodes.endpoint import ChatEndpoint

        self._endpoint = self._endpoint or asyncio.create_task(ChatEndpoint(self.sessions, self.toolbox).start())
        return (await asyncio.shield(self._endpoint)).url

    async def close_endpoint(self) -> None:
        if self._endpoint:
            await (await self._endpoint).close()

    @cached_property
    def tokenizer(self) -> Any:
        """A copy for users' code, as a fast tokenizer fails when two threads use it."""
        return deepcopy(self._tokenizer)


class EpisodePolicy:
    """The policy, for the length of one episode. Every token that it writes is recorded, and trained on.

    `chat` and `sample` raise `EpisodeOver` when the episode is out of turns or tokens.
    """

    def __init__(self, session: Session, shared: Shared, key: str) -> None:
        self._key = key
        self._session = session
        self._shared = shared
        self._offered: list[Tool] = []
        #: The same for all the episodes of a group. Draw a random task from it, so that their rewards compare.
        self.seed: int = digest([*map(int, session.seat.group_seed)]) >> 33

    async def chat(
        self,
        messages: Content,
        tools: Iterable[Any] | None = None,
        *,
        max_tokens: int | None = None,
        observation: Any = None,
    ) -> Message:
        """The next assistant message: its `content`, and any `reasoning_content` and `tool_calls`.

        `tools` are functions, JSON schemas, or names as `--tools` takes them; by default, those of `--tools`.
        `observation` names the state that this turn acts in, for GiGPO. By default the newest messages do.
        """
        self._offered = self._tools(tools)
        schemas = [tool.schema for tool in self._offered]
        turn = self._session.chat(read_conversation(messages), schemas, _checked_limit(max_tokens), observation)
        return await event_loop.run_on(event_loop.TURNS, turn)

    async def sample(self, ids: Sequence[int], *, max_tokens: int | None = None, observation: Any = None) -> list[int]:
        """The ids that the policy writes after these, with its stop token."""
        context = list(map(int, ids))
        if not context or not 0 <= min(context) <= max(context) < len(self.tokenizer):
            raise InputError("`policy.sample` takes a list of one or more of the tokenizer's ids.")
        turn = self._session.sample(context, _checked_limit(max_tokens), observation)
        return await event_loop.run_on(event_loop.TURNS, turn)

    async def call_tools(self, message: Message) -> list[Message]:
        """A tool message for each call, run in order with the tools of the last `chat`: its result, or its error."""
        answers = []
        with self._session.waiting():
            for call in message.get("tool_calls") or ():
                answer, is_faulty = await self._shared.toolbox.answer(call, self._offered)
                answers.append(answer)
                if is_faulty:
                    self._session.faulty_call_ids.add(call["id"])
        return answers

    async def use_tools(self, messages: Content, tools: Iterable[Any] | None = None) -> list[Message]:
        """Take turns and run their calls, until the policy answers or runs out. Returns the whole conversation."""
        conversation = read_conversation(messages)
        offered = self._tools(tools)
        with suppress(EpisodeOver):
            while True:
                conversation.append(await self.chat(conversation, offered))
                if not (answers := await self.call_tools(conversation[-1])):
                    break
                conversation += answers
        self._session.refusal_is_unhandled = False
        return conversation

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Wrap a wait for another episode to end, as for a free session. No batch or time limit then waits on it."""
        with self._session.waiting(), self._session.batcher.queueing():
            yield

    def reward(self, value: float) -> None:
        """Reward the last turn. An episode's reward is the sum of these and of what the environment returns."""
        if not self._session.recording.turns:
            raise InputError("`policy.reward` rewards the last turn, and there has been none.")
        if not math.isfinite(value):
            raise InputError(f"a turn's reward must be finite, not {value}.")
        self._session.recording.turns[-1].reward += float(value)
        self._session.has_turn_rewards = True

    @property
    def truncated(self) -> bool:
        """Whether the last turn ran into a limit on tokens."""
        return self._session.last_turn_is_truncated

    @property
    def tokenizer(self) -> Any:
        return self._shared.tokenizer

    @property
    def base_url(self) -> str:
        """The address for an OpenAI client, whose chat completions are then this episode's turns."""
        return event_loop.run(self._shared.endpoint_url(), event_loop.TURNS)

    @property
    def api_key(self) -> str:
        """The key for that client. It works until the episode ends."""
        return self._key

    def _tools(self, tools: Iterable[Any] | None) -> list[Tool]:
        if tools is None:
            return self._shared.tools
        return self._shared.toolbox.open([tools] if isinstance(tools, str) else tools)


def _checked_limit(max_tokens: int | None) -> int | None:
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"`max_tokens` must be at least 1, not {max_tokens}.")
    return max_tokens
