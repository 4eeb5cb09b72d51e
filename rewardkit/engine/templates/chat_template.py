"""A tokenizer's chat template, and how it wants messages written. We find that by rendering probes."""

import json
import os.path
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property
from itertools import product
from typing import Any

from rewardkit.core.errors import InputError, first_line
from rewardkit.core.messages import call_arguments
from rewardkit.core.reasoning import FORMATS, THINK, ParsedResponse, ReasoningFormat, opens_reasoning, split_reasoning
from rewardkit.core.types import Message
from rewardkit.engine.templates.options import KWARGS, TemplateOptions, template_kwargs
from rewardkit.engine.templates.quoting import Quoting
from rewardkit.preference.layouts.columns import tools_of

#: On a message whose content has been parted from its reasoning, and must not be searched for more.
IS_ANSWER = "rewardkit_is_answer"
ANSWER = "zzzAnswer"
REASONING = "zzzReasoning"
USER: Message = {"role": "user", "content": "zzzQuestion"}
ASSISTANT: Message = {"role": "assistant", "content": ANSWER}
ARGUMENTS = {"zzzKey": "zzzValue"}
CALL = {"id": "zzzCall00", "type": "function", "function": {"name": "zzzFunction", "arguments": ARGUMENTS}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "tool_call_id": CALL["id"], "name": "zzzFunction", "content": "zzzResult"}
_SCHEMA = {"type": "object", "properties": {"zzzKey": {"type": "string", "description": "A key."}}, "required": []}
TOOL: Message = {
    "type": "function",
    "function": {"name": "zzzFunction", "description": "A tool.", "parameters": _SCHEMA},
}


@dataclass(frozen=True)
class Context:
    """What a row tells the template besides its messages."""

    tools: Any = None
    kwargs: Mapping[str, Any] | None = None

    @classmethod
    def of_row(cls, meta: Mapping[str, Any]) -> "Context":
        return cls(tools_of(meta), template_kwargs(meta.get(KWARGS)))


PLAIN = Context()
WITH_TOOL = Context([TOOL])


