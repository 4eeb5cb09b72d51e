"""The canonical form of a chat message, and the conversion of other forms to it.

A message has a `role` and text as its `content`. An assistant's may have `reasoning_content` and `tool_calls`.
A call keeps the form that it came in, nested or flat, as judges' cache keys and runs' fingerprints hold its text.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import split_reasoning

Message = dict[str, Any]

#: Where a message may hold its reasoning. The first is the canonical one.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
#: ShareGPT's and ms-swift's turns whose text is a tool call.
_CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
#: What OpenAI's Responses API lists among its messages, with no role.
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text", "redacted_thinking")
_MEDIA = ("image", "audio", "video", "file", "document")
_MEDIA_PARTS = tuple(form.format(kind) for kind in _MEDIA for form in ("{}", "{}_url", "input_{}", "output_{}"))
_PARTS = (*_TEXT_PARTS, *_REASONING_PARTS, *_MEDIA_PARTS, "tool_use", "tool_result")
ONLY_TEXT = "Only text is supported: images, audio, video and files are not."


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value or value.get("type") in _ITEM_TYPES)


def read_messages(turns: Iterable[Mapping[str, Any]]) -> list[Message]:
    """The turns as canonical messages. Reading them again changes nothing. An unknown role is kept."""
    messages: list[Message] = []
    awaits_answer = False
    for turn in turns:
        has_role = "role" in turn or "from" in turn
        is_call = _speaker(turn) in _CALL_ROLES if has_role else turn["type"] == "function_call"
        for message in _read_turn(turn if has_role else _item_as_turn(turn)):
            # Where calls and reasoning are turns of their own, they are still part of one assistant turn.
            is_part = (is_call or awaits_answer) and messages and messages[-1]["role"] == message["role"] == "assistant"
            messages.append(_merged(messages.pop(), message) if is_part else message)
        awaits_answer = not has_role and turn["type"] == "reasoning"
    return messages


def read_conversation(messages: Any) -> list[Message]:
    """What a user's code gives as a chat: messages, or the text of one user turn."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages or not all(map(is_message, messages)):
        raise InputError(f"a conversation is a list of role/content messages, not {messages!r:.80}")
    return read_messages(messages)


def _speaker(turn: Mapping[str, Any]) -> str:
    return str(turn["role"] if "role" in turn else turn["from"]).strip().lower()


def _item_as_turn(item: Mapping[str, Any]) -> Message:
    if item["type"] == "reasoning":
        return {"role": "assistant", "content": item.get("content") or item.get("summary")}
    if item["type"] == "function_call_output":
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return {"role": "assistant", "tool_calls": [_call(item.get("name"), item.get("arguments"), item.get("call_id"))]}


