"""The tokens at which a template's assistant turns end."""

import os.path
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rewardkit.engine.templates.chat_template import (
    ANSWER,
    ASSISTANT,
    CALL,
    CALLING,
    RESULT,
    USER,
    WITH_TOOL,
    ChatTemplate,
)


@dataclass(frozen=True)
class Stops:
    """None where the template has no token of its own, and the model's end-of-text token serves."""

    after_answer: int | None = None
    after_calls: int | None = None
    #: Where a turn that another follows ends in its own way, as in OLMo 3.
    after_inner_turn: int | None = None
    #: Control tokens between an answer and its stop token, which are no part of its text.
    footer: list[int] = field(default_factory=list)


def find_stops(template: ChatTemplate, declared: Sequence[int]) -> Stops:
    """`declared` are the tokens that the model says end a text. Of others, only an added token can be a stop."""
    tokenizer = template.tokenizer
    candidates = {*declared, *(id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip())}

    def controls(text: str) -> list[int]:
        return [token for token in tokenizer.encode(text, add_special_tokens=False) if token in candidates]

    # Some templates end every text with the generation prompt, which is the next turn's.
    cue = template.probe([USER], prompts=True).rpartition(USER["content"])[2]
    ending = template.probe([USER, ASSISTANT]).rpartition(ANSWER)[2]
    followed = template.probe([USER, ASSISTANT, USER]).rpartition(ANSWER)[2].partition(USER["content"])[0]
    if not ending.strip():
        return _next_speakers(template, followed, controls)
    closing = controls(ending)[:1] if ending == cue else controls(ending)
    # What closes the turn wherever it stands. An end-of-text token may follow that, or replace it in a last turn.
    shared = closing[: len(os.path.commonprefix([closing, controls(followed)]))]
    closing = shared or closing
    end = next((index for index, token in enumerate(closing) if token in declared), len(closing) - 1)
    if end < 0:
        return Stops()
    # What also closes reasoning, as gpt-oss's <|end|> does, cannot stop a sampler.
    closes_reasoning = template.reasoning_format and followed.startswith(template.reasoning_format.closing_tag)
    inner = None if shared or closes_reasoning else next(iter(controls(followed)), None)
    return Stops(closing[end], _after_calls(template, closing[end], controls, declared), inner, closing[:end])


def _next_speakers(template: ChatTemplate, before_user: str, controls: Callable[[str], list[int]]) -> Stops:
    """Where nothing closes a turn, as in GLM, the model ends it by naming who speaks next."""
    calling = template.probe([USER, CALLING], WITH_TOOL)
    answered = template.probe([USER, CALLING, RESULT], WITH_TOOL)
    before_result = answered.removeprefix(calling) if calling and answered.startswith(calling) else ""
    return Stops(next(iter(controls(before_user)), None), next(iter(controls(before_result)), None))


def _after_calls(
    template: ChatTemplate, after_answer: int, controls: Callable[[str], list[int]], declared: Sequence[int]
) -> int | None:
    """A token that ends a turn of calls and never stands between two, such as gpt-oss's `<|call|>`."""
    two_calls = CALLING | {"tool_calls": [CALL, CALL | {"id": "zzzCall01"}]}
    rendered = template.probe([USER, two_calls], WITH_TOOL) or template.probe([USER, CALLING], WITH_TOOL)
    _, is_shown, after_first = rendered.partition("zzzValue")
    closing = controls(after_first)
    if not is_shown or not closing or any(token == after_answer or token in declared[:1] for token in closing[-1:]):
        return None
    return closing[-1] if after_answer not in closing and closing.count(closing[-1]) == 1 else None
