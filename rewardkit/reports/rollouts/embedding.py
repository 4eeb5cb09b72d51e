"""Data for a page's script: safe inside HTML, and shortened to a size."""

import json
from typing import Any

#: The most characters in a text and items in a list, from the mildest cut to the hardest.
LIMITS = ((20_000, 400), (8000, 200), (4000, 200), (2000, 100), (1000, 60), (500, 40), (250, 20), (120, 8), (120, 4))


def embedded(value: Any) -> bytes:
    """JSON with no `<`, so that no text can end its script element. Lone surrogates become JSON's own escapes."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def embedded_size(value: Any) -> int:
    return len(embedded(value))


def shortened_to_fit(value: Any, size: int) -> Any:
    """With the mildest cut that fits in `size` bytes, or else the hardest.

    A long text becomes {head, omitted, tail}, and the middle of a long list becomes one item, {omitted_items}.
    They are not text, so the page can set them apart from what a policy wrote.
    """
    for max_characters, max_items in LIMITS:
        short_value = _shortened(value, max_characters, max_items)
        if embedded_size(short_value) <= size:
            break
    return short_value


def _shortened(value: Any, max_characters: int, max_items: int) -> Any:
    if isinstance(value, str) and len(value) > max_characters:
        half = max_characters // 2
        return {"head": value[:half], "omitted": len(value) - 2 * half, "tail": value[-half:]}
    if isinstance(value, dict):
        return {key: _shortened(item, max_characters, max_items) for key, item in value.items()}
    if isinstance(value, list):
        if len(value) > max_items:
            half = max_items // 2
            value = [*value[:half], {"omitted_items": len(value) - 2 * half}, *value[-half:]]
        return [_shortened(item, max_characters, max_items) for item in value]
    return value
