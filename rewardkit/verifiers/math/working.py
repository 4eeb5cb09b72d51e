"""Whether an answer of the right value is not worked out: an unevaluated sum, or an unsolved equation."""

import math
import re
from typing import Any

import sympy
from latex2sympy2_extended import is_expr_of_only_symbols
from math_verify import grader
from sympy.core.function import AppliedUndef

from rewardkit.verifiers.math.answers import expressions
from rewardkit.verifiers.math.equality import assignment, members
from rewardkit.verifiers.math.expressions import Undecided, same_expression
from rewardkit.verifiers.math.notation import ParsedAnswer, read

_DECIMAL = re.compile(r"[-+]?[\d.]+(?:\\times10\^-?\d+)*(?:\\?%|\^\\circ)?[a-z/]*(?:\^\d)?")
_FRACTION = re.compile(r"[-+]?(?:\d*\\[dt]?frac\{-?(\d+)\}\{(\d+)\}|(\d+)/(\d+))")
_ARITHMETIC = re.compile(r"(?:[-+*/\d.(){}\s]|\\times|\\cdot|\\div|\\[dt]?frac)+")
_OPERATOR = re.compile(r"(?<=[\d)}])\s*(?:[-+*/]|\\times|\\cdot|\\div)|\\[dt]?frac")
_DECIMAL_RATIO = re.compile(r"-?(?:\\[dt]?frac\{-?[\d.]+\}\{-?[\d.]+\}|\(?-?[\d.]+/[\d.]+\)?)")
_CALCULUS = (sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Derivative)


def is_unfinished(gold: ParsedAnswer, answer: ParsedAnswer, question: str) -> bool:
    """Whether the answer leaves work to do, as `9 * 2` does for 18, or `2x = 6` for "Find x". Raises Undecided."""
    if answer.value is None or gold.value is None or answer.is_words or answer.letters == gold.letters:
        return False
    must_be_solved = members(answer.value) if _is_solved(gold) and not answer.region else []
    if any(_is_unsolved(member, question) for member in must_be_solved):
        return True
    results = [_result(member) for member in members(answer.value)]
    if any(result.has(*_CALCULUS) for result in results) and not gold.value.has(*_CALCULUS):
        return True
    sides = [read(side) for side in answer.text.split("=")]
    wanted = read(gold.text.rpartition("=")[2])
    if sides[-1].letters == wanted.letters:
        return False
    if any(_is_number(side) and same_expression(wanted.value, side.value) for side in sides):
        return False
    if _is_number(wanted) and _is_arithmetic(sides[-1].text):
        return True
    asked = [read(expression) for expression in expressions(question)]
    if _is_number(wanted) and any(_is_calculation(given) and given.letters in sides[-1].letters for given in asked):
        return True  # the question's 2^{10}, plus 0
    return any(sorted(given.letters) == sorted(written.letters) for given in asked for written in (answer, sides[-1]))


def _result(member: Any) -> Any:
    return grader.take_last_relation(member).rhs if grader.is_equation(member) else member


def _is_number(answer: ParsedAnswer) -> bool:
    """Whole, decimal, scientific or a percentage, or else a fraction in its lowest terms."""
    if fraction := _FRACTION.fullmatch(answer.text.replace(" ", "")):
        numerator, denominator = (int(part) for part in fraction.groups() if part)
        return denominator > 1 and math.gcd(numerator, denominator) == 1
    return bool(_DECIMAL.fullmatch(answer.letters))


def _is_arithmetic(text: str) -> bool:
    text = text.replace(" ", "")
    is_fraction = _FRACTION.fullmatch(text) or _DECIMAL_RATIO.fullmatch(text)
    return bool(_ARITHMETIC.fullmatch(text) and _OPERATOR.search(text) and not is_fraction)


def _is_calculation(parsed: ParsedAnswer) -> bool:
    is_constant = isinstance(parsed.value, sympy.Expr) and not parsed.value.free_symbols
    return is_constant and not parsed.value.is_Atom and not _is_number(parsed)


def _is_solved(gold: ParsedAnswer) -> bool:
    """False where the reference is itself an equation or inequality, such as a line's, which has many forms."""
    if gold.region:
        return not gold.region.values.free_symbols
    return not any(
        grader.is_relation(result) or (isinstance(name, sympy.Symbol) and result.free_symbols)
        for name, result in map(assignment, members(gold.value))
    )


def _is_unsolved(member: Any, question: str) -> bool:
    """An equation gives its right side as an answer only if its left side names what was asked for."""
    if not grader.is_relation(member) or assignment(member)[0] is not None:
        return False
    if not grader.is_equation(member):
        return True
    left = grader.take_first_relation(member).lhs
    right = grader.take_last_relation(member).rhs
    if not left.free_symbols or isinstance(left, sympy.Tuple | sympy.Derivative) or same_expression(left, right):
        return False
    if any(_is_asked(left, read(asked).value) for asked in expressions(question, any_letters=True)):
        return False
    last_sentence = re.split(r"(?<=[.?!])\s+", question.strip())[-1]
    named = {asked.strip("$\\() ") for asked in expressions(last_sentence, any_letters=True)}
    unknowns = {symbol.name for symbol in left.free_symbols}
    # Capitals are points, as in "the distance between A and B".
    if any(unknown.islower() for unknown in named & unknowns) and not unknowns <= named:
        return True
    if right == 0 and left.is_Add:
        return True
    if len(unknowns) > 1 and is_expr_of_only_symbols(left.xreplace({sympy.E: sympy.Dummy()})):  # AB, a + b, "Area"
        return False
    if len(unknowns) > 1 or (not named & unknowns and left.is_Function) or left.has(AppliedUndef):
        raise Undecided("the answer is an equation, and its left side may not be what the question asks for")
    return True


def _is_asked(left: Any, asked: Any) -> bool:
    return isinstance(asked, sympy.Expr) and asked.free_symbols == left.free_symbols and same_expression(left, asked)
