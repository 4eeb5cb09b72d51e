"""Importing an object by name: ours, or from a user's file or module."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.storage.files import digest


def import_ours(entry: str) -> Any:
    """Import `module:name`. The working folder is not searched: it may be a stranger's model folder."""
    module, _, name = entry.partition(":")
    return getattr(importlib.import_module(module), name)


def imported(entry: Any) -> Any:
    """An entry of ours, which is the object itself, or `module:name` to put off its import."""
    return import_ours(entry) if isinstance(entry, str) else entry


def is_python_file(name: str) -> bool:
    return name.lower().endswith(".py")


def import_source(source: str) -> Any:
    """Import a user's Python file or module."""
    try:
        return _import_file(Path(source)) if is_python_file(source) else _import_module(source)
    except Exception as error:
        raise InputError(f"cannot import {source} ({first_line(error)}). Mend it, or check the path.") from error


def import_object(source: str, name: str) -> Any:
    """Import `name` from a user's Python file or module."""
    module = import_source(source)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{source} has no {name!r}. It has: {', '.join(defined) or 'no functions'}.")
    return getattr(module, name)


def source_digest(function: Callable[..., Any]) -> str | None:
    """Of the whole file that defines the function. None if it has no file."""
    with suppress(TypeError, OSError):
        return f"{digest(Path(inspect.getfile(function)).read_text(errors='replace')):016x}"
    return None


def _import_module(name: str) -> Any:
    # An installed command, unlike `python`, does not look in the working folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    path = path.resolve()
    loader = SourceFileLoader(f"_rewardkit_user_{digest(str(path)):x}", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Compiled afresh: cached bytecode misses an edit that keeps the file's size and second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
