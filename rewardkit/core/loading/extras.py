"""Packages that are installed only on request."""

from importlib.util import find_spec

from rewardkit.core.errors import InputError


def require(module: str, extra: str, stream: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{stream} needs {module}. In rewardkit's folder, run: pip install '.[{extra}]'")
