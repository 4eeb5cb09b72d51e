"""From the tokens of a sampled turn to an assistant message, with its reasoning and its tool calls."""

import json
import re
from collections.abc import Callable
from copy import copy
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from rewardkit.core.errors import TemplateError, first_line
from rewardkit.core.messages import call_arguments, read_messages
from rewardkit.core.types import Message
from rewardkit.engine.templates.chat_template import CALL, CALLING, TOOL, USER
from rewardkit.engine.tokens.packing import Ids
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer

#: The name of the call that stands for one that cannot be read. Its arguments are the `text` and the `error`.
#: As a call, it can be answered by a tool message under any template.
MALFORMED_CALL = "malformed_call"
#: Hermes's format, which Qwen, SmolLM and our own `tools` template write.
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
#: A call's name and arguments.
Function = dict[str, Any]


class TurnParser:
    def __init__(self, renderer: PolicyRenderer) -> None:
        self.renderer = renderer

    def message(
        self, prompt: Ids, turn: Ids, tools: Any = None, first_call: int = 0, trim: Callable[[str], str] = str
    ) -> Message:
        """Calls are read only where `tools` were offered. They are numbered from `first_call`."""
        text = trim(self.renderer.decode([], prompt, turn))
        parsed = self.renderer.parse(prompt, text)
        content = parsed.answer if parsed else text
        functions: list[Function] = []
        if tools:
            content, functions = self._split_calls(self._response_template, prompt, turn, content, tools)
        message: Message = {"role": "assistant", "content": content}
        if parsed and (reasoning := (parsed.reasoning or "").strip()):
            message["reasoning_content"] = reasoning
        if functions:
            message["tool_calls"] = [
                {"id": f"call{number:05}", "type": "function", "function": function}  # Mistral wants nine characters
                for number, function in enumerate(functions, first_call)
            ]
        return message

    def check_calls_can_be_read(self) -> None:
        _ = self._response_template

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """What reads back a call that the chat template has written: None for tagged JSON, or a declared parser."""
        example = self.renderer.render([USER], [[CALLING]], {"tools": [TOOL]})
        [turn] = example.responses
        text = self.renderer.decode([], example.prompt, turn)

        def reads_it_back(template: dict[str, Any] | None) -> bool:
            return self._split_calls(template, example.prompt, turn, text, [TOOL])[1] == [CALL["function"]]

        if (declared := getattr(self.renderer.tokenizer, "response_template", None)) and reads_it_back(declared):
            return declared
        if reads_it_back(None):
            return None
        if (known := _known_to_trl(self.renderer.tokenizer)) and reads_it_back(known):
            return known
        raise TemplateError(
            "the tokenizer has no `response_template` that reads this chat template's tool calls. Set one; or "
            "install rewardkit[trl], which has those of many models; or add `--chat-template-file tools`, which "
            "writes calls as <tool_call>JSON</tool_call>."
        )

    def _split_calls(
        self, template: dict[str, Any] | None, prompt: Ids, turn: Ids, answer: str, tools: list[Any]
    ) -> tuple[str, list[Function]]:
        """The turn's text without its calls, and the calls."""
        if template is None:
            functions = [function for text in _TAGGED_CALL.findall(answer) for function in _from_json(text.strip())]
            return _TAGGED_CALL.sub("", answer).strip() if functions else answer, functions
        try:
            parsed = self.renderer.tokenizer.parse_response(turn, template, prefix=prompt, tools=tools)
            [message] = read_messages([{"role": "assistant"} | parsed])
            functions = [_checked(call.get("function", call)) for call in message.get("tool_calls", ())]
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            return "", [_malformed(answer, error)]
        return message["content"].strip() if functions else answer, functions


def _known_to_trl(tokenizer: Any) -> dict[str, Any] | None:
    if not find_spec("trl"):
        return None
    from trl.chat_template_utils import add_response_schema

    try:
        return add_response_schema(copy(tokenizer)).response_template
    except ValueError:
        return None


def _from_json(text: str) -> list[Function]:
    """One call, or a list of them, as SmolLM2 writes."""
    try:
        value = json.loads(text)
        return list(map(_checked, value if isinstance(value, list) else [value]))
    except (ValueError, RecursionError) as error:
        return [_malformed(text, error)]


def _checked(function: Any) -> Function:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a call is a JSON object with a `name` and `arguments`")
    if "arguments" not in function and len(function) > 1:
        raise ValueError("a call has its arguments under `arguments`")
    checked = {"name": function["name"], "arguments": dict(call_arguments(function))}
    # JSON can spell NaN and half of a surrogate pair, which no log or tokenizer takes.
    json.dumps(checked, ensure_ascii=False, allow_nan=False).encode()
    return checked


def _malformed(text: str, error: Exception) -> Function:
    return {"name": MALFORMED_CALL, "arguments": {"text": text, "error": first_line(error).partition(": ")[2]}}
