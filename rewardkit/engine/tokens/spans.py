"""Where the characters of a response lie among its tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from os.path import commonprefix

from rewardkit.core.types import Span

#: A character's bytes lie in at most this many tokens.
BYTES_IN_A_CHARACTER = 4


def last_tokens(spans: Sequence[Span], ids: list[int], decode: Callable[[list[int]], str]) -> list[int]:
    """For each span, the index in `ids` of the token that completes it.

    Beginnings of the sampled ids are decoded: encoding the text again could give other tokens.
    """
    text = decode(ids)

    @cache
    def written(tokens: int) -> int:
        # An unfinished character can garble the whole ones before it, so look back to where the last one ended.
        most = 0
        for count in range(tokens, max(0, tokens - BYTES_IN_A_CHARACTER), -1):
            begun = decode(ids[:count])
            most = max(most, len(begun) if text.startswith(begun) else len(commonprefix([begun, text])))
            if not begun.endswith("\ufffd"):
                break
        return most

    def end_of(span: Span) -> int:
        # A blank after a step often belongs to the first token of the next.
        step = text[span.start : span.end]
        return span.start + len(step.rstrip() or step)

    return [bisect_left(range(1, len(ids)), end_of(span), key=written) for span in spans]
