"""From a file, gzipped or not, to lines of text."""

import gzip
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import webencodings

from rewardkit.core.errors import InputError
from rewardkit.preference import limits
from rewardkit.preference.hints import encoding_named

CHUNK = 1 << 18


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stored:
        stream = gzip.open(stored) if is_gzipped(path) else stored  # noqa: SIM115 - closed with `stored`
        decompressed = 0
        while block := stream.read(CHUNK):
            limits.check_expansion(path, stored.tell(), decompressed := decompressed + len(block))
            yield block


def open_bytes(path: Path) -> Any:
    if not is_gzipped(path):
        return path.open("rb")
    for _ in blocks(path):  # checks how far it expands
        pass
    return gzip.open(path)


class TextFile:
    """Text in UTF-8, or as a byte-order mark or `encoding` says. It can be read any number of times."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding_named(encoding or "utf-8")
        self._check()
        if encoding:
            self._refuse_utf8()

    def chunks(self) -> Iterator[str]:
        return webencodings.iter_decode(blocks(self.path), self.encoding, errors="strict")[0]

    def lines(self) -> Iterator[str]:
        return lines(self.chunks())

    def _check(self) -> None:
        """Refuse a file that is truncated, expands too far or cannot be decoded, before its first row is read."""
        cure = "Name its encoding with --encoding (such as cp1252, cp1250, mac-roman or utf-16), or save it as UTF-8."
        try:
            for number, chunk in enumerate(self.chunks()):
                # Unmarked UTF-16 is often valid UTF-8, with a NUL beside each letter.
                if number == 0 and "\0" in chunk[:2]:
                    raise InputError(f"{self.path} is not {self.encoding.name} text: it begins with a NUL. {cure}")
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.start + 20].decode(errors="replace")
            raise InputError(f"{self.path} is not {self.encoding.name} text, near {near!r}. {cure}") from None
        except UnicodeError as error:
            raise InputError(f"{self.path} is not {self.encoding.name} text ({error}). {cure}") from None

    def _refuse_utf8(self) -> None:
        """Refuse a UTF-8 file that a code page would silently garble, as `encoding` applies to every file."""
        with suppress(UnicodeDecodeError):
            as_utf8 = webencodings.iter_decode(blocks(self.path), "utf-8", errors="strict")[0]
            is_ascii = [chunk.isascii() for chunk in as_utf8]
            used = webencodings.iter_decode(blocks(self.path), self.encoding)[1].name
            if not all(is_ascii) and not used.startswith("utf-"):
                raise InputError(
                    f"{self.path} is UTF-8, which --encoding {used} would garble. Leave that flag out, and save any "
                    "file that needs it as UTF-8, as `rewardkit data convert` does."
                )


def lines(chunks: Iterable[str]) -> Iterator[str]:
    """The lines of a text, with their line ends. One that exceeds a row's limit comes last, truncated but too long."""
    line = ""
    for chunk in chunks:
        for piece in io.StringIO(chunk, newline=""):
            # A CR ends its line, unless the next chunk begins with the LF that belongs to it.
            if line.endswith("\n") or (line.endswith("\r") and piece != "\n"):
                yield line
                line = ""
            line += piece
        if len(line) > limits.MAX_ROW_SIZE:
            break
    if line:
        yield line
