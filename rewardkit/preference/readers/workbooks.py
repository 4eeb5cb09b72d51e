"""The lines of an .xlsx workbook's sheet, with each cell as the text that it shows."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import datetime, time
from functools import cached_property
from pathlib import Path
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, first_line
from rewardkit.preference import limits
from rewardkit.preference.hints import Hints
from rewardkit.preference.readers import opening, tables
from rewardkit.preference.rows import BadRow, Records
from rewardkit.preference.values import numerals
from rewardkit.preference.values.cells import Cell

_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)["']""")
_CELL = re.compile(rb"[<:]c[ />]")
_LAST_ROW = 1 << 20


def read(path: Path, hints: Hints, sheet: str | None = None) -> Records:
    with ExitStack() as opened:
        try:
            book = _Workbook(path, opened)
            name = book.choose_sheet(sheet, hints)
            yield from tables.records(f"{path}:{name}", book.lines(name), hints)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # openpyxl has no error of its own for a damaged part
            raise InputError(
                f"{path} is not a whole .xlsx workbook ({first_line(error)}). Save it again, with no password."
            ) from error


class _Workbook:
    def __init__(self, path: Path, opened: ExitStack) -> None:
        self.path = path
        self.opened = opened
        self.stored = path.stat().st_size
        self.archive = opened.enter_context(zipfile.ZipFile(opened.enter_context(opening.open_bytes(path))))
        # zipfile reads no more of a part than its stated size.
        decompressed = sum(part.file_size for part in self.archive.infolist())
        limits.check_expansion(path, self.stored, decompressed)
        if decompressed > limits.MAX_WORKBOOK_BYTES:
            raise InputError(f"{path} expands to more than {limits.MAX_WORKBOOK_BYTES // 10**6} MB. Save it as CSV.")
        self.formulas = self._load(data_only=False)

    @cached_property
    def results(self) -> Any:
        """The workbook with each formula's saved value. One that was never computed looks like an empty cell here."""
        return self._load(data_only=True)

    def choose_sheet(self, requested: str | None, hints: Hints) -> str:
        sheets = self.formulas.worksheets
        if requested is not None:
            for sheet in sheets:
                if sheet.title.lower() == requested.lower():
                    return str(sheet.title)
            titles = ", ".join(sheet.title for sheet in sheets)
            raise InputError(f"{self.path} has no sheet {requested!r}, only {titles}.")
        visible = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
        if len(visible) == 1:
            return str(visible[0])
        heads = {name: list(tables.head_of(self.lines(name), tables.HEADER_SEARCH_LINES)) for name in visible}
        filled = [name for name in visible if heads[name]] or visible[:1]
        candidates = [name for name in filled if tables.find_header(heads[name], hints)[0]] or filled
        if len(candidates) > 1:
            raise InputError(
                f"{self.path} has the sheets {', '.join(candidates)}. Choose one, as in '{self.path}:{candidates[0]}'."
            )
        log.info(f"{self.path}: reading the sheet {candidates[0]}")
        return str(candidates[0])

    def lines(self, name: str) -> Iterator[tables.Line]:
        merges = self._merges(name)
        spanning = dict[int, tuple[int, Any]]()
        results = None
        computed = (0, ())
        total = 0
        for number, row in _rows(self.formulas[name]):
            if any(cell.data_type == "f" for cell in row):
                results = results or _rows(self.results[name])
                while computed[0] < number:
                    computed = next(results)
            # A cell that is merged downwards, such as a prompt beside its responses, stands in each of its rows.
            spanning = {column: span for column, span in spanning.items() if span[0] >= number}
            try:
                texts = [_text(cell, computed[1][n] if cell.data_type == "f" else cell) for n, cell in enumerate(row)]
            except BadRow as error:
                yield number, error
                continue
            spanning |= {
                column: (last, texts[column]) for column, last in merges.get(number, ()) if column < len(texts)
            }
            if tables.is_blank(texts):
                continue
            for column, (_, text) in spanning.items():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
            if (size := sum(map(len, texts)) + len(texts)) > limits.MAX_ROW_SIZE:
                raise limits.too_large(f"{self.path}:{name}, line {number}")
            limits.check_expansion(self.path, self.stored, total := total + size, limits.MAX_EXPANSION_WITH_REPEATS)
            yield number, texts

    def _load(self, data_only: bool) -> Any:
        import openpyxl

        stream = self.opened.enter_context(opening.open_bytes(self.path))
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=data_only, keep_links=False)
        return self.opened.enter_context(closing(book))

    def _merges(self, name: str) -> dict[int, list[tuple[int, int]]]:
        """For each row, (column, last row) of the merged cells that begin there. openpyxl does not stream these."""
        from openpyxl.utils import column_index_from_string

        merges: dict[int, list[tuple[int, int]]] = {}
        with self.archive.open(self.formulas[name]._worksheet_path) as part:
            text = b""
            cells = 0
            while block := part.read(opening.CHUNK):
                # Width is checked here, as openpyxl builds a complete row in memory before it yields it.
                cells = 0 if b"row>" in block else cells + len(_CELL.findall(block))
                if cells > limits.MAX_COLUMNS:
                    raise limits.too_wide(f"{self.path}:{name}")
                for column, first, last in _MERGED.findall(text := text[-64:] + block):
                    merges.setdefault(int(first), []).append((column_index_from_string(column.decode()) - 1, int(last)))
        return merges


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some writers state too few rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _LAST_ROW:
            raise ValueError(f"a sheet has at most {_LAST_ROW:,} rows")
        if row:
            yield number, row


def _text(cell: Any, result: Any) -> str:
    """The text that `cell` shows. `result` is the same cell with its formula's saved value."""
    value = result.value
    if result.data_type == "e" or (cell.data_type == "f" and value is None and result.data_type != "str"):
        content = f"the error {value}" if value else "a formula that was never computed"
        raise BadRow(
            f"cell {cell.coordinate} holds {content}. If it is text, format the cell as text and enter it again."
        )
    if value is None or isinstance(value, str):
        return _CONTROL.sub(lambda code: chr(int(code[1], 16)), value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("%"):
        return f"{100 * value:.15g}%"
    text = repr(value).removesuffix(".0")
    is_padded = isinstance(value, int) and not cell.number_format.strip("0")
    return text.zfill(len(cell.number_format)) if is_padded else numerals.with_mark(Cell(text), "point")
