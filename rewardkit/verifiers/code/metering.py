"""What a program's processes use, read from /proc, and the time limit that follows from it."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    pid: str
    is_runnable: bool
    #: CPU seconds: its own, and those of the children that it has waited for.
    seconds: float
    child_seconds: float
    threads: int
    memory: int


def usages(proc: Path, session: int | None = None) -> list[Usage]:
    """For each process that this /proc shows, or for those of one session."""
    processes = []
    tick = 1 / os.sysconf("SC_CLK_TCK")
    with suppress(OSError):
        for pid in filter(str.isdigit, os.listdir(proc)):
            with suppress(OSError, IndexError):
                # The fields of proc_pid_stat(5), from the third on. The second is a name that the program chooses.
                fields = (proc / pid / "stat").read_bytes().rpartition(b")")[2].split()
                if session in (None, int(fields[3])):
                    kilobytes = re.findall(rb"\nRss(?:Anon|Shmem):\s*(\d+)", (proc / pid / "status").read_bytes())
                    seconds = (int(fields[11]) + int(fields[12])) * tick
                    child_seconds = (int(fields[13]) + int(fields[14])) * tick
                    memory = sum(map(int, kilobytes)) * 1024
                    processes.append(Usage(pid, fields[0] in b"RD", seconds, child_seconds, int(fields[17]), memory))
    return processes


class Meter:
    """Limits CPU time. Waiting for a core costs nothing, so that a busy machine does not fail a right program."""

    def __init__(self, timeout: float, renews: bool) -> None:
        self.timeout = timeout
        self.sleep_limit = max(10, 3 * timeout)
        self.wall_limit = max(60, 30 * timeout)
        self._renews = renews
        self._printed = 0
        self._seconds_by_pid: dict[str, float] = {}
        self._used = 0.0
        self._used_at_renewal = 0.0
        self._slept = 0.0
        self._started = time.monotonic()
        self._last_poll = self._started

    def excess(self, processes: list[Usage], printed: int) -> str | None:
        """The limit that has been exceeded, as words that follow "the program", or None."""
        now = time.monotonic()
        # The first sum misses a child that nobody waited for, and the second one that lived between two polls.
        self._seconds_by_pid |= {usage.pid: usage.seconds for usage in processes}
        waited_for = sum(usage.seconds + usage.child_seconds for usage in processes)
        used = max(waited_for, sum(self._seconds_by_pid.values()), self._used)
        if used == self._used and not any(usage.is_runnable for usage in processes):
            self._slept += now - self._last_poll
        self._used = used
        self._last_poll = now
        if self._renews and printed > self._printed:
            self._printed = printed
            self._used_at_renewal = used
            self._slept = 0.0
            self._started = now
        if used - self._used_at_renewal > self.timeout:
            return f"timed out after {self.timeout:g} s of CPU time"
        if self._slept > self.sleep_limit:
            return f"timed out after sleeping for {self.sleep_limit:g} s"
        return f"timed out after {self.wall_limit:g} s in all" if now - self._started > self.wall_limit else None
