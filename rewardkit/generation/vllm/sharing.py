"""Telling a vLLM engine that other models will load after it, on the same device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_SHARED = ContextVar("device_is_shared", default=False)


def device_is_shared() -> bool:
    return _IS_SHARED.get()


@contextmanager
def sharing_device(is_shared: bool = True) -> Iterator[None]:
    """An engine that starts inside, however deep in a reward's spec, leaves most of the device to the others."""
    token = _IS_SHARED.set(is_shared or device_is_shared())
    try:
        yield
    finally:
        _IS_SHARED.reset(token)
