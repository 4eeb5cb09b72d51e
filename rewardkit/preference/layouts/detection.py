"""Recognising the layout of one record."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.margins import credit
from rewardkit.core.messages import is_message
from rewardkit.core.types import Content, as_messages
from rewardkit.preference import limits
from rewardkit.preference.layouts import conversations, episodes, pointers
from rewardkit.preference.layouts.columns import VERL_REFERENCE, Fields, ReadNumber, from_cell, number
from rewardkit.preference.layouts.conversations import content
from rewardkit.preference.layouts.prompt_parts import refuse_left_out, refuse_media
from rewardkit.preference.layouts.prompts import prompt_from_columns, required, separate
from rewardkit.preference.layouts.step_layouts import Labels, Parsed, step_parser
from rewardkit.preference.layouts.unfinished import unfinished_responses
from rewardkit.preference.rows import RESPONSE_PREFIX, SCORED_SIDES, BadRow, Row
from rewardkit.preference.values import labels, numerals
from rewardkit.preference.values.cells import Cell
from rewardkit.preference.values.column_names import plain_name


def parse(
    record: Any,
    columns: Mapping[str, str],
    label_map: Labels,
    source: str,
    place: str,
    read_number: ReadNumber = numerals.parsed,
    only_prompts: bool = False,
) -> Row:
    """One record as a `Row`. `columns` is --columns, and `label_map` is --labels."""
    if not isinstance(record, Mapping):
        raise BadRow(f"a row is an object with named fields, not {record!r:.40}.")
    fields = Fields(record, columns, read_number)
    prompt_fields = list(filter(fields.has, ("prompt", "messages"))) or ["chosen"]
    if any(conversations.holds_messages(fields.peek(field)) for field in prompt_fields):
        # A table that was saved again as JSON, or read into a DataFrame.
        cells = {name: Cell(value) if type(value) is str else value for name, value in record.items()}
        fields = Fields(cells, columns, read_number)
    parsed = _parser_for(fields, label_map, only_prompts)(fields, label_map)
    if system := fields.take("system"):
        turns = as_messages(parsed["prompt"], "user")
        system_turns = as_messages(content(system, "system"), "system")
        parsed["prompt"] = turns if turns[:1] == system_turns else system_turns + turns
    reference = fields.take_filled("reference")
    if reference is not None and reference == reference:  # NaN is an empty cell
        parsed["reference"] = str(reference) if isinstance(reference, str) else reference
        parsed["is_reference_from_meta"] = fields.column("reference") == VERL_REFERENCE and "reference" not in columns
    for field in fields.unused():
        raise InputError(
            f"--columns {field}={columns[field]} has no effect on this row of {parsed['layout']}. Remove it."
        )
    if excess := limits.excess_of(parsed["prompt"], parsed.get("responses", ())):
        raise BadRow(excess)
    refuse_media(fields)
    refuse_left_out(fields, parsed["prompt"])
    layout_meta = parsed.pop("meta", {})
    meta = fields.rest()
    if layout_meta:
        clashes = {name for name, value in meta.items() if layout_meta.get(name, value) != value}
        meta = {f"original_{name}" if name in clashes else name: value for name, value in meta.items()}
    unfinished = unfinished_responses(parsed.get("responses", ()), meta, parsed["layout"])
    row = Row(**parsed, meta=meta | layout_meta, source=source, place=place, unfinished=unfinished)
    _check_response_prefix(row)
    return row


def _check_response_prefix(row: Row) -> None:
    if isinstance(cell := row.meta.get(RESPONSE_PREFIX), list | Mapping | int):
        raise BadRow(f"`{RESPONSE_PREFIX}` is {cell!r:.40}. Give the text with which the responses begin.")
    prefix = row.response_prefix
    if prefix and not all(isinstance(response, str) and response.startswith(prefix) for response in row.responses):
        raise BadRow(f"a response does not begin with `{RESPONSE_PREFIX}`. Give each as text, with that prefix first.")


def _parser_for(fields: Fields, label_map: Labels, only_prompts: bool) -> Callable[[Fields, Labels], Parsed]:
    present = [name for name in _PARSERS if fields.peek(name) is not None]
    # A table that mixes layouts has empty cells, but an empty cell may also be an empty response.
    filled = list(filter(fields.filled, present))
    # `messages` may be any layout's prompt.
    mapped = [name for name in filled if fields.is_mapped(name) and name != "messages"]
    parser = _PARSERS[(mapped or filled or present)[0]] if present else _prompt_alone
    if parser in (_chosen_and_rejected, _two_and_a_label) and pointers.points_at_candidates(fields, label_map):
        parser = partial(_two_and_a_label, has_pointers=True)
    elif parser is _conversation:
        parser = partial(_conversation, only_prompts=only_prompts)
    return step_parser(fields, has_responses=bool(filled)) or parser


def _two_responses(fields: Fields, names: tuple[str, str]) -> tuple[Content, tuple[Content, ...], str]:
    prompt, responses, layout = separate(fields, [content(fields.take(name), name) for name in names])
    is_sharegpt = isinstance(raw := from_cell(fields.peek(names[0])), Mapping) and "from" in raw
    return prompt, responses, "ShareGPT pairs" if is_sharegpt else layout


def _two_scores(fields: Fields, names: tuple[str, str]) -> tuple[float, ...] | None:
    if not all(map(fields.filled, names)):
        return None
    return tuple(number(fields.take(name), fields.column(name), fields.read_number) for name in names)


def _probability(fields: Fields, name: str) -> float | None:
    """The soft label in the field `name`, or 0.5 if the record is marked as a tie."""
    probability = fields.number(name)
    if probability is not None and not 0 <= probability <= 1:
        raise BadRow(f"`{fields.column(name)}` is {probability:g}. Give a probability from 0 to 1.")
    if (tie := fields.take_filled("tie")) is None:
        return probability
    if labels.word_of(tie) not in labels.BINARY_LABELS:
        raise BadRow(f"`{fields.column('tie')}` is {tie!r:.40}. Write true or false.")
    return 0.5 if labels.BINARY_LABELS[labels.word_of(tie)] else probability


def _chosen_and_rejected(fields: Fields, label_map: Labels) -> Parsed:
    prompt, responses, layout = _two_responses(fields, ("chosen", "rejected"))
    probability = _probability(fields, "p_chosen")
    if probability is None and fields.filled("label"):
        probability = labels.confidence(fields.peek("label"), label_map)
        if probability is not None:
            fields.take("label")
    return {
        "kind": "pair",
        "layout": layout,
        "prompt": prompt,
        "responses": responses,
        "p_first": 1.0 if probability is None else probability,
        "margin": fields.number("margin") or 0.0,
        "scores": _two_scores(fields, ("chosen_score", "rejected_score")),
    }


def _two_and_a_label(fields: Fields, label_map: Labels, has_pointers: bool = False) -> Parsed:
    by_pointers = pointers.pointed_side(fields, label_map) if has_pointers else None
    prompt, responses, _ = _two_responses(fields, ("response_a", "response_b"))
    probability = _probability(fields, "p_a")
    scores = _two_scores(fields, ("score_a", "score_b"))
    if probability is None and fields.filled("label"):
        columns = (fields.column("response_a"), fields.column("response_b"))
        probability = labels.side(fields.take("label"), columns, label_map)
    if probability is None:
        probability = by_pointers
    elif by_pointers is not None and (probability - 0.5) * (by_pointers - 0.5) < 0:
        raise BadRow(f"`{fields.column('chosen')}` names one response, and the label the other. Make them agree.")
    layout = "two replies, no label" if probability is None else "two replies and a label"
    if probability is None and scores:
        probability = credit(scores[0] - scores[1])
        layout = SCORED_SIDES
    margin = 0.0 if probability is None else fields.number("margin") or 0.0
    _refuse_a_third_response(fields)
    return {
        "kind": "pair",
        "layout": layout,
        "prompt": prompt,
        "responses": responses,
        "p_first": probability,
        # Here a margin is the winner's lead, and a Row's is the first response's.
        "margin": -margin if probability is not None and probability < 0.5 else margin,
        "scores": scores,
    }


def _refuse_a_third_response(fields: Fields) -> None:
    numbered = re.compile(re.escape(plain_name(fields.column("response_a"))[:-1]) + r"[c-h\d]")
    for name, value in () if fields.is_mapped("response_a") else fields.rest().items():
        if value and numbered.fullmatch(plain_name(name)):
            raise BadRow(
                f"`{name}` is a third response. Give the responses as a list, `responses`, or choose two with "
                "--columns response_a=NAME,response_b=NAME."
            )


def _list(fields: Fields, label_map: Labels) -> Parsed:
    best_first = fields.filled("ranked")
    responses = fields.sequence("ranked" if best_first else "responses") or []
    if best_first:
        pointers.refuse_ranked_pointers(fields, responses)
    scores = fields.sequence("scores")
    ranks = fields.sequence("ranks")
    if responses and all(isinstance(response, Mapping) and not is_message(response) for response in responses):
        scores = scores or _field_of_each(responses, ("score", "overall_score", "reward", "rating"))
        ranks = ranks or _field_of_each(responses, ("rank",))
        responses = _field_of_each(responses, ("response", "text", "content", "completion", "answer")) or responses
    if not responses:
        raise BadRow("the list of responses is empty. Fill it in.")
    if len(responses) > limits.MAX_RESPONSES:
        raise InputError(
            f"a row has at most {limits.MAX_RESPONSES:,} responses, not {len(responses):,}. Split it into several rows."
        )
    parsed: Parsed = {}
    for name, values in (("scores", scores), ("ranks", list(range(len(responses))) if best_first else ranks)):
        if values is not None and len(values) != len(responses):
            raise BadRow(f"{len(responses)} responses have {len(values)} {name}. Give one for each.")
        parsed[name] = values and tuple(number(value, name, fields.read_number) for value in values)
    prompt, parsed["responses"], _ = separate(fields, [content(response, "responses") for response in responses])
    return parsed | {
        "kind": "list",
        "layout": "ranked lists" if parsed["ranks"] else "scored lists" if scores else "lists with no order",
        "prompt": prompt,
    }


def _field_of_each(items: list[Any], names: tuple[str, ...]) -> list[Any] | None:
    name = next((name for name in names if name in items[0]), None)
    return None if name is None else [item.get(name) for item in items]


def _single(fields: Fields, label_map: Labels, prompt: Content, response: Content) -> Parsed:
    parsed = {"prompt": prompt, "responses": (response,)}
    if not fields.filled("label"):
        return parsed | {"kind": "reply", "layout": "single replies"}
    return parsed | {
        "kind": "thumb",
        "layout": "thumbs",
        "desirable": labels.is_desirable(fields.take("label"), label_map),
    }


def _one_response(fields: Fields, label_map: Labels) -> Parsed:
    prompt, [response], _ = separate(fields, [content(fields.take("response"), "response")])
    return _single(fields, label_map, prompt, response)


def _conversation(fields: Fields, label_map: Labels, only_prompts: bool = False) -> Parsed:
    turns = content(fields.take("messages"), "messages")
    if conversations.is_transcript(turns):
        turns = conversations.transcript_turns(str(turns))
    if isinstance(turns, str):
        raise BadRow(f"`{fields.column('messages')}` is text. Give a list of role/content messages.")
    if episodes.is_episode(fields, turns, only_prompts):
        opening, episode = episodes.split(turns)
        prompt = required(opening or prompt_from_columns(fields), fields)
        return {"prompt": prompt, "responses": (episode,), **episodes.rating(fields, label_map)}
    if turns[-1]["role"] != "assistant":
        return {"kind": "prompt", "layout": "prompts", "prompt": turns}
    return _single(fields, label_map, required(turns[:-1] or prompt_from_columns(fields), fields), turns[-1:])


def _prompt_alone(fields: Fields, label_map: Labels) -> Parsed:
    return {"kind": "prompt", "layout": "prompts", "prompt": required(prompt_from_columns(fields), fields)}


#: The parser for a record that has each field, in order of precedence.
_PARSERS: dict[str, Callable[[Fields, Labels], Parsed]] = {
    **dict.fromkeys(("chosen", "rejected"), _chosen_and_rejected),
    **dict.fromkeys(("response_a", "response_b"), _two_and_a_label),
    **dict.fromkeys(("responses", "ranked"), _list),
    "response": _one_response,
    "messages": _conversation,
}
