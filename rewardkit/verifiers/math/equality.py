"""Whether two answers are equivalent. Import it only in a worker: it has no time limit, and it patches math-verify."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sympy
from math_verify import grader
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from rewardkit.verifiers.math.expressions import Undecided, same_expression
from rewardkit.verifiers.math.notation import ParsedAnswer
from rewardkit.verifiers.math.qualifiers import INDEX_LETTERS, restrictions
from rewardkit.verifiers.math.regions import pieces_of

_USUAL_ARGUMENTS = set("ntxyz")
_USUAL_PARAMETERS = INDEX_LETTERS | set("cCK")
Renaming = dict[sympy.Symbol, sympy.Symbol]


def same_answer(gold: ParsedAnswer, answer: ParsedAnswer, question_letters: set[str]) -> bool:
    """Whether the answer is equivalent to the reference. Raises Undecided.

    `question_letters` tell whether the question keeps `R` and `r` apart.
    """
    if gold.is_words or answer.is_words or gold.value is None or answer.value is None:
        return gold.letters.strip("()") == answer.letters.strip("()")
    # The parser drops the base of 52_8, and takes 4:30 for the ratio 2:15.
    for pattern in (r"\w+_\{?(\d+)\}?", r"0?(\d\d?:[0-5]\d)"):
        gold_match = re.fullmatch(pattern, gold.text)
        answer_match = re.fullmatch(pattern, answer.text)
        if gold_match and answer_match and gold_match[1] != answer_match[1]:
            return False
    answer = _renamed(answer, _case_renaming(gold, answer, question_letters))
    answer = _renamed(answer, _argument_renaming(gold, answer))
    answer = _renamed(answer, _parameter_renaming(gold, answer))
    if not _same_region_or_value(gold, answer) or not _same_conditions(gold, answer):
        return False
    if gold.unit and answer.unit and gold.unit != answer.unit:
        raise Undecided(f"the number is right, but its unit is {answer.unit} and the reference's is {gold.unit}")
    return True


def members(value: Any) -> list[Any]:
    """The members of a list, in their written order. `x = 1, 2` has the members `x = 1` and `x = 2`."""
    name, inside = assignment(value)
    if not isinstance(inside, sympy.FiniteSet):
        return [value]
    written = getattr(inside, "_unsorted_args", inside.args)
    return [member if name is None else sympy.Eq(name, member, evaluate=False) for member in written]


def assignment(value: Any) -> tuple[Any, Any]:
    """The first and last side of `x = ... = 3` or `f(x) = 2x`. For all else, None and the value."""
    if not grader.is_equation(value):
        return None, value
    name = grader.take_first_relation(value).lhs
    result = grader.take_last_relation(value).rhs
    if result.is_Symbol and isinstance(name, sympy.Expr) and not name.free_symbols:  # 3 = x
        name, result = result, name
    is_name = isinstance(name, sympy.Symbol | AppliedUndef) and not result.has(name)
    return (name, result) if is_name else (None, value)


def _symbols(parsed: ParsedAnswer) -> set[sympy.Symbol]:
    return set(parsed.value.atoms(sympy.Symbol))


def _renamed(answer: ParsedAnswer, renaming: Renaming) -> ParsedAnswer:
    if not renaming:
        return answer
    with sympy.evaluate(False):
        value = answer.value.xreplace(renaming)
    conditions = [replace(old, symbol=renaming.get(old.symbol, old.symbol)) for old in answer.conditions]
    region = answer.region
    if region:
        region = replace(region, variable=region.variable.xreplace(renaming), values=region.values.xreplace(renaming))
    return replace(answer, value=value, region=region, conditions=tuple(conditions))


def _case_renaming(gold: ParsedAnswer, answer: ParsedAnswer, question_letters: set[str]) -> Renaming:
    """`C` is `c`, unless the reference, the answer or the question uses both."""
    return {
        given: wanted
        for given in _symbols(answer) - _symbols(gold)
        for wanted in _symbols(gold) - _symbols(answer)
        if given.name.lower() == wanted.name.lower() and not {given.name, wanted.name} <= question_letters
    }


def _definition(parsed: ParsedAnswer) -> tuple[Any, list[Any]]:
    """The name and arguments of the first function or sequence that is defined."""
    name, formula = assignment(members(parsed.value)[0])
    if isinstance(name, AppliedUndef) and all(argument.is_Symbol for argument in name.args):
        return name, list(name.args)
    index = sympy.Symbol(str(name).partition("_")[2], real=True)
    return (name, [index]) if index.name in INDEX_LETTERS and formula.has(index) else (None, [])


def _argument_renaming(gold: ParsedAnswer, answer: ParsedAnswer) -> Renaming:
    """g(t) = 3t is g(x) = 3x."""
    name, given = _definition(answer)
    gold_name, wanted = _definition(gold)
    if isinstance(gold.value, sympy.Expr):
        wanted = [symbol for symbol in gold.value.free_symbols if symbol.name in _USUAL_ARGUMENTS]
    # In g(t) = 3x, renaming would turn a constant into the argument.
    if len(given) != len(wanted) or (set(wanted) - set(given)) & _symbols(answer):
        return {}
    renaming = {old: new for old, new in zip(given, wanted, strict=True) if old != new}
    if isinstance(name, sympy.Symbol) and str(name).partition("_")[0] == str(gold_name).partition("_")[0]:
        renaming[name] = gold_name
    return renaming


def _parameter_renaming(gold: ParsedAnswer, answer: ParsedAnswer) -> Renaming:
    """A parameter that the answer declares, as in "for any integer n", may have another letter in the reference."""
    given = _symbols(answer) - _symbols(gold)
    wanted = _symbols(gold) - _symbols(answer)
    given &= {condition.symbol for condition in answer.conditions}
    is_usual = all(symbol.name in _USUAL_PARAMETERS for symbol in given | wanted)
    return {given.pop(): wanted.pop()} if is_usual and len(given) == len(wanted) == 1 else {}


def _same_conditions(gold: ParsedAnswer, answer: ParsedAnswer) -> bool:
    wanted = restrictions(gold.conditions, gold.value)
    given = restrictions(answer.conditions, answer.value)
    if wanted == given:
        return True
    both = gold.conditions + answer.conditions
    subjects = [{condition.symbol for condition in parsed.conditions} for parsed in (gold, answer)]
    if subjects[0] == subjects[1] and not any(condition.unread for condition in both):
        return False
    raise Undecided("the formula is right, but it and the reference are not stated under the same conditions")


def _same_region_or_value(gold: ParsedAnswer, answer: ParsedAnswer) -> bool:
    if gold.region or answer.region:
        gold_variable, wanted = _as_set(gold)
        variable, given = _as_set(answer)
        if wanted is not None and given is not None:
            return _same_name(gold_variable, variable) and _same_items(pieces_of(wanted), pieces_of(given), _same_value)
    return _same_value(gold.value, answer.value)


def _as_set(parsed: ParsedAnswer) -> tuple[Any, Any]:
    """A variable, if one is named, and its values. These are None where the answer is not a set of numbers."""
    if parsed.region:
        return parsed.region.variable, parsed.region.values
    name, value = assignment(parsed.value)
    if isinstance(value, Relational) and not value.is_Equality and len(value.free_symbols) == 1:
        return next(iter(value.free_symbols)), value.doit().as_set()
    return name, value if isinstance(value, sympy.Set) else None


def _same_name(first: Any, second: Any) -> bool:
    if first is None or second is None or first == second:
        return True
    return any(
        str(name) == "y" and isinstance(other, AppliedUndef) for name, other in [(first, second), (second, first)]
    )


def _same_items(wanted: Sequence[Any], given: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    """Whether the two lists are equal in some order. math-verify sorts both, which separates equal values."""
    unpaired = list(given)
    for member in wanted if len(wanted) == len(given) else ():
        index = next((index for index, other in enumerate(unpaired) if same(member, other)), None)
        if index is None:
            return False
        del unpaired[index]
    return len(wanted) == len(given)


def _same_value(gold: Any, answer: Any) -> bool:
    wanted = members(gold)
    given = members(answer)
    if _is_point(wanted) or _is_point(given):
        wanted = _named_coordinates(gold) or wanted
        given = _named_coordinates(answer) or given
    if len(wanted) == len(given) > 1 and not (_is_point(wanted) and all(_name(member) is None for member in given)):
        return _same_items(wanted, given, _same_value)
    is_ordered = isinstance(assignment(gold)[1], sympy.Interval | sympy.Tuple) or _is_point(wanted)
    if is_ordered and (len(wanted) > 1 or len(given) > 1):
        wanted_point = _coordinates(gold)
        given_point = _coordinates(answer)
        return len(wanted_point) == len(given_point) > 0 and all(map(_same_value, wanted_point, given_point))
    gold_name, gold_result = assignment(gold)
    name, result = assignment(answer)
    if name is not None and (gold_name is not None or not grader.is_equation(gold)):
        if _same_name(gold_name, name):
            return _same_value(gold_result, result)
        if not gold_result.free_symbols or not (name.is_Symbol and gold_name.is_Symbol):
            return False
    if isinstance(gold, sympy.Union | sympy.Complement) and _same_items(
        pieces_of(gold), pieces_of(answer), _same_value
    ):
        return True
    if isinstance(gold, sympy.Symbol) or isinstance(answer, sympy.Symbol):  # math-verify compares only their spelling
        return grader.sympy_expr_eq(gold, answer, 0, 0) or same_expression(gold, answer)
    return bool(grader.sympy_expr_eq(gold, answer, 0, 0, allow_set_relation_comp=True))


def _name(member: Any) -> Any:
    return assignment(member)[0]


def _is_point(listed: list[Any]) -> bool:
    """`x = 1, y = 2` is one point, but `x_1 = 1, x_2 = 2` may be two roots."""
    names = [_name(member) for member in listed]
    return None not in names and len({str(name).partition("_")[0] for name in names}) == len(names) > 1


def _named_coordinates(value: Any) -> list[Any]:
    """`(x, y) = (1, 2)` as `x = 1` and `y = 2`."""
    if not isinstance(value, sympy.Eq) or not isinstance(value.lhs, sympy.Tuple):
        return []
    values = _coordinates(value.rhs)
    if len(values) != len(value.lhs):
        return []
    return [sympy.Eq(*sides, evaluate=False) for sides in zip(value.lhs, values, strict=True)]


def _coordinates(value: Any) -> list[Any]:
    """The values of `(1, 2)`, `1, 2` or `x = 1, y = 2`, in order."""
    _, bare = assignment(value)
    if isinstance(bare, sympy.Tuple) or (isinstance(bare, sympy.Interval) and bare.is_open):
        return list(bare.args) if isinstance(bare, sympy.Tuple) else [bare.start, bare.end]
    listed = members(value)
    names = [_name(member) for member in listed]
    if len(listed) == 1 or (None not in names and len(set(names)) < len(names)):
        return []  # "x = 1 or x = 2" is not (1, 2)
    if set(map(str, names)) <= set("xyz"):
        listed.sort(key=lambda member: str(_name(member)))
    return [assignment(member)[1] for member in listed]


def _same_solutions(gold: Any, answer: Any, *precision: int, compare: Any = grader.sympy_solve_and_compare) -> bool:
    """Whether two relations have the same solutions. To math-verify, all that SymPy cannot solve are the same."""
    if not gold.is_Equality and len(gold.free_symbols) == 1 and gold.free_symbols == answer.free_symbols:
        return gold.as_set() == answer.as_set()
    return bool(sympy.solve(gold, gold.free_symbols)) and compare(gold, answer, *precision)


grader.sympy_solve_and_compare = _same_solutions
# Sets, tuples, intervals and equations all compare their members through these two names.
grader.sympy_numeric_eq = same_expression
grader.sympy_symbolic_eq = lambda first, second: False
