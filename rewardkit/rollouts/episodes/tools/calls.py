"""One call of a tool's function: its arguments, its result as text, and whose fault an exception is."""

import errno
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from rewardkit.core.errors import BudgetError, InfrastructureError, InputError, RewardkitError, first_line
from rewardkit.core.storage.files import to_json

#: A policy can cause these by naming a path.
_PATH_ERRORS = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_PATH_ERROR_CODES = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTEMPTY, errno.EINVAL)
#: The bases of network errors in httpx, openai and aiohttp, of which not all are OSErrors.
_NETWORK_ERRORS = {"TransportError", "APIConnectionError", "ClientConnectionError"}


class ToolError(Exception):
    """The policy's call was at fault. The message goes back to it."""


def is_outage(error: BaseException | None) -> bool:
    """Whether an exception, or one that led to it, comes from the machine, the network or a service."""
    while error is not None:
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
        if any((code.co_filename, code.co_name) == ("<string>", "<module>") for code in codes):
            return False  # `eval` or `exec` ran what the policy wrote, which could raise anything
        if isinstance(status, int) and status >= 400:
            return status >= 500 or status in (401, 408, 429)
        if any(base.__name__ in _NETWORK_ERRORS for base in type(error).__mro__):
            return True
        if isinstance(error, TimeoutError) and error.errno is None:  # a socket's, or else a tool's own guard
            return any(Path(code.co_filename).name in ("socket.py", "ssl.py") for code in codes)
        if isinstance(error, OSError):
            return not isinstance(error, _PATH_ERRORS) and error.errno not in _PATH_ERROR_CODES
        if isinstance(error, ImportError | RewardkitError):
            return not isinstance(error, InputError)
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def assigning_blame(name: str) -> Iterator[None]:
    """What a tool raises becomes a `ToolError`, or an `InfrastructureError`."""
    try:
        yield
    except (ToolError, BudgetError):
        raise
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise ToolError("; ".join(faults)) from error
    except (Exception, SystemExit) as error:
        if is_outage(error):
            raise InfrastructureError(f"the tool {name} raised {first_line(error)}") from error
        raise ToolError(f"{type(error).__name__}: {error}") from error


def with_checked_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """Arguments are cast to their annotated types. Otherwise "3" * 4 would be "3333"."""
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return validate_call(config=config)(function) if inspect.isroutine(function) else function


def result_text(result: Any, limit: int) -> str:
    text = to_json(result) if isinstance(result, Mapping | list) else str(result)
    if len(text) > limit:
        kept = (limit - 50) // 2
        text = f"{text[:kept]}\n[{len(text) - 2 * kept:,} characters are left out]\n{text[-kept:]}"
    return text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair
