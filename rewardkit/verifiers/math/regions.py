"""Solved inequalities, such as `x < 1 or x > 4`, as sets of real numbers."""

from dataclasses import dataclass
from itertools import permutations
from typing import Any

import sympy
from sympy.core.relational import Relational

from rewardkit.verifiers.math.expressions import exact


@dataclass(frozen=True)
class Region:
    variable: sympy.Symbol
    values: sympy.Set


def region_of(alternatives: list[Any], commas_mean_and: bool) -> Region | None:
    """`alternatives` are what "or" separates, parsed. None unless each bounds one variable that stands alone."""
    groups = [relations(alternative) for alternative in alternatives]
    all_relations = [relation for group in groups for relation in group]
    are_equations = all(isinstance(relation, sympy.Eq) for relation in all_relations)
    if are_equations or not all(isinstance(relation, Relational) for relation in all_relations):
        return None
    variables = set.intersection(*map(_solved_for, all_relations))
    if len(variables) != 1:
        return None
    [variable] = variables
    pieces = []
    for alternative, group in zip(alternatives, groups, strict=True):
        allowed = _common_values(group, variable)
        if allowed is sympy.EmptySet and isinstance(alternative, sympy.FiniteSet) and not commas_mean_and:
            pieces += [_common_values(relations(member), variable) for member in alternative.args]  # "x < 0, x > 2"
        else:
            pieces.append(allowed)
    if any(piece.is_subset(other) for piece, other in permutations(pieces, 2)):  # "x > 2 or x > 3" is two guesses
        return None
    return Region(variable, sympy.Union(*pieces))


def relations(value: Any) -> list[Any]:
    """The members of a list, and the links of a chain such as `2 < x < 6`."""
    if isinstance(value, sympy.FiniteSet | sympy.And):
        return [relation for member in value.args for relation in relations(member)]
    return [value]


def pieces_of(values: Any) -> list[Any]:
    """The intervals and single numbers of a set. A list of intervals stands for their union."""
    if isinstance(values, sympy.Complement | sympy.Intersection):
        values = exact(values)
    if isinstance(values, sympy.Union | sympy.FiniteSet):
        return [piece for member in values.args for piece in pieces_of(member)]
    return [values]


def _solved_for(relation: Any) -> set[sympy.Symbol]:
    return {side for side, other in permutations(relation.args) if side.is_Symbol and not other.has(side)}


def _common_values(group: list[Any], variable: sympy.Symbol) -> sympy.Set:
    lower: list[sympy.Set] = []
    upper: list[sympy.Set] = []
    for relation in group:
        relation = relation if relation.lhs == variable else relation.reversed
        (lower if relation.rel_op in (">", ">=") else upper).append(_values(relation))
    if len(lower) == len(upper) == 1 and isinstance(upper[0], sympy.Interval) and upper[0].start == -sympy.oo:
        # Intersection cannot order symbolic ends.
        return sympy.Interval(lower[0].start, upper[0].end, lower[0].left_open, upper[0].right_open)
    return sympy.Intersection(*lower, *upper)


def _values(relation: Any) -> sympy.Set:
    bound = relation.rhs if isinstance(relation.rhs, sympy.Float | sympy.Set) else exact(relation.rhs)
    if relation.rel_op in ("<", "<="):
        return sympy.Interval(-sympy.oo, bound, right_open=relation.rel_op == "<")
    if relation.rel_op in (">", ">="):
        return sympy.Interval(bound, sympy.oo, left_open=relation.rel_op == ">")
    named = bound if isinstance(bound, sympy.Set) else sympy.FiniteSet(bound)
    return named if relation.rel_op == "==" else sympy.Reals - named
