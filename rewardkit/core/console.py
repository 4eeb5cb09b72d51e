"""Notes and progress, on stderr. Silence them with `logging.getLogger("rewardkit").setLevel("ERROR")`."""

import logging
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

_COLLECTING: dict[object, list[str]] = {}
_is_muted = ContextVar("is_muted", default=False)


class _Log(logging.LoggerAdapter[logging.Logger]):
    def isEnabledFor(self, level: int) -> bool:
        return not _is_muted.get() and super().isEnabledFor(level)

    def warning(self, msg: object, *args: object, **kwargs: Any) -> None:
        """A result keeps its warnings even where the logger is silenced."""
        for warnings in () if _is_muted.get() else list(_COLLECTING.values()):
            warnings.append(str(msg))
        super().warning(msg, *args, **kwargs)


log = _Log(logging.getLogger("rewardkit"))


class WarnOnce:
    """Gives each warning once. A run, reward or client holds its own, so that the next in the process warns again."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def __call__(self, message: str, key: Hashable = None) -> None:
        """Messages with one `key` count as the same warning. One that is `muted` does not count as given."""
        key = message if key is None else key
        if key not in self._given and not _is_muted.get():
            self._given.add(key)
            log.warning(message)


def is_main_process() -> bool:
    """Whether this is rank 0, by the launcher's variable, which is known before torch is imported."""
    return os.environ.get("RANK", "0") == "0"


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


log.logger.addHandler(_Stderr())
log.logger.propagate = False
if log.logger.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """The warnings given inside the block, for a report to repeat."""
    try:
        yield _COLLECTING.setdefault(key := object(), [])
    finally:
        del _COLLECTING[key]


@contextmanager
def muted() -> Iterator[None]:
    """Drop notes, warnings and progress bars, during a trial pass whose real pass will give them."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `advance(done, status)`: a bar on a terminal or in a notebook with widgets, or a line now and then."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    is_shown = is_main_process() and log.isEnabledFor(logging.INFO)
    if is_shown and (find_spec("ipywidgets") if console.is_jupyter else console.is_terminal):
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[status]}")
        with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total, completed=done, status="")
            yield lambda done, status: bar.update(task, completed=done, status=status)
        return
    last_logged = time.monotonic()

    def advance(done: int, status: str) -> None:
        nonlocal last_logged
        if time.monotonic() - last_logged > 15:
            last_logged = time.monotonic()
            log.info(f"{title} {done}/{total} {status}".rstrip())

    yield advance
