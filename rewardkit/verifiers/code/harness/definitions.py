"""The imports, functions, classes and constants in a text that may also hold prose, and what each needs."""

import __future__

import ast
import builtins
import re
import symtable
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
FUNCTIONS_AND_CLASSES = FUNCTIONS | ast.ClassDef
_START = re.compile(r"(?:async def|def|class) \w+ ?[(:]|@\w|import \w|from [\w.]+ import |\w+(?:: [^=\n]+)? ?= ?\S")
#: How many unindented lines one definition may span, as inside a docstring.
_MAX_PIECES = 60


class Definition(NamedTuple):
    source: str
    node: ast.stmt

    @property
    def names(self) -> set[str]:
        """An import of everything gives `*`."""
        if isinstance(self.node, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name.partition(".")[0] for alias in self.node.names}
        if isinstance(self.node, FUNCTIONS_AND_CLASSES):
            return {self.node.name}
        stored = (node for node in ast.walk(self.node) if isinstance(node, ast.Name))
        return {node.id for node in stored if isinstance(node.ctx, ast.Store)} - vars(builtins).keys()

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)


def statements(source: str) -> list[ast.stmt]:
    """Empty if it does not compile."""
    try:
        tree = ast.parse(source)
        compile(tree, "", "exec")
    except (SyntaxError, ValueError, RecursionError):
        return []
    return tree.body


def definitions(texts: Iterable[str]) -> list[Definition]:
    collected = []
    for text in texts:
        for source in [text] if statements(text) else _amid_prose(text):
            lines = source.split("\n")
            for node in statements(source):
                if isinstance(node, FUNCTIONS_AND_CLASSES):
                    first = min(part.lineno for part in (node, *node.decorator_list))
                    collected.append(Definition("\n".join(lines[first - 1 : node.end_lineno]), node))
                elif isinstance(node, ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign):
                    collected.append(Definition(ast.unparse(node), node))
    return collected


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def global_names(source: str) -> tuple[set[str], set[str]]:
    """The global names that a program reads without binding them, and those that it binds."""
    read: set[str] = set()
    bound: set[str] = set()
    module = symtable.symtable(source, "<program>", "exec")
    tables = [module]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is module or symbol.is_global():
                if symbol.is_referenced():
                    read.add(symbol.get_name())
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
    return read - bound, bound


def needed(names: set[str], pool: list[Definition], taken: set[str]) -> list[Definition]:
    """The last definition of each name, and of all that these read, in their order. `taken` names get none."""
    latest = {name: definition for definition in pool for name in definition.names - taken}
    required = {id(definition) for definition in pool if "*" in definition.names}
    pending = list(names)
    while pending:
        if (definition := latest.get(pending.pop())) and id(definition) not in required:
            required.add(id(definition))
            pending += global_names(definition.source)[0]
    wanted = {name for definition in pool if id(definition) in required for name in definition.names}
    # `import os` and `import os.path` bind one name, and both count.
    return [
        item for item in pool if id(item) in required or (isinstance(item.node, ast.Import) and item.names & wanted)
    ]


def supply(sources: Iterable[str], namespace: dict[str, Any]) -> None:
    for source in sources:
        with suppress(Exception):  # whatever needs this one then fails by itself
            exec(compile(source, "<supplied>", "exec", LAZY_ANNOTATIONS), namespace)


def _amid_prose(text: str) -> Iterator[str]:
    pieces = re.split(r"\n(?=[^\s#)\]}])", text)
    start = 0
    while start < len(pieces):
        ends = range(start + 1, min(start + _MAX_PIECES, len(pieces)) + 1) if _START.match(pieces[start]) else ()
        sources = ((end, _with_bodies("\n".join(pieces[start:end]))) for end in ends)
        start, source = next(((end, source) for end, source in sources if source), (start + 1, ""))
        if source:
            yield source


def _with_bodies(source: str) -> str:
    """The source if it compiles, perhaps with `pass` under each signature that starter code leaves bare, or else ""."""
    signature = r"(?m)^( *)((?:async )?def [^:]*\((?s:.*?)\)[^:\n]*:)[ \t]*$(?!(?:\s*#.*)*\s*\n\1 +[^\s#])"
    completed = re.sub(signature, r"\1\2\n\1    pass", source)
    return next((text for text in (source, completed) if statements(text)), "")


def is_stub(node: ast.stmt) -> bool:
    """Whether it is left for the response to write."""
    if isinstance(node, ast.ClassDef):
        is_abstract = any(re.search("ABC|Protocol", ast.unparse(base)) for base in (*node.bases, *node.keywords))
        return not is_abstract and any(map(is_stub, node.body))
    return isinstance(node, FUNCTIONS) and all(
        isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom)
        or (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        or (isinstance(statement, ast.Raise) and "NotImplemented" in ast.unparse(statement))
        for statement in node.body
    )
