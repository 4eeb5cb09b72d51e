"""Calling a user's function, plain or async, without blocking the event loop."""

import asyncio
import contextvars
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

Call = tuple[Callable[[], Any], Future[Any]]


class _Abandoned(BaseException):
    """Raised in a thread whose caller has stopped waiting."""


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class CallThread:
    """Plain functions run on one thread, as an SQLite connection needs. It is a daemon, so a hung call ends with us."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        #: Whether a call was given up on. It may still be running.
        self.was_interrupted = False

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        bound = partial(function, *arguments, **keywords)
        result = bound() if is_async(function) else await self._on_thread(bound)
        return await result if inspect.isawaitable(result) else result

    def native_id(self) -> int | None:
        return self._thread.native_id if self._thread else None

    def close(self) -> None:
        self._calls.put(None)
        self._calls = SimpleQueue()
        self._thread = None

    async def _on_thread(self, function: Callable[[], Any]) -> Any:
        if self._thread is None:
            self._thread = threading.Thread(target=_serve, args=(self._calls,), name="rewardkit-call", daemon=True)
            self._thread.start()
        thread = self._thread
        future: Future[Any] = Future()
        self._calls.put((partial(contextvars.copy_context().run, function), future))
        try:
            result, error = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if future.running():
                # This ends a loop in Python, which would hold the GIL for good. One long call into C runs on.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned)
                )
                self.was_interrupted = True
                self.close()
            raise
        if error:
            raise error
        return result


def _serve(calls: SimpleQueue[Call | None]) -> None:
    with suppress(_Abandoned):
        for function, future in iter(calls.get, None):
            if future.set_running_or_notify_cancel():
                outcome: tuple[Any, BaseException | None]
                try:
                    outcome = (function(), None)
                except BaseException as error:
                    outcome = (None, error)  # as a result, since a future cannot hold a StopIteration
                future.set_result(outcome)
