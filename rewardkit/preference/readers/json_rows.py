"""Records out of JSON Lines or a JSON array. The content decides which, as people give either one either suffix.

Arrays are streamed with `raw_decode`, so that both forms give the same values. ijson refuses NaN and Infinity, which
`json.dump` writes, and loses a number's text (`1e3`), which may be a response.
"""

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
from rewardkit.preference.rows import BadRow, Records
from rewardkit.preference.values.cells import WrittenNumber

_BETWEEN_ROWS = re.compile(r"[\s,]*")
_MULTILINE_OBJECT = re.compile(r"\{[ \t]*[\r\n]")


def _number(text: str) -> float:
    return value if repr(value := float(text)) == text else WrittenNumber(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise BadRow(f"`{name}` stands twice. Keep one.")
    return record


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def read(path: Path, encoding: str | None) -> Records:
    file = opening.TextFile(path, encoding)
    chunks = file.chunks()
    start = next(chunks, "").lstrip()
    if start.startswith("[") or _MULTILINE_OBJECT.match(start):
        yield from _stream_of_values(start, chunks, path)
    else:
        yield from _lines(file)


def read_object(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """The content of a file that holds a single object, or None. It is loaded at once, with no limit on its size."""
    chunks = opening.TextFile(path, encoding).chunks()
    with suppress(ValueError, RecursionError):
        if (start := next(chunks, "")).lstrip().startswith("{"):
            content = json.loads(start + "".join(chunks))
            return None if limits.is_too_deep(content) else content
    return None


def _checked_brackets(text: str, path: Path, row_number: int) -> int:
    """The number of opening brackets in a row's text so far. Refuses a row that is too large."""
    if len(text) > limits.MAX_ROW_SIZE:
        raise limits.too_large(f"{path}, row {row_number}")
    if (brackets := limits.brackets(text)) > limits.MAX_BRACKETS:
        raise InputError(
            f"{path}, row {row_number} has more than {limits.MAX_BRACKETS:,} lists and objects. Shorten it."
        )
    return brackets


def _lines(file: opening.TextFile) -> Records:
    path = file.path
    for row_number, line in enumerate(file.lines(), 1):
        may_be_deep = _checked_brackets(line, path, row_number) > limits.MAX_DEPTH
        if line.isspace():
            continue
        try:
            record = _DECODER.decode(line.removeprefix("\ufeff"))  # left where files were concatenated
        except RecursionError:
            raise limits.too_deep(f"{path}, row {row_number}") from None
        except json.JSONDecodeError as error:
            record = BadRow(
                f"not valid JSON ({error.msg} at column {error.pos + 1}). Put one whole object on each line."
            )
        except ValueError as error:
            record = BadRow(str(error))
        if may_be_deep and limits.is_too_deep(record):
            raise limits.too_deep(f"{path}, row {row_number}")
        yield f"row {row_number}", record


def _stream_of_values(text: str, chunks: Iterator[str], path: Path) -> Records:
    """An array's items, or a series of multi-line objects. An error is fatal, as the next row cannot be found."""
    is_array = text.startswith("[")
    position = int(is_array)
    row_number = 1
    while True:
        position = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        if is_array and text.startswith("]", position):
            if text[position + 1 :].strip() or any(map(str.strip, chunks)):
                raise InputError(f"{path} goes on after its array ends. Keep all rows in one array.")
            return
        where = f"{path}, row {row_number}"
        try:
            record, end = _DECODER.raw_decode(text, position)
        except RecursionError:
            raise limits.too_deep(where) from None
        except json.JSONDecodeError as error:
            needs_more_text = error.msg.startswith("Unterminated") or len(text) - error.pos < len("-Infinity") + 1
            if needs_more_text:
                _checked_brackets(text[position:], path, row_number)
            more = "".join(islice(chunks, 1 + (len(text) - position) // opening.CHUNK)) if needs_more_text else ""
            if not more and not is_array and position == len(text):
                return
            if not more:
                raise InputError(f"{where}: not valid JSON ({error.msg}). Mend that row.") from error
            text = text[position:] + more
            position = 0
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        else:
            if _checked_brackets(text[position:end], path, row_number) > limits.MAX_DEPTH and limits.is_too_deep(
                record
            ):
                raise limits.too_deep(where)
            yield f"row {row_number}", record
            position = end
            row_number += 1
