"""Where the steps of a response lie."""

import re
from collections.abc import Sequence

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample

BLANK_LINE = r"\n\s*\n"
#: A step's (start, end), in characters.
Place = tuple[int, int]


def split_steps(text: str, separator: str = BLANK_LINE) -> list[Place]:
    """The characters of each step, without the blank space around it. `separator` is a regular expression."""
    cuts = [0, *(edge for match in re.finditer(separator, text) for edge in match.span()), len(text)]
    pieces = ((start, text[start:end]) for start, end in zip(cuts[::2], cuts[1::2], strict=True))
    return [(at + len(piece) - len(piece.lstrip()), at + len(piece.rstrip())) for at, piece in pieces if piece.strip()]


def locate_steps(text: str, steps: Sequence[str]) -> list[Place] | None:
    """The characters of each step. None unless `text` is these steps, with only blank space around them."""
    places = []
    end = 0
    for step in (step.strip() for step in steps):
        start = text.find(step, end)
        if start < 0 or text[end:start].strip():
            return None
        end = start + len(step)
        places.append((start, end))
    return None if text[end:].strip() else places


def steps_of(sample: Sample, separator: str = BLANK_LINE) -> list[Place]:
    """The response's steps: the row's `steps` if it is made of them (one may hold a blank line), or its split text."""
    row_steps = sample.meta.get("steps")
    text = sample.response_text
    is_listed = isinstance(row_steps, list | tuple) and all(isinstance(step, str) for step in row_steps)
    return (locate_steps(text, row_steps or ()) if is_listed else None) or split_steps(text, separator)


def checked_separator(separator: str) -> str:
    try:
        splits_anywhere = re.compile(separator).fullmatch("") is not None and not separator.startswith("(?")
    except re.error as error:
        raise InputError(f"the step separator {separator!r} is not a regular expression ({error}). Mend it.") from None
    if splits_anywhere:
        raise InputError(f"the step separator {separator!r} matches between any two characters. Mend it.")
    return separator
