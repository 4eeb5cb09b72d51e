"""Parsing the answer of a chat-completions server."""

import re
from typing import Any

from pydantic import BaseModel, ValidationError

from rewardkit.core.reasoning import opens_reasoning
from rewardkit.generation.generator import Completion

_FINISHED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls")
_TRUNCATED = ("length", "model_length", "max_tokens")
# Gemini adds its reason: "content_filter: PROHIBITED_CONTENT".
_FILTERED = re.compile(r"content_filter|refusal|safety", re.IGNORECASE)
_BAD_GATEWAY = 502


class _Part(BaseModel):
    """Mistral's reasoning models give their content in parts."""

    text: str = ""
    thinking: "list[_Part] | str" = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str
    logprobs: dict[str, Any] | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: dict[str, Any] | None = None

    def counts(self) -> tuple[int, int]:
        """(prompt tokens, completion tokens). Gemini counts reasoning only in the total."""
        prompt_tokens = self.prompt_tokens or 0
        return prompt_tokens, max(self.completion_tokens or 0, (self.total_tokens or 0) - prompt_tokens)

    def has_reasoning(self) -> bool:
        reasoning_tokens = (self.completion_tokens_details or {}).get("reasoning_tokens")
        return bool(reasoning_tokens) or (
            self.completion_tokens is not None and self.counts()[1] > self.completion_tokens
        )


class _Answer(BaseModel):
    choices: list[_Choice]
    model: str | None = None
    usage: _Usage | None = None


def status_of(answer: Any) -> int:
    """The status that an answer of 200 should have had.

    That is 200 if it parses, the code of the error in it if it has one (OpenRouter), and otherwise 502, which is
    retried.
    """
    try:
        parse(answer)
    except (ValidationError, LookupError, TypeError, AttributeError):
        error = answer.get("error") if isinstance(answer, dict) else None
        code = error.get("code") if isinstance(error, dict) else None
        return code if isinstance(code, int) and 400 <= code < 600 else _BAD_GATEWAY
    return 200


def parse(body: Any) -> tuple[Completion, bool]:
    """The completion, and whether the model reasoned before it answered."""
    answer = _Answer.model_validate(body)
    choice = answer.choices[0]
    message = choice.message or _Message()
    usage = answer.usage.counts() if answer.usage and answer.usage.model_fields_set else None
    if message.refusal or _FILTERED.match(choice.finish_reason):
        failure = f"the server's filter stopped the response (finish_reason: {choice.finish_reason})"
        failure = f"the model refused: {message.refusal!r:.200}" if message.refusal else failure
        return Completion(failure=failure, content_fault=True, usage=usage, model=answer.model), False

    parts = message.content if isinstance(message.content, list) else [_Part(text=message.content or "")]
    text = _text_of(parts)
    reasoning = message.reasoning_content or message.reasoning or "".join(_text_of(part.thinking) for part in parts)
    is_truncated = choice.finish_reason in _TRUNCATED
    is_empty = message.content is None and not reasoning and not message.tool_calls
    if not is_truncated and (is_empty or choice.finish_reason not in _FINISHED):
        raise LookupError("no complete response")
    tokens = (choice.logprobs or {}).get("content") or []
    completion = Completion(
        text=text,
        finished=not is_truncated,
        pieces=[token["token"] for token in tokens],
        alternatives=[[(top["token"], top["logprob"]) for top in token.get("top_logprobs") or []] for token in tokens],
        usage=usage,
        tokens=usage[1] if usage else None,
        model=answer.model,
        reasoning=reasoning or None,
        tool_calls=message.tool_calls or [],
    )
    counts_reasoning = answer.usage and answer.usage.has_reasoning()
    hides_reasoning = is_truncated and not text and not message.tool_calls
    return completion, bool(reasoning or counts_reasoning or hides_reasoning or opens_reasoning(text))


def _text_of(parts: list[_Part] | str) -> str:
    return parts if isinstance(parts, str) else "".join(part.text for part in parts)
