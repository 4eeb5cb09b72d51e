"""Where the characters of a response lie among its tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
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


def rewards_by_token(spans: Sequence[Span], ids: list[int], decode: Callable[[list[int]], str]) -> list[float]:
    """For each token, the reward of the span that it lies in, or 0. Where spans overlap, the later one counts.

    A span's tokens run from the one that completes its first character, blanks aside, to the one that completes it.
    """
    text = decode(ids)
    spans = [span for span in spans if text[span.start : span.end].strip()]
    openings = [replace(span, end=span.end - len(text[span.start : span.end].lstrip()) + 1) for span in spans]
    places = last_tokens([*openings, *spans], ids, decode)
    rewards = [0.0] * len(ids)
    for span, first, last in zip(spans, places, places[len(spans) :], strict=False):
        rewards[first : last + 1] = [span.reward] * (last + 1 - first)
    return rewards
