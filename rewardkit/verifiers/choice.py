"""Multiple choice: the one option that a response gives, against the reference."""

import re
from string import ascii_uppercase
from typing import Any, ClassVar, Literal

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample, Score
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.chosen_option import chosen_options
from rewardkit.verifiers.references import first_column, required_reference


class Choice(Verifier):
    """1 if the response picks the correct option of a multiple-choice question, and otherwise 0."""

    kind: ClassVar[str] = "choice"
    reference_is: Literal["letter", "index", "text"] | None = Field(
        None, description="Whether an ambiguous reference is a letter, an index from 0, or an option's text."
    )

    def check(self, sample: Sample) -> Score:
        choices = _choices(sample)
        right = self._right_letters(required_reference(sample), choices)
        options = dict(zip(ascii_uppercase, map(str, choices or [""] * len(ascii_uppercase)), strict=False))
        selected = chosen_options(sample.answer, options)
        if not selected:
            return Score(0, "the response gives no option as its answer")
        if selected <= right:
            return Score(1)
        several = "several options: " if len(selected) > 1 else ""
        return Score(0, f"the response gives {several}{', '.join(sorted(selected))}")

    def _right_letters(self, reference: Any, choices: list[Any]) -> set[str]:
        """The letter that the reference means. There are several only where options have the same text."""
        text = str(reference).strip()
        letter = re.fullmatch(r"\(?([A-Za-z])[).]?", text)
        labels = ascii_uppercase[: len(choices) or None]
        indexed = list(enumerate(choices))
        meanings = {
            "letter": {letter[1].upper()} & set(labels) if letter else set(),
            "index": {labels[index] for index, _ in indexed if text.removesuffix(".0") == str(index)},
            "text": {labels[index] for index, choice in indexed if str(choice).strip().casefold() == text.casefold()},
        }
        if self.reference_is:
            meanings = {self.reference_is: meanings[self.reference_is]}
        elif (
            meanings["index"] and not isinstance(reference, str) and all(isinstance(choice, str) for choice in choices)
        ):
            del meanings["text"]  # as in MMLU: 2 beside ["0", "2", "4"] is an index
        matches = {kind: letters for kind, letters in meanings.items() if letters}
        if not matches:
            raise InputError(
                f"the reference {reference!r:.60} is the {self.reference_is or 'name'} of no option. "
                "Give a letter or, beside a `choices` column, an index from 0 or the option's text."
            )
        if not (agreed := set.intersection(*matches.values())):
            raise InputError(f"the reference {text!r:.60} could be a {' or a '.join(matches)}. Set `reference_is`.")
        return agreed


def _choices(sample: Sample) -> list[Any]:
    cell = first_column(sample, "choices", "options") or []
    choices = cell
    if isinstance(cell, dict):
        # ARC's layout, or letters as keys.
        labels, texts = (cell.get("label"), cell["text"]) if "text" in cell else (list(cell), list(cell.values()))
        is_lettered = isinstance(labels, list) and labels == list(ascii_uppercase[: len(labels)])
        choices = texts if is_lettered else None
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        raise InputError(f"the row's choices are {cell!r:.60}. Make them a list of up to 26 texts, for A, B, C...")
    return choices
