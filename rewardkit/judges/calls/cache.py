"""A judge's answers on disk. Each writer appends to a file of its own, so no lock is needed, even over a network."""

import hashlib
import json
import os
import threading
import time
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.storage import output_lock
from rewardkit.core.storage.files import check_version, explaining_disk_faults

FORMAT_VERSION = 1
SUFFIX = ".answers"
#: An answer's `text`, the `alternatives` at its verdict, and its `model` if the server named one.
Entry = dict[str, Any]


def key_of(request: Any) -> str:
    return hashlib.blake2b(json.dumps(request, sort_keys=True, default=str).encode(), digest_size=16).hexdigest()


class Cache:
    """A file has a header, and then a key and its JSON on each line. A line that a kill truncated does not count."""

    def __init__(self, folder: Path) -> None:
        existing = next(it for it in (folder, *folder.parents) if it.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"cannot keep a cache in {folder}: {existing} is not a writable folder. Choose another.")
        self.folder = folder
        self._places: dict[bytes, list[tuple[Path, int]]] = {}
        self._read_up_to: dict[Path, int] = {}
        self._own: int | None = None
        self._writing = threading.RLock()

    def get(self, keys: Iterable[str]) -> list[tuple[str, Entry]]:
        """Those that any process has stored by now, oldest first. A key has one for each model that answered it."""
        self._catch_up()
        entries = []
        places = sorted((*place, key) for key in keys for place in self._places.get(key.encode(), ()))
        for path, offset, key in places:
            with suppress(FileNotFoundError, ValueError), path.open("rb") as stream:
                stream.seek(offset)
                entries.append((key, json.loads(stream.readline().removeprefix(key.encode()))))
        return entries

    def open(self) -> None:
        """Before anything is paid for, this shows that it can be kept."""
        with self._writing, explaining_disk_faults(self.folder):
            if self._own is None or not os.fstat(self._own).st_nlink:
                self.folder.mkdir(parents=True, exist_ok=True)
                path = self.folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{SUFFIX}"
                self._own = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                weakref.finalize(self, os.close, self._own)
                self._append(json.dumps({"format_version": FORMAT_VERSION}))

    def put(self, key: str, entry: Entry) -> None:
        with self._writing, explaining_disk_faults(self.folder):
            self.open()
            self._append(f"{key} {json.dumps(entry)}")

    def _append(self, line: str) -> None:
        # A file is given up until the line is whole, so that nothing is ever joined to half a line.
        own = self._own
        self._own = None
        rest = f"{line}\n".encode()
        assert own is not None
        while rest:
            rest = rest[os.write(own, rest) :]
        self._own = own

    def _catch_up(self) -> None:
        for path in sorted(self.folder.glob(f"*{SUFFIX}")):
            if path.stat().st_size <= (place := self._read_up_to.get(path, 0)):
                continue
            with path.open("rb") as stream:
                stream.seek(place)
                for line in takewhile(lambda line: line.endswith(b"\n"), stream):
                    if place:
                        self._places.setdefault(line.partition(b" ")[0], []).append((path, place))
                    else:
                        with suppress(json.JSONDecodeError, UnicodeError):
                            check_version(json.loads(line), FORMAT_VERSION, path)
                    place += len(line)
            self._read_up_to[path] = place


class _Unfinished(Cache):
    """Gives back only what a stopped command had paid for, so a run that is not disturbed behaves as with no cache."""

    def __init__(self, folder: Path, afresh: bool) -> None:
        super().__init__(folder)
        if not afresh:
            super()._catch_up()
        if self._places:
            log.info(f"{len(self._places):,} of the judge's answers were kept when this command last stopped")

    def _catch_up(self) -> None:
        """Done once, at the start."""


_of_commands = weakref.WeakKeyDictionary[output_lock.Command, Cache]()


def kept_by_a_stopped_command() -> Cache | None:
    """What `until_finished` will give back. This changes nothing on disk."""
    command = output_lock.current.get()
    return _Unfinished(command.answers, command.afresh) if command and command.answers else None


def until_finished() -> Cache | None:
    """For a judge with no cache of its own: one at the running command's output, which goes once that is whole."""
    if not (command := output_lock.current.get()) or not command.answers:
        return None
    if command not in _of_commands:
        if command.afresh:
            command.drop_answers()
        _of_commands[command] = _Unfinished(command.answers, command.afresh)
    return _of_commands[command]
