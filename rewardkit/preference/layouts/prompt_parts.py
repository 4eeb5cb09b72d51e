"""Columns that could be a part of the prompt. None is left out of it unless the user says so."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.messages import ONLY_TEXT, is_message
from rewardkit.core.types import Content, as_messages, message_text
from rewardkit.preference.layouts.columns import Fields, from_cell
from rewardkit.preference.layouts.conversations import holds_messages
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values.cells import text_of
from rewardkit.preference.values.column_names import SYNONYMS, plain_name

#: A column that names the row's other columns that are only metadata. Files that we write have it, and need no flags.
NOT_IN_PROMPT = "not_in_prompt"
_MEDIA_FILE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|bmp|wav|mp3|flac|ogg|mp4|mov|webm)$", re.IGNORECASE)
_FIELD_OF = {
    name: field for field in ("prompt", "input", "context", "system", "history", "messages") for name in SYNONYMS[field]
}


def refuse_left_out(fields: Fields, prompt: Content) -> None:
    declared = from_cell(fields.take_column(NOT_IN_PROMPT)) if NOT_IN_PROMPT in fields.record else None
    for name in left_out(fields.untaken(), prompt):
        field = _FIELD_OF[plain_name(name)]
        is_declared = isinstance(declared, list | tuple) and name in declared
        # A column is also accounted for if the user has named the field's own column, or has given it another use.
        if is_declared or field in fields.columns or fields.columns.get("prompt") == "":
            continue
        # A question or an instruction may need its passage. Beside `prompt`, it is for a judge or a router.
        if field == "context" and plain_name(fields.column("prompt")) == "prompt":
            continue
        if plain_name(name) not in map(plain_name, fields.columns.values()):
            raise InputError(
                f"`{name}` could be a part of the prompt, but is not in it. {_cure(fields, field, name, prompt)}"
            )


def refuse_media(fields: Fields) -> None:
    """Refuse a row with an image, audio or video. Text that names no such file, such as a Docker image, is allowed."""
    media = from_cell(fields.peek("media"))
    if media is None or isinstance(media, float) or (isinstance(media, list | tuple | Mapping) and not media):
        return
    if (text := text_of(media)) is None or _MEDIA_FILE.search(text):
        raise BadRow(
            f"`{fields.column('media')}` holds a part of the prompt that is not text. {ONLY_TEXT} "
            "If the text is complete without it, say --columns media=."
        )


def left_out(columns: Mapping[str, Any], prompt: Content) -> Iterator[str]:
    """The columns that could be a part of `prompt`, and hold text that it lacks."""
    for name, value in columns.items():
        field = _FIELD_OF.get(plain_name(name))
        if field is None or (field == "messages" and (not isinstance(value, str) or holds_messages(value))):
            continue
        texts = [text for text in map(_squeezed, _texts_in(from_cell(value))) if text]
        if not texts or (field in ("prompt", "messages") and texts[0].isdecimal()):  # an id
            continue
        turns = as_messages(prompt, "user")
        turn_texts = [_squeezed(message_text(turn)) for turn in turns]
        is_transcript = field == "messages" or (field == "prompt" and not isinstance(prompt, str))
        user_texts = [text for text, turn in zip(turn_texts, turns, strict=True) if turn["role"] == "user"]
        if is_transcript and user_texts and user_texts[-1] in "".join(texts):
            continue  # the same conversation, written out in some template
        prompt_text = "".join(turn_texts)
        if any(text not in prompt_text for text in texts):
            yield name


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [value.get("content") or value.get("value")] if is_message(value) else list(value.values())
    if isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts_in(item))
    elif (text := text_of(value)) is not None:
        yield text


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _cure(fields: Fields, field: str, name: str, prompt: Content) -> str:
    column = fields.column(field) if field in ("prompt", "system") and fields.column(field) != name else ""
    if field == "prompt" and not column:
        column = name
    omit = f"--columns {field}={column} to leave it out"
    if not isinstance(prompt, str) or field in ("system", "history", "messages"):
        return f"Put it into the prompt, or say {omit}."
    if field != "prompt":
        place = "after" if field == "input" else "before"
        return f"Say --columns {field}={name} to put it {place} the prompt, or {omit}."
    prepend = f"--columns context={name} to put it before `{column}`"
    return f"Say {prepend}, --columns input={name} to put it after, or {omit}."
