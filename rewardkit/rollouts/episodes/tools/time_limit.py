"""The time limit of a tool call. The policy is blamed for a slow call, but not for a machine full of other calls."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rewardkit.rollouts.episodes.tools.calls import ToolError

T = TypeVar("T")
#: A call that gets this fraction of its fair part of one core is computing, and not waiting.
COMPUTING_FRACTION = 0.25
CHECKS_IN_A_LIMIT = 4
#: However crowded the machine, no call runs for more than this many limits.
MOST_LIMITS = 20


class TimeLimit:
    """A call gets `seconds` of CPU time, and `seconds` on a clock that stops while any call is computing.

    A call that uses no CPU may be waiting for a core or the GIL that another holds. Use it on one event loop.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._running = 0
        #: How often a call has been seen to compute.
        self._busy_checks = 0

    async def wait(self, work: Awaitable[T], thread_id: Callable[[], int | None] = lambda: None) -> T:
        """`thread_id` gives the system's id of the thread or process that does the work."""
        interval = self.seconds / CHECKS_IN_A_LIMIT
        used_before = _cpu_seconds(thread_id())
        used = 0.0
        idle_checks = 0
        task = asyncio.ensure_future(work)
        self._running += 1
        try:
            for _ in range(MOST_LIMITS * CHECKS_IN_A_LIMIT):
                busy_checks = self._busy_checks
                if (await asyncio.wait([task], timeout=interval))[0]:
                    return task.result()
                growth = _cpu_seconds(thread_id()) - used_before - used
                used += growth
                self._busy_checks += growth >= COMPUTING_FRACTION * interval / self._running
                idle_checks += self._busy_checks == busy_checks
                if used >= self.seconds or idle_checks == CHECKS_IN_A_LIMIT:
                    break
            raise ToolError(f"the call took more than {self.seconds:g} seconds, and was stopped")
        finally:
            self._running -= 1
            if task.cancel():
                await asyncio.wait([task], timeout=1)


def _cpu_seconds(thread_id: int | None) -> float:
    """0 where the system does not tell, as on macOS."""
    with suppress(OSError):
        fields = Path(f"/proc/{thread_id}/task/{thread_id}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return 0.0
