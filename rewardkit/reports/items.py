"""An evaluation's rows as text, for the tables of a report."""

from collections.abc import Mapping
from typing import Any

from rewardkit.core.types import as_text

Item = Mapping[str, Any]
ROWS_SHOWN = 300
MAX_CHARACTERS = 3000


def clipped(text: str) -> str:
    half = MAX_CHARACTERS // 2
    left_out = f"\n[{len(text) - MAX_CHARACTERS:,} characters left out]\n"
    return text if len(text) <= MAX_CHARACTERS + len(left_out) else text[:half] + left_out + text[-half:]


def file_name(source: str) -> str:
    return source.rpartition("/")[2]


def prompt(item: Item, with_place: bool = True) -> str:
    place = f"\n\n({file_name(item['source'])}, {item['place']})" if with_place else ""
    return clipped(as_text(item["prompt"], "user")) + place


def response(content: Any, score: float | None = None) -> str:
    return ("" if score is None else f"[score {score:.3g}] ") + clipped(as_text(content, "assistant"))


def said(item: Item) -> str:
    """A failure's reason, a judge's verdicts and its critique."""
    orders = "; swapped: ".join(order or "no verdict" for order in item.get("orders", ()))
    return "\n\n".join(filter(None, (item["reason"], orders, clipped(item["critique"] or ""))))


def texts(item: Item) -> dict[str, str]:
    """A row's table cells: the two responses of its worst pair, one response under its label, or its steps."""
    if "steps" in item and not isinstance(item["label"], bool):  # binary feedback names no step
        label = _step(item["label"])
        predicted = _step(item.get("marks", {}).get("said", "unknown"))
        steps = "\n\n".join(f"({n}) {step}" for n, step in enumerate(item["steps"], 1))
        first_error = f"True: {label}" + f"\nReward: {predicted}" * ("marks" in item)
        return {"Solution": clipped(steps), "First wrong step": first_error}
    if "response" in item:
        text = response(item["response"], item.get("score"))
        return {"Better": text if item["label"] else "", "Worse": "" if item["label"] else text}
    if "chosen" in item:
        sides = [response(item[side], item.get(f"{side}_score")) for side in ("chosen", "rejected")]
    else:
        scores = item.get("scores") or [None] * len(item["responses"])
        sides = [response(item["responses"][n], scores[n]) for n in item["worst_pair"] or (0, 1)]
        sides = sides if item["worst_pair"] else [f"(labelled equal) {side}" for side in sides]
    return dict(zip(("Better", "Worse"), sides, strict=True))


def _step(step: Any) -> str:
    return step if isinstance(step, str) else "none" if step < 0 else f"({step + 1:g})"


def some_of(shown: int, total: int, order: str) -> str:
    return f"All {total:,}, {order}." if shown == total else f"{shown:,} of {total:,}, {order}. items.jsonl has all."
