"""The turns of many episodes, gathered into batches for a generator in this process."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.generation.generator import Completion, Generator, Request, Sampling

#: The longest that a turn waits for the others. With quick tools, batches are thus the same in every run.
PATIENCE_SECONDS = 1.0
IDLE_SECONDS = 0.05


class _WaitingTurn(NamedTuple):
    episode: object
    request: Request
    future: Future[list[Completion]]
    since: float


class TurnBatcher:
    """Episodes submit turns from any thread. The thread that owns the model calls `serve`."""

    def __init__(self, generator: Generator, sampling: Sampling, concurrency: int) -> None:
        self.generator = generator
        self.sampling = sampling
        self.concurrency = concurrency
        self._changed = threading.Condition()
        self._waiting: list[_WaitingTurn] = []
        self._unfinished = 0
        self._queued = 0

    def watch(self, episode: Future[Any]) -> None:
        """`serve` goes on until this is done."""
        self._count(unfinished=1)
        episode.add_done_callback(lambda _: self._count(unfinished=-1))

    def submit(self, episode: object, request: Request) -> Future[list[Completion]]:
        if self.generator.servers:  # which batch by themselves
            return self.generator.submit(request, self.sampling)
        future: Future[list[Completion]] = Future()
        with self._changed:
            self._waiting.append(_WaitingTurn(episode, request, future, time.monotonic()))
            self._changed.notify()
        return future

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Inside, an episode waits for another to end, so no batch waits for it."""
        self._count(queued=1)
        try:
            yield
        finally:
            self._count(queued=-1)

    def serve(self, distributed: DistributedContext, when_idle: Callable[[], None]) -> None:
        """Sample batch after batch, until every episode has ended. All processes call it."""
        while not self.generator.servers:
            batch = self._next_batch(when_idle)
            completions = self._generate([turn.request for turn in batch], distributed)
            if completions is None:
                return
            for turn, completion in zip(batch, completions, strict=True):
                if turn.future.set_running_or_notify_cancel():
                    turn.future.set_result(completion)

    def _count(self, unfinished: int = 0, queued: int = 0) -> None:
        with self._changed:
            self._unfinished += unfinished
            self._queued += queued
            self._changed.notify()

    def _next_batch(self, when_idle: Callable[[], None]) -> list[_WaitingTurn]:
        """Empty only when no episode is left."""
        while True:
            with self._changed:
                if self._changed.wait_for(self._is_ready, IDLE_SECONDS):
                    batch = [turn for turn in self._waiting if self._unfinished]
                    self._waiting = []
                    return sorted(batch, key=lambda turn: turn.request.seed)
                is_idle = not self._waiting
            if is_idle:
                when_idle()

    def _is_ready(self) -> bool:
        if not self._waiting:
            return not self._unfinished
        running = min(self._unfinished, self.concurrency) - self._queued
        has_waited = time.monotonic() - self._waiting[0].since > PATIENCE_SECONDS
        return has_waited or len({turn.episode for turn in self._waiting}) >= running

    def _generate(self, requests: list[Request], distributed: DistributedContext) -> list[list[Completion]] | None:
        """None when the work is over. Processes that share an engine must give it the same requests."""
        size = self.generator.ranks_per_engine
        if size == 1:
            return self.generator.generate(requests, self.sampling) if requests else None
        homes = distributed.ranges(len(requests))
        if not homes[-1].stop:
            return None
        firsts = (rank - rank % size for rank in range(distributed.size))
        wanted = [range(homes[first].start, homes[first + size - 1].stop) for first in firsts]
        home = homes[distributed.rank]
        shared = distributed.redistribute(dict(zip(home, requests, strict=True)), wanted)
        completions = self.generator.generate(shared, self.sampling) if shared else []
        return [completions[index - wanted[distributed.rank].start] for index in home]
