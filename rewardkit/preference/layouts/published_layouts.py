"""The layouts of other trainers and of well-known data sets, rewritten in our columns."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rewardkit.core.messages import is_message
from rewardkit.preference.layouts.columns import Fields, Record, from_text
from rewardkit.preference.layouts.conversations import content, dialogue
from rewardkit.preference.layouts.prompt_parts import NOT_IN_PROMPT
from rewardkit.preference.rows import BadRow, LeftOut
from rewardkit.preference.values import labels
from rewardkit.preference.values.cells import decoded
from rewardkit.preference.values.column_names import SYNONYMS

_ARENA_WINNERS = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_STEERLM_SPEAKER = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")


class _Layout(NamedTuple):
    names: tuple[str, ...]  # the columns that identify the layout
    fills: tuple[str, ...]  # the fields that `rewrite` fills, which must be empty
    rewrite: Callable[[Record], Record]


def in_our_columns(record: Any, columns: Mapping[str, str]) -> Any:
    """A record rewritten in our columns, unless the user has mapped its columns or it already has our fields."""
    if not isinstance(record, dict):
        return record
    for layout in _LAYOUTS:
        if any(_is_empty(record.get(name)) for name in layout.names):
            continue
        is_mapped = any(name.partition(".")[0] in layout.names for name in columns.values())
        others = Fields(_without(record, *layout.names), columns)
        if not is_mapped and not any(map(others.filled, layout.fills)):
            record = layout.rewrite(record)
    return record


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _without(record: Record, *names: str) -> Record:
    return {name: value for name, value in record.items() if name not in names}


def _openai_request(record: Record) -> Record:
    request = from_text(record["input"])
    if not isinstance(request, Mapping) or "messages" not in request:
        return record
    return _without(record, "input") | {name: value for name, value in request.items() if value is not None}


def _swift_rejected_messages(record: Record) -> Record:
    sides = {"chosen": record["messages"], "rejected": record["rejected_messages"]}
    return _without(record, "messages", "rejected_messages") | {side: from_text(turns) for side, turns in sides.items()}


def _swift_rejected_response(record: Record) -> Record:
    """ms-swift: `rejected_response` replaces what the assistant says after the last user or tool turn."""
    turns = content(from_text(record["messages"]), "messages")
    if isinstance(turns, str) or turns[-1]["role"] != "assistant":
        return record
    start = max((index + 1 for index, turn in enumerate(turns) if turn["role"] != "assistant"), default=0)
    rejected = content(record["rejected_response"], "rejected_response")
    ending = [{"role": "assistant", "content": rejected}] if isinstance(rejected, str) else rejected
    return _without(record, "messages", "rejected_response") | {"chosen": turns, "rejected": turns[:start] + ending}


def _swift_response(record: Record) -> Record:
    return _without(record, "response") | {"chosen": record["response"]}


def _helpsteer_prompt(record: Record) -> Record:
    """HelpSteer2 writes a dialogue as one text, which begins with the user and marks each later turn."""
    prompt = record["prompt"]
    if not isinstance(prompt, str) or not _STEERLM_SPEAKER.search(prompt):
        return record
    parts = ["User", *_STEERLM_SPEAKER.split(prompt)]
    turns = [{"role": role.lower(), "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    return record | {"prompt": turns}


def _helpsteer_context(record: Record) -> Record:
    turns = from_text(record["context"])
    is_dialogue = isinstance(turns, list) and all(map(is_message, turns))
    return _without(record, "context") | {"prompt": turns} if is_dialogue else record


def _helpsteer_label(record: Record) -> Record:
    """HelpSteer3: the sign of `overall_preference` is the label. Its strength is not used as a margin."""
    preference = record["overall_preference"]
    word = labels.word_of(preference)
    if not re.fullmatch(r"-?[0-3]", word):
        raise BadRow(
            f"`overall_preference` is {preference!r:.40}. Give -3 to 3, where above 0 the second response is better, "
            "or say --columns label=overall_preference."
        )
    return record | {"label": "tie" if int(word) == 0 else "b" if int(word) > 0 else "a"}


def _arena_label(record: Record) -> Record:
    votes = {side: labels.BINARY_LABELS.get(labels.word_of(record[name])) for name, side in _ARENA_WINNERS.items()}
    winners = [side for side, vote in votes.items() if vote]
    if len(winners) != 1 or None in votes.values():
        raise BadRow(f"of {', '.join(_ARENA_WINNERS)}, one is 1 and the others are 0. Mend the row.")
    return _without(record, *_ARENA_WINNERS) | {"label": winners[0]}


def _arena_turns(record: Record) -> Record:
    """Arena: the vote is on entire dialogues, so a response runs from the first assistant turn to the last."""
    prompts, first, second = (decoded(record[name]) for name in ("prompt", "response_a", "response_b"))
    if not all(isinstance(texts, list) and texts and not is_message(texts[0]) for texts in (prompts, first, second)):
        return record
    if not len(prompts) == len(first) == len(second):
        raise BadRow(f"{len(prompts)} prompts have {len(first)} and {len(second)} responses. Give one for each turn.")
    if None in first + second:
        raise LeftOut("left out, as a model gave no response")
    if any(_LONE_SURROGATE.search(str(text)) for text in prompts + first + second):
        raise LeftOut("left out, as a text holds half of a character")
    sides = {"response_a": first, "response_b": second}
    dialogues = {side: dialogue(zip(prompts, responses, strict=True)) for side, responses in sides.items()}
    return _without(record, "prompt") | dialogues


def _numbered_responses(record: Record) -> Record:
    """PPE's best-of-K. Its `prompt` is what the model was given, so a `question` beside it adds nothing."""
    numbered = {int(match[1]): name for name in record if (match := re.fullmatch(r"response_(\d+)", str(name)))}
    responses = [record[numbered[number]] for number in sorted(numbered)]
    while responses[-1] is None:  # in a table whose other rows have more
        responses.pop()
    rewritten = _without(record, *numbered.values()) | {"responses": responses}
    questions = [name for name in SYNONYMS["prompt"][1:] if name in record]
    is_ppe = "prompt" in record and "sampled_conflict_pairs" in record
    return rewritten | ({NOT_IN_PROMPT: questions} if is_ppe and questions else {})


