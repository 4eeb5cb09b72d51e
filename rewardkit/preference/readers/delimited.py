"""Records out of a CSV or TSV file, whatever its delimiter."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from operator import itemgetter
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
    sep_line = re.fullmatch(r'"?sep=([,;|\t])"?\1*[\r\n]+', next(file.lines(), ""), re.IGNORECASE)
    table = _Table(file, skipped=int(bool(sep_line)))
    delimiters = sep_line[1] if sep_line else ",\t;|" if ".csv" in path.name.lower() else "\t,;|"
    _, header_line, dialect = max(
        (table.try_delimiter(delimiter, hints) for delimiter in delimiters), key=itemgetter(0)
    )
    quoting = hints.quoting
    if quoting is None and not sep_line and dialect["delimiter"] == "\t":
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
        self.line = 0
        self._raw_lines: list[str] = []
        self._size = 0

    def rows(self, dialect: Dialect, max_size: int | None = None, first_line: int = 0) -> Iterator[QuotedRow]:
        self._begin_row(first_line or self.skipped + 1)
        options: Dialect = {"strict": True, **dialect}
        for cells in csv.reader(self._text(max_size or limits.MAX_ROW_SIZE), **options):
            yield self.line, self._raw_lines, cells
            self._begin_row(self.line + len(self._raw_lines))

    def lines(self, dialect: Dialect, max_size: int | None = None) -> Iterator[tuple[int, list[str]]]:
        return ((line, cells) for line, _, cells in self.rows(dialect, max_size) if not tables.is_blank(cells))

    def try_delimiter(self, delimiter: str, hints: Hints) -> tuple[tuple[int, int], int, Dialect]:
        """((known names, width) of the header that a delimiter gives, the header's line, the dialect)."""
        head: list[Any] = []
        quoting = csv.QUOTE_NONE if hints.quoting == "none" else csv.QUOTE_MINIMAL
        with suppress(InputError):  # with the wrong delimiter, a quote may never close
            lines = self.lines({"delimiter": delimiter, "strict": False, "quoting": quoting}, LARGEST_HEADER)
            head += tables.head_of(lines, tables.HEADER_SEARCH_LINES)
        known_names, header_index = tables.find_header(head, hints)
        line, names = head[header_index] if head else (0, [])
        # A space after a delimiter is padding only if the header has it too. Otherwise it belongs to the text.
        is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        return (known_names, len(names)), line, {"delimiter": delimiter, "skipinitialspace": is_spaced}

    def _begin_row(self, line: int) -> None:
        self.line = line
        self._raw_lines = []
        self._size = 0

    def _text(self, max_size: int) -> Iterator[str]:
        for text in islice(self.file.lines(), self.line - 1, None):
            self._size += len(text)
            if self._size > max_size:
                raise limits.too_large(f"{self.file.path}, the row at line {self.line} (is a quote left open?)")
            self._raw_lines.append(text)
            yield text
