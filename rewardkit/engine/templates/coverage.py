"""Whether a chat template shows a conversation's tools and reasoning. Many leave them out without an error."""

from collections.abc import Sequence
from functools import lru_cache

from rewardkit.core.errors import InputError, TemplateError
from rewardkit.core.types import Message
from rewardkit.engine.templates.chat_template import ASSISTANT, REASONING, TOOL, USER, ChatTemplate, Context

USE_ANOTHER = "Give another template as --chat-template-file."
NO_REASONING = (
    "the chat template leaves out reasoning. Add `--chat-template-file reasoning`, which writes it as "
    "<think>...</think>, or give a template of your own there."
)
#: In OpenAI's nested form and in the flat one, as a template may read either.
_MARKED_TOOL = TOOL | {"name": "zzzTool", "function": TOOL["function"] | {"name": "zzzTool"}}
#: A message's role, whether it has text, and how many tools it calls.
Shape = tuple[str, bool, int]


def check_tools_are_shown(template: ChatTemplate, messages: Sequence[Message], context: Context) -> None:
    shapes = tuple(
        (message["role"], bool(message.get("content")), len(message.get("tool_calls") or ())) for message in messages
    )
    if not context.tools and not any(calls or role == "tool" for role, _, calls in shapes):
        return
    if missing := _left_out(template, shapes, bool(context.tools)):
        raise TemplateError(
            f"the chat template leaves out {missing}. Add `--chat-template-file tools`, which writes tools as text, "
            "or give a template of your own there. In a reward's spec, the key is `chat_template_file`."
        )


def check_reasoning_is_shown(template: ChatTemplate, response: Sequence[Message], rendered: str) -> None:
    """For a reward model that is meant to read it."""
    turns = [message for message in response if message["role"] == "assistant"]
    if not template.shows(rendered, (template.parts(turn).reasoning or "" for turn in turns)):
        stripped = f"the chat template strips the reasoning that --show-reasoning asks for. {USE_ANOTHER}"
        # Where a turn's reasoning is shown as a rule, this one's own tags hid it. A policy must not stop a run so.
        is_usually_shown = REASONING in template.probe([USER, ASSISTANT | {"reasoning_content": REASONING}])
        error = InputError if is_usually_shown and len(turns) == 1 else TemplateError
        raise error(stripped if template.reasoning_format else NO_REASONING)


@lru_cache(maxsize=1024)
def _left_out(template: ChatTemplate, shapes: tuple[Shape, ...], has_tools: bool) -> str | None:
    """Renders a conversation of the same shape, with a marker for each part: real text may come out escaped."""
    expected = {"zzzTool": "the tools' definitions"} if has_tools else {}
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, (role, has_text, count) in enumerate(shapes):
        message: Message = {"role": role, "content": f"zzzText{index}z" if has_text else ""}
        if count:
            ids = [f"{index:05}{number:04}" for number in range(count)]  # Mistral wants nine characters
            message["tool_calls"] = [_marked_call(call_id) for call_id in ids]
            expected[f"zzzCall{ids[0]}"] = "tool calls"
            expected |= {f"zzzCall{call_id}": "all but the first tool call of a turn" for call_id in ids[1:]}
            unanswered = ids
        if role == "tool":
            call_id = unanswered.pop(0) if unanswered else "000000000"
            message |= {"tool_call_id": call_id, "name": "zzzFunction", "content": f"zzzText{index}z"}
            expected[message["content"]] = "tool results"
        messages.append(message)
    context = Context([_MARKED_TOOL] if has_tools else None)
    try:
        rendered = template.render(messages, context, prompts=shapes[-1][0] != "assistant")
    except InputError:
        return None  # the real conversation is refused too, in the template's own words
    return next((part for marker, part in expected.items() if marker not in rendered), None)


def _marked_call(call_id: str) -> Message:
    function = {"name": "zzzFunction", "arguments": {"zzzKey": f"zzzCall{call_id}"}}
    return {"id": call_id, "type": "function", "function": function}
