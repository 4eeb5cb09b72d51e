"""The forms of a verdict (a number on a scale, yes or no, a winner): how to ask for each, and its labels' values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rewardkit.preference.values.labels import SIDES, spelling

#: What a judge may write before a label, as in "Reply A" or "Score: 4".
PREFIX = r"(?:(?:reply|response|assistant|output)[ _]|(?:score:|n ?=) ?)?"
_WRAPPING = " \t\r\n()[]\"'`_"


@dataclass(frozen=True)
class VerdictForm:
    bounds: tuple[float, float]
    #: Completes "End with ...".
    wording: str
    #: The labels that the prompt asks for, by value. Empty for a number on a scale.
    words: Mapping[float, str] = field(default_factory=dict)
    #: The value of every label that is accepted, synonyms included.
    values: Mapping[str, float] = field(default_factory=dict)
    #: The names of the fields that can hold a verdict, as in `Score: 4` or a JSON object.
    fields: tuple[str, ...] = ("verdict", "score", "rating")

    def value(self, label: str) -> float | None:
        """The value of a label such as "yes", "(B)" or "4/5". None if this form has no such label."""
        label = spelling(label.lstrip(_WRAPPING).rstrip(_WRAPPING + ".!"))
        label = re.sub(rf"^{PREFIX}\(?", "", label) if label not in self.values else label
        if label in self.values or self.words:
            return self.values.get(label)
        number = re.fullmatch(r"([-+]?\d{1,9}(?:\.\d+)?)(?: ?(?:/|out of) ?(\d{1,9}))?", label)
        low, high = self.bounds
        is_on_scale = number and low <= float(number[1]) <= high and float(number[2] or high) == high
        return float(number[1]) if number and is_on_scale else None

    def schema(self, reasoning: bool) -> dict[str, Any]:
        """The JSON schema that `structured` asks the server to enforce."""
        low, high = map(int, self.bounds)
        choices = list(self.words.values() or range(low, high + 1))
        fields: dict[str, Any] = {"reasoning": {"type": "string"}} if reasoning else {}
        fields["verdict"] = {"type": "string" if self.words else "integer", "enum": choices}
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def scale(low: int, high: int) -> VerdictForm:
    return VerdictForm((low, high), f"[[N]], where N is a whole number from {low} (worst) to {high} (best)")


YES_OR_NO = VerdictForm(
    (0, 1),
    "[[yes]] or [[no]]",
    {1.0: "yes", 0.0: "no"},
    {
        **dict.fromkeys(("yes", "true", "correct", "pass", "1"), 1.0),
        **dict.fromkeys(("no", "false", "incorrect", "wrong", "fail", "0"), 0.0),
    },
)
#: Its value is the probability that the response shown first wins.
WINNER = VerdictForm(
    (0, 1),
    "[[A]] or [[B]], or with [[tie]] if neither is better",
    {1.0: "A", 0.0: "B", 0.5: "tie"},
    {**SIDES, "1": 1.0, "2": 0.0, "c": 0.5},
    ("verdict", "winner"),  # a score rates one of the two responses
)
