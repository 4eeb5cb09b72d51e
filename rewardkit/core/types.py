"""What goes into a reward, and what comes out."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from rewardkit.core.errors import InputError
from rewardkit.core.messages import Message, is_message, read_messages, without_reasoning
from rewardkit.core.reasoning import ParsedResponse, split_reasoning

Content = str | list[Message]
Winner = Literal["first", "second", "tie"]
#: The probability that the first response wins, for each outcome.
WIN_PROBABILITIES: dict[Winner, float] = {"first": 1.0, "tie": 0.5, "second": 0.0}


def as_messages(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else list(content)


def message_text(message: Message) -> str:
    calls = [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return "\n".join(part for part in [message.get("reasoning_content"), message.get("content"), *calls] if part)


def as_text(content: Content, implied_role: str) -> str:
    """A prompt or response as plain text, such as "User: Hi". A single turn by `implied_role` gets no name."""
    if isinstance(content, str):
        return content
    if len(content) == 1 and content[0]["role"] == implied_role:
        return message_text(content[0])
    return "\n\n".join(f"{message['role'].capitalize()}: {message_text(message)}" for message in content)


def is_one_turn(response: Content) -> bool:
    return isinstance(response, str) or len(response) == 1


def word_count(response: Content) -> int:
    if isinstance(response, str):
        return len(response.split())
    return sum(len(message_text(message).split()) for message in as_messages(response, "assistant"))


@dataclass(frozen=True)
class Sample:
    """One response to one prompt. Each is text, or a list of `{"role": ..., "content": ...}` messages.

    Messages may come in any form that a data file may hold, and are converted to the form of `core.messages`.
    `finished` is False for a response that was truncated, and `tokens` is its length as sampled, where that is known.
    `parsed` is the response split into reasoning and answer, if its policy's chat template has reasoning.
    `token_ids` are the policy's own, for a response that was sampled in training.
    """

    #: The prompt, as text or as a list of messages.
    prompt: Content
    #: The response, as text or as a list of messages.
    response: Content
    #: The correct answer, for rewards that need one.
    reference: Any = None
    #: The other columns of the data row.
    meta: Mapping[str, Any] = field(default_factory=dict)
    #: False if the response was truncated.
    finished: bool = True
    #: The response's length in tokens as it was sampled, if known.
    tokens: int | None = None
    #: The response split into reasoning and answer, if its policy's chat template has reasoning.
    parsed: ParsedResponse | None = None
    #: The policy's token ids, for a response that was sampled in training.
    token_ids: Sequence[int] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("prompt", "response"):
            content = getattr(self, name)
            if isinstance(content, str):
                continue
            if not isinstance(content, list) or not all(map(is_message, content)):
                raise InputError(f"a Sample's {name} is text or a list of role/content messages, not {content!r:.80}")
            try:
                object.__setattr__(self, name, read_messages(content))
            except InputError as error:
                raise InputError(f"in a Sample's {name}, {error}") from None

    @property
    def prompt_text(self) -> str:
        """The prompt as text, even if it was given as messages."""
        return as_text(self.prompt, "user")

    @property
    def response_text(self) -> str:
        """The response as text, even if it was given as messages."""
        return as_text(self.response, "assistant")

    @property
    def reasoning(self) -> str | None:
        """The reasoning of the response's last assistant turn, if it has any."""
        return self._last_turn().reasoning

    @property
    def answer(self) -> str:
        """The text of the response's last assistant turn, after its reasoning. Empty if the reasoning never closes."""
        return self._last_turn().answer

    def without_reasoning(self) -> "Sample":
        """A copy without the reasoning that `parsed` or the messages declare. Undeclared tags stay as text."""
        if self.parsed:
            return replace(self, response=self.parsed.answer, parsed=None)
        if isinstance(self.response, str):
            return self
        return replace(self, response=list(map(without_reasoning, self.response)))

    def _last_turn(self) -> ParsedResponse:
        if self.parsed:
            return self.parsed
        turns = [turn for turn in as_messages(self.response, "assistant") if turn["role"] == "assistant"]
        turn = turns[-1] if turns else {}
        text = turn.get("content") or ""
        return (
            ParsedResponse(turn["reasoning_content"], text) if turn.get("reasoning_content") else split_reasoning(text)
        )


