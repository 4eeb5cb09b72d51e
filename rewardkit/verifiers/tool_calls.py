"""A response's tool calls against those that the reference expects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.types import Content, Sample, Score, as_messages
from rewardkit.preference.values.cells import decoded, plain
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.json_text import parse_json, unfenced
from rewardkit.verifiers.references import required_reference
from rewardkit.verifiers.words import NO_ANSWER, has_content

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_NAME_KEY = re.compile(r"""["']name["']\s*+:""")
_ARGUMENT_KEY = re.compile(rf"""["'](?:{"|".join(ARGUMENT_KEYS)})["']\s*+:""")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


#: None stands for an attempt at a call that cannot be read. It matches nothing, and so counts as an extra call.
Calls = list[Call | None]


class ToolCalls(Verifier):
    """The mean of `names`, M / U, and `arguments`, (sum of the pairs' overlaps) / U.

    M calls are paired by name, and U = expected + made - M. A pair's overlap is its equal arguments over all the
    argument names of either side.
    """

    kind: ClassVar[str] = "tools"
    partial: bool = Field(True, description="If false, 1 for exactly the expected calls and 0 for all else.")

    def check(self, sample: Sample) -> Score:
        expected = _expected_calls(required_reference(sample))
        made = _calls_in_response(sample.without_reasoning().response, is_answer=sample.parsed is not None)
        if not expected and not made:
            value = float(has_content(sample.answer))
            return Score(value, None if value else NO_ANSWER, parts={"names": value, "arguments": value})
        overlaps = _best_overlaps(expected, [call for call in made if call])
        total = len(expected) + len(made) - len(overlaps)
        parts = {"names": len(overlaps) / total, "arguments": sum(overlaps) / total}
        faults = {
            "missing": len(expected) - len(overlaps),
            "not expected": len(made) - made.count(None) - len(overlaps),
            "unreadable": made.count(None),
            "with wrong arguments": sum(overlap < 1 for overlap in overlaps),
        }
        summary = ", ".join(f"{count} {fault}" for fault, count in faults.items() if count)
        value = sum(parts.values()) / 2 if self.partial else not summary
        return Score(value, f"calls: {summary}" if summary else None, parts=parts)


def _best_overlaps(expected: Sequence[Call], made: Sequence[Call]) -> list[float]:
    """The overlap of each pair of calls, where calls of one name are paired to maximise the total."""
    from scipy.optimize import linear_sum_assignment

    overlaps = []
    for name in sorted({call.name for call in expected} & {call.name for call in made}):
        expected_arguments = [call.arguments for call in expected if call.name == name]
        made_arguments = [call.arguments for call in made if call.name == name]
        table = [[_overlap(first, second) for second in made_arguments] for first in expected_arguments]
        pairs = zip(*linear_sum_assignment(table, maximize=True), strict=True)
        overlaps += sorted(table[row][column] for row, column in pairs)
    return overlaps


def _overlap(expected: dict[str, Any], actual: dict[str, Any]) -> float:
    """The fraction of the argument names, of either call, whose values are equal."""
    # Parquet gives each call the arguments of all the others, as nulls. So an expected null may be left out.
    names = [
        name for name in expected | actual if name not in expected or (expected[name], actual.get(name)) != (None, None)
    ]
    equal = sum(name in expected and _same(expected[name], actual.get(name)) for name in names)
    return equal / len(names) if names else 1.0


def _same(expected: Any, actual: Any) -> bool:
    if isinstance(expected, dict) and isinstance(actual, dict):
        return _overlap(expected, actual) == 1
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_same, expected, actual))
    return isinstance(expected, bool) == isinstance(actual, bool) and expected == actual


def _expected_calls(reference: Any) -> list[Call]:
    parsed = decoded(reference)
    if isinstance(parsed, str):
        calls = _calls_in_text(split_reasoning(parsed).answer) or [None]
    else:
        items = [decoded(item) for item in (parsed if isinstance(parsed, list) else [parsed])]
        calls = _calls_in_response(items) if all(map(_is_turn, items)) else _calls_in_value(items)
    if None in calls:
        raise InputError(
            f"the reference {reference!r:.60} cannot be read as tool calls. "
            'Write it as [{"name": ..., "arguments": {...}}], or as [] to expect none.'
        )
    return [call for call in calls if call]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str | None)


def _calls_in_response(response: Content, is_answer: bool = False) -> Calls:
    """The calls of every assistant turn. With `is_answer`, the reasoning has already been removed."""
    calls: Calls = []
    for turn in as_messages(response, "assistant"):
        if turn["role"] == "assistant":
            calls += _calls_in_value(plain(turn.get("tool_calls")) or [])
            calls += _calls_in_text(turn["content"] if is_answer else Sample("", [turn]).answer)
    return calls


def _calls_in_text(text: str) -> Calls:
    outside, *tagged = text.split("<tool_call>")
    calls: Calls = []
    untagged = [outside]
    for piece in tagged:
        inside, closed, rest = piece.partition("</tool_call>")
        calls += (closed and _calls_in_value(_json_or_none(unfenced(inside)))) or [None]
        untagged.append(rest)
    for piece in untagged:
        # Split only if it must be: an argument can hold a code block.
        for block in [piece] if _json_or_none(unfenced(piece)) else piece.split("```"):
            calls += _untagged_calls(block)
    return calls


def _untagged_calls(block: str) -> Calls:
    """Calls in JSON without tags. Other JSON can have a `name` too, so it must be alone or beside arguments."""
    if not _NAME_KEY.search(block):
        return []
    calls = _calls_in_value(_json_or_none(unfenced(block) if "```" in block else unfenced(f"```{block}```")))
    return calls if any(calls) or _ARGUMENT_KEY.search(block) else []


def _calls_in_value(value: Any) -> Calls:
    if isinstance(value, dict) and "tool_calls" in value:
        value = value["tool_calls"]
    return [_call(item) for item in (value if isinstance(value, list) else [value])]


def _call(value: Any) -> Call | None:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    candidates = [value[key] for key in ARGUMENT_KEYS if value.get(key) not in (None, "")]
    # Arguments under a key that we do not know must not pass for no arguments.
    if len(candidates) > 1 or (not candidates and value.keys() - {"name", "id", "type", *ARGUMENT_KEYS}):
        return None
    [arguments] = candidates or [{}]
    arguments = _json_or_none(arguments) if isinstance(arguments, str) else arguments
    return Call(value["name"], arguments) if isinstance(arguments, dict) else None


def _json_or_none(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return None
