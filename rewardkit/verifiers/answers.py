"""Finding a response's answer, and the answer that it should have given."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.messages import without_reasoning
from rewardkit.core.reasoning import FORMATS, opens_reasoning, split_reasoning
from rewardkit.core.types import Sample

NO_REFERENCE = "the row has no reference. Add a `reference` column, or name yours with --columns reference=NAME"


def is_missing(value: Any) -> bool:
    """A DataFrame has NaN for an empty cell."""
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value)


def reference_of(sample: Sample) -> Any:
    """The reference, or else the row's `answer`, as GSM8K and MATH call it. None if it has neither."""
    given = (sample.reference, sample.meta.get("answer"))
    return next((it for it in given if not is_missing(it.strip() if isinstance(it, str) else it)), None)


def short_answer(reference: Any) -> str:
    """GSM8K's references are worked solutions that end on "#### 18"."""
    if isinstance(reference, float) and reference.is_integer():
        reference = int(reference)  # a table with gaps turns 18 into 18.0
    return str(reference).rpartition("####")[2].strip()


def judges_answer(text: str, shown: Sequence[str]) -> str:
    """What follows a judge's reasoning, or all its text if the closing tag may be quoted from what it was `shown`."""
    answer = split_reasoning(text).answer
    if opens_reasoning(text):
        # The reasoning is the judge's own, so its end is suspect only if that was shown with the whole answer after it.
        ends = [tag + answer for known in FORMATS for tag in (known.closing_tag, *known.answer_headers)]
    else:
        ends = [known.closing_tag for known in FORMATS if known.closing_tag in text]
    squeezed = _squeezed("\0".join(shown))
    may_be_quoted = answer and any(_squeezed(end) in squeezed for end in ends)
    return text if may_be_quoted else answer


def as_judged(sample: Sample, show_reasoning: bool) -> Sample:
    """What a judge sees. Declared reasoning is hidden by default, so that training puts no pressure on it."""
    if show_reasoning:
        # A server gives a response's reasoning apart from its text.
        is_apart = sample.parsed and sample.parsed.reasoning and sample.parsed.answer == sample.response_text
        return replace(sample, response=sample.parsed.tagged) if sample.parsed and is_apart else sample
    prompt = sample.prompt if isinstance(sample.prompt, str) else list(map(without_reasoning, sample.prompt))
    return replace(sample.without_reasoning(), prompt=prompt)


def _squeezed(text: str) -> str:
    return re.sub(r"[\s*]", "", text).lower()
