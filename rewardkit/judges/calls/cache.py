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
from pathlib import Path
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.storage import output_lock
from rewardkit.core.storage.files import explaining_disk_faults
from rewardkit.core.storage.store import Store

FORMAT_VERSION = 1
SUFFIX = ".answers"
#: An answer's `text`, the `alternatives` at its verdict, and its `model` if the server named one.
Entry = dict[str, Any]


def key_of(request: Any) -> str:
    return hashlib.blake2b(json.dumps(request, sort_keys=True, default=str).encode(), digest_size=16).hexdigest()


class Cache:
    """A folder of stores, in which each record is a key, a space and the entry as JSON."""

    def __init__(self, folder: Path) -> None:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"cannot keep a cache in {folder}: {existing} is not a writable folder. Choose another.")
        self.folder = folder
        self._stores: dict[Path, Store] = {}
        #: The file and the offset of each entry of a key.
        self._locations: dict[bytes, list[tuple[Path, int]]] = {}
        self._writer: Store | None = None
        self._lock = threading.RLock()

    def get(self, keys: Iterable[str]) -> list[tuple[str, Entry]]:
        """The entries that any process has stored by now, oldest first. A key has one for each model that answered."""
        self._index_new_records()
        entries = []
        locations = sorted((*location, key) for key in keys for location in self._locations.get(key.encode(), ()))
        for path, offset, key in locations:
            with suppress(FileNotFoundError, ValueError):
                entries.append((key, json.loads(self._stores[path].line_at(offset).removeprefix(key.encode()))))
        return entries

    def open(self) -> Store:
        """The file that this cache appends to. Call it before paying for answers, to know that they can be saved."""
        with self._lock, explaining_disk_faults(self.folder):
            if self._writer is None or self._writer.is_torn or not self._writer.path.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                self._writer = Store(self.folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{SUFFIX}", FORMAT_VERSION)
                self._writer.append(json.dumps({"format_version": FORMAT_VERSION}))
            return self._writer

    def put(self, key: str, entry: Entry) -> None:
        with self._lock:
            self.open().append(f"{key} {json.dumps(entry)}")

    def _index_new_records(self) -> None:
        for path in self.folder.glob(f"*{SUFFIX}"):
            for offset, line in self._stores.setdefault(path, Store(path, FORMAT_VERSION)).new_records():
                self._locations.setdefault(line.partition(b" ")[0], []).append((path, offset))


class _Unfinished(Cache):
    """Returns only what a stopped command had paid for, so a run that is not disturbed behaves as with no cache."""

    def __init__(self, folder: Path, afresh: bool) -> None:
        super().__init__(folder)
        if not afresh:
            super()._index_new_records()
        if self._locations:
            log.info(f"{len(self._locations):,} of the judge's answers were kept when this command last stopped")

    def _index_new_records(self) -> None:
        """Done once, at the start."""


_command_caches = weakref.WeakKeyDictionary[output_lock.Command, Cache]()


def kept_by_a_stopped_command() -> Cache | None:
    """The answers that `until_finished` will return. This changes nothing on disk."""
    command = output_lock.current.get()
    return _Unfinished(command.answers, command.afresh) if command and command.answers else None


def until_finished() -> Cache | None:
    """The cache for a judge that has none: it lies at the running command's output, until that is finished."""
    if not (command := output_lock.current.get()) or not command.answers:
        return None
    if command not in _command_caches:
        if command.afresh:
            command.drop_answers()
        _command_caches[command] = _Unfinished(command.answers, command.afresh)
    return _command_caches[command]
