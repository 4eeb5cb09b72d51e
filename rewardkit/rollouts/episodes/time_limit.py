"""The time limit of a tool call. The policy is blamed for a slow call, but not for a machine full of other calls."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rewardkit.rollouts.episodes.tool_calls import ToolError

T = TypeVar("T")
#: A call that has had this fraction of its fair part of one core is computing, and not waiting.
COMPUTING_FRACTION = 0.25
#: However crowded the machine, no call runs for more than this many limits.
MOST_LIMITS = 20


class TimeLimit:
    """A call that computes gets `seconds` of CPU time, and any other `seconds` on the clock. Use it on one loop."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._running = 0

    async def wait(self, work: Awaitable[T], thread_id: Callable[[], int | None] = lambda: None) -> T:
        """`thread_id` gives the system's id of the thread or process that does the work."""
        began = time.monotonic()
        used_before = _cpu_seconds(thread_id())
        task = asyncio.ensure_future(work)
        self._running += 1
        crowd = 1
        try:
            while not (await asyncio.wait([task], timeout=self.seconds / 4))[0]:
                crowd = max(crowd, self._running)
                elapsed = time.monotonic() - began
                used = _cpu_seconds(thread_id()) - used_before
                is_held_up = COMPUTING_FRACTION * elapsed / crowd <= used < self.seconds
                if elapsed >= self.seconds * (MOST_LIMITS if is_held_up else 1):
                    raise ToolError(f"the call took more than {self.seconds:g} seconds, and was stopped")
            return task.result()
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
