"""A line of `rollouts.jsonl` in the one shape that the rollout viewer reads, whatever its age or number of turns."""

import json
from collections.abc import Mapping
from typing import Any

Line = Mapping[str, Any]
#: A line's numbers, and their labels on the page.
STATISTICS = {
    "tokens": "tokens",
    "turns": "turns",
    "tool_calls": "tool calls",
    "tool_errors": "tool errors",
    "kl": "KL",
    "entropy": "entropy",
    "std": "reward std",
    "monitor": "monitor reward",
    "staleness": "staleness",
}


def transcript(line: Line, settings: Mapping[str, Any], is_group_unscored: bool) -> dict[str, Any]:
    """`settings` are the run's. `is_group_unscored`: it is one of several rollouts, and none has a reward."""
    response = line["response"]
    fields = {
        "reward": line.get("reward"),
        "ending": _ending(line),
        "untrained_because": _untrained_because(line, settings, is_group_unscored),
        "response_fault": line.get("response_fault"),
        "statistics": {label: line[key] for key, label in STATISTICS.items() if line.get(key) is not None},
        "parts": line.get("parts"),
        "turn_rewards": line.get("turn_rewards"),
        "spans": [_span(response, *span) for span in line.get("spans") or ()],
        "reason": _text(line.get("reason")),
        "critique": _text(line.get("critique")),
        "answer": None if line.get("answer") == response else _text(line.get("answer")),
        "opening": as_messages(line.get("opening") or line.get("guided_prompt") or [], "user"),
        "is_guided": "guided_prompt" in line,
        "messages": as_messages(response, "assistant"),
        "sequences": [{"pieces": _pieces(sequence)} for sequence in line.get("sequences") or ()],
    }
    return {name: value for name, value in fields.items() if value or name == "reward"}


def as_messages(content: Any, role: str) -> list[dict[str, Any]]:
    """Plain text is one message from `role`."""
    if not isinstance(content, list):
        return [{"role": role, "content": _text(content)}]
    return [_message(message) for message in content]


def _ending(line: Line) -> str:
    return line.get("ending") or ("finished" if line.get("finished", True) else "truncated")


def _untrained_because(line: Line, settings: Mapping[str, Any], is_group_unscored: bool) -> str | None:
    if line["split"] != "train":
        return "it is held out"
    if line.get("reward") is None:
        if not line.get("response_fault"):
            return "the episode failed, so it has no reward" if _ending(line) == "failed" else "it has no reward"
        if settings.get("response_faults") == "skip":
            return "it made its own scoring fail, and response_faults is skip"
        if is_group_unscored:  # so there is no lowest reward to give it
            return "nothing in its group has a reward"
    if not line.get("finished", True) and settings.get("mask_truncated"):
        return "it did not finish, and mask_truncated is set"
    return None


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    extras = {
        "name": _text(message.get("name")),
        "call_id": _text(message.get("tool_call_id")),
        "reasoning": _text(message.get("reasoning_content")),
        "calls": [_call(call) for call in message.get("tool_calls") or ()],
    }
    basics = {"role": _text(message.get("role")), "content": _text(message.get("content"))}
    return basics | {name: value for name, value in extras.items() if value}


def _call(call: Mapping[str, Any]) -> dict[str, str]:
    function = call.get("function") or call
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        arguments = "\n".join(_argument(name, value) for name, value in arguments.items())
    return {"id": _text(call.get("id")), "name": _text(function.get("name")), "arguments": _text(arguments)}


def _argument(name: str, value: Any) -> str:
    """Text of several lines is often code, which is unreadable as JSON."""
    if isinstance(value, str) and "\n" in value:
        return f"{name}:\n{value}"
    return f"{name}: {json.dumps(value, ensure_ascii=False)}"


def _pieces(sequence: list[str]) -> list[dict[str, Any]]:
    """Each says whose it is, as its position no longer does once the middle of a long list is left out."""
    return [{"text": text, "by_policy": index % 2 == 1} for index, text in enumerate(sequence) if text]


def _span(response: Any, start: int, end: int, reward: float | None) -> dict[str, Any]:
    text = response[start:end] if isinstance(response, str) else ""
    return {"text": text or f"characters {start} to {end}", "reward": reward}


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