def _named_answers(record: Record) -> Record:
    """When2Call: `correct_answer` names one of `answers`, of which `tool_call` is a call as JSON text."""
    answers = from_text(record["answers"])
    if not isinstance(answers, Mapping):
        return record
    answers = {name: answer for name, answer in answers.items() if answer is not None}
    if (correct := str(record["correct_answer"])) not in answers:
        raise BadRow(f"`correct_answer` is {correct!r:.40}. Name one of `answers`: {', '.join(answers):.100}.")
    responses = [_answer(name, answer) for name, answer in answers.items()]
    return _without(record, "answers") | {"responses": responses, "scores": [int(name == correct) for name in answers]}


def _answer(name: str, answer: Any) -> list[Record]:
    if name != "tool_call":
        return [{"role": "assistant", "content": answer}]
    call = from_text(answer)
    if not isinstance(call, Mapping) or "name" not in call:
        raise BadRow(f"the `tool_call` answer is {answer!r:.60}. Write it as JSON, with `name` and `arguments`.")
    return [{"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}]


_LAYOUTS = [
    _Layout(("input", "preferred_output"), ("prompt", "messages"), _openai_request),
    _Layout(("rejected_messages", "messages"), ("chosen", "rejected"), _swift_rejected_messages),
    _Layout(("rejected_response", "response"), ("chosen",), _swift_response),
    _Layout(("rejected_response", "messages"), ("chosen",), _swift_rejected_response),
    _Layout(("helpfulness", "verbosity", "prompt"), (), _helpsteer_prompt),
    _Layout(("overall_preference", "response1", "response2"), ("label",), _helpsteer_label),
    _Layout(("response1", "response2", "context"), ("prompt", "messages"), _helpsteer_context),
    _Layout((*_ARENA_WINNERS, "prompt", "response_a", "response_b"), (), _arena_turns),
    _Layout(tuple(_ARENA_WINNERS), ("label",), _arena_label),
    _Layout(("response_1", "response_2", "scores"), ("responses", "label", "chosen"), _numbered_responses),
    _Layout(("correct_answer", "answers"), ("responses", "scores", "response", "chosen"), _named_answers),
]
