"""Finding the code in a response."""

import re

_FENCE = re.compile(r"( *)(.*?)(`{3,}|~~~)[ \t]*([\w+#.-]*)[ \t\r]*")
_NOT_CODE = {"text", "txt", "plain", "plaintext", "output", "input", "console", "json", "markdown", "math", "latex"}
_LONGEST_QUOTED = 50_000
_SHELLS = {"sh", "bash", "shell", "zsh"}


def code_blocks(response: str, file: str) -> list[str]:
    """The fenced blocks that may be meant for `file`, in order. A response without fences is one block."""
    if tagged := re.fullmatch(r"\s*<(answer|code)>(.*)</\1>\s*", response, re.S):
        response = tagged[2]
    before, blocks = _split(response)
    if not blocks:
        return [response] if response.strip() else []
    if before.startswith((" ", "\t")) and before.strip() and not blocks[0][0]:
        return [before]  # it continues, and then closes, a block that the prompt opened
    named = [code for language, code in blocks if language and _suits(language, file)]
    return [code for code in named or [code for language, code in blocks if not language] if code.strip()]


def without_quotes(blocks: list[str]) -> list[str]:
    """Leaves out each block that only repeats a small part of an earlier one, as an explanation does."""
    distinct: list[str] = []
    earlier = ""
    for block in blocks:
        text = " ".join(block.split())
        if 2 * len(text) > len(earlier) or text not in earlier[:_LONGEST_QUOTED]:
            distinct.append(block)
            earlier = text
    return distinct


def likely_program(blocks: list[str]) -> str:
    """In any language: the last block with a `main`, or else with a call. Snippets often follow it."""
    return max(
        reversed(blocks), key=lambda code: (bool(re.search(r"\b[Mm]ain ?\(", code)), bool(re.search(r"\w ?\(", code)))
    )


def _suits(language: str, file: str) -> bool:
    if file.endswith(".py"):
        return language in ("python", "python3", "py", "py3")
    return language not in _NOT_CODE and (language in _SHELLS) == file.endswith(".sh")


def _split(text: str) -> tuple[str, list[tuple[str, str]]]:
    """What precedes the first fence, and each block with its language. A block that is truncated counts."""
    before: list[str] = []
    blocks: list[tuple[str, list[str]]] = []
    opened = None
    indent = 0
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line) if len(line) < 500 else None
        # A fence that is indented further belongs to a docstring.
        can_close = fence and not fence[4] and (fence[2] or len(fence[1]) < indent + 4)
        if opened and fence and can_close and fence[3].startswith(opened):
            blocks[-1][1].append((fence[1] + fence[2]).removeprefix(" " * indent))
            opened = None
        elif opened:
            blocks[-1][1].append(line.removeprefix(" " * indent))
        elif fence:
            opened = fence[3]
            indent = 0 if fence[2] else len(fence[1])
            blocks.append((fence[4].lower(), []))
        elif not blocks:
            before.append(line)
    return "\n".join(before), [(language, "\n".join(lines)) for language, lines in blocks]
