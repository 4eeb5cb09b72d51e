"""Feedback on single assistant turns of a dialogue. Each such turn is a row, whose prompt is all that came before."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rewardkit.core.types import Message
from rewardkit.preference.layouts.columns import Fields, Record, from_cell
from rewardkit.preference.layouts.conversations import content
from rewardkit.preference.rows import BadRow
from rewardkit.preference.values import labels
from rewardkit.preference.values.cells import text_of

#: The column that gives such a row's index among its dialogue's messages, from 0.
MARKED_TURN = "marked_turn"
_RATING_KEYS = ("rating", "label", "thumbs", "feedback")
#: Whether to train on a turn, in OpenAI's fine-tuning format and in ms-swift's.
_WEIGHT_KEYS = ("weight", "loss")
_OTHER_LAYOUTS = ("chosen", "rejected", "response_a", "response", "responses", "ranked")


@dataclass
class MarkedTurns:
    records: list[Record] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # a reason for each turn


def marked_turns(record: Any, columns: Mapping[str, str], label_map: Mapping[str, str]) -> MarkedTurns | None:
    """A record for each assistant turn with a rating or a weight. None if the record has no such turn."""
    if not isinstance(record, dict) or columns.get("label") == "":
        return None
    fields = Fields(record, columns)
    raw = from_cell(fields.peek("messages"))
    if not isinstance(raw, list) or any(map(fields.filled, _OTHER_LAYOUTS)):
        return None
    keys = (columns["label"],) if "label" in columns else _RATING_KEYS
    if not any(isinstance(turn, Mapping) and not turn.keys().isdisjoint(keys + _WEIGHT_KEYS) for turn in raw):
        return None
    turns = content(raw, "messages")
    assert not isinstance(turns, str)
    answers = {index: turn for index, turn in enumerate(turns) if turn["role"] == "assistant"}
    ratings = {
        index: rating for index, turn in answers.items() if (rating := _rating(turn, keys, label_map)) is not None
    }
    has_weights = any(key in turn for turn in answers.values() for key in _WEIGHT_KEYS)
    if not ratings and not has_weights:
        return None
    # Without their marks, which a reward must not be able to read.
    unmarked = [{key: value for key, value in turn.items() if key not in keys + _WEIGHT_KEYS} for turn in turns]
    row_label = fields.peek("label") if fields.filled("label") else fields.peek("reward")
    marked = MarkedTurns()
    for index in ratings or answers:
        is_trained = _is_trained(answers[index])
        if ratings or {"0", "1"} <= label_map.keys():
            label = ratings[index] if ratings else int(is_trained)
        elif is_trained:
            label = row_label
        else:
            marked.left_out.append("turns left out, as their weight is 0")
            continue
        if index == 0:
            marked.left_out.append("turns left out, as nothing comes before them")
        else:
            marked.records.append(_turn_record(fields, unmarked, index, label))
    if ratings and row_label not in (None, "") and (len(turns) - 1 not in ratings or not fields.filled("label")):
        marked.records.append(record | {fields.column("messages"): unmarked})
    return marked


def _rating(turn: Message, keys: tuple[str, ...], label_map: Mapping[str, str]) -> Any:
    """A turn's rating, or None. Free text in `feedback` is a remark, and not a rating."""
    for key in keys:
        if not text_of(turn.get(key)):
            continue
        word = labels.word_of(turn[key])
        if key != "feedback" or not isinstance(turn[key], str) or word in labels.BINARY_LABELS or word in label_map:
            return turn[key]
    return None


def _is_trained(turn: Message) -> bool:
    weight = next((turn[key] for key in _WEIGHT_KEYS if key in turn), 1)
    if labels.word_of(weight) not in ("0", "1", "true", "false"):
        raise BadRow(f"a turn's weight is {weight!r:.40}. Give 1 to train on it, or 0 not to.")
    return labels.BINARY_LABELS[labels.word_of(weight)]


def _turn_record(fields: Fields, turns: list[Message], index: int, label: Any) -> Record:
    label_column = fields.columns.get("label", "label")
    fields.take("messages")
    fields.take("label")
    others = {("original_prompt" if name == "prompt" else name): value for name, value in fields.untaken().items()}
    record = others | {"prompt": turns[:index], "response": [turns[index]], MARKED_TURN: index}
    return record if label is None else record | {label_column: label}
