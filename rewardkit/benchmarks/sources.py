"""Finding a benchmark's records: on the hub, or in a file or folder as its publisher ships it."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardkit.benchmarks.records import Record
from rewardkit.core.errors import InputError
from rewardkit.preference.hints import Hints
from rewardkit.preference.readers import sources
from rewardkit.preference.rows import BadRow, Records


def records(
    data: Any, patterns: Sequence[str], read: Callable[[Path, Hints], Records], hints: Hints
) -> Iterator[Record]:
    """The records of `data`. An unreadable row becomes a record that raises `BadRow` when it is used."""
    for part in sources.parts_of(data):
        files = _files(os.path.expanduser(part), patterns) if isinstance(part, str | os.PathLike) else []
        opened = [(str(file), read(file, hints)) for file in files]
        for source, rows in opened or sources.sources(part, for_testing=True, hints=hints):
            place = None
            for place, fields in rows:
                yield Record(
                    fields if isinstance(fields, Mapping) else _Unreadable(fields), source, place, decimal=hints.decimal
                )
            if place is None:
                raise InputError(f"{source} has no usable rows. It is empty.")


def _files(name: str, patterns: Sequence[str]) -> list[Path]:
    """The data files that a path or pattern names. Empty for a hub id, a named sheet or a saved data set."""
    path = Path(name)
    if not path.exists():
        matches = sorted(glob.glob(name, recursive=True)) if glob.has_magic(name) else []
        return [file for match in matches for file in _files(match, patterns)]
    if not path.is_dir() or sources.is_saved_dataset(path) or not name.strip():
        return [path] if path.is_file() else []
    data_files = sources.data_files(path)
    for pattern in patterns:
        if files := [file for file in data_files if re.search(pattern, file.resolve().as_posix().removesuffix(".gz"))]:
            return files
    return data_files


class _Unreadable(dict[str, Any]):
    def __init__(self, content: Any) -> None:
        self._error = (
            content if isinstance(content, BadRow) else BadRow(f"a row has named fields, unlike {content!r:.40}.")
        )

    def __contains__(self, name: object) -> bool:
        raise self._error