def _call(name: Any, arguments: Any, call_id: Any = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": {} if arguments is None else arguments}}
    return {"id": call_id, **call} if call_id else call


def _merged(first: Message, second: Message) -> Message:
    texts = first.keys() & second.keys() & {"content", "reasoning_content"}
    added = {key: first[key] + second[key] for key in texts}
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return first | second | added | ({"tool_calls": calls} if calls else {})


def _read_turn(turn: Mapping[str, Any]) -> Iterator[Message]:
    role_key, text_key = ("role", "content") if "role" in turn else ("from", "value")
    speaker = _speaker(turn)
    content = turn.get(text_key)
    other_keys = {key: value for key, value in turn.items() if key not in (role_key, text_key) and value is not None}
    message = {"role": ROLES.get(speaker, str(turn[role_key])), "content": "", **other_keys}
    for key in ("image", "images", "audio"):
        if other_keys.get(key):
            raise InputError(f"a message has `{key}`. {ONLY_TEXT}")
    if speaker in _CALL_ROLES:
        message |= _parse_calls(content, speaker)
    elif isinstance(content, str):
        message["content"] = content
    elif message["role"] == "tool" and content is not None and not _are_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif content is not None:
        parts = list(content) if isinstance(content, list | tuple) else [content]
        results = [part for part in parts if _type_of(part) == "tool_result"]
        for part in results:  # Anthropic's format puts them in a user turn
            yield from _read_turn(
                {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            )
        if results and len(results) == len(parts):
            return
        message |= _read_parts([part for part in parts if part not in results])
    yield _with_canonical_keys(message) if other_keys and message["role"] == "assistant" else message


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not other JSON that happens to have a `type`."""
    if not isinstance(content, list | tuple) or not content:
        return False
    return all(_type_of(part) in _PARTS and _type_of(part) not in ("file", "document") for part in content)


def _read_parts(parts: list[Any]) -> Message:
    texts = []
    reasoning = []
    calls = []
    for part in parts:
        kind = _type_of(part)
        if kind in _TEXT_PARTS:
            texts.append(_text_of_part(part))
        elif kind in _REASONING_PARTS:
            reasoning.append("" if kind == "redacted_thinking" else _text_of_part(part))
        elif kind == "tool_use":
            calls.append(_call(part.get("name"), part.get("input"), part.get("id")))
        elif kind in _MEDIA_PARTS:
            raise InputError(f"a message has a part of the type `{kind}`. {ONLY_TEXT}")
        else:
            raise InputError(
                f"a message's content holds {part!r:.60}. Give text, or a list of parts of the type `text`."
            )
    extras = {"reasoning_content": "\n\n".join(filter(None, reasoning)), "tool_calls": calls}
    return {"content": "".join(texts)} | {key: value for key, value in extras.items() if value}


def _text_of_part(part: Mapping[str, Any]) -> str:
    text = part.get("text") if part.get(part["type"]) is None else part[part["type"]]
    if isinstance(text, list):  # Mistral's thinking holds parts of its own
        return _read_parts(text)["content"]
    if not isinstance(text, str):
        raise InputError(f"a message has a part of the type `{part['type']}` with no text. Fill it in.")
    return text


def _parse_calls(content: Any, speaker: str) -> Message:
    """The message keys for one call or a list of calls, written as JSON, which reasoning may precede."""
    parts = split_reasoning(content) if isinstance(content, str) and content.lstrip().startswith("<") else None
    calls = _as_call_list(parts.answer if parts else content)
    if not calls or not all("name" in call.get("function", call) for call in calls):
        raise InputError(f"a `{speaker}` turn holds {content!r:.60}. Write it as JSON, with `name` and `arguments`.")
    nested = [
        call if "function" in call else _call(call["name"], call.get("arguments"), call.get("id")) for call in calls
    ]
    reasoning = {"reasoning_content": parts.reasoning.strip()} if parts and parts.reasoning else {}
    return {**reasoning, "tool_calls": nested}


def _as_call_list(calls: Any) -> list[Any] | None:
    """A call, a list of calls, or the JSON text of either, as a list. None for anything else."""
    try:
        calls = json.loads(calls or "[]") if isinstance(calls, str) else calls
    except (ValueError, RecursionError):
        return None
    calls = list(calls) if isinstance(calls, list | tuple) else [calls]
    are_calls = all(isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls)
    return calls if are_calls else None


def _with_canonical_keys(message: Message) -> Message:
    """Move an assistant's refusal to `content`, its reasoning to `reasoning_content`, its calls to `tool_calls`."""
    if message.get("refusal") and isinstance(message["refusal"], str):
        refusal = message.pop("refusal")
        if refusal not in message["content"]:
            message["content"] = "\n\n".join(filter(None, (message["content"], refusal)))
    for key in REASONING_KEYS[1:]:
        if message.get(key) and isinstance(message[key], str):
            reasoning = message.pop(key)
            message["reasoning_content"] = message.get("reasoning_content") or reasoning
    if not isinstance(message.get("reasoning_content", ""), str):
        raise InputError(f"a message's `reasoning_content` is {message['reasoning_content']!r:.60}. Give text.")
    if message.get("function_call") and not message.get("tool_calls"):
        message |= _parse_calls(message.pop("function_call"), "function_call")
    if "tool_calls" in message:
        if (calls := _as_call_list(message["tool_calls"])) is None:
            raise InputError(f"a message's `tool_calls` is {message['tool_calls']!r:.60}. Give a list of calls.")
        message["tool_calls"] = calls
    return message


def without_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name not in REASONING_KEYS}


def call_arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tool call's arguments, which OpenAI's format holds as JSON text and transformers' as an object."""
    arguments = function.get("arguments") or {}
    try:
        decoded = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, Mapping):
        raise InputError(
            f"a call to {function.get('name')} has the arguments {arguments!r:.60}. Write them as a JSON object."
        )
    return decoded
