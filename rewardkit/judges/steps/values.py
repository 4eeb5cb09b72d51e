"""From the scores of a response's steps to one value, and the format gate of SPARK (arXiv 2512.03244)."""

import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal

from rewardkit.core.errors import InputError

Aggregate = Literal["min", "product", "mean", "last", "final"]
_OVER_STEPS: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "product": math.prod,
    "mean": fmean,
    "last": lambda chances: chances[-1],
}


def step_value(chances: Sequence[float], how: Aggregate, final: float | None = None) -> float:
    """`chances` are those of each step being right, and `final` that of the whole response."""
    if how == "final":
        if final is None:
            raise InputError("there is no final verdict to take as the value. Choose min, product, mean or last.")
        return final
    if not chances:
        raise InputError("the response has no steps")
    # min would pass over a NaN that does not come first.
    return math.nan if any(map(math.isnan, chances)) else float(_OVER_STEPS[how](chances))


def format_fault(text: str) -> str | None:
    """None if a response has one pair of answer tags, one \\boxed{}, and nothing after its answer."""
    marks = {"<answer>": "<answer>", "</answer>": "</answer>", "\\boxed{}": r"\\boxed(?![A-Za-z])"}
    for name, pattern in marks.items():
        if (count := len(re.findall(pattern, text))) != 1:
            return f"the response has {count} of {name}, not one"
    return None if text.rstrip().endswith("</answer>") else "the response goes on after its answer"
