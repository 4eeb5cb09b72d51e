"""Event loops on threads of their own, so a caller may be plain code, one of many threads, or in a notebook's loop.

A loop lasts as long as the process, so a client that is bound to it can be used again.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from rewardkit.core.errors import RewardkitError

T = TypeVar("T")
R = TypeVar("R")
#: The loop for requests to servers.
REQUESTS = "rewardkit-requests"
#: The loop for users' functions. It is apart, as one may block, or call a judge that waits for `REQUESTS`.
USER_CODE = "rewardkit-user-code"
#: The loop for users' environments and tools. They may call a reward, which waits for either of those above.
ENVIRONMENTS = "rewardkit-environments"
#: The loop on which episodes' turns are rendered and recorded. No user's code runs there, so nothing blocks it.
TURNS = "rewardkit-turns"
# By process id too, as a forked process inherits a loop without its thread.
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


def submit(coroutine: Coroutine[Any, Any, T], loop_name: str = REQUESTS) -> Future[T]:
    key = (os.getpid(), loop_name)
    if key not in _loops:
        with _lock:
            if key not in _loops:
                loop = asyncio.new_event_loop()
                threading.Thread(target=_run_forever, args=(loop,), name=loop_name, daemon=True).start()
                _loops[key] = loop
    return asyncio.run_coroutine_threadsafe(coroutine, _loops[key])


def run(coroutine: Coroutine[Any, Any, T], loop_name: str = REQUESTS) -> T:
    """Wait for the result. Ctrl-C cancels the work."""
    if threading.current_thread().name == loop_name:
        coroutine.close()
        raise RewardkitError("an async function would wait for itself here. Use `await reward.ascore(samples)`.")
    future = submit(coroutine, loop_name)
    try:
        return future.result()
    finally:
        future.cancel()


async def run_on(loop_name: str, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine from another loop than its own."""
    return await asyncio.wrap_future(submit(coroutine, loop_name))


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results, in order. Unlike in `asyncio.gather`, an error cancels the rest. It is raised as it is."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def finished(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def combined(futures: Sequence[Future[T]], combine: Callable[[list[T]], R]) -> Future[R]:
    """The future of `combine(their results)`. To cancel it cancels them."""
    whole: Future[R] = Future()

    def on_part_done(_: Future[T]) -> None:
        if whole.done() or not all(future.done() for future in futures):
            return
        with suppress(InvalidStateError):  # two parts may end at once
            try:
                result = combine([future.result() for future in futures])
            except Exception as error:
                whole.set_exception(error)
            else:
                whole.set_result(result)

    for future in futures:
        future.add_done_callback(on_part_done)
        whole.add_done_callback(lambda _, part=future: part.cancel())  # type: ignore[misc]
    return whole


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # From a task, these also stop the loop, which must go on to hand them to the caller.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
