"""Running a file's plain functions in other processes, where a call such as 9**9**9 can be stopped.

One process imports the file, and forks a worker whenever it is sent a socket. So a worker costs no second import,
and the trainer, which is full of threads, never forks.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from rewardkit.core.errors import BudgetError, InfrastructureError
from rewardkit.core.loading.imports import import_source
from rewardkit.rollouts.episodes.tools.calls import (
    ToolError,
    assigning_blame,
    result_text,
    with_checked_arguments,
)
from rewardkit.rollouts.episodes.tools.time_limit import TimeLimit

MAX_WORKERS = 64
_START = (
    "import json, sys; sys.path[:], *job = json.loads(sys.argv[1]);"
    "from rewardkit.rollouts.episodes.tools.workers import fork_workers; fork_workers(*job)"
)
_ERRORS = {error.__name__: error for error in (ToolError, InfrastructureError, BudgetError)}


class _Worker(NamedTuple):
    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class ToolWorkers:
    """Use it on one event loop."""

    def __init__(self, source: str, time_limit: TimeLimit, max_output: int) -> None:
        self.source = source
        self.time_limit = time_limit
        self.max_output = max_output
        self._slots = asyncio.Semaphore(MAX_WORKERS)
        self._idle: list[_Worker] = []
        self._parent: subprocess.Popen[bytes] | None = None

    async def call(self, name: str, arguments: Mapping[str, Any]) -> str:
        async with self._slots:
            worker = self._idle.pop() if self._idle else await self._new_worker()
            line = b""
            try:
                worker.writer.write(json.dumps([name, arguments]).encode() + b"\n")
                line = await self.time_limit.wait(worker.reader.readline(), lambda: worker.pid)
            except ConnectionError:
                raise InfrastructureError(f"a process that runs {self.source} was killed between calls") from None
            finally:
                if line:
                    self._idle.append(worker)
                else:
                    worker.writer.close()
                    _kill(worker.pid)
        if not line:
            raise ToolError("the call ended the tool's process")
        error, text = json.loads(line)
        if error:
            raise _ERRORS[error](text)
        return text

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().writer.close()
        if self._parent:
            self._control.close()
            self._parent.wait()
            self._parent = None

    async def _new_worker(self) -> _Worker:
        if self._parent is None:
            self._start()
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        # JSON spells a character in at most 12 bytes.
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=12 * self.max_output + 4096)
        if not (pid := await reader.readline()):
            writer.close()
            raise InfrastructureError(f"{self.source} could not be imported in a process of its own")
        return _Worker(int(pid), reader, writer)

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            job = json.dumps([list(map(str, sys.path)), self.source, self.max_output, theirs.fileno()])
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, job],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer
            )


def _kill(worker: int) -> None:
    """With all that it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)


def fork_workers(source: str, max_output: int, control_descriptor: int) -> None:
    """The workers' parent. When the trainer's socket closes, even by a kill, it ends them all."""
    control = socket.socket(fileno=control_descriptor)
    module = import_source(source)
    workers: set[int] = set()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        workers = {worker for worker in workers if not os.waitpid(worker, os.WNOHANG)[0]}
        with socket.socket(fileno=descriptors[0]) as connection:
            if worker := os.fork():
                workers.add(worker)
                continue
            try:
                control.close()
                os.setpgid(0, 0)
                _serve(module, connection, max_output)
            finally:
                os._exit(0)
    for worker in workers:
        _kill(worker)
    os._exit(0)  # without a wait for any thread that the file has started


def _serve(module: Any, connection: socket.socket, max_output: int) -> None:
    function_named = cache(lambda name: with_checked_arguments(getattr(module, name)))
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # or every worker would draw the same numbers
    connection.sendall(b"%d\n" % os.getpid())
    for line in connection.makefile("rb"):
        name, arguments = json.loads(line)
        try:
            with assigning_blame(name):
                answer = ("", result_text(function_named(name)(**arguments), max_output))
        except (ToolError, InfrastructureError, BudgetError) as error:
            answer = (type(error).__name__, result_text(error, max_output))
        sys.stdout.flush()
        connection.sendall(json.dumps(answer).encode() + b"\n")
