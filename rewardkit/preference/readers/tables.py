"""From the lines of a table to records: finding its header, and what is not data."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.preference import limits
from rewardkit.preference.column_names import KNOWN_NAMES, SYNONYMS, plain_name
from rewardkit.preference.hints import Hints, Mark
from rewardkit.preference.readers import numerals
from rewardkit.preference.readers.cells import Cell
from rewardkit.preference.rows import BadRow, Records

#: A line's number, and its cells or its fault.
Line = tuple[int, Sequence[str] | BadRow]
#: Each column's decimal mark, or None where it is in doubt. In a column that is left out, 1.250 has a point.
ItemMetrics = Mapping[str, Mark | None]
HEADER_WITHIN = 20
LINES_LOOKED_AT = 200
_PROMPTS = {*SYNONYMS["prompt"], *SYNONYMS["messages"]}
_TOTAL = re.compile(r"\s*(grand |sub)?totals?:?\s*", re.IGNORECASE)


def head_of(lines: Iterator[Line], most: int) -> Iterator[Line]:
    size = 0
    for line in islice(lines, most):
        yield line
        size += 0 if isinstance(line[1], BadRow) else sum(map(len, line[1])) + len(line[1])
        if size > limits.LARGEST_ROW // 10:
            return


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(head: Sequence[Line], hints: Hints) -> tuple[int, int]:
    """How many of a header's names are known, and its place: the line with most, or else the first of some width."""
    mapped = {plain_name(name.split(".")[0]) for name in hints.columns.values() if name}
    known = []
    widths = []
    for _, cells in head[:HEADER_WITHIN]:
        filled = set() if isinstance(cells, BadRow) else set(cells[: limits.MOST_COLUMNS]) - {""}
        names = {plain_name(cell) for cell in filled if len(cell) < 100}
        # `tie` or `response_a` alone could be a label in a row of data.
        has_texts = names & (_PROMPTS | mapped) or names >= {"chosen", "rejected"}
        known.append(len(names & (KNOWN_NAMES | mapped)) if has_texts else 0)
        widths.append(len(filled))
    if any(known):
        return max(known), known.index(max(known))
    return 0, next((place for place, width in enumerate(widths) if width > 1), 0)


def records(
    name: str, lines: Iterator[Line], hints: Hints, cure_for_width: str | None = None, delimiter: str = ""
) -> Records:
    """`lines` has no blank ones. Without `cure_for_width`, a line may stop at its last filled cell."""
    if not (head := list(head_of(lines, LINES_LOOKED_AT))):
        return
    above = find_header(head, hints)[1]
    (start, titles) = head[above]
    body = head[above + 1 :]
    if isinstance(titles, BadRow):
        raise InputError(f"{name}, line {start}: {titles}")
    if above:
        log.warning(f"{name}: the column names are on line {start}, so the {above} filled above it are left out")
    if len(titles) > limits.MOST_COLUMNS:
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
        elif fault := _not_data(cells, titles):
            yield place, BadRow(fault)
        else:
            yield place, _record(header, cells, marks, is_certain=hints.decimal is not None)


def _decimal_marks(header: Sequence[str], body: Sequence[Line], hints: Hints, delimiter: str) -> ItemMetrics:
    if hints.decimal:
        return dict.fromkeys(header, hints.decimal)
    rows = [cells for _, cells in body if not isinstance(cells, BadRow)]
    shown = {
        title: numerals.marks_shown(cells[n] for cells in rows if n < len(cells)) for n, title in enumerate(header)
    }
    anywhere = set().union(*shown.values())
    # Spreadsheets separate cells with semicolons where the decimal mark is a comma.
    may_have_commas = "comma" in anywhere or (delimiter == ";" and not anywhere)
    return {title: min(own) if len(own) == 1 else None for title, own in shown.items() if own or may_have_commas}


def _not_data(cells: Sequence[str], titles: Sequence[str]) -> str | None:
    # A later file's byte-order mark stays in its first name, and so do any quotes around that.
    if len(titles) > 1 and cells[1:] == titles[1:] and cells[0].removeprefix("\ufeff").strip('"') == titles[0]:
        return "it repeats the column names, as where files were joined. Delete it."
    if len(cells) > 2 and not cells[1] and _TOTAL.fullmatch(cells[0]):
        return "it is a row of totals. Delete it."
    return None


def _record(header: Sequence[str], cells: Sequence[str], marks: ItemMetrics, is_certain: bool) -> dict[str, Cell]:
    record = dict.fromkeys(filter(None, header), Cell())
    for n, text in enumerate(cells):
        if text:
            title = (header[n] if n < len(header) else "") or f"column_{n + 1}"
            cell = text if isinstance(text, Cell) else Cell(text)
            record[title] = numerals.settled(cell, marks[title], is_certain) if title in marks else cell
    return record
