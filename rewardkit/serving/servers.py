"""Several servers that hold one reward: round-robin, retries, and waiting for one that restarts."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import Any, Self, TypeVar

from pydantic import Field, field_validator, model_validator
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from rewardkit.core import event_loop
from rewardkit.core.console import log
from rewardkit.core.errors import Unavailable
from rewardkit.core.loading.specs import Spec
from rewardkit.core.settings import Names
from rewardkit.generation.hosted.endpoint import Busy, Endpoint, TimedOut
from rewardkit.generation.hosted.keys import key_for
from rewardkit.generation.settings import checked_url, refuse_secrets

T = TypeVar("T")
R = TypeVar("R")
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0
#: A server that has failed is passed over for this many seconds, while another answers.
COOLDOWN = 5.0
#: One request is scored while the next is on its way.
REQUESTS_PER_SERVER = 2
#: Connections to one server, over all of the threads that call a reward.
MAX_CONNECTIONS = 1000


class RemoteSpec(Spec):
    url: Names = Field(min_length=1, description="The server's address, or a list of servers of the same reward.")
    api_key_env: str | None = Field(None, description="The environment variable that holds the servers' key.")
    request_timeout: float = Field(300, gt=0, description="Seconds to wait for a server to answer one request.")
    retries: int = Field(2, ge=0, description="Retries of a request after a time-out or a server error.")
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
                concurrency=MAX_CONNECTIONS,
                retries=0,
            )
            for url in spec.url
        ]
        self._failed_at = dict.fromkeys(self.endpoints, -COOLDOWN)
        self._turns = count()
        #: Once patience has run out, each request gets one round of tries, until any is answered.
        self._has_given_up = False
        #: Of the current outage, which any answer ends.
        self._has_warned = False

    def each(self, ask: Callable[[T], Awaitable[R]], requests: Sequence[T]) -> list[R]:
        """`ask`'s result for each request, with enough in flight to keep every server busy."""
        semaphore = asyncio.Semaphore(REQUESTS_PER_SERVER * len(self.endpoints))

        async def limited(request: T) -> R:
            async with semaphore:
                return await ask(request)

        return event_loop.run(event_loop.gather(map(limited, requests)))

    async def post(self, path: str, body: Any) -> Any:
        """POST to one server after another. Raises `Unavailable` once `retries` or `patience` is used up."""
        faults = count(1)
        deadline = None

        def should_stop(state: RetryCallState) -> bool:
            nonlocal deadline
            deadline = deadline or time.monotonic() + self.spec.patience
            if _is_fault(_error_of(state)):
                return next(faults) > self.spec.retries
            has_tried_all = state.attempt_number >= len(self.endpoints)
            self._has_given_up |= has_tried_all and time.monotonic() >= deadline
            return has_tried_all and self._has_given_up

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Unavailable),
            stop=should_stop,
            wait=self._backoff,
            before_sleep=self._warn_of_outage,
            reraise=True,
        )
        return await retrying(self._post_to_next, path, body)

    async def _post_to_next(self, path: str, body: Any) -> Any:
        endpoint = self._next()
        try:
            answer = await endpoint.post(path, body)
        except Unavailable:
            self._failed_at[endpoint] = time.monotonic()
            raise
        self._has_given_up = False
        self._has_warned = False
        return answer

    def _next(self) -> Endpoint:
        """The next server in turn that has not failed lately, or else the one that failed longest ago."""
        ready = [endpoint for endpoint in self.endpoints if time.monotonic() - self._failed_at[endpoint] >= COOLDOWN]
        if ready:
            return ready[next(self._turns) % len(ready)]
        return min(self.endpoints, key=self._failed_at.__getitem__)

    def _backoff(self, state: RetryCallState) -> float:
        """Seconds to wait: none until every server has been tried, and then twice as long after each round."""
        rounds, tries_in_round = divmod(state.attempt_number, len(self.endpoints))
        pause = 0 if tries_in_round else min(FIRST_PAUSE * 2 ** min(rounds, 10), LONGEST_PAUSE)
        # tenacity's jitter would draw from the global generator, whose state a user's program may depend on.
        return pause * random.SystemRandom().uniform(0.5, 1)

    def _warn_of_outage(self, state: RetryCallState) -> None:
        error = _error_of(state)
        is_full = isinstance(error, Busy) and error.status == 429
        if state.upcoming_sleep and not is_full and not self._has_warned:
            self._has_warned = True
            log.warning(f"{error} Trying again.")


def _error_of(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _is_fault(error: BaseException | None) -> bool:
    """Whether the server was up and failed. A full one answers 429, and a proxy 502 or 503 for one that is down."""
    return isinstance(error, TimedOut) or (isinstance(error, Busy) and error.status not in (429, 502, 503))
