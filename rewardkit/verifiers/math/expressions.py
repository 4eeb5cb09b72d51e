"""Whether two SymPy expressions have the same value: exactly, however small, and wherever both are real."""

import random
from decimal import Decimal
from typing import Any

import sympy
from math_verify import grader
from sympy.core.evalf import PrecisionExhausted
from sympy.core.function import AppliedUndef

#: A decimal stands for a fraction or a root when it is its rounding to this many significant digits and places.
MIN_DIGITS = 6
MIN_PLACES = 4
_POINTS_OF_EACH_SIGN = 6

Point = dict[sympy.Symbol, sympy.Rational]


class Undecided(BaseException):
    """The verifier cannot tell, and the message says why. Not an Exception, which math-verify takes for "different"."""


def same_expression(first: Any, second: Any, *_precision: int) -> bool:
    """Whether two values are equal. It replaces math-verify's test, whose tolerances make all small numbers equal."""
    if any(isinstance(side, sympy.MatrixBase | sympy.MatrixExpr) for side in (first, second)):
        first = first.doit()
        second = second.doit()
        both = isinstance(first, sympy.MatrixBase) and isinstance(second, sympy.MatrixBase)
        return both and first.shape == second.shape and all(map(same_expression, first, second))
    if not isinstance(first, sympy.Expr) or not isinstance(second, sympy.Expr):
        return False
    bare = grader.get_pct_val(first, first), grader.get_pct_val(second, second)
    if bare != (first, second) and same_expression(*bare):  # 25% answers 25 as well as 0.25
        return True
    return _is_rounding(first, second) or _is_rounding(second, first) or _equal(first, second)


def exact(expression: Any) -> Any:
    """Evaluated, with decimals as fractions, `i` as the imaginary unit, and odd roots of negative numbers real."""
    decimals = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    imaginary = {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
    odd_roots = {
        root: sympy.real_root(root.base, root.exp.q) ** root.exp.p
        for root in _roots(expression)
        if root.exp.q % 2 and root.base.is_number and root.base.is_negative
    }
    return expression.xreplace(decimals | imaginary | odd_roots).doit()


def _is_rounding(decimal: Any, other: Any) -> bool:
    if not decimal.is_Float or other.has(sympy.Float) or other.free_symbols:
        return False
    _, digits, exponent = Decimal(str(decimal).rstrip("0")).as_tuple()
    if len(digits) < MIN_DIGITS or -int(exponent) < MIN_PLACES:
        return False
    error = abs((exact(decimal) - other.doit()).evalf(30))
    return bool(error.is_comparable and 2 * error <= sympy.Integer(10) ** exponent)


def _equal(first_written: Any, second_written: Any) -> bool:
    first = exact(first_written)
    second = exact(second_written)
    unknown_functions = {call: sympy.Dummy() for side in (first, second) for call in side.atoms(AppliedUndef)}
    first = first.xreplace(unknown_functions)
    second = second.xreplace(unknown_functions)
    if first == second:
        return True
    difference = first - second
    if difference.is_Number or difference.has(sympy.nan, sympy.zoo):
        return difference == 0
    bounded = _must_not_be_negative(first, second)
    positive_points = _where_real(_points(first, second, signs=[1]), bounded)
    signed = bounded or difference.has(sympy.Abs)
    signed_points = _where_real(_points(first, second, signs=[-1, 1]), bounded) if signed else []
    # One point at which the two differ settles it, and is far cheaper than a proof.
    if any(_differs(difference, point) for point in positive_points or signed_points or _points(first, second, [1])):
        return False
    if any(_differs(difference, point) for point in signed_points):
        if _roots(difference) and not first_written.has(sympy.Abs) and not second_written.has(sympy.Abs):
            raise Undecided("the answer equals the reference only if its symbols are positive")
        return False
    # The points have checked the signs, so the proof may split roots and logarithms.
    positive = {symbol: sympy.Dummy(positive=True) for part in bounded for symbol in part.free_symbols}
    split = sympy.powdenest(difference.xreplace(positive), force=True) if bounded else difference
    if sympy.simplify(split) == 0 or difference.equals(0):
        return True
    raise Undecided("the answer could be proved neither equal to the reference nor different from it")


def _roots(expression: Any) -> set[Any]:
    return {power for power in expression.atoms(sympy.Pow) if power.exp.is_Rational and power.exp.q > 1}


def _must_not_be_negative(first: Any, second: Any) -> set[Any]:
    """What stands under a root or a logarithm."""
    parts = {root.base for side in (first, second) for root in _roots(side)}
    logged = [{log.args[0] for log in side.atoms(sympy.log)} for side in (first, second)]
    # ln|x| is written so as to cover negative x, and so ln(x) is not the same.
    if len({any(part.has(sympy.Abs) for part in side) for side in logged}) == 1:
        parts = parts.union(*logged)
    return {part for part in parts if part.free_symbols}


def _points(first: Any, second: Any, signs: list[int]) -> list[Point]:
    """Values for the symbols, of sizes from 0.1 to 30. In the first point, all have the first sign."""
    symbols = sorted(first.free_symbols | second.free_symbols, key=str)
    rng = random.Random(0)
    points = []
    for index in range(_POINTS_OF_EACH_SIGN * len(signs) if symbols else 1):
        largest = (60, 28, 870)[index % 3]
        sizes = {symbol: sympy.Rational(rng.randint(3, largest), 29) for symbol in symbols}
        points.append({symbol: size * (rng.choice(signs) if index else signs[0]) for symbol, size in sizes.items()})
    return points


def _where_real(points: list[Point], bounded: set[Any]) -> list[Point]:
    return [point for point in points if not any(part.subs(point).is_negative for part in bounded)]


def _differs(difference: Any, point: Point) -> bool:
    try:
        value = difference.subs(point).evalf(15, maxn=500, strict=True)
    except (PrecisionExhausted, TypeError, ValueError):
        return False
    return bool(value.is_number and value.is_finite and value.is_zero is False)
