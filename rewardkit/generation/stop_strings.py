"""Ending a response at a text. The rule is ours, so that it is the same whatever samples."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from rewardkit.engine.tokens.spans import BYTES_IN_A_CHARACTER

#: The tokens that are decoded before a text, as some tokenizers drop a leading space from the first.
_LEAD_TOKENS = 4
#: A character that lacks some of its bytes is decoded as this, and with byte fallback so are the bytes beside it.
_GARBLED = "\ufffd"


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
        for count in range(longest, longest + BYTES_IN_A_CHARACTER):
            text = self._text(prompt, response[-count:])
            if self._holds_one(text):
                return True
            if not text.startswith(_GARBLED):
                break
        return False

    def length(self, prompt: list[int], response: list[int]) -> int | None:
        """How many tokens it takes to complete the first string. None if the response has none."""

        def is_within(count: int) -> bool:
            for end in range(count, max(0, count - BYTES_IN_A_CHARACTER), -1):
                text = self._text(prompt, response[:end])
                if self._holds_one(text):
                    return True
                if not text.endswith(_GARBLED):
                    break
            return False

        if not self.strings or not is_within(len(response)):
            return None
        return bisect_left(range(len(response)), True, key=is_within)

    def trimmed(self, text: str) -> str:
        """The text up to the first string to be complete. The last token may have gone on past that."""
        spans = [(start + len(string), start) for string in self.strings if (start := text.find(string)) >= 0]
        end, start = min(spans, default=(len(text), len(text)))
        return text[: end if self.is_included else start]

    def _holds_one(self, text: str) -> bool:
        return any(string in text for string in self.strings)

    def _text(self, prompt: list[int], tokens: list[int]) -> str:
        lead = prompt[-_LEAD_TOKENS:]
        return self._decoded(lead + tokens)[len(self._decoded(lead)) :]

    def _decoded(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
