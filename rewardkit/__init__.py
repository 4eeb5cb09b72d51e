"""Reward models and preference alignment. `__init__.pyi` lists the public names; each is imported on first use."""

from types import FunctionType
from typing import Any

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
for _name in __all__:  # under EAGER_IMPORT, lazy_loader has set them all, with no guard
    globals().pop(_name, None)


def __getattr__(name: str) -> Any:
    value = _import_name(name)
    if isinstance(value, FunctionType) and value.__module__.startswith("rewardkit.commands."):
        from rewardkit.commands.guard import guarded

        value = globals()[name] = guarded(value)
    return value
