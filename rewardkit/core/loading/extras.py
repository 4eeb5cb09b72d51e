"""Packages that are installed only on request."""

from importlib.util import find_spec

from rewardkit.core.errors import InputError


def require(module: str, extra: str, feature: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{feature} needs {module}. In rewardkit's folder, run: pip install '.[{extra}]'")
