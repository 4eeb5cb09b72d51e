"""A question to a judge, the follow-up that asks for its verdict alone, and the parsed answer."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rewardkit.core.errors import GenerationError
from rewardkit.core.joining import joined_critiques
from rewardkit.core.reasoning import FORMATS, opens_reasoning, split_reasoning
from rewardkit.core.types import Message
from rewardkit.generation.generator import Completion
from rewardkit.judges.parsing import verdicts
from rewardkit.judges.parsing.forms import VerdictForm
from rewardkit.judges.parsing.verdicts import ParsedVerdict, Unreadable


@dataclass(frozen=True)
class Answer:
    """The result of one question: a verdict, or the `reason` why there is none."""

    verdict: ParsedVerdict | None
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
    """One request to a judge, with the function that parses its answer."""

    messages: list[Message]
    read: Callable[[str], ParsedVerdict]  # raises Unreadable
    sample: int = 0  # which of several samples this is
    schema: Any = None
    weighted_by: VerdictForm | None = None
    follow_up: FollowUp | None = None
    template_kwargs: Mapping[str, Any] | None = None  # the row's, for a judge whose chat template we render
    later_turns: int = 0  # the calls that its answer leads to, for counting them beforehand
    continuations: tuple[str, ...] = ()  # as in Request

    def asked_again(self, text: str) -> "Question":
        """The follow-up turn, after the judge has answered `text`."""
        assert self.follow_up
        answer = split_reasoning(text).answer if opens_reasoning(text) else text
        # Chat templates drop all that precedes these tags, which would leave only what a response put after them.
        for reasoning_format in FORMATS:
            answer = answer.replace(reasoning_format.closing_tag, "")
        answer = answer.strip() or "..."  # some servers refuse an empty turn
        turns = [{"role": "assistant", "content": answer}, {"role": "user", "content": self.follow_up.request}]
        messages = [*self.messages, *turns]
        return replace(self, messages=messages, schema=self.follow_up.schema, follow_up=None, continuations=())

    def entry_for(self, completion: Completion) -> dict[str, Any]:
        """The cache entry of a finished completion: its text, and the top log-probs at its verdict."""
        text = completion.text or ""
        alternatives: dict[str, Any] = {}
        if self.weighted_by:
            with suppress(Unreadable):
                verdict = self.read(text)
                if not any(completion.alternatives):
                    raise GenerationError("the server gives no log-probs, which `weighted` needs. Turn that off.")
                token = verdicts.token_of(verdict, self.weighted_by, text, completion.pieces)
                alternatives[str(verdict.start)] = [] if token is None else completion.alternatives[token]
        return {"text": text, "alternatives": alternatives}

    def answer_from(self, entry: Mapping[str, Any]) -> Answer | None:
        """Parse a cache entry afresh, so that a new `pattern` applies to it. None if it lacks the log-probs needed."""
        try:
            verdict = self.read(entry["text"])
            if self.weighted_by:
                alternatives = entry["alternatives"].get(str(verdict.start))
                if alternatives is None:
                    return None
                verdict = verdicts.expected_verdict(verdict, self.weighted_by, alternatives)
        except Unreadable as error:
            return Answer(None, entry["text"], str(error), response_fault=True, is_unreadable=True)
        return Answer(verdict, entry["text"])
