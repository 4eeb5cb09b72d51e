"""One writer for each output. The lock is the system's, so it ends with its process, however that ends."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rewardkit.core.console import is_main_process, log
from rewardkit.core.errors import InputError, first_line
from rewardkit.core.storage.files import beside, explaining_disk_faults

# Like all work in progress, these end in .partial, which no upload takes.
LOCK = "lock.partial"
ANSWERS = "answers.partial"
_locks: set[int] = set()


class Command:
    """What one call of a public function holds until it returns."""

    def __init__(self) -> None:
        self.held = ExitStack()
        self.outputs = list[Path]()
        #: Where the answers of judges with no cache are saved, until the output is complete.
        self.answers: Path | None = None
        self.afresh = False
        #: A dry run takes no lock, and deletes nothing.
        self.is_dry_run = False
        #: Files that belong together, of which none has been written yet.
        self.unwritten: list[Path] = []
        #: The `RunFolder` of each run that it has opened, by place. A run inside another is a stage of it.
        self.runs: dict[Path, Any] = {}

    def drop_answers(self) -> None:
        if self.answers and is_main_process() and not self.is_dry_run:
            shutil.rmtree(self.answers, ignore_errors=True)


current: ContextVar[Command | None] = ContextVar("command", default=None)


def begin_dry_run() -> None:
    """Mark the command as a dry run, before it claims an output. A stage of a real command changes nothing."""
    if (command := current.get()) and not command.outputs:
        command.is_dry_run = True


def is_dry_run() -> bool:
    command = current.get()
    return bool(command and command.is_dry_run)


def kept_for(output: Path, name: str, is_folder: bool) -> Path:
    """The path of an output's hidden work file: inside a folder, whose parent may be read-only, or beside a file."""
    return output / f".{name}" if is_folder else beside(output, name)


def claim(output: Path, is_folder: bool, afresh: bool = False) -> Command | None:
    """Lock `output` until the command ends. Returns that command, unless it held the lock already."""
    command = current.get()
    place = output.resolve() if is_folder else output.parent.resolve() / output.name
    if command is None or any(map(place.is_relative_to, command.outputs)):
        return None
    if is_main_process() and not command.is_dry_run:
        with explaining_disk_faults(output):
            command.held.enter_context(_locked(kept_for(place, LOCK, is_folder), output))
    if not command.outputs:
        command.answers = kept_for(place, ANSWERS, is_folder)
        command.afresh = afresh
    command.outputs.append(place)
    return command


@contextmanager
def _locked(lock: Path, output: Path) -> Iterator[None]:
    """Folders that were made for the lock alone go with it."""
    made = [folder for folder in lock.parents if not folder.exists()]
    while (descriptor := _acquired(lock, output)) is None:
        pass
    _locks.add(descriptor)
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
            for folder in made:
                folder.rmdir()
        _locks.discard(descriptor)
        os.close(descriptor)


def _acquired(lock: Path, output: Path) -> int | None:
    """None if its last holder removed the file just as it was opened."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise InputError(f"another command is writing {output}. Wait for it, or choose another output.") from None
    except (ImportError, OSError) as error:
        log.warning(f"{output} cannot be locked ({first_line(error)}), so aim no second command at it")
        return descriptor
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), lock.stat()):
            return descriptor
    os.close(descriptor)
    return None


def _leave_locks_to_the_parent() -> None:
    """A forked worker may outlive a killed run, and must not keep its resume out."""
    while _locks:
        os.close(_locks.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_locks_to_the_parent)
