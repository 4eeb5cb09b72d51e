"""From the lines of a table to records: finding its header, and what is not data."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.preference import limits
from rewardkit.preference.hints import Hints, Mark
from rewardkit.preference.rows import BadRow, Records
from rewardkit.preference.values import numerals
from rewardkit.preference.values.cells import Cell
from rewardkit.preference.values.column_names import KNOWN_NAMES, SYNONYMS, plain_name

#: A line's number, and its cells or its error.
Line = tuple[int, Sequence[str] | BadRow]
#: Each column's decimal mark, or None where it is ambiguous. In a column with no entry, 1.250 has a decimal point.
DecimalMarks = Mapping[str, Mark | None]
HEADER_SEARCH_LINES = 20
DECIMAL_SEARCH_LINES = 200
_PROMPTS = {*SYNONYMS["prompt"], *SYNONYMS["messages"]}
_TOTAL = re.compile(r"\s*(grand |sub)?totals?:?\s*", re.IGNORECASE)


def head_of(lines: Iterator[Line], max_lines: int) -> Iterator[Line]:
    """The first `max_lines` lines, or fewer if they are large."""
    size = 0
    for line in islice(lines, max_lines):
        yield line
        size += 0 if isinstance(line[1], BadRow) else sum(map(len, line[1])) + len(line[1])
        if size > limits.MAX_ROW_SIZE // 10:
            return


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(head: Sequence[Line], hints: Hints) -> tuple[int, int]:
    """(number of known names, index) of the header: the line with the most, or else the first with several cells."""
    mapped = {plain_name(name.split(".")[0]) for name in hints.columns.values() if name}
    known_counts = []
    widths = []
    for _, cells in head[:HEADER_SEARCH_LINES]:
        filled = set() if isinstance(cells, BadRow) else set(cells[: limits.MAX_COLUMNS]) - {""}
        names = {plain_name(cell) for cell in filled if len(cell) < 100}
        # `tie` or `response_a` alone could be a label in a row of data.
        has_texts = names & (_PROMPTS | mapped) or names >= {"chosen", "rejected"}
        known_counts.append(len(names & (KNOWN_NAMES | mapped)) if has_texts else 0)
        widths.append(len(filled))
    if any(known_counts):
        return max(known_counts), known_counts.index(max(known_counts))
    return 0, next((index for index, width in enumerate(widths) if width > 1), 0)


def records(
    name: str, lines: Iterator[Line], hints: Hints, cure_for_width: str | None = None, delimiter: str = ""
) -> Records:
    """The records under a table's header. `lines` has no blank ones.

    With `cure_for_width`, a line with too few or too many cells is a BadRow that gives that advice.
    """
    if not (head := list(head_of(lines, DECIMAL_SEARCH_LINES))):
        return
    header_index = find_header(head, hints)[1]
    header_line, titles = head[header_index]
    body = head[header_index + 1 :]
    if isinstance(titles, BadRow):
        raise InputError(f"{name}, line {header_line}: {titles}")
    if header_index:
        log.warning(
            f"{name}: the column names are on line {header_line}, so the {header_index} filled above it are left out"
        )
    if len(titles) > limits.MAX_COLUMNS:
        raise limits.too_wide(name)
    header = [title.strip() for title in titles]
    for title, count in Counter(filter(None, header)).most_common(1):
        if count > 1:
            raise InputError(f"{name}: two columns are called {title!r}. Rename one.")
    marks = _decimal_marks(header, body, hints, delimiter)
    for number, (line, cells) in enumerate(chain(body, lines), 1):
        place = f"row {number} (line {line})"
        if isinstance(cells, BadRow):
            yield place, cells
        elif cure_for_width and (len(cells) < len(header) or not is_blank(cells[len(header) :])):
            cure = cure_for_width if len(cells) > 1 else "Delete it, unless it is the rest of a text that needs quotes."
            yield place, BadRow(f"{len(cells)} cells under {len(header)} column names. {cure}")
        elif problem := _not_data(cells, titles):
            yield place, BadRow(problem)
        else:
            yield place, _record(header, cells, marks, is_certain=hints.decimal is not None)


def _decimal_marks(header: Sequence[str], body: Sequence[Line], hints: Hints, delimiter: str) -> DecimalMarks:
    if hints.decimal:
        return dict.fromkeys(header, hints.decimal)
    rows = [cells for _, cells in body if not isinstance(cells, BadRow)]
    column_marks = {
        title: numerals.evident_marks(cells[n] for cells in rows if n < len(cells)) for n, title in enumerate(header)
    }
    table_marks = set().union(*column_marks.values())
    # Spreadsheets separate cells with semicolons where the decimal mark is a comma.
    may_have_commas = "comma" in table_marks or (delimiter == ";" and not table_marks)
    return {
        title: min(marks) if len(marks) == 1 else None
        for title, marks in column_marks.items()
        if marks or may_have_commas
    }


def _not_data(cells: Sequence[str], titles: Sequence[str]) -> str | None:
    # In concatenated files, a later header's first name keeps its byte-order mark, and any quotes after that.
    if len(titles) > 1 and cells[1:] == titles[1:] and cells[0].removeprefix("\ufeff").strip('"') == titles[0]:
        return "it repeats the column names, as where files were joined. Delete it."
    if len(cells) > 2 and not cells[1] and _TOTAL.fullmatch(cells[0]):
        return "it is a row of totals. Delete it."
    return None


def _record(header: Sequence[str], cells: Sequence[str], marks: DecimalMarks, is_certain: bool) -> dict[str, Cell]:
    record = dict.fromkeys(filter(None, header), Cell())
    for n, text in enumerate(cells):
        if text:
            title = (header[n] if n < len(header) else "") or f"column_{n + 1}"
            cell = text if isinstance(text, Cell) else Cell(text)
            record[title] = numerals.with_mark(cell, marks[title], is_certain) if title in marks else cell
    return record
