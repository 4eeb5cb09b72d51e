"""One writer for each output. The lock is the system's, so it ends with its process, however that ends."""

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


def work_path(output: Path, name: str, is_folder: bool) -> Path:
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
            command.held.enter_context(_locked(work_path(place, LOCK, is_folder), output))
    if not command.outputs:
        command.answers = work_path(place, ANSWERS, is_folder)
        command.afresh = afresh
    command.outputs.append(place)
    return command


@contextmanager
def _locked(path: Path, output: Path) -> Iterator[None]:
    """Folders that were made for the lock alone go with it. A forked worker does not inherit the lock."""
    from filelock import FileLock, Timeout

    new_folders = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()  # A disk that cannot be written is an error. One that only cannot lock is not.
    lock = FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)  # a soft lock survives a kill
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another command is writing {output}. Wait for it, or choose another output.") from None
    except OSError as error:
        log.warning(f"{output} cannot be locked ({first_line(error)}), so aim no second command at it")
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
            for folder in new_folders:
                folder.rmdir()
        lock.release()
