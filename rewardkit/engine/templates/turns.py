"""One assistant turn as a model would write it: after the template's generation prompt, with its reasoning.

A template's own rendering of a finished conversation is often another text. It may drop the reasoning, lack the tag
with which the generation prompt ends, or rewrite earlier turns.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rewardkit.core.errors import InputError, TemplateError
from rewardkit.core.reasoning import THINK, ParsedResponse, ReasoningFormat
from rewardkit.core.types import Message
from rewardkit.engine.templates.chat_template import IS_ANSWER, REASONING, USER, ChatTemplate, Context
from rewardkit.engine.templates.coverage import NO_REASONING, USE_ANOTHER

_END_OF_HISTORY = "zzzEndOfHistory"
#: The variables by which templates turn reasoning on.
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Turn:
    prompt: str
    #: It may run past the turn's stop token, or lack one.
    completion: str
    #: False for reasoning that never closes, after which no stop token is learnt.
    is_finished: bool = True


@dataclass(frozen=True)
class Prefill:
    """The reasoning tags with which a generation prompt ends."""

    text: str = ""
    is_open: bool = False

    @property
    def rules_out_reasoning(self) -> bool:
        return bool(self.text) and not self.is_open


def prefill_of(prompt: str, reasoning_format: ReasoningFormat | None) -> Prefill:
    if reasoning_format is None or reasoning_format.answer_headers:
        return Prefill()
    tail = prompt[-(len(reasoning_format.opening_tag) + len(reasoning_format.closing_tag) + 16) :]
    tags = re.search(rf"{_empty_block(reasoning_format)}\Z", tail)
    text = tags[0] if tags else ""
    return Prefill(text, bool(text) and reasoning_format.closing_tag not in text)


def _empty_block(reasoning_format: ReasoningFormat) -> str:
    return rf"(?:{re.escape(reasoning_format.opening_tag)}\s*)?(?:{re.escape(reasoning_format.closing_tag)}\s*)?"


def sampled_turn(template: ChatTemplate, history: Sequence[Message], message: Message, context: Context) -> Turn:
    prompt = template.render(history, context, prompts=True)
    prefill = prefill_of(prompt, template.reasoning_format)
    parts = template.parts(message)
    reasoning = (parts.reasoning or "").strip()
    if reasoning and prefill.rules_out_reasoning:
        raise TemplateError(
            "the response has reasoning, and the chat template's prompt rules that out. "
            f"Turn it on with --chat-template-kwargs{_switch(template)}, or remove the reasoning."
        )
    plain = {name: value for name, value in message.items() if name != "reasoning_content"}
    plain |= {"content": parts.answer, IS_ANSWER: True}

    def after_header(turn: Message) -> str:
        return _after_header(template, history, turn, context, prompt.removesuffix(prefill.text), prefill)

    body = after_header(plain)
    if not reasoning and body.startswith(prefill.text):
        return _checked(template, Turn(prompt, body.removeprefix(prefill.text)), parts)
    if not prefill.rules_out_reasoning:
        # A marker stands in for the reasoning, as a template treats none at all in another way.
        reasoned = after_header(plain | {"reasoning_content": REASONING})
        before, is_shown, after = reasoned.removeprefix(prefill.text).partition(REASONING)
        if is_shown and reasoned.startswith(prefill.text):
            completion = before + template.quoting.quoted(reasoning) + (after if parts.is_closed else "")
            return _checked(template, Turn(prompt, completion, parts.is_closed), parts)
    return _checked(template, Turn(prompt, _spliced(template, prefill, parts, body), parts.is_closed), parts)


def _after_header(
    template: ChatTemplate, history: Sequence[Message], turn: Message, context: Context, header: str, prefill: Prefill
) -> str:
    """What the template writes for `turn`. `header` is the generation prompt without its `prefill`."""
    rendered = template.render([*history, turn], context)
    if rendered.startswith(header):
        return rendered.removeprefix(header)
    # Earlier turns were rewritten, so only what follows the last of them can be compared.
    marked = [*history[:-1], {**(history[-1] if history else USER), "content": _END_OF_HISTORY}]
    cue = template.render(marked, context, prompts=True).rpartition(_END_OF_HISTORY)[2].removesuffix(prefill.text)
    _, is_found, tail = template.render([*marked, turn], context).rpartition(_END_OF_HISTORY)
    if not is_found or not tail.startswith(cue):
        raise InputError(f"the chat template does not write this turn after its own generation prompt. {USE_ANOTHER}")
    return tail.removeprefix(cue)


def _spliced(template: ChatTemplate, prefill: Prefill, parts: ParsedResponse, body: str) -> str:
    """For a template that drops the reasoning of a finished turn: we write the block that the model would."""
    if (reasoning_format := template.reasoning_format) is None:
        raise TemplateError(NO_REASONING)
    if reasoning_format.answer_headers:
        raise TemplateError(f"the chat template leaves out this turn's reasoning. {USE_ANOTHER}")
    answer = re.sub(rf"\A{_empty_block(reasoning_format)}", "", body)
    if prefill.rules_out_reasoning:
        return answer
    opening = prefill.text or reasoning_format.opening_tag
    reasoning = parts.reasoning or ""
    gap = parts.gap if reasoning_format is THINK else ""
    has_blanks = bool(gap) or reasoning != reasoning.strip()
    if not has_blanks and (opening.endswith("\n") or not prefill.is_open):
        # As DeepSeek-R1 and Gemma 4 lay it out.
        reasoning = f"\n{reasoning}\n" if parts.is_closed else f"\n{reasoning}"
        gap = "\n\n" if reasoning_format is THINK else ""
    block = reasoning.removeprefix("\n") if opening.endswith("\n") else reasoning
    closing = reasoning_format.closing_tag + gap + answer if parts.is_closed else ""
    return ("" if prefill.is_open else opening) + template.quoting.quoted(block) + closing


def _checked(template: ChatTemplate, turn: Turn, parts: ParsedResponse) -> Turn:
    if not template.shows(turn.completion, [parts.answer]):
        raise InputError(f"the chat template leaves out some of this response's text. {USE_ANOTHER}")
    return turn


def _switch(template: ChatTemplate) -> str:
    """The value of `--chat-template-kwargs` that lets this template's model reason."""
    for name in _SWITCHES:
        prompt = template.probe([USER], Context(kwargs={name: True}), prompts=True)
        if prompt and not prefill_of(prompt, template.reasoning_format).rules_out_reasoning:
            return f" '{{{name}: true}}'"
    return ""
