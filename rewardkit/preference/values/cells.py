"""Recovering the text, lists and objects that a table's or a DataFrame's cells stand for."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

from rewardkit.preference.limits import MAX_BRACKETS, brackets, is_too_deep

# NumPy prints no comma between items, and Python would read ['a' 'b'] as ['ab'].
_PRINTED = re.compile(
    r"""(?P<item>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\})(?P<gap>\s+(?=['"{]))?|array(?=\()|,\s*dtype=object"""
)


class Cell(str):
    """Text from a table, where a list or messages can only be written as JSON."""


class WrittenNumber(float):
    """A JSON number with its original text, where Python would print another. As a response, 3.10 is not 3.1."""

    text: str

    def __new__(cls, text: str) -> "WrittenNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return WrittenNumber, (self.text,)


def text_of(value: Any) -> str | None:
    """A string, number, boolean or date as text. None for NaN and anything else."""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    return str(value) if isinstance(value, str | int | float | Decimal | date) and value == value else None


def plain(value: Any) -> Any:
    """`value` with arrays and tuples turned into lists, at every depth."""
    if getattr(getattr(value, "dtype", None), "kind", None) == "f":
        # By way of text, or a float32's 0.1 would become 0.10000000149.
        return [plain(item) for item in value] if value.ndim else float(str(value))
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def decoded(value: Any, as_python: bool = True) -> Any:
    """The list or object that text holds, as JSON or as pandas writes it. Other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and brackets(value) <= MAX_BRACKETS:
        with suppress(ValueError, RecursionError):
            return value if is_too_deep(parsed := json.loads(value)) else parsed
        if not as_python:
            return value
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            python = _PRINTED.sub(lambda match: (match["item"] or "") + ("," if match["gap"] else ""), value.strip())
            return value if is_too_deep(parsed := ast.literal_eval(python)) else plain(parsed)
    return plain(value)
