"""The policy's side of one episode: its budgets, its turns, and what went wrong. It lives on the `TURNS` loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from rewardkit.core.errors import (
    EpisodeOver,
    GenerationError,
    InfrastructureError,
    RewardkitError,
    TemplateError,
    Unavailable,
)
from rewardkit.core.types import Message
from rewardkit.engine.templates.options import KWARGS
from rewardkit.engine.tokens.packing import Ids
from rewardkit.engine.tokens.turn_parser import MALFORMED_CALL, TurnParser
from rewardkit.generation.generator import Completion, Request
from rewardkit.generation.stop_strings import StopStrings
from rewardkit.preference.rows import Row
from rewardkit.rollouts.episodes.batching import TurnBatcher
from rewardkit.rollouts.episodes.recording import Recording
from rewardkit.rollouts.episodes.settings import EpisodeSettings


@dataclass(frozen=True)
class Seat:
    """Which episode this is."""

    row: Row
    #: The same for all the episodes of a group.
    group_seed: tuple[int, ...]
    member: int
    #: Its number in the batch, which chooses its server.
    route: int
    #: None is the runner's own.
    temperature: float | None = None


class Session:
    def __init__(self, seat: Seat, settings: EpisodeSettings, parser: TurnParser, batcher: TurnBatcher) -> None:
        self.seat = seat
        self.settings = settings
        self.parser = parser
        self.renderer = parser.renderer
        self.batcher = batcher
        self.recording = Recording(self.renderer)
        #: Every tool that was offered, by name.
        self.tools: dict[str, Any] = {}
        self.call_ids: list[str] = []
        self.faulty_call_ids: set[str] = set()
        self.has_turn_rewards = False
        #: Whether the last turn stopped at a limit, be it ours or the environment's.
        self.last_turn_is_truncated = False
        #: Whether any turn stopped at a limit of ours.
        self.has_truncated_turn = False
        #: Whether a turn was refused, for lack of turns or tokens.
        self.is_out_of_budget = False
        #: Whether that refusal may be what the environment raises, in whatever form its client gave it.
        self.refusal_is_unhandled = False
        self.is_closed = False
        #: Kept here, as an environment may catch it. An `InfrastructureError` fails the episode, and others the run.
        self.error: RewardkitError | None = None
        self._requested = 0
        self._reserved_tokens = 0
        self._lock = threading.Lock()
        self._waits = 0
        self._active_at = time.monotonic()

    async def chat(
        self,
        messages: list[Message],
        tools: list[Any],
        max_tokens: int | None,
        observation: Any = None,
        stop: Sequence[str] = (),
    ) -> Message:
        meta = {"tools": tools or None, KWARGS: self.seat.row.meta.get(KWARGS)}
        with self.waiting():
            if tools:
                self.parser.check_calls_can_be_read()
            context = self.recording.context_for(messages, meta)
            completion = await self._turn(context, max_tokens, stop)
        trim = self._trimming(stop)
        # A call that was cut short is no call.
        message = self.parser.message(context, completion.ids, completion.finished and tools, len(self.call_ids), trim)
        self.recording.add(context, completion, messages, message, meta, observation)
        self.tools |= {tool["function"]["name"]: tool for tool in tools}
        for call in message.get("tool_calls", ()):
            self.call_ids.append(call["id"])
            if call["function"]["name"] == MALFORMED_CALL or call["function"]["name"] not in self.tools:
                self.faulty_call_ids.add(call["id"])
        return deepcopy(message)

    async def sample(self, context: Ids, max_tokens: int | None, observation: Any) -> Ids:
        with self.waiting():
            completion = await self._turn(context, max_tokens)
        message = self.parser.message(context, completion.ids, trim=self._trimming(()))
        self.recording.add(context, completion, [], message, {}, observation)
        return list(completion.ids)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around our own part of an episode, whose time does not count against its environment. From any thread."""
        with self._lock:
            self._waits += 1
        try:
            yield
        except (InfrastructureError, GenerationError, TemplateError) as error:
            self.error = self.error or error
            raise
        finally:
            with self._lock:
                self._waits -= 1
                self._active_at = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        """For how long the environment has asked for nothing."""
        with self._lock:
            return 0.0 if self._waits else time.monotonic() - self._active_at

    def _trimming(self, own_strings: Sequence[str]) -> Callable[[str], str]:
        """A client of the OpenAI API never gets its own stop strings back, whatever the run does with its `stop`."""
        run_stop = self.batcher.sampling.stop
        return lambda text: StopStrings(tuple(own_strings)).trimmed(run_stop.trimmed(text))

    async def _turn(self, context: Ids, max_tokens: int | None, stop: Sequence[str] = ()) -> Completion:
        room = self._room_after(context)
        limit = min(room, max_tokens or room)
        seed = (*self.seat.group_seed, self.seat.member, self._requested)
        request = Request(
            context,
            1,
            seed,
            max_new_tokens=limit,
            route=self.seat.route,
            temperature=self.seat.temperature,
            stop=tuple(stop),
        )
        self._requested += 1
        self._reserved_tokens += limit
        try:
            [completion] = await asyncio.wrap_future(self.batcher.submit(self, request))
        except Unavailable as error:
            raise InfrastructureError(str(error)) from error
        if completion.failure:
            raise InfrastructureError(completion.failure)
        if self.is_closed:
            raise EpisodeOver("the episode has ended")
        self._reserved_tokens -= limit - len(completion.ids)
        self.last_turn_is_truncated = not completion.finished
        self.has_truncated_turn |= not completion.finished and limit != max_tokens
        if completion.policy_version is None:
            return replace(completion, policy_version=self.batcher.generator.policy_version)
        return completion

    def _room_after(self, context: Ids) -> int:
        """The most tokens that the next turn may have."""
        settings = self.settings
        max_length = self.renderer.max_length
        if self.is_closed or self.error:  # which also ends an environment's loop of retries
            raise EpisodeOver("the episode has ended")
        if len(context) >= max_length and not self._requested:
            raise InfrastructureError(
                f"{self.seat.row.where}: the first prompt has {len(context):,} tokens. Raise --max-length"
            )
        room = min(self.batcher.sampling.max_new_tokens, max_length - len(context))
        if settings.max_episode_tokens:
            room = min(room, settings.max_episode_tokens - self._reserved_tokens)
        if room < 1 or self._requested >= settings.max_turns:
            self.is_out_of_budget = True
            self.refusal_is_unhandled = True
            raise EpisodeOver(f"the episode is out of {'tokens' if room < 1 else 'turns'}")
        return room
