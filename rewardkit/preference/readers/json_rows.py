"""Records out of JSON: one on each line, or in an array. People give either one either suffix."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.preference import limits
from rewardkit.preference.readers import opening
from rewardkit.preference.readers.cells import WrittenNumber
from rewardkit.preference.rows import BadRow, Records

_BETWEEN_ROWS = re.compile(r"[\s,]*")
_SPREAD_OBJECT = re.compile(r"\{[ \t]*[\r\n]")


def _number(text: str) -> float:
    return value if repr(value := float(text)) == text else WrittenNumber(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise BadRow(f"`{name}` stands twice. Keep one.")
    return found


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def read(path: Path, encoding: str | None) -> Records:
    file = opening.TextFile(path, encoding)
    chunks = file.chunks()
    start = next(chunks, "").lstrip()
    if start.startswith("[") or _SPREAD_OBJECT.match(start):
        yield from _stream_of_values(start, chunks, path)
    else:
        yield from _lines(file)


def read_object(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """The content of a file that is one object, and not rows. It is held whole, so a row's limit does not apply."""
    chunks = opening.TextFile(path, encoding).chunks()
    with suppress(ValueError, RecursionError):
        if (start := next(chunks, "")).lstrip().startswith("{"):
            content = json.loads(start + "".join(chunks))
            return None if limits.is_too_deep(content) else content
    return None


def _checked_brackets(text: str, path: Path, number: int) -> int:
    """How many open in a row's text, or in as much of it as has been read. Refuses a row that is too large."""
    if len(text) > limits.LARGEST_ROW:
        raise limits.too_large(f"{path}, row {number}")
    if (brackets := limits.brackets(text)) > limits.MOST_BRACKETS:
        raise InputError(f"{path}, row {number} has more than {limits.MOST_BRACKETS:,} lists and objects. Shorten it.")
    return brackets


def _lines(file: opening.TextFile) -> Records:
    path = file.path
    for number, line in enumerate(file.lines(), 1):
        may_be_deep = _checked_brackets(line, path, number) > limits.DEEPEST
        if line.isspace():
            continue
        try:
            record = _DECODER.decode(line.removeprefix("\ufeff"))  # as where files were joined
        except RecursionError:
            raise limits.too_deep(f"{path}, row {number}") from None
        except json.JSONDecodeError as error:
            record = BadRow(
                f"not valid JSON ({error.msg} at column {error.pos + 1}). Put one whole object on each line."
            )
        except ValueError as error:
            record = BadRow(str(error))
        if may_be_deep and limits.is_too_deep(record):
            raise limits.too_deep(f"{path}, row {number}")
        yield f"row {number}", record


def _stream_of_values(text: str, chunks: Iterator[str], path: Path) -> Records:
    """An array's items, or objects that each take several lines. After a fault, the next row cannot be found."""
    is_array = text.startswith("[")
    at = int(is_array)
    number = 1
    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        if is_array and text.startswith("]", at):
            if text[at + 1 :].strip() or any(map(str.strip, chunks)):
                raise InputError(f"{path} goes on after its array ends. Keep all rows in one array.")
            return
        where = f"{path}, row {number}"
        try:
            record, end = _DECODER.raw_decode(text, at)
        except RecursionError:
            raise limits.too_deep(where) from None
        except json.JSONDecodeError as error:
            is_only_cut_off = error.msg.startswith("Unterminated") or len(text) - error.pos < len("-Infinity") + 1
            if is_only_cut_off:
                _checked_brackets(text[at:], path, number)
            more = "".join(islice(chunks, 1 + (len(text) - at) // opening.CHUNK)) if is_only_cut_off else ""
            if not more and not is_array and at == len(text):
                return
            if not more:
                raise InputError(f"{where}: not valid JSON ({error.msg}). Mend that row.") from error
            text = text[at:] + more
            at = 0
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        else:
            if _checked_brackets(text[at:end], path, number) > limits.DEEPEST and limits.is_too_deep(record):
                raise limits.too_deep(where)
            yield f"row {number}", record
            at = end
            number = number + 1
