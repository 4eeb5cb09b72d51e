"""Streaming records out of files. Every data file of every command is opened here."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError, first_line
from rewardkit.preference import limits
from rewardkit.preference.hints import Hints
from rewardkit.preference.readers import delimited, json_rows, parquet, workbooks
from rewardkit.preference.rows import Records

READERS: dict[str, Callable[[Path, Hints], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda path, hints: json_rows.read(path, hints.encoding)),
    **dict.fromkeys((".csv", ".tsv", ".txt"), delimited.read),
    ".xlsx": workbooks.read,
    ".parquet": lambda path, _: parquet.read(path),
}
NO_HINTS = Hints()
_WITH_SHEET = re.compile(r"(.+\.xlsx):([^:/\\]+)", re.IGNORECASE)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_and_sheet(path: Path) -> tuple[Path, str | None]:
    """Splits `book.xlsx:Name` into its file and sheet. Any other path has no sheet."""
    match = None if path.exists() else _WITH_SHEET.fullmatch(str(path))
    return (Path(match[1]), match[2]) if match else (path, None)


def read_file(path: Path, hints: Hints = NO_HINTS) -> Records:
    path, sheet = file_and_sheet(path)
    if suffix_of(path) not in READERS:
        raise InputError(f"{path}: unknown kind of file. Use one of {', '.join(READERS)}, with or without .gz.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
    with _handling_errors(path):
        yield from workbooks.read(path, hints, sheet) if sheet else READERS[suffix_of(path)](path, hints)


def read_object(path: Path, hints: Hints = NO_HINTS) -> dict[str, Any] | None:
    """The content of a .json file that holds a single object, or None for any other file."""
    with _handling_errors(path):
        return json_rows.read_object(path, hints.encoding) if suffix_of(path) == ".json" else None


@contextmanager
def _handling_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Copy it again.") from error
    except MemoryError:
        raise InputError(f"{path} holds a row that does not fit in memory. Shorten it, or remove it.") from None


def numbered(records: Iterable[Any], source: str = "the data") -> Records:
    """Records that are already in memory, each with its row number."""
    for number, record in enumerate(records, 1):
        if limits.is_too_deep(record):
            raise limits.too_deep(f"{source}, row {number}")
        yield f"row {number}", record
