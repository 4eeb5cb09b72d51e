"""A message that spells out a control token must not end its own turn, so that token is encoded as plain text."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# Letters and digits pass through a template's JSON and XML escaping unchanged.
_MARK = "QuotedToken7f3a"


class Quoting:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        # The mark quotes itself, so that no text can forge a quotation.
        self._tokens = sorted({*control_tokens, _MARK}, key=lambda token: (-len(token), token))
        self._any_token = re.compile("|".join(map(re.escape, self._tokens)))

    def quoted(self, value: Any, but: Collection[str] = ()) -> Any:
        """Every text inside `value`, with a mark in place of each control token `but` those given."""
        if isinstance(value, str):
            return self._any_token.sub(lambda token: token[0] if token[0] in but else self._mark(token[0]), value)
        if isinstance(value, Mapping):
            return {self.quoted(key, but): self.quoted(item, but) for key, item in value.items()}
        return [self.quoted(item, but) for item in value] if isinstance(value, list | tuple) else value

    def tokens_in(self, text: str) -> list[str]:
        return self._any_token.findall(text)

    def pieces(self, text: str) -> list[tuple[str, bool]]:
        """Rendered text in order, with whether each piece is a token that was quoted."""
        parts = re.split(rf"{_MARK}x(\d+)x", text)
        return [(self._tokens[int(part)], True) if n % 2 else (part, False) for n, part in enumerate(parts)]

    def unquoted(self, text: str) -> str:
        return "".join(piece for piece, _ in self.pieces(text))

    def _mark(self, token: str) -> str:
        return f"{_MARK}x{self._tokens.index(token)}x"
