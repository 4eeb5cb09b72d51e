"""How large data may be. A file that passes these is damaged or hostile, and would fill the memory or the disk."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content, as_text

#: Characters; bytes in Parquet.
LARGEST_ROW = 32_000_000
#: Bytes of UTF-8 in a prompt with one response: about a million tokens. A tokenizer needs over 100 bytes for each.
LARGEST_TEXT = 4_000_000
#: Bytes in all of a row's responses, each with the prompt, as a model reads them.
LARGEST_LIST = 64_000_000
#: A command takes no further row into a batch that has this many responses, or a row's limit in text.
RESPONSES_AT_ONCE = 8192
#: Bytes in all the pairs of one list, for a command that works on pairs and keeps them on disk.
LARGEST_PAIRS = 2_000_000_000
DEEPEST = 100
#: Opening brackets in a row of JSON. Each list or object takes thirty times the room of its text.
MOST_BRACKETS = 1_000_000
MOST_COLUMNS = 16_384
#: Every two responses make a pair, and these make half a million.
MOST_RESPONSES = 1024
#: Text packs to a tenth or so, and gzip can reach a thousandth.
MOST_EXPANSION = 200
#: Parquet and workbooks store a text once, however many rows hold it.
MOST_EXPANSION_WITH_REPEATS = 2000
#: Bytes, unpacked. A workbook's texts are all held in memory.
LARGEST_WORKBOOK = 500_000_000


def too_large(where: str) -> InputError:
    return InputError(f"{where} is larger than a row may be, {LARGEST_ROW // 10**6} MB. Shorten it, or remove it.")


def too_wide(where: str) -> InputError:
    return InputError(f"{where} has more than {MOST_COLUMNS:,} columns. Put each row on a line of its own.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} has lists or objects nested more than {DEEPEST} deep. Flatten it, or remove it.")


def size_of(content: Content) -> int:
    return len(as_text(content, "").encode(errors="replace"))


def fraction_of_batch(prompt: Content, responses: Sequence[Content]) -> float:
    size = size_of(prompt) * len(responses) + sum(map(size_of, responses))
    return max(len(responses) / RESPONSES_AT_ONCE, size / LARGEST_ROW)


def excess_of(prompt: Content, responses: Sequence[Content]) -> str | None:
    """What makes a row's texts too large to tokenise, with the cure."""
    prompt_size = size_of(prompt)
    sizes = [prompt_size + size_of(response) for response in responses] or [prompt_size]
    if max(sizes) > LARGEST_TEXT:
        return (
            f"a prompt and a response have at most {LARGEST_TEXT / 1e6:g} MB together, and these have "
            f"{max(sizes):,} bytes. Shorten them, or remove the row."
        )
    if sum(sizes) > LARGEST_LIST:
        return (
            f"a row's responses, each counted with the prompt, have at most {LARGEST_LIST / 1e6:g} MB, and these have "
            f"{sum(sizes):,} bytes. Split the row."
        )
    return None


def brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST + 1):
        # By identity, or an object that holds itself twice would double at each level.
        holders = {id(it): it for it in level if not isinstance(it, str) and isinstance(it, list | tuple | Mapping)}
        if not holders:
            return False
        level = [item for it in holders.values() for item in (it.values() if isinstance(it, Mapping) else it)]
    return True


def check_expansion(path: Any, stored: int, unpacked: int, most: int = MOST_EXPANSION) -> None:
    if unpacked > max(most * stored, LARGEST_ROW):
        raise InputError(
            f"{path} expands to more than {most:,} times its size. If you trust it, save its rows as a plain .jsonl."
        )
