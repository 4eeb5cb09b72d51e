"""What may follow a formula: "for all real x", "where C is a constant", ", k in Z"."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
from sympy.calculus.util import continuous_domain

from rewardkit.verifiers.math.expressions import exact
from rewardkit.verifiers.math.regions import Region

Rewrites = list[tuple[str, str | Callable[[re.Match[str]], str]]]
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*"
#: By convention these letters count things.
INDEX_LETTERS = set("jkmn")
_LETTER = r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])"
_COMPARISON = r"[<>≤≥≠]|\\(?:[lg][et]|[lg]eq(?:slant)?|neq?)(?![a-z])"
_IN = r"\\in(?![a-z])"
_OPENING = re.compile(
    rf"""[\s,;(]* (?: \b(?:for|where|with|when|if|provided)\b | \\forall )
    | (?: [\s,;]*[,;(][\s(]* | \s+(?={_LETTER}\s*{_IN}) ) (?P<symbol>{_LETTER}) (?:\s*,\s*{_LETTER})* \s*
        (?: (?P<bound>{_COMPARISON} | {_IN}(?!\s*\\mathbb)) | {_IN} | =[^=]*\\[lc]?dots
        | (?:is|are|any?|constant|integer|real)\b )""",
    re.X,
)
_OTHER_CASE = re.compile(r"\b(?:or|otherwise|else)\b|\b(if|when)\b.*\b\1\b")
_SET_NAMES = {"R": "real", "Z": "integer", "N": "natural"}
_AS_WORDS: Rewrites = [
    (r"\\mathbb\s*\{?([RZN])\}?|(?<=\\in)\s*\b([RZN])\b", lambda match: f" {_SET_NAMES[match[1] or match[2]]} "),
    (r"[\^_]\{?\+\}?|_\{>0\}|(?<=natural )\^\{?\*\}?", " positive "),
    (r"=\s*0,\s*\\pm ?1,\s*(?:\\pm ?2,\s*)?\\[lc]?dots", " integer "),
    (r"=\s*(?:0,\s*)?1,\s*2,\s*(?:3,\s*)?\\[lc]?dots", " natural "),
]
_DOMAIN_WORDS = {
    "real": sympy.Reals,
    "integer": sympy.Reals,
    "natural": sympy.Interval(0, sympy.oo),
    "positive": sympy.Interval.open(0, sympy.oo),
    "nonnegative": sympy.Interval(0, sympy.oo),
    "nonzero": sympy.Reals - sympy.FiniteSet(0),
}
_DOMAIN_WORD = re.compile(rf"\b({'|'.join(_DOMAIN_WORDS)})s?\b")
_FILLER = re.compile(
    rf"\\forall|{_IN}|\ba(?= +[a-z]{{2}})|\b(?:all|any|an|some|every|each|is|are|the|of|in|arbitrary|fixed"
    r"|constants?|integration|numbers?|values?)\b"
)


@dataclass(frozen=True)
class Condition:
    """One clause of a qualifier."""

    #: None where it names none: "for all real numbers".
    symbol: sympy.Symbol | None
    #: "integer", "real", or "" where it says neither.
    numbers: str = ""
    values: sympy.Set = sympy.Reals
    #: The clause itself, where it could not be read.
    unread: str = ""


def split_qualifier(answer: str) -> tuple[str, str]:
    """The formula, and its qualifier or ""."""
    # Blanks stand in for the markup of text, so that offsets in `plain` are offsets in `answer`.
    plain = re.sub(rf"({TEXT_COMMAND}\{{)((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}", _unwrapped, answer)
    spaced = " ".join(plain.split())
    last = re.search(r"(?:\bfor|\\forall)\b(?!.*(?:\bfor|\\forall)\b).+", spaced)
    if last and last[0] in spaced[: last.start()]:  # "f(x) = x for all x or f(x) = -x for all x"
        return split_qualifier(spaced[: last.start()].replace(last[0], "") + last[0])
    for opening in _OPENING.finditer(plain):
        formula = plain[: opening.start()]
        qualifier = plain[opening.start() :]
        is_inside = len(re.findall(r"[(\[{]|\\begin", formula)) > len(re.findall(r"[)\]}]|\\end", formula))
        if is_inside or not re.search(rf"\d|\\[a-z]|{_LETTER}", formula):
            continue
        if opening["symbol"] and not _is_about(opening, formula):
            continue
        if _OTHER_CASE.search(qualifier):
            break
        written = answer[: opening.start()]
        return written + "}" * (written.count("{") - written.count("}")), qualifier
    return answer, ""


def _unwrapped(text: re.Match[str]) -> str:
    return " " * len(text[1]) + text[2] + " "


def _is_about(opening: re.Match[str], formula: str) -> bool:
    """Whether the clause qualifies the formula. In "x > 0, x < 2" and "a = 1, b > 2" it is more of the answer."""
    letters = re.sub(r"\\[a-zA-Z]+", " ", formula)
    if not opening["bound"]:
        return opening["symbol"] in letters
    is_inequality = re.search(f"{_COMPARISON}|{_IN}", formula)
    return not is_inequality and opening["symbol"] in re.sub(rf"{_LETTER}\s*=", "", letters)


def conditions_of(qualifier: str, read_region: Callable[[str], Region | None]) -> tuple[Condition, ...]:
    for pattern, replacement in _AS_WORDS:
        qualifier = re.sub(pattern, replacement, qualifier)
    qualifier = re.sub(r"\bnon-(?=[a-z])", "non", qualifier)
    clauses = re.split(r"[,;](?![^(\[]*\d[^(\[]*[)\]])|\b(?:and|for|where|with|when|if|provided)\b", qualifier)
    return tuple(_condition(clause.strip(" ()."), read_region) for clause in clauses if re.search(r"\w", clause))


def _condition(clause: str, read_region: Callable[[str], Region | None]) -> Condition:
    words = _DOMAIN_WORD.findall(clause)
    numbers = "integer" if {"integer", "natural"} & set(words) else "real" if "real" in words else ""
    values = sympy.Intersection(sympy.Reals, *(_DOMAIN_WORDS[word] for word in words))
    # "a is a constant" names a, and "C is a constant" does not.
    rest = _DOMAIN_WORD.sub(" ", _FILLER.sub(" ", re.sub(r"\ba +(?=is|in)\b", "a ; ", clause))).strip(" ;")
    if re.fullmatch(r"[a-zA-Z]?", rest):
        return Condition(sympy.Symbol(rest, real=True) if rest else None, numbers, values)
    if region := read_region(rest):
        return Condition(region.variable, numbers, values & region.values)
    return Condition(None, unread="".join(clause.split()))


def restrictions(conditions: tuple[Condition, ...], formula: Any) -> set[tuple[Any, ...]]:
    """The conditions that say more than the formula does without them."""
    restricting: set[tuple[Any, ...]] = set()
    for condition in conditions:
        if condition.unread:
            restricting.add((condition.unread,))
            continue
        for symbol in [condition.symbol] if condition.symbol else formula.free_symbols:
            if not _is_implied(condition, symbol, formula):
                restricting.add((symbol, condition.numbers == "integer", condition.values))
    return restricting


def _is_implied(condition: Condition, symbol: sympy.Symbol, formula: Any) -> bool:
    if symbol.name in INDEX_LETTERS:
        counts_turns = any(term.has(symbol) and term.has(sympy.pi, 180, 360) for term in formula.atoms(sympy.Mul))
        if counts_turns:  # the k of 2k\pi takes every integer, and nothing else
            return condition.numbers != "real" and condition.values == sympy.Reals
        if sympy.Interval(1, sympy.oo).is_subset(condition.values):
            return True
    if condition.numbers == "integer":
        return False
    if condition.values == sympy.Reals:
        return True
    expression = formula.rhs if isinstance(formula, sympy.Eq) else formula
    if not isinstance(expression, sympy.Expr) or expression.free_symbols != {symbol}:
        return False
    try:  # 1/x "for x other than 0"
        return bool(continuous_domain(exact(expression), symbol, sympy.Reals).is_subset(condition.values))
    except NotImplementedError:
        return False
