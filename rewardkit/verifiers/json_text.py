"""Reading the JSON that a model wrote."""

import json
import math
from typing import Any

# Python's own limit depends on the caller's stack, so a response could pass in one place and fail in another.
MAX_DEPTH = 64
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


def parse_json(text: str) -> Any:
    """Strict `json.loads`. NaN, a number beyond a float's range, a repeated key or deep nesting raise ValueError."""
    try:
        value = json.loads(
            text,
            parse_constant=_finite_float,
            parse_float=_finite_float,
            parse_int=_finite_int,
            object_pairs_hook=_without_repeats,
        )
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [item for node in level if isinstance(node, list | dict) for item in _children(node)]
    if any(isinstance(node, list | dict) for node in level):
        raise ValueError(_TOO_DEEP)
    return value


def unfenced(text: str) -> str:
    """The inside of a text that is one Markdown code block, marked as JSON or not marked."""
    text = text.strip()
    if len(text) < 6 or not text.startswith("```") or not text.endswith("```"):
        return text
    return text[7 if text[3:7].lower() == "json" else 3 : -3].strip()


def _children(value: list[Any] | dict[str, Any]) -> Any:
    return value.values() if isinstance(value, dict) else value


def _finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


def _finite_int(text: str) -> int:
    _finite_float(text)
    return int(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members
