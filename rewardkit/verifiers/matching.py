"""Short answers against references, and responses against patterns."""

from abc import abstractmethod
from collections import Counter, deque
from typing import Any, ClassVar, Self

import regex
from pydantic import Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample, Score
from rewardkit.preference.values.cells import decoded
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.references import NO_REFERENCE, is_missing, required_reference
from rewardkit.verifiers.words import ANSWER_TAGS, NO_ANSWER, normal_words
from rewardkit.verifiers.workers import CallFailed, Workers

# The `timeout` of `regex` itself counts the time of every thread in the process, a trainer's included.
_WORKERS = Workers("rewardkit.verifiers.matching:fault_in_worker", warm_up=["a", "a", []])


def acceptable_answers(sample: Sample) -> list[list[str]]:
    """The normalised words of each reference. A row may list several."""
    reference = required_reference(sample)
    parsed = decoded(reference)
    if isinstance(parsed, dict) and "text" in parsed:  # SQuAD's layout
        reference = parsed["text"]
    elif isinstance(parsed, list) and all(isinstance(item, str) for item in parsed):
        reference = parsed  # but the text "[1, 2]" is one answer
    references = [item for item in (reference if isinstance(reference, list) else [reference]) if not is_missing(item)]
    if any(isinstance(item, list | dict) for item in references):
        raise InputError(
            f"the reference is {reference!r:.60}. Make it text, a number, or a list of acceptable answers."
        )
    # A column of whole numbers becomes floats when one is missing.
    references += [int(item) for item in references if isinstance(item, float) and item.is_integer()]
    if answers := [words for item in references if (words := normal_words(str(item)))]:
        return answers
    raise InputError(NO_REFERENCE)


class _BestMatch(Verifier):
    """Scores the answer against each acceptable reference, and takes the best."""

    @abstractmethod
    def similarity(self, answer: list[str], reference: list[str]) -> float: ...

    def check(self, sample: Sample) -> Score:
        references = acceptable_answers(sample)
        text = sample.answer
        # All the tags together, so that a second guess costs.
        text = " ".join(dict.fromkeys(inside.strip() for inside in ANSWER_TAGS.findall(text)) or [text])
        if not (answer := normal_words(text)):
            return Score(0, NO_ANSWER)
        best = max(self.similarity(answer, reference) for reference in references)
        return Score(best, None if best == 1 else f"the answer {text[:60]!r} differs from the reference")


class Exact(_BestMatch):
    """1 if the normalised answer equals a reference, and otherwise 0."""

    kind: ClassVar[str] = "exact"

    def similarity(self, answer: list[str], reference: list[str]) -> float:
        return answer == reference


class F1(_BestMatch):
    """The word-level F1 between the normalised answer and its closest reference."""

    kind: ClassVar[str] = "f1"

    def similarity(self, answer: list[str], reference: list[str]) -> float:
        return 2 * (Counter(reference) & Counter(answer)).total() / (len(answer) + len(reference))


class Regex(Verifier):
    """1 if the answer matches a regular expression, and otherwise 0."""

    kind: ClassVar[str] = "regex"
    pattern: str | None = Field(
        None, description="A regular expression to find in the answer. By default the row's `pattern`."
    )
    compare: bool = Field(False, description="The pattern's one group, in its last match, must equal the reference.")
    timeout: float = Field(1.0, gt=0, le=3600, description="CPU seconds for one response.")

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        if self.pattern is not None:
            self._compiled(self.pattern)
        return self

    def _compiled(self, pattern: Any) -> regex.Pattern:
        if not isinstance(pattern, str) or not pattern:
            raise InputError("there is no pattern. Set `pattern` in the spec, or give each row a `pattern` column.")
        try:
            compiled = regex.compile(pattern)
        except (regex.error, ValueError, KeyError, RecursionError) as error:
            raise InputError(f"the pattern {pattern!r:.60} is not valid ({error}). Mend it.") from None
        if self.compare and compiled.groups != 1:
            raise InputError(
                f"`compare` needs a pattern with one group, and {pattern!r:.60} has {compiled.groups}. "
                "Put the answer in (...), and write other groups as (?:...)."
            )
        return compiled

    def check(self, sample: Sample) -> Score:
        pattern = self._compiled(self.pattern or sample.meta.get("pattern"))
        references = acceptable_answers(sample) if self.compare else []
        if not (answer := sample.answer.strip()):
            return Score(0, NO_ANSWER)
        try:
            fault = _WORKERS.call(pattern.pattern, answer, references, timeout=self.timeout)
        except CallFailed as failure:
            return Score(None, f"the pattern {failure}. Simplify it, or raise `timeout`.", response_fault=True)
        return Score(fault is None, fault)


def fault_in_worker(pattern: str, answer: str, references: list[list[str]]) -> str | None:
    """Why the answer fails, or None. With `references`, the group of the last match must be one of them."""
    matches = regex.finditer(pattern, answer)
    match = next(iter(deque(matches, maxlen=1)) if references else matches, None)
    if match is None:
        return "the answer does not match the pattern"
    if references and normal_words(captured := match[1] or "") not in references:
        return f"the answer {captured[:60]!r} differs from the reference"
    return None
