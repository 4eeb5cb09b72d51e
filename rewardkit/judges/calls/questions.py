"""A question to a judge, the follow-up that asks for its verdict alone, and what an answer comes to."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rewardkit.core.errors import GenerationError
from rewardkit.core.joining import joined_critiques
from rewardkit.core.reasoning import FORMATS, opens_reasoning, split_reasoning
from rewardkit.core.types import Message
from rewardkit.generation.generator import Completion
from rewardkit.judges import verdicts
from rewardkit.judges.forms import Form
from rewardkit.judges.verdicts import Reading, Unreadable


@dataclass(frozen=True)
class Answer:
    reading: Reading | None
    text: str | None = None
    reason: str | None = None
    response_fault: bool = False  # as in Score
    is_unreadable: bool = False  # the judge finished, and gave no verdict that can be read

    def followed_by(self, second: "Answer") -> "Answer":
        """An unreadable answer together with the answer to its follow-up, which decides."""
        reason = second.reason
        if reason and reason != self.reason:
            reason = f"{self.reason}; asked again, {reason}"
        text = joined_critiques([self.text, split_reasoning(second.text or "").answer])
        return replace(second, text=text, reason=reason)


@dataclass(frozen=True)
class FollowUp:
    request: str
    schema: Any = None


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    read: Callable[[str], Reading]  # raises Unreadable
    sample: int = 0  # which of several samples this is
    schema: Any = None
    weighted_by: Form | None = None
    follow_up: FollowUp | None = None
    template_kwargs: Mapping[str, Any] | None = None  # the row's, for a judge whose chat template we render
    later_turns: int = 0  # the calls that its answer leads to, for counting them beforehand

    def asked_again(self, text: str) -> "Question":
        """The follow-up turn, after the judge has answered `text`."""
        assert self.follow_up
        said = split_reasoning(text).answer if opens_reasoning(text) else text
        # Chat templates drop all that precedes these tags, which would leave only what a response put after them.
        for reasoning_format in FORMATS:
            said = said.replace(reasoning_format.closing_tag, "")
        said = said.strip() or "..."  # some servers refuse an empty turn
        turns = [{"role": "assistant", "content": said}, {"role": "user", "content": self.follow_up.request}]
        return replace(self, messages=[*self.messages, *turns], schema=self.follow_up.schema, follow_up=None)

    def entry_for(self, completion: Completion) -> dict[str, Any]:
        """What the cache keeps of a finished completion: its text, and the log-probs at its verdict."""
        text = completion.text or ""
        alternatives: dict[str, Any] = {}
        if self.weighted_by:
            with suppress(Unreadable):
                reading = self.read(text)
                if not any(completion.alternatives):
                    raise GenerationError("the server gives no log-probs, which `weighted` needs. Turn that off.")
                token = verdicts.token_of(reading, self.weighted_by, text, completion.pieces)
                alternatives[str(reading.start)] = [] if token is None else completion.alternatives[token]
        return {"text": text, "alternatives": alternatives}

    def answer_from(self, entry: Mapping[str, Any]) -> Answer | None:
        """A text is read afresh, so that a new pattern applies to it. None if its log-probs were not kept."""
        try:
            reading = self.read(entry["text"])
            if self.weighted_by:
                alternatives = entry["alternatives"].get(str(reading.start))
                if alternatives is None:
                    return None
                reading = verdicts.expected(reading, self.weighted_by, alternatives)
        except Unreadable as error:
            return Answer(None, entry["text"], str(error), response_fault=True, is_unreadable=True)
        return Answer(reading, entry["text"])
