"""Which of the tests' names the response defines. This is decided from the row alone, before the response is loaded."""

import ast
import builtins
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from .conventions import SOLUTION
from .definitions import Definition, definitions, global_names, is_stub, names_in, needed, supply

_ALIASES = {"np": "numpy", "pd": "pandas", "mock": "unittest.mock"}
# Some tests count on the program's imports. These are taken from the library itself.
_TOOLS = ("math", "collections", "copy", "fractions", "decimal", "typing")
_COMPARING_TOOLS = {"isclose", "fabs"}


class Names:
    """Fills `namespace` with the libraries that the tests use but do not import."""

    def __init__(self, source: str, entry_point: str | None, prompt_blocks: list[str], namespace: dict[str, Any]):
        tree = ast.parse(source)
        free, bound = global_names(source)
        free -= {*namespace, "__file__"}
        prompt_definitions = definitions(prompt_blocks)
        latest = {name: definition for definition in prompt_definitions for name in definition.names}
        imported = _from_solution(tree)

        declared = {name for name, definition in latest.items() if is_stub(definition.node)}
        declared |= global_names(entry_point)[0] if entry_point else set()
        declared &= free | imported
        undefined = free - declared - latest.keys() - vars(builtins).keys()
        namespace |= {name: module for name in undefined if (module := _module(name, tree))}
        undefined -= namespace.keys()
        tools = _tools(undefined, prompt_definitions) if declared or len(undefined) > 1 else {}
        # With nothing declared, a task may still ask for its own `gcd` or `Counter`: the tests then use that by itself.
        alone = set() if declared else _used_alone(tree, undefined - tools.keys()) - _COMPARING_TOOLS
        namespace |= {name: tool for name, tool in tools.items() if name not in alone}
        unknown = free - namespace.keys() - vars(builtins).keys()
        #: The names that are looked up in the response.
        self.asked = declared | (unknown - latest.keys())
        if not self.asked and not imported:  # the task is to rewrite the prompt's code, or else a builtin
            self.asked = {name for name in unknown if not latest[name].is_import}
            self.asked = self.asked or (set() if SOLUTION in bound else _builtins_under_test(tree, free))
        #: The prompt's definitions that the tests use.
        self.helpers: list[Definition] = needed(free - namespace.keys(), prompt_definitions, self.asked | bound)
        for helper in self.helpers:
            self.asked |= {
                name for name in global_names(helper.source)[0] if name in latest and is_stub(latest[name].node)
            }
        self.helpers = [helper for helper in self.helpers if not helper.names & self.asked]
        self.wanted = self.asked | imported


def patched_names(source: str) -> list[str]:
    """The dotted names in `patch("time.sleep")`, `patch.object(time, "sleep")` and `monkeypatch.setattr(...)`."""
    paths = []
    for node in ast.walk(ast.parse(source)) if "patch" in source else ():
        if isinstance(node, ast.Call) and node.args and "patch" in ast.unparse(node.func):
            first, *others = (part.value if isinstance(part, ast.Constant) else None for part in node.args)
            if isinstance(first, str):
                paths.append(first)
            elif others and isinstance(others[0], str):
                paths.append(f"{ast.unparse(node.args[0])}.{others[0]}")
    return [path for path in paths if path.partition(".")[0] not in (SOLUTION, "__main__")]


def _from_solution(tree: ast.Module) -> set[str]:
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module == SOLUTION]
    return {alias.name for node in imports for alias in node.names if alias.name != "*"} | _attributes(SOLUTION, tree)


def _attributes(name: str, tree: ast.Module) -> set[str]:
    """Every `x` in `name.x`."""
    accesses = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in accesses if isinstance(node.value, ast.Name) and node.value.id == name}


def _module(name: str, tree: ast.Module) -> Any:
    """The module that a name means, as in `math.pi`, if any."""
    attributes = _attributes(name, tree)
    if attributes and name != SOLUTION:
        with suppress(ImportError):
            module = import_module(_ALIASES.get(name, name))
            if any(hasattr(module, attribute) for attribute in attributes):
                return module
    return None


def _tools(names: set[str], prompt_definitions: list[Definition]) -> dict[str, Any]:
    """What a library, or an `import *` in the prompt, offers under these names."""
    offered: dict[str, Any] = {}
    if names:
        supply([f"from {module} import *" for module in _TOOLS], offered)
        supply([definition.source for definition in prompt_definitions if "*" in definition.names], offered)
    return {name: offered[name] for name in names & offered.keys()}


def _used_alone(tree: ast.Module, others: set[str]) -> set[str]:
    """The names in statements that use none of `others`."""
    simple = (node for node in ast.walk(tree) if isinstance(node, ast.Assert | ast.Expr | ast.Assign))
    groups = map(names_in, simple)
    return set().union(*(names for names in groups if names.isdisjoint(others)))


def _builtins_under_test(tree: ast.Module, free: set[str]) -> set[str]:
    """For tests that use nothing but builtins: in `abs(sum(10, 15) - 6) < 1`, the one that is given the inputs."""
    candidates = (free & vars(builtins).keys()) - {"open", "print"}
    calls = [list(_calls(statement, candidates)) for statement in tree.body]
    functions = [[call for call in group if not isinstance(vars(builtins)[_name(call)], type)] for group in calls]
    firsts = [group[0] for group in (functions if any(functions) else calls) if group]
    literal = [call for call in firsts if names_in(call) <= free]
    return set(map(_name, literal or firsts[:1]))


def _calls(node: ast.AST, names: set[str]) -> Iterator[ast.Call]:
    """In the order in which they run."""
    for child in () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node):
        yield from _calls(child, names)
    if isinstance(node, ast.Call) and _name(node) in names:
        yield node


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func)
