"""The options that say how a file is to be read."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import webencodings

Mark = Literal["point", "comma"]
Quoting = Literal["csv", "none"]


@dataclass(frozen=True)
class Hints:
    """The values of --columns, --decimal, --encoding and --quoting."""

    columns: Mapping[str, str] = field(default_factory=dict)
    decimal: Mark | None = None
    encoding: str | None = None
    quoting: Quoting | None = None


def encoding_named(name: str) -> webencodings.Encoding:
    """The encoding with a WHATWG or Python name. WHATWG's comes first: its latin-1 has Windows' curly quotes."""
    encoding = webencodings.lookup(name)
    if encoding is None or encoding.name == "replacement":  # WHATWG's name for those that browsers refuse
        "a".encode(name)  # raises LookupError for an unknown name, and for a codec such as base64
        codec = codecs.lookup(name)
        encoding = webencodings.lookup(codec.name) or webencodings.Encoding(codec.name, codec)
    return encoding
