"""How long a response is, and how much of it is new. Both measure all that the assistant wrote, with its reasoning."""

from collections.abc import Hashable, Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.types import Sample, Score, as_messages, message_text
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.words import NO_ANSWER, has_content, split_words

# Above the length of most words, so that on ordinary prose it is the words that decide.
CHARACTERS_PER_WORD = 8


class Length(Verifier):
    """The response's length. With bounds, 1 inside them and 0 outside.

    With `buffer`, DAPO's overlong penalty: (max - buffer - length) / buffer, clipped to -1 to 0.
    """

    kind: ClassVar[str] = "length"
    unit: Literal["words", "characters"] = Field("words", description="The unit in which length is counted.")
    min: int | None = Field(None, ge=0, description="The shortest response that passes.")
    max: int | None = Field(None, ge=1, description="The longest response that passes.")
    buffer: int | None = Field(
        None, ge=1, description="DAPO's overlong penalty falls from 0 to -1 over this many units before `max`."
    )

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.buffer is not None:
            self.refuse_unused(["min"], "beside `buffer`")
            if self.max is None or self.max < self.buffer:
                raise ValueError("`buffer` is the last stretch before `max`. Set `max` to at least as much.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so no response could pass. Swap them.")
        return self

    def bounds(self) -> tuple[float, float] | None:
        if self.buffer is not None:
            return -1.0, 0.0
        return None if self.min is None and self.max is None else super().bounds()

    def check(self, sample: Sample) -> Score:
        text = _assistant_text(sample)
        count = len(split_words(text)) if self.unit == "words" else len(text)
        if self.min is None and self.max is None:
            return Score(count)
        parts = {str(self.unit): count}
        summary = f"the response has {count} {self.unit}"
        if self.max is not None and self.buffer is not None:
            unpenalised = self.max - self.buffer
            penalty = max(-1, min(0, (unpenalised - count) / self.buffer))
            return Score(penalty, f"{summary}, more than {unpenalised}" if penalty else None, parts=parts)
        if self.min is not None and count < self.min:
            return Score(0, f"{summary}, fewer than {self.min}", parts=parts)
        if self.max is not None and count > self.max:
            return Score(0, f"{summary}, more than {self.max}", parts=parts)
        return Score(1, parts=parts) if has_content(text) else Score(0, NO_ANSWER, parts=parts)


def _assistant_text(sample: Sample) -> str:
    """Without the results of tools, for which a penalty on length would teach a policy not to call them."""
    turns = as_messages(sample.response, "assistant")
    if sample.parsed and sample.parsed.reasoning and sample.parsed.answer == sample.response_text:
        # A server gives a response's reasoning apart from its text.
        turns = [{"role": "assistant", "content": sample.parsed.answer, "reasoning_content": sample.parsed.reasoning}]
    return "\n".join(message_text(turn) for turn in turns if turn["role"] == "assistant")


class Repetition(Verifier):
    """The fraction of n-grams that are distinct, by words or by characters, whichever is lower."""

    kind: ClassVar[str] = "repetition"
    n: int = Field(3, ge=1, le=64, description="Words in an n-gram.")

    def check(self, sample: Sample) -> Score:
        text = _assistant_text(sample).casefold()
        if not has_content(text):
            return Score(0, NO_ANSWER)
        parts = {
            "words": _distinct_fraction(tuple(split_words(text)), self.n),
            "characters": _distinct_fraction(text, self.n * CHARACTERS_PER_WORD),
        }
        value = min(parts.values())
        return Score(
            value, f"{1 - value:.1%} of the response's n-grams are repeats" if value < 1 else None, parts=parts
        )


def _distinct_fraction(items: Sequence[Hashable], n: int) -> float:
    total = len(items) - n + 1
    # Hashes, because the slices of a huge response would fill memory.
    return len({hash(items[start : start + n]) for start in range(total)}) / total if total > 0 else 1.0
