"""Which requests the server takes. Every refusal comes before the work, and most before the body is read."""

import asyncio
import base64
import hmac
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fastapi import HTTPException, Request

from rewardkit.serving.settings import TOKEN_VARIABLE, ServeSettings

#: Requests in progress may hold this many bodies of the largest size.
MAX_BODIES_HELD = 16
BODY_TIMEOUT = 60


class Admission:
    """Checks each request's token, size and place in the queue. It lives on the event loop, so it needs no lock."""

    def __init__(self, settings: ServeSettings, token: str) -> None:
        self.max_rows = min(settings.max_rows, settings.max_queue)
        self.max_queue = settings.max_queue
        self.max_body = int(settings.max_body_mb * 1e6)
        self._token = token.encode()
        self.rows = 0
        self._bytes = 0

    def check_caller(self, request: Request) -> None:
        if not self._token:
            # Any page that the user visits can reach loopback. A browser names the page, and other clients do not.
            if "origin" in request.headers:
                raise HTTPException(403, f"a web page may call this server only with a token. Set {TOKEN_VARIABLE}.")
            return
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        token = credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic":  # OpenRLHF can send no header, but a password in its URL
            with suppress(ValueError):
                token = base64.b64decode(credentials).partition(b":")[2]
        if not hmac.compare_digest(token, self._token):
            raise HTTPException(
                401, f"send the server's {TOKEN_VARIABLE} as a bearer token.", {"WWW-Authenticate": "Bearer"}
            )

    @contextmanager
    def reserve_body(self, request: Request) -> Iterator[None]:
        size = int(request.headers.get("content-length", self.max_body))
        if size > self.max_body:
            raise self._too_large()
        if self.rows >= self.max_queue or self._bytes + size > MAX_BODIES_HELD * self.max_body:
            raise _busy()
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size

    async def body(self, request: Request, allowed: set[str]) -> dict[str, Any]:
        data = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                async for chunk in request.stream():
                    data += chunk
                    if len(data) > self.max_body:
                        raise self._too_large()
            body = json.loads(data)
        except TimeoutError:
            raise HTTPException(408, f"the body took more than {BODY_TIMEOUT} seconds to arrive.") from None
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"the body is not JSON ({error}).") from None
        if not isinstance(body, dict) or not body.keys() <= allowed:
            raise HTTPException(400, f"the body is an object with no keys but {', '.join(sorted(allowed))}.")
        return body

    @contextmanager
    def reserve_rows(self, rows: int) -> Iterator[None]:
        if rows > self.max_rows:
            raise HTTPException(
                413, f"a request holds at most {self.max_rows:,} responses. Split it, or raise --max-rows."
            )
        if self.rows + rows > self.max_queue:
            raise _busy()
        self.rows += rows
        try:
            yield
        finally:
            self.rows -= rows

    def _too_large(self) -> HTTPException:
        return HTTPException(413, f"a request is at most {self.max_body:,} bytes. Split it, or raise --max-body-mb.")


def _busy() -> HTTPException:
    return HTTPException(429, "the queue is full. Try again soon.", {"Retry-After": "1"})
