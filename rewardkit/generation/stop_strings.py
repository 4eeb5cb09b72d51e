"""Ending a response at a text. The rule is ours, so that it is the same whatever samples."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

#: The tokens that are decoded before a text, as some tokenizers drop a leading space from the first.
_LEAD_TOKENS = 4


@dataclass(frozen=True)
class StopStrings:
    """A response ends with the token that completes one of `strings`. Its ids are never changed, only its text."""

    strings: tuple[str, ...] = ()
    #: Whether the text keeps the string that ended it.
    is_included: bool = False
    tokenizer: Any = None

    def __bool__(self) -> bool:
        return bool(self.strings)

    def adding(self, strings: Sequence[str]) -> Self:
        return replace(self, strings=tuple(dict.fromkeys([*self.strings, *strings])))

    def is_reached(self, prompt: list[int], response: list[int]) -> bool:
        """Whether the newest token completes a string. Only the last few are decoded, as a token has a byte or more."""
        longest = max(len(string.encode()) for string in self.strings)
        return self._holds_one(prompt, response[-longest:])

    def length(self, prompt: list[int], response: list[int]) -> int | None:
        """How many tokens it takes to complete the first string. None if the response has none."""
        if not self.strings or not self._holds_one(prompt, response):
            return None
        return bisect_left(range(len(response)), True, key=lambda count: self._holds_one(prompt, response[:count]))

    def trimmed(self, text: str) -> str:
        """The text up to the first string to be complete. The last token may have gone on past that."""
        spans = [(start + len(string), start) for string in self.strings if (start := text.find(string)) >= 0]
        end, start = min(spans, default=(len(text), len(text)))
        return text[: end if self.is_included else start]

    def _holds_one(self, prompt: list[int], tokens: list[int]) -> bool:
        lead = prompt[-_LEAD_TOKENS:]
        text = self._decoded(lead + tokens)[len(self._decoded(lead)) :]
        return any(string in text for string in self.strings)

    def _decoded(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
