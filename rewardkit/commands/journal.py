"""The finished part of a long job, kept beside its output so that the same command can go on."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.storage import output_lock
from rewardkit.core.storage.files import check_version, explaining_disk_faults, to_json, write_text
from rewardkit.engine.artifacts.run_folder import changes_between, model_fingerprints
from rewardkit.engine.templates.settings import TEMPLATE_SETTINGS

FORMAT_VERSION = 1


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


def settings_in(output: Path) -> dict[str, Any] | None:
    """Those with which the unfinished work on `output` was begun, if there is any."""
    if not journal_of(output).exists():
        return None
    with journal_of(output).open("rb") as lines:
        return next((header.get("settings") for header, _ in _whole(lines)), None)


class JournalMismatch(InputError):
    """A journal was begun with other settings, data or models."""


class Journal:
    """A header, and then a line for each batch of entries. It ends at the first line that is not whole."""

    def __init__(
        self,
        output: Path,
        settings: dict[str, Any],
        data: str,
        afresh: bool,
        writes: bool,
        version: int = FORMAT_VERSION,
    ) -> None:
        self.path = journal_of(output)
        self.writes = writes and not output_lock.is_dry_run()
        header = {"format_version": version, "settings": settings, "data": data}
        self._header = json.loads(to_json(header | {"models": model_fingerprints(settings)}))
        #: The header that the file has.
        self.stored_header = self._header
        self._is_begun = self.path.exists() and not afresh
        if self._is_begun:
            self._check()

    def entries(self) -> Iterator[Any]:
        if self._is_begun:
            with self.path.open("rb") as lines:
                for batch, _ in islice(_whole(lines), 1, None):
                    yield from batch

    def add(self, entries: list[Any]) -> None:
        if not self.writes:
            return
        if not self._is_begun:
            write_text(self.path, to_json(self._header) + "\n")
            self._is_begun = True
        with explaining_disk_faults(self.path), self.path.open("ab") as stream:
            stream.write(json.dumps(entries).encode() + b"\n")

    def outlive_output(self) -> None:
        """Stay for the same command to find, though its output has been written."""
        # Work that is newer than the output lets the command run again, and a file's own time may be a tick behind.
        now = time.time_ns()
        os.utime(self.path, ns=(now, now))
        if command := output_lock.current.get():
            command.answers = None  # keeps the answers of judges too

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _check(self) -> None:
        cure = "Choose another output, or start again with --overwrite."
        with self.path.open("rb") as lines:
            stored_header, whole = next(rest := _whole(lines), (None, 0))
            whole += sum(size for _, size in rest)
        if stored_header is None:
            raise InputError(f"{self.path} is damaged. {cure}")
        check_version(stored_header, self._header["format_version"], self.path)
        self.stored_header = stored_header
        changes = changes_between(
            dict.fromkeys(TEMPLATE_SETTINGS) | stored_header["settings"], self._header["settings"]
        )
        if stored_header["data"] != self._header["data"]:
            changes.append("the data changed")
        if not self._header["models"].items() <= stored_header["models"].items():
            changes.append("the models changed")
        if changes:
            raise JournalMismatch(f"{self.path} holds unfinished work, but {', '.join(changes)}. {cure}")
        if self.writes and whole < self.path.stat().st_size:
            os.truncate(self.path, whole)


def _whole(lines: Iterable[bytes]) -> Iterator[tuple[Any, int]]:
    """Each line's value and size."""
    with suppress(ValueError):
        for line in takewhile(lambda line: line.endswith(b"\n"), lines):
            yield json.loads(line), len(line)
