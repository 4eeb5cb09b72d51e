"""Around every public function: its outputs are its own while it runs, and a fault of the machine is explained."""

import os
import tempfile
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from rewardkit.core.errors import AuditError, RewardkitError, first_line
from rewardkit.core.storage import output_lock, ownership
from rewardkit.core.storage.files import explaining_disk_faults

#: What Gloo, NCCL and torch's store say when the process at the other end is gone.
_LOST = ("by peer", "Broken pipe", "remote process exited", "Connection was likely closed", "Timed out waiting")


@cache
def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*arguments: Any, **settings: Any) -> Any:
        token = output_lock.current.set(command := output_lock.Command())
        try:
            with command.held, ownership.scope(), explaining_disk_faults(_scratch_space):
                try:
                    result = function(*arguments, **settings)
                except AuditError:
                    command.drop_answers()  # its report has been written
                    raise
                command.drop_answers()
                return result
        except RuntimeError as error:
            if os.environ.get("WORLD_SIZE", "1") == "1" or not any(words in str(error) for words in _LOST):
                raise
            raise RewardkitError(
                f"process {os.environ.get('RANK')} lost contact with another ({first_line(error)[:200]}). "
                "That one's own output may say why. The same command goes on from what was saved."
            ) from error
        finally:
            output_lock.current.reset(token)

    run.__module__ = "rewardkit"  # where pickle finds it
    return run


def _scratch_space() -> str:
    """A fault in writing an output names that output, so any other is nearly always in a temporary file."""
    return f"a working file, most likely in {tempfile.gettempdir()} (TMPDIR moves that)"
