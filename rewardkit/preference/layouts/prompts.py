"""Putting a record's prompt together, from its own columns and from what its responses repeat."""

from collections.abc import Sequence

from rewardkit.core.types import Content, Message, as_messages, as_text
from rewardkit.preference.layouts import conversations
from rewardkit.preference.layouts.columns import Fields, from_cell
from rewardkit.preference.layouts.conversations import content
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values.cells import text_of
from rewardkit.preference.values.column_names import plain_name


def prompt_from_columns(fields: Fields) -> Content | None:
    """The prompt in the record's `prompt` column, with its history, context and input. None if it has none."""
    if fields.columns.get("prompt") == "":
        return ""
    if fields.peek("prompt") is None:
        return None
    prompt = content(fields.take("prompt"), "prompt")
    if conversations.is_transcript(prompt) and str(prompt).rstrip().endswith("Assistant:"):
        return conversations.transcript_turns(str(prompt).rstrip())[:-1]
    # Alpaca's layout spreads a prompt over `history`, `instruction` and `input`.
    is_alpaca = plain_name(fields.column("prompt")) == "instruction" or fields.is_mapped("input")
    if isinstance(prompt, str):
        before = _part(fields, "context") if fields.is_mapped("context") else []
        after = _part(fields, "input") if is_alpaca else []
        prompt = "\n\n".join([*before, prompt, *after])
    earlier = _history(fields)
    return earlier + as_messages(prompt, "user") if earlier else prompt


def _part(fields: Fields, field: str) -> list[str]:
    """The paragraphs that a column adds to the prompt."""
    if not fields.filled(field):
        return []
    value = fields.take(field)
    if value != value:  # records that were taken from a DataFrame hold an empty cell as NaN
        return []
    passages = from_cell(value) if field == "context" else None
    if isinstance(passages, list) and all(isinstance(passage, str) for passage in passages):
        return passages
    return [text_of(value) or str(value)]


def _history(fields: Fields) -> list[Message]:
    items = fields.sequence("history") or []
    if all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        items = conversations.dialogue(items)
    return as_messages(content(items, "history"), "user") if items else []


def required(prompt: Content | None, fields: Fields) -> Content:
    if prompt is None and fields.has("prompt"):
        raise BadRow(f"`{fields.column('prompt')}` is missing. Fill it in.")
    if prompt is None:
        raise BadRow(
            f"no prompt among the columns {', '.join(map(str, fields.record))}. Name it with --columns prompt=NAME "
            "(likewise chosen, rejected, response), or use --columns prompt= if there is none."
        )
    return prompt


def separate(fields: Fields, responses: list[Content]) -> tuple[Content, tuple[Content, ...], str]:
    """(prompt, responses without it, the layout's name if they are chosen and rejected)."""
    texts = [response for response in responses if isinstance(response, str)]
    chats = [response for response in responses if isinstance(response, list)]
    shared: list[Message] = []
    layout = "plain pairs"
    if not texts:
        shared, responses = conversations.split_chats(chats)
        layout = "chat pairs"
    elif not chats and all(map(conversations.is_transcript, texts)):
        shared, responses = conversations.split_transcripts(texts)
        layout = "whole transcripts"
    if any(turn["role"] == "user" for turn in shared):
        return _merged_prompt(shared, fields), tuple(responses), layout
    prompt = _separate_prompt(responses, fields)
    if prompt is None and len(texts) > 1 and not chats and not _may_hold_a_prompt(fields):
        opening, responses = conversations.split_texts(texts)
        layout = "texts that open alike"
        prompt = opening or None
    prompt = required(prompt, fields)
    if shared:
        system = [turn for turn in shared if turn["role"] == "system"]
        turns = system + [turn for turn in as_messages(prompt, "user") if turn not in system]
        prompt = turns + [turn for turn in shared if turn not in system]
    return prompt, tuple(responses), layout


def _may_hold_a_prompt(fields: Fields) -> bool:
    """Whether some column could be the prompt. If so, the responses' common prefix may be a coincidence."""
    return fields.has("prompt") or any(isinstance(text, str) and " " in text for text in fields.rest().values())


def _contains(turns: Sequence[Message], message: Message) -> bool:
    text = message["content"].strip()
    return any(turn["role"] == message["role"] and text in turn["content"] for turn in turns)


def _merged_prompt(shared: list[Message], fields: Fields) -> list[Message]:
    """The turns that the responses share, after any earlier ones that only the prompt column has."""
    prompt = prompt_from_columns(fields) or []
    missing = [turn for turn in as_messages(prompt, "user") if not _contains(shared, turn)]
    if isinstance(prompt, str) and missing:
        for field in ("prompt", "input", "context"):
            fields.put_back(field)
        return shared
    return missing + shared


def _separate_prompt(responses: Sequence[Content], fields: Fields) -> Content | None:
    """The prompt of responses that do not hold it."""
    turns = content(fields.peek("messages"), "messages") if fields.filled("messages") else ""
    if isinstance(turns, str):
        return prompt_from_columns(fields)
    fields.take("messages")
    response_texts = (as_text(response, "assistant") for response in responses)
    if turns[-1]["role"] == "assistant" and turns[-1]["content"] in response_texts:
        turns = turns[:-1]
    if turns and turns[-1]["role"] in ("user", "tool"):
        return _merged_prompt(turns, fields)
    if not fields.filled("prompt"):
        raise BadRow(f"`{fields.column('messages')}` is the prompt, but does not end with the user. End it there.")
    prompt = required(prompt_from_columns(fields), fields)
    if _contains(turns, as_messages(prompt, "user")[-1]):
        fields.put_back("messages")
        return prompt
    return turns + as_messages(prompt, "user")
