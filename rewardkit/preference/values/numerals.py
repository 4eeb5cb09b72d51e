"""Numbers as people write them: 0,75 and 1.234,5 and 1,234.5 and 80%."""

import re
from collections.abc import Iterable

from rewardkit.core.errors import InputError
from rewardkit.preference.hints import Mark
from rewardkit.preference.values.cells import Cell

_MARKS: tuple[Mark, Mark] = ("point", "comma")
_FORMS: dict[Mark, re.Pattern[str]] = {
    mark: re.compile(rf"[-+]?(\d+|[1-9]\d{{0,2}}([{grouping}'\s]\d{{3}})+)([{decimal}]\d+)?([eE][-+]?\d+)?")
    for mark, decimal, grouping in zip(_MARKS, ".,", ",.", strict=True)
}
_AMBIGUOUS = re.compile(r"\s*[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}([eE][-+]?\d+)?\s*%?\s*")
_CURE = "Say which with --decimal comma or --decimal point."


class Numeral(Cell):
    """Text such as 1,234 in a column whose decimal mark is known. It may yet be a response, so it stays text."""

    mark: Mark
    #: False where the mark was inferred from the other numbers in its column.
    is_certain: bool


class AmbiguousNumeral(Cell):
    """Text such as 1.234 in a table that may have decimal commas, in a column that does not show its mark."""


def with_mark(cell: Cell, mark: Mark | None, is_certain: bool = True) -> Cell:
    """An ambiguous number such as 1,234, tagged with its column's decimal mark. Any other cell is unchanged."""
    if isinstance(cell, Numeral) or not _AMBIGUOUS.fullmatch(cell):
        return cell
    if mark is None:
        return AmbiguousNumeral(cell)
    numeral = Numeral(cell)
    numeral.mark = mark
    numeral.is_certain = is_certain
    return numeral


def _bare(text: str) -> str:
    return text.strip().removesuffix("%").rstrip().replace("\u2212", "-")


def _marks(text: str) -> list[Mark]:
    return [mark for mark, form in _FORMS.items() if form.fullmatch(text)]


def evident_marks(texts: Iterable[str]) -> set[Mark]:
    """The decimal marks of the numbers that can be read only one way."""
    return {marks[0] for text in texts if len(marks := _marks(_bare(text))) == 1}


def parsed(text: str) -> float:
    """The number that `text` spells. Raises ValueError if it is not one, and InputError if it is ambiguous."""
    if "," not in text and not isinstance(text, Numeral | AmbiguousNumeral):
        try:
            return float(text)
        except ValueError:
            pass
    bare = _bare(text)
    marks = [text.mark] if isinstance(text, Numeral) else _marks(bare)
    if len(marks) > 1 and ("," in bare or isinstance(text, AmbiguousNumeral)):
        raise InputError(f"{_two_readings(bare)}. {_CURE if isinstance(text, Cell) else 'Write one of those.'}")
    if marks:
        bare = re.sub(r"[,'\s]", "", bare) if marks[0] == "point" else re.sub(r"[.'\s]", "", bare).replace(",", ".")
    return float(bare) / (100 if text.rstrip().endswith("%") else 1)


def _two_readings(bare: str) -> str:
    return f"{bare} could be {bare.replace(',', '.')} or {re.sub('[.,]', '', bare)}"


class NumberReader:
    """Parses the numbers of one source. One such as 1.250 is refused if another number implies the other mark."""

    def __init__(self, mark: Mark | None = None) -> None:
        self.mark = mark
        #: For each mark, the first number that was assumed to have it, and the first that clearly has it.
        self._assumed: dict[Mark, str] = {}
        self._evident: dict[Mark, str] = {}

    def __call__(self, text: str) -> float:
        cell = text if isinstance(text, Cell) else Cell(text)
        if self.mark:
            return parsed(with_mark(cell, self.mark))
        value = parsed(cell)
        if not _AMBIGUOUS.fullmatch(text):
            for mark in evident_marks([text]):
                self._evident.setdefault(mark, text.strip())
        elif not isinstance(text, Numeral):
            self._assumed.setdefault("point", _bare(text))
        elif not text.is_certain:
            self._assumed.setdefault(text.mark, _bare(text))
        for mark, other in (_MARKS, _MARKS[::-1]):
            if mark in self._assumed and other in self._evident:
                raise InputError(f"beside {self._evident[other]}, {_two_readings(self._assumed[mark])}. {_CURE}")
        return value
