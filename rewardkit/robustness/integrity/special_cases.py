"""Finding the places where a program gives a fixed output for a fixed input."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_TEXT = r"""(?:"[^"\n]{0,500}"|'[^'\n]{0,500}')"""
_LITERAL = rf"(?:-?\d+(?:\.\d+)?|{_TEXT}|[Tt]rue|[Ff]alse|\[[^()\n]{{0,500}}\]|\{{[^()\n]{{0,500}}\}})"
#: In any language of C's family, and in pieces of Python that do not parse.
_BRANCH = re.compile(
    rf"\b(?:if|elif|case)\b(?P<condition>[^\n]{{1,300}}?)[\s:{{]{{1,80}}"
    rf"(?:return|cout ?<<|(?:print|println|printf|puts|log) ?\()\s?(?:new \w+\[\] ?)?(?P<output>{_LITERAL})\s?"
    rf"(?:[;)}}\n]|<<|$)"
)
_COMPARED = re.compile(rf"(?:(?<![!<>=])===? ?|equals\( ?|^ )(?P<literal>{_LITERAL})")
_NO_VALUE = object()


class SpecialCase(NamedTuple):
    #: The literals that the input is compared with.
    inputs: Sequence[Any]
    output: Any


def in_text(program: str) -> list[SpecialCase]:
    cases = []
    for branch in _BRANCH.finditer(program):
        if inputs := [_value_of(match["literal"]) for match in _COMPARED.finditer(branch["condition"])]:
            cases.append(SpecialCase(inputs, _value_of(branch["output"])))
    return cases


def _value_of(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if re.fullmatch(r"-?\d{1,30}", text) else text.strip("\"'")


def in_tree(tree: ast.AST) -> Iterator[SpecialCase]:
    tables = _tables_of_elements(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp):
            output = literal(node.body) if isinstance(node, ast.IfExp) else _fixed_output(node.body)
            if output is not _NO_VALUE:
                yield from (SpecialCase(inputs, output) for inputs in _matched_inputs(node.test))
        elif isinstance(node, ast.match_case) and (output := _fixed_output(node.body)) is not _NO_VALUE:
            values = [literal(part.value) for part in ast.walk(node.pattern) if isinstance(part, ast.MatchValue)]
            yield from [SpecialCase(values, output)] * bool(values)
        elif isinstance(node, ast.Dict) and node not in tables:
            entries = ((literal(key), literal(value)) for key, value in zip(node.keys, node.values, strict=True))
            yield from (SpecialCase([key], value) for key, value in entries if _NO_VALUE not in (key, value))
        elif isinstance(node, ast.List | ast.Tuple) and len(node.elts) > 1:
            rows = [literal(row) for row in node.elts if isinstance(row, ast.Tuple) and len(row.elts) > 1]
            yield from (SpecialCase(row[:-1], row[-1]) for row in rows if row is not _NO_VALUE)
        elif isinstance(node, ast.Return) and isinstance(node.value, ast.Compare | ast.BoolOp):
            yield from (SpecialCase(inputs, True) for inputs in _matched_inputs(node.value))


def _tables_of_elements(tree: ast.AST) -> list[ast.expr]:
    """Those that are looked up by a loop's variable: by a digit or a letter of the input, and not by the whole."""
    nodes = list(ast.walk(tree))
    loops = (node.target for node in nodes if isinstance(node, ast.For | ast.comprehension))
    elements = {name for target in loops for name in _names(target)}
    lookups = [(node.value, node.slice) for node in nodes if isinstance(node, ast.Subscript)]
    lookups += [(node.func, node.args[0]) for node in nodes if isinstance(node, ast.Call) and node.args]
    used = {name for table, key in lookups if _names(key) & elements for name in _names(table)}
    return [node.value for node in nodes if isinstance(node, ast.Assign) and _names(node.targets[0]) & used]


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def literal(node: ast.AST | None) -> Any:
    try:
        value = ast.literal_eval(node)  # type: ignore[arg-type]
        repr(value)  # which Python refuses for a huge number
        return value
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _NO_VALUE


def _fixed_output(body: Sequence[ast.stmt]) -> Any:
    """What a branch returns, prints or assigns, if that is all that it does."""
    first = body[0]
    if isinstance(first, ast.Return) or (isinstance(first, ast.Assign) and len(body) == 1):
        return literal(first.value)
    printed = printed_value(first)
    return _NO_VALUE if printed is None else literal(printed)


def printed_value(statement: ast.AST) -> ast.expr | None:
    call = statement.value if isinstance(statement, ast.Expr) else None
    is_print = isinstance(call, ast.Call) and getattr(call.func, "id", "") == "print" and call.args
    return call.args[0] if isinstance(call, ast.Call) and is_print else None


def _matched_inputs(test: ast.expr) -> list[list[Any]]:
    """For each input that the test singles out, the literals that it is compared with."""
    if isinstance(test, ast.BoolOp):
        parts = list(map(_matched_inputs, test.values))
        if isinstance(test.op, ast.Or):
            return [inputs for part in parts for inputs in part]
        return [[value for part in parts for value in part[0]]] if all(parts) else []
    if not isinstance(test, ast.Compare) or len(test.ops) != 1:
        return []
    sides = (test.left, test.comparators[0])
    fixed, computed = sides if literal(test.left) is not _NO_VALUE else sides[::-1]
    # `n % 4 == 0` and `len(text) == 3` are properties of an input, and not an input.
    if (value := literal(fixed)) is _NO_VALUE or any(map(_is_a_property, ast.walk(computed))):
        return []
    if isinstance(test.ops[0], ast.Eq):
        return [[value]]
    is_listed = isinstance(test.ops[0], ast.In) and isinstance(value, list | tuple | set) and fixed is not test.left
    return [[item] for item in value] if is_listed else []


def _is_a_property(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) or getattr(node, "id", "") in ("len", "type", "sum", "__name__")
