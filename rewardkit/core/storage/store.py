"""The append-only file in which paid work survives a kill: judges' answers, sampled responses and scores."""

import json
import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from rewardkit.core.storage.files import check_version, explaining_disk_faults


class Store:
    """A JSON header with a `format_version`, and then one record on each line. It has one writer.

    A line counts only once it ends in a newline, so readers never see one that a kill or a full disk has torn.
    """

    def __init__(self, path: Path, supported_version: int) -> None:
        self.path = path
        self.supported_version = supported_version
        #: A failed `append` may have left half a line, to which nothing may be joined.
        self.is_torn = False
        self._read_up_to = 0

    def header(self) -> dict[str, Any] | None:
        """None if the first line is torn or is not JSON. A newer format is an error."""
        line = self.line_at(0)
        try:
            header = json.loads(line if line.endswith(b"\n") else b"")
        except ValueError:
            return None
        check_version(header, self.supported_version, self.path)
        return header

    def new_records(self) -> Iterator[tuple[int, bytes]]:
        """The offset and the line of each unread record. One counts as read when the caller asks for the next."""
        offset = self._read_up_to
        if self.path.stat().st_size <= offset:
            return
        if offset == 0:
            self.header()  # checks the version
        with self.path.open("rb") as stream:
            stream.seek(offset)
            for line in takewhile(lambda line: line.endswith(b"\n"), stream):
                if offset > 0:
                    yield offset, line
                offset += len(line)
                self._read_up_to = offset

    def line_at(self, offset: int) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(offset)
            return stream.readline()

    def append(self, line: str) -> None:
        """The line is with the operating system when this returns, so it survives a kill (but not a power cut)."""
        self.is_torn = True
        with explaining_disk_faults(self.path), self.path.open("ab") as stream:
            stream.write(f"{line}\n".encode())
        self.is_torn = False

    def drop_unread(self) -> None:
        """Cut off the file after the last record that was read, so that appending can go on from there."""
        if self._read_up_to < self.path.stat().st_size:
            os.truncate(self.path, self._read_up_to)
