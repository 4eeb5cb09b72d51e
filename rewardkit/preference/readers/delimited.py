"""The lines of a CSV or TSV file, whatever separates its cells."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.preference import limits
from rewardkit.preference.hints import Hints
from rewardkit.preference.readers import opening, tables
from rewardkit.preference.readers.quoting import QuotedRow, quoting_of
from rewardkit.preference.rows import Records

Dialect = dict[str, Any]
LARGEST_HEADER = 200_000


def read(path: Path, hints: Hints) -> Records:
    csv.field_size_limit(2**31 - 1)  # a row has a limit of its own
    file = opening.TextFile(path, hints.encoding)
    # Files made for Excel may name their separator on a line of its own.
    named = re.fullmatch(r'"?sep=([,;|\t])"?\1*[\r\n]+', next(file.lines(), ""), re.IGNORECASE)
    table = _Table(file, skipped=int(bool(named)))
    delimiters = named[1] if named else ",\t;|" if ".csv" in path.name.lower() else "\t,;|"
    _, header_line, dialect = max((table.try_out(it, hints) for it in delimiters), key=lambda found: found[0])
    quoting = hints.quoting
    if quoting is None and not named and dialect["delimiter"] == "\t":
        rows = table.rows({"delimiter": "\t"}, first_line=header_line)
        quoting = quoting_of(str(path), rows)
    dialect["quoting"] = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
    cure = f"Put quotes around text that holds {dialect['delimiter']!r} or a line break"
    cure += ", and say --quoting csv." if quoting == "none" else "."
    try:
        yield from tables.records(str(path), table.lines(dialect), hints, cure, dialect["delimiter"])
    except csv.Error as error:
        raise InputError(
            f'{path}, line {table.line}: {error}. Write a quote inside a cell as "", or say --quoting none.'
        ) from error


class _Table:
    def __init__(self, file: opening.TextFile, skipped: int) -> None:
        self.file = file
        self.skipped = skipped
        #: Where the row that is being read begins, its lines so far, and their size.
        self.line = self._size = 0
        self._written: list[str] = []

    def rows(self, dialect: Dialect, largest: int | None = None, first_line: int = 0) -> Iterator[QuotedRow]:
        self._begin_row(first_line or self.skipped + 1)
        options: Dialect = {"strict": True, **dialect}
        for cells in csv.reader(self._text(largest or limits.LARGEST_ROW), **options):
            yield self.line, self._written, cells
            self._begin_row(self.line + len(self._written))

    def lines(self, dialect: Dialect, largest: int | None = None) -> Iterator[tuple[int, list[str]]]:
        return ((line, cells) for line, _, cells in self.rows(dialect, largest) if not tables.is_blank(cells))

    def try_out(self, delimiter: str, hints: Hints) -> tuple[tuple[int, int], int, Dialect]:
        """How well a delimiter finds the header (by its known names, and then by its width), and on which line."""
        head: list[Any] = []
        quoting = csv.QUOTE_NONE if hints.quoting == "none" else csv.QUOTE_MINIMAL
        with suppress(InputError):  # with the wrong delimiter, a quote may never close
            lines = self.lines({"delimiter": delimiter, "strict": False, "quoting": quoting}, LARGEST_HEADER)
            head += tables.head_of(lines, tables.HEADER_WITHIN)
        known, place = tables.find_header(head, hints)
        line, names = head[place] if head else (0, [])
        # Elsewhere, a space that begins a response is a part of it.
        is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        return (known, len(names)), line, {"delimiter": delimiter, "skipinitialspace": is_spaced}

    def _begin_row(self, line: int) -> None:
        self.line = line
        self._written = []
        self._size = 0

    def _text(self, largest: int) -> Iterator[str]:
        for text in islice(self.file.lines(), self.line - 1, None):
            self._size += len(text)
            if self._size > largest:
                raise limits.too_large(f"{self.file.path}, the row at line {self.line} (is a quote left open?)")
            self._written.append(text)
            yield text
