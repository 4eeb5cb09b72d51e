"""Size limits on data. A file that exceeds them is damaged or hostile, and would fill the memory or the disk."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content, as_text

#: Characters in one row of a file, or bytes in Parquet.
MAX_ROW_SIZE = 32_000_000
#: Bytes of UTF-8 in a prompt with one response: about a million tokens. A tokenizer needs over 100 bytes for each.
MAX_TEXT_BYTES = 4_000_000
#: Bytes in all of a row's responses, each with the prompt, as a model reads them.
MAX_LIST_BYTES = 64_000_000
#: A batch is full once it has this many responses, or MAX_ROW_SIZE bytes of text.
MAX_BATCH_RESPONSES = 8192
#: Bytes in all the pairs of one list, for a command that works on pairs and keeps them on disk.
MAX_PAIRS_BYTES = 2_000_000_000
#: Levels of nested lists and objects in a row.
MAX_DEPTH = 100
#: Opening brackets in a row of JSON. Each list or object takes thirty times the memory of its text.
MAX_BRACKETS = 1_000_000
MAX_COLUMNS = 16_384
#: Responses in a row. Every two make a pair, so this many make half a million pairs.
MAX_RESPONSES = 1024
#: Decompressed size / file size. Text compresses about 10 times, and gzip can reach 1,000.
MAX_EXPANSION = 200
#: The same ratio with every repeat counted, as Parquet and workbooks store a repeated text once.
MAX_EXPANSION_WITH_REPEATS = 2000
#: Bytes, decompressed. A workbook's texts are all held in memory.
MAX_WORKBOOK_BYTES = 500_000_000


def too_large(where: str) -> InputError:
    return InputError(f"{where} is larger than a row may be, {MAX_ROW_SIZE // 10**6} MB. Shorten it, or remove it.")


def too_wide(where: str) -> InputError:
    return InputError(f"{where} has more than {MAX_COLUMNS:,} columns. Put each row on a line of its own.")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} has lists or objects nested more than {MAX_DEPTH} deep. Flatten it, or remove it.")


def size_of(content: Content) -> int:
    return len(as_text(content, "").encode(errors="replace"))


def fraction_of_batch(prompt: Content, responses: Sequence[Content]) -> float:
    size = size_of(prompt) * len(responses) + sum(map(size_of, responses))
    return max(len(responses) / MAX_BATCH_RESPONSES, size / MAX_ROW_SIZE)


def excess_of(prompt: Content, responses: Sequence[Content]) -> str | None:
    """An error message if a row's texts are too large to tokenise, or else None."""
    prompt_size = size_of(prompt)
    sizes = [prompt_size + size_of(response) for response in responses] or [prompt_size]
    if max(sizes) > MAX_TEXT_BYTES:
        return (
            f"a prompt and a response have at most {MAX_TEXT_BYTES / 1e6:g} MB together, and these have "
            f"{max(sizes):,} bytes. Shorten them, or remove the row."
        )
    if sum(sizes) > MAX_LIST_BYTES:
        return (
            f"a row's responses, each counted with the prompt, have at most {MAX_LIST_BYTES / 1e6:g} MB, "
            f"and these have {sum(sizes):,} bytes. Split the row."
        )
    return None


def brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, or an object that holds itself twice would double at each level.
        nodes = {
            id(node): node for node in level if not isinstance(node, str) and isinstance(node, list | tuple | Mapping)
        }
        if not nodes:
            return False
        level = [item for node in nodes.values() for item in (node.values() if isinstance(node, Mapping) else node)]
    return True


def check_expansion(path: Any, stored: int, decompressed: int, ratio: int = MAX_EXPANSION) -> None:
    if decompressed > max(ratio * stored, MAX_ROW_SIZE):
        raise InputError(
            f"{path} expands to more than {ratio:,} times its size. If you trust it, save its rows as a plain .jsonl."
        )
