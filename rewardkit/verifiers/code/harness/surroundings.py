"""What the tests change around the program: captured output, patched functions, the working folder, seeds and logs."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

_ALWAYS = ("sys.stdin", "sys.stdout", "sys.stderr", "builtins.print", "builtins.input")
_originals: dict[str, Any] = {}


class Surroundings:
    """In the tester. `patched` has the dotted names that the tests may replace."""

    def __init__(self, patched: Iterable[str], watches_process: bool) -> None:
        self._watched: dict[str, tuple[Any, str, Any]] = {}
        self._sent: dict[str, Any] = {}
        for path in (*_ALWAYS, *patched):
            with suppress(ImportError, AttributeError, ValueError):
                owner, name = _locate(path)
                self._watched[path] = (owner, name, getattr(owner, name))
                self._sent[path] = getattr(owner, name)
        self._process = _process() if watches_process else None

    def changes(self) -> list[tuple]:
        """Since the last call, as arguments for `adopt`."""
        changes: list[tuple] = []
        for path, (owner, name, original) in self._watched.items():
            if (current := getattr(owner, name, original)) is not self._sent[path]:
                self._sent[path] = current
                changes.append(("restore", path) if current is original else ("replace", path, current))
        if self._process and (process := _process()) != self._process:
            self._process = process
            changes.append(("process", *process))
        return changes


def share_seeds(request: Callable[..., Any]) -> None:
    """In the tester: make `seed` seed the program's generator too."""

    def shared(path: str, seed: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(seed)
        def both(*args: Any, **kwargs: Any) -> None:
            seed(*args, **kwargs)
            request("adopt", "seed", path, args, kwargs)

        return both

    for module in ["random", "numpy.random"] if "numpy" in sys.modules else ["random"]:
        owner: Any = import_module(module)
        owner.seed = shared(f"{module}.seed", owner.seed)


def share_messages(request: Callable[..., Any]) -> None:
    """In the tester: repeat the program's warnings and log records here."""
    import logging
    import warnings

    def warn(message: Any, category: Any = None, *args: Any, **kwargs: Any) -> None:
        warnings.warn(message, category, stacklevel=1)

    request("adopt", "replace", "warnings.warn", warn)
    request("adopt", "log", "", lambda name, level, text: logging.getLogger(name).log(level, "%s", text))


def adopt(change: str, path: str, *details: Any) -> None:
    """In the runner."""
    if change == "process":
        os.chdir(path)
        os.environ.clear()
        os.environ.update(details[0])
        return
    if change == "log":
        import logging

        handler: Any = logging.Handler()
        handler.emit = lambda record: details[0](record.name, record.levelno, record.getMessage())
        logging.root.addHandler(handler)
        logging.root.setLevel(logging.DEBUG)
        return
    owner, name = _locate(path)
    if change == "seed":
        getattr(owner, name)(*details[0], **details[1])
    else:
        original = _originals.setdefault(path, getattr(owner, name))
        setattr(owner, name, details[0] if change == "replace" else original)


def _process() -> tuple[str, tuple]:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        folder = "/"
    return folder, tuple(os.environ.items())


def _locate(path: str) -> tuple[Any, str]:
    module, *steps, name = path.split(".")
    owner = import_module(module)
    for step in steps:
        owner = getattr(owner, step, None) or import_module(f"{owner.__name__}.{step}")
    return owner, name
