"""Where the steps of a response lie."""

import re
from collections.abc import Sequence

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample

BLANK_LINE = r"\n\s*\n"
Place = tuple[int, int]


def split_steps(text: str, separator: str = BLANK_LINE) -> list[Place]:
    """The characters of each step, without the blank space around it. `separator` is a regular expression."""
    cuts = [0, *(edge for found in re.finditer(separator, text) for edge in found.span()), len(text)]
    pieces = ((start, text[start:end]) for start, end in zip(cuts[::2], cuts[1::2], strict=True))
    return [(start + len(it) - len(it.lstrip()), start + len(it.rstrip())) for start, it in pieces if it.strip()]


def locate_steps(text: str, steps: Sequence[str]) -> list[Place] | None:
    """None unless `text` is these steps, with only blank space around them."""
    places = []
    end = 0
    for step in (step.strip() for step in steps):
        start = text.find(step, end)
        if start < 0 or text[end:start].strip():
            return None
        places.append((start, end := start + len(step)))
    return None if text[end:].strip() else places


def steps_of(sample: Sample, separator: str = BLANK_LINE) -> list[Place]:
    """The row's own `steps`, where this response is made of them: a step may hold a blank line. Else its split text."""
    given = sample.meta.get("steps")
    text = sample.response_text
    is_listed = isinstance(given, list | tuple) and all(isinstance(step, str) for step in given)
    return (locate_steps(text, given or ()) if is_listed else None) or split_steps(text, separator)


def checked_separator(separator: str) -> str:
    try:
        splits_anywhere = re.compile(separator).fullmatch("") is not None and not separator.startswith("(?")
    except re.error as error:
        raise InputError(f"the step separator {separator!r} is not a regular expression ({error}). Mend it.") from None
    if splits_anywhere:
        raise InputError(f"the step separator {separator!r} matches between any two characters. Mend it.")
    return separator
