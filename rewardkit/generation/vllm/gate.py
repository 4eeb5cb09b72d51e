"""Holding requests back while a server's weights change."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Gate:
    """Use it on one event loop."""

    def __init__(self) -> None:
        self._is_open = asyncio.Event()
        self._is_empty = asyncio.Event()
        self._is_open.set()
        self._is_empty.set()
        self._in_flight = 0

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        while not self._is_open.is_set():
            await self._is_open.wait()
        self._in_flight += 1
        self._is_empty.clear()
        try:
            yield
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._is_empty.set()

    async def close(self) -> None:
        """Returns once every request that had passed is answered."""
        self._is_open.clear()
        await self._is_empty.wait()

    async def open(self) -> None:
        self._is_open.set()
