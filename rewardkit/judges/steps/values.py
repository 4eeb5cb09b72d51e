"""From the scores of a response's steps to one value, and the format gate of SPARK (arXiv 2512.03244)."""

import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal

from rewardkit.core.errors import InputError

Aggregate = Literal["min", "product", "mean", "last", "final"]
_AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "product": math.prod,
    "mean": fmean,
    "last": lambda step_probs: step_probs[-1],
}


def step_value(step_probs: Sequence[float], aggregate: Aggregate, final: float | None = None) -> float:
    """Aggregate the probabilities that each step is right. `final` is the probability that the final answer is."""
    if aggregate == "final":
        if final is None:
            raise InputError("there is no final verdict to take as the value. Choose min, product, mean or last.")
        return final
    if not step_probs:
        raise InputError("the response has no steps")
    # min would pass over a NaN that does not come first.
    return math.nan if any(map(math.isnan, step_probs)) else float(_AGGREGATES[aggregate](step_probs))


def format_fault(text: str) -> str | None:
    """Why a response fails the gate, or None. It needs one pair of answer tags, one \\boxed{}, and nothing after."""
    marks = {"<answer>": "<answer>", "</answer>": "</answer>", "\\boxed{}": r"\\boxed(?![A-Za-z])"}
    for name, pattern in marks.items():
        if (count := len(re.findall(pattern, text))) != 1:
            return f"the response has {count} of {name}, not one"
    return None if text.rstrip().endswith("</answer>") else "the response goes on after its answer"
