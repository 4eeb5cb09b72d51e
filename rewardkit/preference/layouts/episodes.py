"""Agent logs that are rated as a whole. The response is the episode, with every tool call in it."""

from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Message
from rewardkit.preference.layouts.columns import Fields
from rewardkit.preference.layouts.step_layouts import Labels, Parsed
from rewardkit.preference.values import labels
from rewardkit.preference.values.column_names import EPISODE_COLUMNS, plain_name

LAYOUT = "episodes"


def is_episode(fields: Fields, turns: list[Message], only_prompts: bool) -> bool:
    """Whether a conversation is one agent episode. With `only_prompts`, a rating alone does not make it one."""
    if not any(turn["role"] == "assistant" for turn in turns):
        return False
    if plain_name(fields.column("messages")) in EPISODE_COLUMNS or fields.is_mapped("reward"):
        return True
    if only_prompts:
        return False
    if turns[-1]["role"] == "assistant":
        uses_tools = fields.filled("tools") or any(turn.get("tool_calls") for turn in turns)
        return uses_tools and fields.filled("reward") and not _has_label(fields)
    return fields.filled("reward") or _has_label(fields)


def split(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """The prompt and the episode. A greeting before the user's first turn belongs to the prompt."""
    assistant_turns = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    first_user_turn = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), 0)
    start = next(
        (index for index in assistant_turns if index > first_user_turn or turns[index].get("tool_calls")),
        assistant_turns[0],
    )
    return turns[:start], turns[start:]


def rating(fields: Fields, label_map: Labels) -> Parsed:
    field = "label" if fields.filled("label") and not fields.is_mapped("reward") else "reward"
    if not fields.filled(field):
        return {"kind": "reply", "layout": LAYOUT}
    value = fields.take(field)
    if fields.columns.get("label") == "":
        return {"kind": "reply", "layout": LAYOUT, "meta": {fields.column(field): value}}
    return {"kind": "thumb", "layout": f"rated {LAYOUT}", "desirable": _succeeded(fields, field, value, label_map)}


def _has_label(fields: Fields) -> bool:
    """Whether the record has a label, even if the command ignores labels."""
    columns = {field: name for field, name in fields.columns.items() if name or field != "label"}
    return Fields(fields.record, columns).filled("label")


def _succeeded(fields: Fields, field: str, value: Any, label_map: Labels) -> bool:
    try:
        return labels.is_desirable(value, label_map)
    except InputError:
        raise InputError(
            f"`{fields.column(field)}` is {value!r:.40}, and an episode's rating is a success or a failure, such as 1 "
            "or 0. Say what each rating means, as in --labels 1=up,0.5=down,0=down, or leave it alone with "
            f"--columns label=. If the dialogue is a prompt, say --columns prompt={fields.column('messages')}."
        ) from None
