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
    """What the user has said of the data."""

    columns: Mapping[str, str] = field(default_factory=dict)
    decimal: Mark | None = None
    encoding: str | None = None
    quoting: Quoting | None = None


def encoding_named(name: str) -> webencodings.Encoding:
    """By the web's names or by Python's. The web's meaning comes first: its latin-1 has Windows' curly quotes."""
    encoding = webencodings.lookup(name)
    if encoding is None or encoding.name == "replacement":  # which stands for those that browsers refuse
        "a".encode(name)  # raises LookupError for an unknown name, and for a codec such as base64
        codec = codecs.lookup(name)
        encoding = webencodings.lookup(codec.name) or webencodings.Encoding(codec.name, codec)
    return encoding