@dataclass(frozen=True)
class Dialect:
    content_as_parts: bool = False
    arguments_as_text: bool = False
    #: Whether a turn that only calls tools must have None as its content.
    null_content: bool = False


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, options: TemplateOptions, control_tokens: Sequence[str] = (), as_given: bool = False
    ) -> None:
        """`as_given` leaves reasoning inside a message's text where it is, as a model's own scoring code does."""
        self.as_given = as_given
        self.tokenizer = tokenizer
        self.options = options
        self._control_tokens = control_tokens

    def render(self, messages: Sequence[Message], context: Context = PLAIN, prompts: bool = False) -> str:
        """The text, with control tokens that a message spells out quoted. `prompts` adds the generation prompt."""
        quoted = Context(self._quoting_messages(context.tools), self._quoting_messages(context.kwargs))
        return self._render([self.adapted(message) for message in messages], quoted, prompts, self.dialect)

    def probe(self, messages: Sequence[Message], context: Context = PLAIN, prompts: bool = False) -> str:
        """`render`, or no text if the template refuses."""
        try:
            return self.render(messages, context, prompts)
        except InputError:
            return ""

    def shows(self, rendered: str, texts: Iterable[str]) -> bool:
        """Whether `rendered` holds every one of the texts, whatever the template did to their blanks."""
        rendered = self.quoting.unquoted(rendered)
        altered = [text for text in texts if text.strip() not in rendered]
        squeezed = "".join(rendered.split()) if altered else ""
        return all("".join(text.split()) in squeezed for text in altered)

    @cached_property
    def source(self) -> str:
        templates = self.tokenizer.chat_template
        return "\n".join(templates.values()) if isinstance(templates, Mapping) else templates

    @cached_property
    def dialect(self) -> Dialect:
        def shows(messages: list[Message], context: Context, dialect: Dialect, text: str) -> bool:
            try:
                rendered = self._render(messages, context, False, dialect)
            except InputError:
                return False
            # A template that wants text prints an object as Python does.
            return text in rendered and str(ARGUMENTS) not in rendered and "'type': 'text'" not in rendered

        forms = (as_parts for as_parts in (False, True) if shows([USER, ASSISTANT], PLAIN, Dialect(as_parts), ANSWER))
        as_parts = next(forms, False)
        dialects = (Dialect(as_parts, *choices) for choices in product((False, True), repeat=2))
        showing_calls = (dialect for dialect in dialects if shows([USER, CALLING], WITH_TOOL, dialect, "zzzValue"))
        return next(showing_calls, Dialect(as_parts))

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """How the template sets reasoning apart. None if it knows of none."""
        for reasoning_format in FORMATS:
            if reasoning_format.opening_tag in self.source:
                return reasoning_format
        # A template that only strips reasoning may name just the tag that closes it.
        for reasoning_format in FORMATS:
            if reasoning_format.closing_tag in self.source and not reasoning_format.answer_headers:
                return reasoning_format
        with_reasoning = ASSISTANT | {"reasoning_content": REASONING}
        rendered = self._probe_as_given([USER, with_reasoning])
        header = os.path.commonprefix([rendered, self._probe_as_given([USER, ASSISTANT])])
        opening, is_shown, rest = rendered.removeprefix(header).partition(REASONING)
        closing = rest.partition(ANSWER)[0]
        if is_shown and opening.strip() and closing.strip():
            return ReasoningFormat(opening.strip(), closing.strip())
        return None

    def parts(self, message: Message) -> ParsedResponse:
        """An assistant turn's reasoning and answer. To a template that knows of none, `<think>` is plain text."""
        content = message.get("content") or ""
        if reasoning := (message.get("reasoning_content") or "").strip():
            return ParsedResponse(reasoning, content, is_closed=bool(content or message.get("tool_calls")))
        reasoning_format = self.reasoning_format
        if reasoning_format is None or message.get(IS_ANSWER):
            return ParsedResponse(None, content)
        # A closing tag alone ends reasoning only where the prompt opens it. Elsewhere the answer just mentions the tag.
        is_marked = reasoning_format.opens(content) or opens_reasoning(content) or self._opens_reasoning
        return split_reasoning(content, reasoning_format) if is_marked else ParsedResponse(None, content)

    def adapted(self, message: Message) -> Message:
        """Quoted, with reasoning where this template looks for it."""
        quoted = self._quoting_messages
        content = message.get("content") or ""
        fields = {name: value for name, value in message.items() if name != IS_ANSWER} | {"content": content}
        if self.as_given:
            return quoted(fields)
        if message["role"] == "developer" and "developer" not in self.source:
            fields["role"] = "system"  # OpenAI's newer name for it
        if message["role"] != "assistant" or self.reasoning_format is None:
            return quoted(fields)
        parts = self.parts(message)
        is_inline = parts.answer != content
        if is_inline and self.reasoning_format == THINK and THINK.closing_tag in content:
            return quoted(fields) | {"content": self.quoting.quoted(content, but=self._tags)}
        # Templates split a turn at a reasoning tag wherever it stands, so one inside the answer is quoted too.
        reasoning = {"reasoning_content": (parts.reasoning or "").strip()} if is_inline else {}
        return quoted(fields | reasoning) | {"content": self.quoting.quoted(parts.answer)}

    @cached_property
    def quoting(self) -> Quoting:
        return Quoting([*self._control_tokens, *self._tags])

    @cached_property
    def _tags(self) -> list[str]:
        tags = None if self.as_given else self.reasoning_format
        return [tags.opening_tag, tags.closing_tag] if tags and not tags.answer_headers else []

    @cached_property
    def _opens_reasoning(self) -> bool:
        prompt = self._probe_as_given([USER], prompts=True)
        return self.reasoning_format is not None and prompt.rstrip().endswith(self.reasoning_format.opening_tag)

    def _quoting_messages(self, value: Any) -> Any:
        """A prompt that mentions `<think>` keeps that token, as it does when the model is served."""
        return self.quoting.quoted(value, but=[tag for tag in self._tags if tag not in self._control_tokens])

    def _probe_as_given(self, messages: list[Message], prompts: bool = False) -> str:
        try:
            return self._render(messages, PLAIN, prompts, self.dialect)
        except InputError:
            return ""

    def _render(self, messages: Sequence[Message], context: Context, prompts: bool, dialect: Dialect) -> str:
        in_dialect = [_in_dialect(message, dialect) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                in_dialect,
                tools=context.tools,
                add_generation_prompt=prompts,
                tokenize=False,
                chat_template=_dated(self.tokenizer.get_chat_template(tools=context.tools), self.options.today),
                **{**self.options.kwargs, **(context.kwargs or {})},
            )
        except Exception as error:
            raise InputError(
                f"the chat template refuses this conversation ({first_line(error)}). "
                "Change its turns, or use --no-chat-template."
            ) from error


@cache
def _dated(template: str, today: date) -> str:
    """Some templates print today's date. A score, and a resumed run, must not change overnight."""
    return re.sub(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: repr(today.strftime(call[2])), template)


def _in_dialect(message: Message, dialect: Dialect) -> Message:
    fields = {name: value for name, value in message.items() if value is not None and value != []}
    if reasoning := fields.pop("reasoning_content", None):
        fields |= {"reasoning_content": reasoning, "thinking": reasoning}  # gpt-oss reads the second
    if "tool_calls" in fields:
        fields["tool_calls"] = [_call_in_dialect(call, dialect) for call in fields["tool_calls"]]
    if dialect.content_as_parts:
        fields["content"] = [{"type": "text", "text": fields.get("content", "")}]
    elif not fields.get("content"):
        fields["content"] = None if dialect.null_content and "tool_calls" in fields else ""
    return fields


def _call_in_dialect(call: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = call_arguments(function)
    encoded = json.dumps(arguments, ensure_ascii=False) if dialect.arguments_as_text else arguments
    envelope = call if "function" in call else {name: call[name] for name in call.keys() & {"id"}}
    return {"type": "function", **envelope, "function": {"name": function.get("name"), "arguments": encoded}}
