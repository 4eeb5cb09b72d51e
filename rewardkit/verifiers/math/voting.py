"""Telling which responses give the same final answer, with no reference."""

import re
from fractions import Fraction

from rewardkit.core.reasoning import split_reasoning
from rewardkit.verifiers.math.answers import final_answers

_MARKUP = re.compile(r"\\(?:left|right|text(?:bf|rm)?|mathrm|[,;!$%()\[\]])|[\s$%*`]|(?<=\d)(?:,|\{,\})(?=\d{3}\b)")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_NUMBER = re.compile(r"[-+]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40}|\d{1,40}/0*[1-9]\d{0,40})")


def final_answer(text: str) -> str | None:
    """The final answer in a canonical form: equal for `1,000.0` and `\\boxed{1000}`. Formulas stay as written."""
    given = final_answers(split_reasoning(text).answer).given
    return "; ".join(sorted(set(map(_canonical, given)))) or None


def _canonical(answer: str) -> str:
    answer = _FRACTION.sub(r"\1/\2", _MARKUP.sub("", answer)).rpartition("=")[2].rstrip(".")
    return str(Fraction(answer)) if _NUMBER.fullmatch(answer) else re.sub(r"^\{(.*)\}$", r"\1", answer).casefold()
