"""Multiple choice: the one option that a response gives, against the reference."""

import re
from string import ascii_uppercase
from typing import Any, ClassVar, Literal

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.types import Sample, Score
from rewardkit.verifiers.answers import first_column, required_reference
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.chosen_option import chosen_options


class Choice(Verifier):
    kind: ClassVar[str] = "choice"
    reference_is: Literal["letter", "index", "text"] | None = Field(
        None, description="How to read a reference that could be read in two ways. An index counts from 0."
    )

    def check(self, sample: Sample) -> Score:
        choices = _choices(sample)
        right = self._right_letters(required_reference(sample), choices)
        options = dict(zip(ascii_uppercase, map(str, choices or [""] * len(ascii_uppercase)), strict=False))
        chosen = chosen_options(sample.answer, options)
        if not chosen:
            return Score(0, "the response gives no option as its answer")
        if chosen <= right:
            return Score(1)
        several = "several options: " if len(chosen) > 1 else ""
        return Score(0, f"the response gives {several}{', '.join(sorted(chosen))}")

    def _right_letters(self, reference: Any, choices: list[Any]) -> set[str]:
        """More than one only where two options have the same text."""
        text = str(reference).strip()
        letter = re.fullmatch(r"\(?([A-Za-z])[).]?", text)
        known = ascii_uppercase[: len(choices) or None]
        places = list(enumerate(choices))
        readings = {
            "letter": {letter[1].upper()} & set(known) if letter else set(),
            "index": {known[place] for place, _ in places if text.removesuffix(".0") == str(place)},
            "text": {known[place] for place, choice in places if str(choice).strip().casefold() == text.casefold()},
        }
        if self.reference_is:
            readings = {self.reference_is: readings[self.reference_is]}
        elif readings["index"] and not isinstance(reference, str) and all(isinstance(it, str) for it in choices):
            del readings["text"]  # as in MMLU: 2 beside ["0", "2", "4"] is a place
        found = {way: letters for way, letters in readings.items() if letters}
        if not found:
            raise InputError(
                f"the reference {reference!r:.60} is the {self.reference_is or 'name'} of no option. "
                "Give a letter or, beside a `choices` column, an index from 0 or the option's text."
            )
        if not (agreed := set.intersection(*found.values())):
            raise InputError(f"the reference {text!r:.60} could be a {' or a '.join(found)}. Set `reference_is`.")
        return agreed


def _choices(sample: Sample) -> list[Any]:
    choices = given = first_column(sample, "choices", "options") or []
    if isinstance(given, dict):
        # ARC's layout, or letters as keys.
        labels, texts = (given.get("label"), given["text"]) if "text" in given else (list(given), list(given.values()))
        is_lettered = isinstance(labels, list) and labels == list(ascii_uppercase[: len(labels)])
        choices = texts if is_lettered else None
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        raise InputError(f"the row's choices are {given!r:.60}. Make them a list of up to 26 texts, for A, B, C...")
    return choices
