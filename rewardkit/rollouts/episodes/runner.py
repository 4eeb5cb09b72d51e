"""Running many episodes at once. Each is stopped if it hangs, and is given the time to close its environment."""

import asyncio
import inspect
import secrets
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, Self

from rewardkit.core import event_loop
from rewardkit.core.errors import InfrastructureError, InputError
from rewardkit.core.loading.imports import source_digest
from rewardkit.core.loading.registry import Registry
from rewardkit.core.storage.files import digest
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.turn_parser import TurnParser
from rewardkit.generation.generator import Generator, Sampling
from rewardkit.preference.rows import Row
from rewardkit.rollouts.episodes.batching import TurnBatcher
from rewardkit.rollouts.episodes.environments import Environment, EpisodeFunction, ToolLoop
from rewardkit.rollouts.episodes.outcomes import conclude
from rewardkit.rollouts.episodes.policy import EpisodePolicy, Shared
from rewardkit.rollouts.episodes.session import Seat, Session
from rewardkit.rollouts.episodes.settings import EpisodeSettings
from rewardkit.rollouts.episodes.tools.toolbox import Toolbox
from rewardkit.rollouts.episodes.trl_environment import RoutedEnvironments, TrlEnvironment
from rewardkit.rollouts.trajectory import Trajectory
from rewardkit.verifiers.references import reference_of

ENVIRONMENTS = Registry[Any](
    "environment",
    "rewardkit.environments",
    {},
    lambda entry: callable(entry) or isinstance(entry, Mapping),
    "a function of (row, policy), or a class with `reset`",
)
#: How long a stopped episode may take over its `finally`.
CLOSING_SECONDS = 30


class EpisodeRunner:
    """Creating one checks the environment and the tools, with no weights. `opened` gives it a generator."""

    def __init__(self, settings: EpisodeSettings, renderer: PolicyRenderer, has_reward: bool = True) -> None:
        self.settings = settings
        # A copy, as a fast tokenizer fails when two threads use it.
        self.parser = TurnParser(deepcopy(renderer))
        toolbox = Toolbox(settings)
        self.shared = Shared(toolbox, toolbox.open(settings.tools), renderer.tokenizer)
        self._code = list(toolbox.functions)
        self.environment = ToolLoop() if settings.environment is None else self._environment(settings.environment)
        if self.environment.offers_tools or settings.tools:
            self.parser.check_calls_can_be_read()
        if not has_reward and not self.environment.gives_rewards:
            raise InputError("the environment has no `get_reward`, so a `reward` is needed.")
        #: Of the files that define the environment and the tools.
        self.source_digest = f"{digest(list(map(source_digest, self._code))):016x}"
        self._slots = asyncio.Semaphore(settings.concurrent_episodes)
        self._unfinished: set[Future[Trajectory]] = set()
        self._playing: dict[Session, asyncio.Task[Any]] = {}

    @contextmanager
    def opened(self, generator: Generator, sampling: Sampling) -> Iterator[Self]:
        """However the block ends, every episode is stopped and closed."""
        self.batcher = TurnBatcher(generator, sampling, self.settings.concurrent_episodes)
        try:
            yield self
        finally:
            self._close()
            del self.batcher  # and with it the model

    def start(self, seat: Seat) -> Future[Trajectory]:
        """With a generator in this process, the episode gets its turns only during `serve`."""
        episode = event_loop.submit(self._supervise(seat), event_loop.TURNS)
        self._unfinished.add(episode)
        episode.add_done_callback(self._unfinished.discard)
        self.batcher.watch(episode)
        return episode

    def serve(self, distributed: DistributedContext, when_idle: Callable[[], None] = lambda: None) -> None:
        self.batcher.serve(distributed, when_idle)

    def _close(self) -> None:
        for episode in list(self._unfinished):
            episode.cancel()
        event_loop.run(self.shared.close_endpoint(), event_loop.TURNS)
        closing = event_loop.submit(self._close_environments(), event_loop.ENVIRONMENTS)
        with suppress(TimeoutError):  # a user's code may have blocked that loop
            closing.result(2 * CLOSING_SECONDS)

    def _environment(self, choice: Any) -> Environment:
        if isinstance(choice, str) and choice.startswith(("http://", "https://")):
            from rewardkit.rollouts.episodes.openenv_environment import OpenEnvServer

            return OpenEnvServer(choice.rstrip("/"), self.settings, self.shared)
        entry = ENVIRONMENTS.resolve(choice)
        if isinstance(entry, Mapping):
            return RoutedEnvironments({name: self._environment(member) for name, member in entry.items()})
        self._code.append(entry)
        options = self.settings.environment_options or {}
        if inspect.isclass(entry) or _can_be_called_with(entry, options):
            return TrlEnvironment(partial(entry, **options), getattr(entry, "__name__", str(choice)), self.shared)
        return EpisodeFunction(entry, options)

    async def _supervise(self, seat: Seat) -> Trajectory:
        async with self._slots:
            session = Session(seat, self.settings, self.parser, self.batcher)
            key = f"rk-{secrets.token_urlsafe(24)}"
            self.shared.sessions[key] = session
            policy = EpisodePolicy(session, self.shared, key)
            playing = event_loop.submit(self._play(session, policy), event_loop.ENVIRONMENTS)
            try:
                result, error = await self._outcome(session, asyncio.wrap_future(playing))
            finally:
                session.is_closed = True
                del self.shared.sessions[key]
            return conclude(session, result, error)

    async def _outcome(self, session: Session, playing: asyncio.Future[Any]) -> tuple[Any, BaseException | None]:
        limit = self.settings.environment_timeout
        while (silence := session.silent_seconds) < limit:
            if (await asyncio.wait([playing], timeout=limit - silence))[0]:
                return playing.result()
        session.error = InfrastructureError(f"the environment did nothing for {limit:g} s (--environment-timeout)")
        session.is_closed = True
        event_loop.submit(self._stop([session]), event_loop.ENVIRONMENTS)
        await asyncio.wait([playing], timeout=CLOSING_SECONDS)
        return None, None

    async def _play(self, session: Session, policy: EpisodePolicy) -> tuple[Any, BaseException | None]:
        if session.is_closed:
            return None, None
        self._playing[session] = asyncio.current_task()  # type: ignore[assignment]
        try:
            return await self.environment.play(columns_of(session.seat.row), policy), None
        except BaseException as error:
            return None, error
        finally:
            del self._playing[session]

    async def _stop(self, sessions: list[Session]) -> None:
        if tasks := [self._playing[session] for session in sessions if session in self._playing]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=CLOSING_SECONDS)

    async def _close_environments(self) -> None:
        try:
            await self._stop(list(self._playing))
            await self.environment.close()
        finally:
            await self.shared.toolbox.close()


def columns_of(row: Row) -> dict[str, Any]:
    """A copy of the row for one episode, which may change it."""
    reference = reference_of(row.sample(""))
    return deepcopy({**row.meta, "prompt": row.prompt, **({} if reference is None else {"reference": reference})})


def _can_be_called_with(function: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Whether it is a factory, which needs no row and no policy."""
    signature = inspect.signature(function)
    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values())
    with suppress(TypeError):
        return signature.bind(**options) is not None and not takes_any
    return False
