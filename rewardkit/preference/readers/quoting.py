"""Whether the quotes in a tab-separated file enclose its cells, as Excel and pandas write them, or are plain text.

The file does not say, so it is compared with what a CSV writer can produce, and refused if both or neither fit.
"""

import csv
from collections.abc import Iterable, Iterator

from rewardkit.core.errors import InputError
from rewardkit.preference.hints import Quoting

#: A quoted row: its first line's number, its lines as they stand in the file, and its cells.
QuotedRow = tuple[int, list[str], list[str]]


def quoting_of(name: str, rows: Iterable[QuotedRow]) -> Quoting:
    """The quoting of the file `name`, inferred from its `rows`, which begin with the header."""
    evidence = _Evidence()
    try:
        for row in rows:
            evidence.add(*row)
    except (csv.Error, InputError):  # a quote never closes, or text follows it
        evidence.first_line.setdefault("plain", evidence.next_line)
    lines = evidence.first_line
    if "comma" in lines:
        # Excel alone quotes a cell for its comma. It quotes all such cells, and ends its lines with CR.
        sign = "plain" if evidence.has_unquoted_comma else "written" if evidence.has_cr else "either"
        lines.setdefault(sign, lines["comma"])
    cure = (
        "Say --quoting csv if quotes enclose cells, as Excel and pandas write them, or --quoting none if they are text."
    )
    if "plain" in lines and "written" in lines:
        raise InputError(
            f"{name} has a quoted cell on line {lines['written']}, but stray quotes on line {lines['plain']}. {cure}"
        )
    if "either" in lines and not lines.keys() & {"plain", "written"}:
        raise InputError(f"{name}, line {lines['either']}: its quotes can be read in two ways. {cure}")
    return "csv" if "written" in lines else "none"


class _Evidence:
    def __init__(self) -> None:
        #: Where each sign is first seen: `plain` text, `written` by a CSV writer, `either`, or a quoted `comma`.
        self.first_line: dict[str, int] = {}
        self.width = 0
        self.next_line = 1
        self.quotes_every_text = False
        self.has_unquoted_comma = False
        self.has_cr = False

    def add(self, number: int, lines: list[str], cells: list[str]) -> None:
        text = "".join(lines)
        self.next_line = number + len(lines)
        if not self.width:
            self.width = len(cells)
            self.has_cr = text.endswith(("\r", "\r\n"))
            self.quotes_every_text = all(is_quoted for cell, is_quoted in _as_written(text, cells) if cell)
        if '"' not in text:
            self.has_unquoted_comma |= "," in text
            return
        is_merged = len(lines) > 1 or len(cells) != self.width
        if is_merged and not self.quotes_every_text and all(lines[n].count("\t") + 1 == self.width for n in (0, -1)):
            # Two stray quotes would look like this: whole rows, with all that lies between the quotes in one cell.
            self.first_line.setdefault("either" if len(cells) == self.width else "plain", number)
            return
        for cell, is_quoted in _as_written(text, cells):
            self.has_unquoted_comma |= not is_quoted and "," in cell
            if is_quoted or '"' in cell:
                self.first_line.setdefault(self._sign(cell) if is_quoted else "plain", number)

    def _sign(self, quoted_cell: str) -> str:
        if self.quotes_every_text or any(character in quoted_cell for character in '"\t\r\n'):
            return "written"
        if "," in quoted_cell:
            return "comma"
        # Some writers quote an empty cell, or one with a semicolon or with blanks around it. None quotes a plain word.
        return "plain" if quoted_cell and quoted_cell == quoted_cell.strip() and ";" not in quoted_cell else "either"


def _as_written(text: str, cells: list[str]) -> Iterator[tuple[str, bool]]:
    """Each cell, and whether it stands in quotes in the row's text."""
    start = 0
    for cell in cells:
        is_quoted = text.startswith('"', start)
        yield cell, is_quoted
        start += len(cell) + (cell.count('"') + 2 if is_quoted else 0) + 1
