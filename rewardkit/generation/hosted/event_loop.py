"""The event loop on which every request to a server runs.

It has a thread of its own, so a caller may be plain code, one of many threads, or inside another loop (a notebook).
"""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
# By process id, as a forked process inherits a loop without its thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start the coroutine on the loop, from any thread."""
    if os.getpid() not in _loops:
        _start()
    return asyncio.run_coroutine_threadsafe(coroutine, _loops[os.getpid()])


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run the coroutine on the loop and wait for its result. Ctrl-C cancels it."""
    future = submit(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines together.

    Unlike in `asyncio.gather`, an error cancels the rest. Unlike in a task group, the error is not wrapped.
    """
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _start() -> None:
    with _lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="rewardkit-requests", daemon=True).start()
            _loops[os.getpid()] = loop