def on_one_prompt(samples: Sequence[Sample]) -> Sequence[Sample]:
    """For comparing episodes that opened differently: what their prompts do not share moves into their responses."""
    if all(sample.prompt == samples[0].prompt for sample in samples):
        return samples
    prompts = [as_messages(sample.prompt, "user") for sample in samples]
    shared = len(list(takewhile(lambda turns: turns.count(turns[0]) == len(turns), zip(*prompts, strict=False))))
    return [
        replace(
            sample, prompt=prompt[:shared] or "", response=prompt[shared:] + as_messages(sample.response, "assistant")
        )
        for sample, prompt in zip(samples, prompts, strict=True)
    ]


@dataclass(frozen=True)
class Span:
    """A reward for the characters `response_text[start:end]`."""

    #: The index of the span's first character in `response_text`.
    start: int
    #: The index after the span's last character.
    end: int
    #: The reward for this span.
    reward: float


@dataclass(frozen=True)
class Score:
    """A reward's answer. `value` is None, and `reason` says why, when the sample could not be scored.

    `response_fault` marks a failure that the response may have caused: a refusal, a filter, its length, an unreadable
    verdict, or an answer that timed out or cannot be decided. Trainers give such a response the lowest reward of its
    group. A failure of the row or of the infrastructure is left out of training.
    """

    #: The reward, or None if the sample could not be scored.
    value: float | None
    #: Why the sample could not be scored, or why it got this value.
    reason: str | None = None
    #: The uncertainty of the value, as a standard deviation, if the reward has one.
    std: float | None = None
    #: Named sub-scores, such as the value of each member of a sum.
    parts: Mapping[str, float | None] = field(default_factory=dict)
    #: Rewards for pieces of the response, such as the steps of a solution.
    spans: Sequence[Span] = ()
    #: The text that a judge or a critique model wrote about the response.
    critique: str | None = None
    #: True if the reward read only part of the text, or its own critique was truncated.
    truncated: bool = False
    #: True if scoring failed in a way that the response may have caused.
    response_fault: bool = False

    def __post_init__(self) -> None:
        _make_parts_a_dict(self)
        if self.value is not None:
            value = float(self.value)
            object.__setattr__(self, "value", value if math.isfinite(value) else None)
            if self.value is None:
                object.__setattr__(self, "reason", f"the reward was {value}")
        if self.value is None and not self.reason:
            object.__setattr__(self, "reason", "the reward gave no value")


def _make_parts_a_dict(result: "Score | Verdict") -> None:
    """Make `parts` a plain dict: `asdict` garbles a Counter, and fails on other mappings."""
    if type(result.parts) is not dict:
        object.__setattr__(result, "parts", dict(result.parts or {}))


def winner(probability_of_first: float) -> Winner:
    return "tie" if math.isclose(probability_of_first, 0.5) else "first" if probability_of_first > 0.5 else "second"


@dataclass(frozen=True)
class Verdict:
    """The probability that the first of two responses wins, or None with a `reason`.

    `orders` holds the winner in each order that was tried, always named as in the pair that was given.
    `response_fault` marks a failure that one of the two responses may have caused, as in `Score`.
    `truncated` says that the reward read only part of one of them.
    """

    #: The probability that the first response wins, or None if the comparison failed.
    probability: float | None
    #: Why the comparison failed, if it did.
    reason: str | None = None
    #: The winner in each order that was tried, named as in the pair that was given.
    orders: Sequence[Winner | None] = ()
    #: The uncertainty of the probability, as a standard deviation, if the reward has one.
    std: float | None = None
    #: Named sub-scores, such as the probability from each member of a panel.
    parts: Mapping[str, float | None] = field(default_factory=dict)
    #: The text that a judge wrote about the two responses.
    critique: str | None = None
    #: True if the comparison failed in a way that one of the responses may have caused.
    response_fault: bool = False
    #: True if the reward read only part of one of the responses.
    truncated: bool = False

    def __post_init__(self) -> None:
        _make_parts_a_dict(self)
        if self.probability is not None and not 0 <= self.probability <= 1:
            raise InputError(f"a Verdict's probability lies between 0 and 1, not at {self.probability}")
