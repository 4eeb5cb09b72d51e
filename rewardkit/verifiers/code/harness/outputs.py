"""Whether a program's output is the expected one. Only numbers with a fractional part may differ."""

import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_ABSOLUTE = Decimal("1e-6")
_RELATIVE = Decimal("1e-9")
_LONGEST_NUMBER = 1000


def same_text(output: str, expected: str, tolerance: float | None, ignores_spacing: bool) -> bool:
    def words(text: str) -> list[list[str]]:
        if ignores_spacing:
            return [line.split() for line in text.strip().split("\n")]
        return [re.split(r"(\s+)", line.rstrip()) for line in text.rstrip().split("\n")]

    def same_word(word: str, wanted: str) -> bool:
        if word == wanted:
            return True
        if not all(len(text) < _LONGEST_NUMBER and _NUMBER.fullmatch(text) for text in (word, wanted)):
            return False
        is_integer = bool(_INTEGER.fullmatch(wanted))
        if is_integer and (_INTEGER.fullmatch(word) or re.match("0[0-9]", wanted)):  # 007 is not 7
            return False
        return _is_close(Decimal(word), Decimal(wanted), is_integer, tolerance)

    if output == expected:
        return True
    lines = words(output)
    wanted_lines = words(expected)
    return len(lines) == len(wanted_lines) and all(
        line == wanted or (len(line) == len(wanted) and all(map(same_word, line, wanted)))
        for line, wanted in zip(lines, wanted_lines, strict=True)
    )


def same_json(result: Any, expected: Any, tolerance: float | None) -> bool:
    if result == expected:
        return True
    if type(result) is type(expected) is list:
        return len(result) == len(expected) and all(map(same_json, result, expected, [tolerance] * len(result)))
    if type(result) is type(expected) is dict:
        return result.keys() == expected.keys() and all(
            same_json(result[key], expected[key], tolerance) for key in result
        )
    if {type(result), type(expected)} in ({float}, {int, float}):
        return _is_close(Decimal(result), Decimal(expected), type(expected) is int, tolerance)
    return False


def _is_close(number: Decimal, expected: Decimal, is_integer: bool, tolerance: float | None) -> bool:
    """`tolerance` is the absolute or relative error that the task allows, if it says."""
    if not number.is_finite() or not expected.is_finite():
        return False
    error = abs(number - expected)
    if tolerance is not None:
        return error <= Decimal(str(tolerance)) * max(Decimal(1), abs(expected))
    if is_integer:
        return error <= _ABSOLUTE
    # However small the expected value is, 0 does not pass for it.
    return error <= max(_ABSOLUTE, _RELATIVE * abs(expected)) and (not expected or error <= abs(expected) / 100)
