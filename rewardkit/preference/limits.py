"""Size limits on data. A file that exceeds them is damaged or hostile, and would fill the memory or the disk."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content, as_text

#: Characters in one row of a file, or bytes in Parquet.
LARGEST_ROW = 32_000_000
#: Bytes of UTF-8 in a prompt with one response: about a million tokens. A tokenizer needs over 100 bytes for each.
LARGEST_TEXT = 4_000_000
#: Bytes in all of a row's responses, each with the prompt, as a model reads them.
LARGEST_LIST = 64_000_000
#: A batch is full once it has this many responses, or LARGEST_ROW bytes of text.
RESPONSES_AT_ONCE = 8192
#: Bytes in all the pairs of one list, for a command that works on pairs and keeps them on disk.
LARGEST_PAIRS = 2_000_000_000
#: Levels of nested lists and objects in a row.
DEEPEST = 100
#: Opening brackets in a row of JSON. Each list or object takes thirty times the memory of its text.
MOST_BRACKETS = 1_000_000
MOST_COLUMNS = 16_384
#: Responses in a row. Every two make a pair, so this many make half a million pairs.
MOST_RESPONSES = 1024
#: Decompressed size / file size. Text compresses about 10 times, and gzip can reach 1,000.
MOST_EXPANSION = 200
#: The same ratio with every repeat counted, as Parquet and workbooks store a repeated text once.
MOST_EXPANSION_WITH_REPEATS = 2000
#: Bytes, decompressed. A workbook's texts are all held in memory.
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
    """An error message if a row's texts are too large to tokenise, or else None."""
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
        nodes = {
            id(node): node for node in level if not isinstance(node, str) and isinstance(node, list | tuple | Mapping)
        }
        if not nodes:
            return False
        level = [item for node in nodes.values() for item in (node.values() if isinstance(node, Mapping) else node)]
    return True


def check_expansion(path: Any, stored: int, decompressed: int, ratio: int = MOST_EXPANSION) -> None:
    if decompressed > max(ratio * stored, LARGEST_ROW):
        raise InputError(
            f"{path} expands to more than {ratio:,} times its size. If you trust it, save its rows as a plain .jsonl."
        )
