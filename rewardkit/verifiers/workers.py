"""Calling a function under a limit on CPU time that holds even inside one long C call, from any thread.

Waiting for a core costs no CPU time, so a busy machine fails nothing.

The function runs in helper processes. They are plain interpreters that speak JSON lines, because `multiprocessing`
would either fork a process full of threads or import the user's script again.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from rewardkit.core.errors import ScoringError, first_line

MAX_WORKERS = 8
WORKER_MEMORY = 2 << 30
_START = (
    "import json, sys; sys.path[:], *job = json.loads(sys.argv[1]);"
    "from rewardkit.verifiers.workers import serve; serve(*job)"
)


class CallFailed(Exception):
    """The call gave no result. The message says why."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self, target: str, warm_up: Sequence[Any]) -> None:
        lifeline_reader, lifeline_writer = os.pipe()
        self.lifeline = open(lifeline_writer, "wb", buffering=0)  # noqa: SIM115 (the worker dies when this closes)
        job = json.dumps([[str(folder) for folder in sys.path], target, warm_up, lifeline_reader])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, job],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[lifeline_reader],
                start_new_session=True,  # Ctrl-C is for the parent
            )
        finally:
            os.close(lifeline_reader)
        assert self.process.stdin and self.process.stdout
        self.requests = self.process.stdin
        self.responses = self.process.stdout

    def ask(self, request: Any) -> dict[str, Any] | None:
        """The response, or None if the process ended first."""
        unsent = memoryview(json.dumps(request).encode() + b"\n")
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[self.requests.write(unsent) :]
        line = self.responses.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def close_pipes(self) -> None:
        for pipe in (self.requests, self.responses, self.lifeline):
            pipe.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.close_pipes()


class Workers:
    """Processes that run `target` ("module:function"). They start when needed, call it once on `warm_up`, and stay."""

    def __init__(self, target: str, warm_up: Sequence[Any]) -> None:
        self.target = target
        self.warm_up = warm_up
        self.size = min(cores(), MAX_WORKERS)
        self.started: set[_Worker] = set()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop_all)

    def call(self, *arguments: Any, timeout: float) -> Any:
        with self.slots:
            worker = self._idle_or_new_worker()
            response = None
            try:
                response = worker.ask([timeout, arguments])
            finally:
                if response is None:
                    self._retire(worker)
                else:
                    self.idle.append(worker)
        if response is None:
            status = worker.process.returncode
            timed_out = status == -signal.SIGPROF
            raise CallFailed(f"timed out after {timeout:g} CPU seconds" if timed_out else f"ended with status {status}")
        if "error" in response:
            raise CallFailed(f"failed with {response['error']}")
        return response["result"]

    def _idle_or_new_worker(self) -> _Worker:
        with suppress(IndexError):
            while (worker := self.idle.pop()).process.poll() is not None:
                self._retire(worker)
            return worker
        self.started.add(worker := _Worker(self.target, self.warm_up))
        if not worker.responses.readline():
            self._retire(worker)
            raise ScoringError(f"a process for {self.target} did not start. Mend the error that it printed above.")
        return worker

    def _retire(self, worker: _Worker) -> None:
        self.started.discard(worker)
        worker.stop()

    def _stop_all(self) -> None:
        for worker in list(self.started):
            self._retire(worker)

    def _reset(self) -> None:
        """Start with no workers. A forked child must not share its parent's, or keep them alive."""
        while self.started:
            self.started.pop().close_pipes()
        self.idle: list[_Worker] = []
        self.slots = threading.Semaphore(self.size)


def serve(target: str, warm_up: Sequence[Any], lifeline: int) -> None:
    """A worker's main loop. It is ended by signals' default actions, as a handler would wait for the interpreter."""
    import fcntl
    import resource

    for number in (signal.SIGPROF, signal.SIGIO):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    if sys.platform == "linux":
        # The kernel sends SIGIO when the parent's end closes. Elsewhere the time limit or the end of stdin ends us.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        with suppress(ValueError):  # a lower limit is already set
            resource.setrlimit(resource.RLIMIT_DATA, (WORKER_MEMORY, WORKER_MEMORY))
    responses = sys.stdout
    sys.stdout = sys.stderr
    function = resolve_name(target)
    function(*warm_up)
    print("ready", file=responses, flush=True)
    for line in sys.stdin:
        timeout, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        try:
            response = {"result": function(*arguments)}
        except Exception as error:
            response = {"error": first_line(error)[:200]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(response), file=responses, flush=True)
