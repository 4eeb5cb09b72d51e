"""A connection to one server, through the `openai` client: its key, retries, time-outs and bounded concurrency."""

import asyncio
import atexit
import json
import os
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from rewardkit.core import event_loop
from rewardkit.core.errors import GenerationError, Unavailable
from rewardkit.generation.hosted.keys import Key, gets_openai_credentials
from rewardkit.generation.settings import RETRIES

# A shorter key is a local server's placeholder, such as EMPTY, which a response may well contain.
_SHORTEST_SECRET = 12
# OpenAI reports an empty account with a 429, which would otherwise be retried, and Anthropic with a 400.
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|credit balance is too low")
# The client adds others from the environment: an organisation, a project, OPENAI_CUSTOM_HEADERS.
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
#: From the body of a POST's 200, the status that it should have had.
StatusOf = Callable[[Any], int]


class Refused(GenerationError):
    """The server answered with an error status."""

    def __init__(self, message: str, status: int, body: Any = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = body


class Busy(Refused, Unavailable):
    """A refusal that is worth retrying: 408, 409, 429 or 5xx."""


class TimedOut(Unavailable):
    """The server took a request, and did not answer in time."""


class Endpoint:
    """JSON requests to one server. Its coroutines run on `event_loop`."""

    def __init__(
        self,
        url: str,
        key: Key,
        *,
        timeout: float,
        concurrency: int,
        retries: int = RETRIES,
        status_of: StatusOf | None = None,
    ) -> None:
        self.url = url.partition("?")[0].rstrip("/")
        self.concurrency = concurrency
        self._key = key
        self._connect = partial(_client, url, key, timeout, concurrency, retries, status_of)
        # By process id: a forked process must not use or close its parent's sockets.
        self._connections: dict[int, tuple[openai.AsyncOpenAI, asyncio.Semaphore]] = {}
        weakref.finalize(self, _close, self._connections, wait=False).atexit = False
        # aiohttp complains of any session that is open when Python exits.
        atexit.register(_close, self._connections, wait=True)

    async def get(self, path: str, **options: Any) -> Any:
        """`options` are the `openai` client's: params, max_retries, timeout."""
        return await self._send("get", path, options=options)

    async def post(self, path: str, body: Any = None, **options: Any) -> Any:
        # Escaped to ASCII, as scraped text may hold half of a surrogate pair, which UTF-8 cannot.
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        return await self._send("post", path, content=content, options=options)

    def close(self) -> None:
        _close(self._connections, wait=True)

    async def _send(self, method: str, path: str, **arguments: Any) -> Any:
        if os.getpid() not in self._connections:
            self._connections[os.getpid()] = self._connect(), asyncio.Semaphore(self.concurrency)
        client, semaphore = self._connections[os.getpid()]
        try:
            async with semaphore:
                text = await getattr(client, method)(self.url + path, cast_to=str, **arguments)
        except openai.APIStatusError as error:
            raise self._refusal(path, error.response) from None
        except openai.APIConnectionError as error:
            # Look at the cause: with aiohttp, the client also calls a refused connection a time-out.
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, TimeoutError):
                cause = cause.__cause__
            if isinstance(cause, TimeoutError):
                raise TimedOut(f"{self.url}{path} timed out. Check the server, or raise `request_timeout`.") from None
            reason = self._redacted(str(cause))
            raise Unavailable(
                f"{self.url}{path} did not answer ({reason}). Check the server and its address."
            ) from None
        return _parsed(self._redacted(text) if len(self._key.value) >= _SHORTEST_SECRET else text)

    def _refusal(self, path: str, response: Any) -> GenerationError:
        status = response.status_code
        text = self._redacted(response.text)
        outcome = "200 with an error or in an unknown form" if response.extensions.get("was_200") else status
        message = f"{self.url}{path} answered {outcome}: {' '.join(text.split())[:300]}"
        if _OUT_OF_CREDIT.search(text):
            return GenerationError(f"{message} The account is out of credit. Add some, and run the same command again.")
        if status == 401:
            message += f" {self._key.advice()}"
        error_class = Busy if status in (408, 409, 429) or status >= 500 else Refused
        return error_class(message, status, _parsed(text))

    def _redacted(self, text: str) -> str:
        return text.replace(self._key.value, "[key]") if self._key.value else text


def _client(
    url: str, key: Key, timeout: float, concurrency: int, retries: int, status_of: StatusOf | None
) -> openai.AsyncOpenAI:
    key_headers = key.headers(url)
    is_trusted = gets_openai_credentials(url)

    async def set_headers(request: Any) -> None:
        headers = ((name.decode().lower(), value) for name, value in request.headers.raw)
        allowed = {name: value for name, value in headers if name in _PLAIN_HEADERS or is_trusted}
        allowed.pop("authorization", None)
        request.headers = type(request.headers)(allowed | key_headers)

    async def steer_retries(response: Any) -> None:
        await response.aread()
        if status_of and response.status_code == 200 and response.request.method == "POST":
            response.status_code = status_of(_parsed(response.text))
            response.extensions["was_200"] = True
        if response.is_error and _OUT_OF_CREDIT.search(response.text):
            response.headers["x-should-retry"] = "false"

    # aiohttp takes half the CPU time of the default pool, whose cost also grows with the number of connections.
    http_client = openai.DefaultAioHttpClient(
        follow_redirects=False,  # a redirect may name another host
        limits=type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=concurrency),
        event_hooks={"request": [set_headers], "response": [steer_retries]},
    )
    return openai.AsyncOpenAI(
        base_url=url.partition("?")[0],
        default_query=dict(parse_qsl(urlsplit(url).query)),
        api_key="replaced in set_headers",
        timeout=timeout,
        max_retries=retries,
        http_client=http_client,
    )


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _close(connections: dict[int, tuple[openai.AsyncOpenAI, asyncio.Semaphore]], wait: bool) -> None:
    """Close this process's client. A finaliser must not `wait`, as it may be running on the event loop's thread."""
    if connection := connections.pop(os.getpid(), None):
        closing = event_loop.submit(connection[0].close())
        with suppress(TimeoutError):
            closing.result(timeout=2 if wait else 0)
