"""SIGTERM and Ctrl-C during training. A step goes on to its end: only there do all processes hold the same state."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from rewardkit.core.console import is_main_process

CTRL_C = "Ctrl-C"


@dataclass
class StopRequest:
    cause: str | None = None


@contextmanager
def noting_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def note(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            request.cause = request.cause or "SIGTERM"
            return
        if request.cause == CTRL_C:
            raise KeyboardInterrupt
        request.cause = CTRL_C
        if is_main_process():  # not through the logger, which this may have interrupted
            os.write(2, b"\nsaving when this step ends. Ctrl-C again stops at once\n")

    with ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():
            restoring.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, note) or signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                restoring.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, note))
        yield request
    if request.cause == CTRL_C:  # too late for this run, but what follows it must not begin
        raise KeyboardInterrupt("stopped by Ctrl-C, once the run under way had finished.")
