"""Several servers that hold one reward: taking turns, retrying, and waiting for one that restarts."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import Any, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from rewardkit.core.console import log
from rewardkit.core.errors import Unavailable
from rewardkit.core.loading.specs import Spec
from rewardkit.core.settings import Names
from rewardkit.generation.hosted import event_loop
from rewardkit.generation.hosted.endpoint import Busy, Endpoint, TimedOut
from rewardkit.generation.hosted.keys import key_for
from rewardkit.generation.settings import checked_url, refuse_secrets

T = TypeVar("T")
R = TypeVar("R")
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0
#: A server that has failed is passed over for this many seconds, while another answers.
REST = 5.0
#: One is scored while the next is on its way.
REQUESTS_FOR_A_SERVER = 2
#: To one server, over all of the threads that call a reward.
MOST_CONNECTIONS = 1000


class RemoteSpec(Spec):
    url: Names = Field(min_length=1)
    api_key_env: str | None = Field(None, description="The environment variable that holds the servers' key.")
    request_timeout: float = Field(300, gt=0, description="Seconds to wait for one answer.")
    retries: int = Field(2, ge=0, description="Further tries after a time-out or an error in the server.")
    patience: float = Field(120, ge=0, description="Seconds to keep trying while no server is up, or all are full.")

    @field_validator("url")
    @classmethod
    def _are_addresses(cls, urls: list[str]) -> list[str]:
        return list(map(checked_url, urls))

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        for url in self.url:
            refuse_secrets(url)
        return self


class Servers:
    def __init__(self, spec: RemoteSpec, default_key_variable: str | None = None) -> None:
        self.spec = spec
        self.endpoints = [
            Endpoint(
                url,
                key_for(url, spec.api_key_env, default_key_variable),
                timeout=spec.request_timeout,
                concurrency=MOST_CONNECTIONS,
                retries=0,
            )
            for url in spec.url
        ]
        self._failed_at = dict.fromkeys(self.endpoints, -REST)
        self._turns = count()
        #: Once patience has run out, each request gets one round of tries, until any is answered.
        self._given_up = self._is_waiting = False

    def each(self, ask: Callable[[T], Awaitable[R]], requests: Sequence[T]) -> list[R]:
        slots = asyncio.Semaphore(REQUESTS_FOR_A_SERVER * len(self.endpoints))

        async def in_turn(request: T) -> R:
            async with slots:
                return await ask(request)

        return event_loop.run(event_loop.gather(map(in_turn, requests)))

    async def post(self, path: str, body: Any) -> Any:
        """Raises Unavailable when tries or patience have run out."""
        deadline = None
        faults = 0
        tries = 0
        while True:
            endpoint = self._next()
            tries = tries + 1
            try:
                answer = await endpoint.post(path, body)
            except Unavailable as error:
                self._failed_at[endpoint] = now = time.monotonic()
                deadline = deadline or now + self.spec.patience
                rounds = tries // len(self.endpoints)
                status = error.status if isinstance(error, Busy) else None
                # A proxy answers 502 or 503 for a server that is down.
                if isinstance(error, TimedOut) or status not in (None, 429, 502, 503):
                    if (faults := faults + 1) > self.spec.retries:
                        raise
                elif rounds and (now >= deadline or self._given_up):
                    self._given_up = True
                    raise
                if tries % len(self.endpoints) == 0:
                    await self._pause(rounds, error if status != 429 else None)
            else:
                self._given_up = self._is_waiting = False
                return answer

    def _next(self) -> Endpoint:
        rested = [it for it in self.endpoints if time.monotonic() - self._failed_at[it] >= REST]
        return (
            rested[next(self._turns) % len(rested)] if rested else min(self.endpoints, key=self._failed_at.__getitem__)
        )

    async def _pause(self, rounds: int, error: Exception | None) -> None:
        if error and not self._is_waiting:
            self._is_waiting = True
            log.warning(f"{error} Trying again.")
        # Not the global generator, whose state a user's program may depend on.
        pause = min(FIRST_PAUSE * 2 ** min(rounds, 10), LONGEST_PAUSE)
        await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))
