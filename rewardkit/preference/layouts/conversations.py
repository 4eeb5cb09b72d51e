"""Prompts and responses: text, chat messages, ShareGPT turns and whole transcripts."""

import os.path
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.messages import REASONING_KEYS, ROLES, is_message, read_messages
from rewardkit.core.types import Content, Message, as_messages
from rewardkit.preference.layouts.columns import from_cell, from_text
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values.cells import Cell, text_of

_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_OPENS_AS_MESSAGES = re.compile(r"""\s*\[\s*{\s*["'](role|from|content)["']\s*:""")
_IN_PLACE_OF_TEXT = ("tool_calls", "function_call", "refusal", "audio", *REASONING_KEYS)
_ASSISTANT = "\n\nAssistant:"


def holds_messages(text: Any) -> bool:
    """Whether text is exactly a list of messages, as JSON or as pandas writes it."""
    turns = from_text(text) if isinstance(text, str) and _OPENS_AS_MESSAGES.match(text) else None
    return isinstance(turns, list) and all(map(is_message, turns))


def content(value: Any, name: str) -> Content:
    """The value of the column `name` as a prompt or a response: text, or checked messages."""
    if type(value) is str:
        return _text(value, name)
    turns = from_cell(value)
    turns = [turns] if is_message(turns) else turns
    if isinstance(turns, list | tuple) and turns and all(map(is_message, turns)):
        return _messages(turns, name)
    if isinstance(turns, Cell) and _OPENS_AS_MESSAGES.match(turns):
        raise BadRow(f"`{name}` opens as a list of messages, but cannot be read as one. Write it as whole JSON.")
    if (text := text_of(value)) is not None:
        return _text(text, name)
    if value is None:
        raise BadRow(f"`{name}` is missing. Fill it in, or name its column with --columns {name}=NAME.")
    raise BadRow(f"`{name}` holds {value!r:.60}. Give text, or a list of role/content messages.")


def _text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"`{name}` holds half of a character at position {error.start}. Remove it.") from None
    return text


def _messages(turns: Sequence[Mapping[str, Any]], name: str) -> list[Message]:
    checked = [_checked(turn, name) for turn in turns]
    try:
        messages = read_messages(checked)
    except InputError as error:
        raise BadRow(f"in `{name}`, {error}") from None
    for message in messages:
        if message["role"] not in ROLES:
            raise BadRow(f"`{name}` has a turn by {message['role']!r}. Use system, user, assistant or tool.")
        _text(message["content"], name)
        _text(str(message.get("reasoning_content", "")), name)
    return messages


def _checked(turn: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """A turn whose number or date has become text. An empty turn is refused."""
    if "role" not in turn and "from" not in turn:
        return turn
    text_key = "content" if "role" in turn else "value"
    value = turn.get(text_key)
    if value is None and not any(turn.get(key) for key in _IN_PLACE_OF_TEXT):
        raise BadRow(f"`{name}` has a turn whose `{text_key}` is missing. Fill it in.")
    text = None if type(value) is str else text_of(value)
    return turn if text is None else {**turn, text_key: text}


def dialogue(exchanges: Iterable[Sequence[Any]]) -> list[Message]:
    """Messages from (user text, assistant text) pairs."""
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for texts in exchanges for role, text in zip(roles, texts, strict=True)]


def is_transcript(text: Content) -> bool:
    return isinstance(text, str) and text.lstrip("\n").startswith("Human:") and _ASSISTANT in text


def transcript_turns(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text.lstrip("\n"))
    turns: list[Message] = []
    for speaker, utterance in zip(parts[::2], parts[1::2], strict=True):
        # Many templates insist that speakers take turns.
        if turns and turns[-1]["role"] == ROLES[speaker.lower()]:
            turns[-1]["content"] += f"\n\n{utterance}"
        else:
            turns.append({"role": ROLES[speaker.lower()], "content": utterance})
    return turns


def split_transcripts(texts: Sequence[str]) -> tuple[list[Message], list[Content]]:
    """(prompt, responses). The prompt is the shared prefix up to an "Assistant:", which a response may also quote."""
    shared = os.path.commonprefix(texts)
    while (end := shared.rfind(_ASSISTANT)) >= 0:
        shared = shared[:end]
        turns = transcript_turns(shared)
        if turns[-1]["role"] == "user":
            responses = (text[end + len(_ASSISTANT) :].removeprefix(" ") for text in texts)
            return turns, [as_messages(response, "assistant") for response in responses]
    raise BadRow("the transcripts differ before the first response. Give them the same opening.")


def split_chats(chats: Sequence[list[Message]]) -> tuple[list[Message], list[Content]]:
    """(the turns that all chats share, the rest of each chat)."""
    first = chats[0]
    shared = 0
    is_one_response = len(chats) == 1 and first[0]["role"] == "assistant"
    while not is_one_response and all(shared < len(chat) - 1 and chat[shared] == first[shared] for chat in chats):
        shared += 1
    if any(chat[shared]["role"] != "assistant" for chat in chats):
        raise BadRow("a response begins with a turn that is not the assistant's. Give all responses one prompt.")
    return first[:shared], [chat[shared:] for chat in chats]


def split_texts(texts: Sequence[str]) -> tuple[str, list[Content]]:
    """(the complete words that all texts begin with, the rest of each text)."""
    shared = os.path.commonprefix(texts)
    end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    return shared[:end], [text[end:] for text in texts]
