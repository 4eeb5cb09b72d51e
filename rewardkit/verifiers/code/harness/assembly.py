"""One program from a response's blocks and the code that its prompt began."""

import ast
import builtins
import json
import re
import textwrap
from typing import NamedTuple

from .definitions import FUNCTIONS_AND_CLASSES, Definition, definitions, global_names, is_stub, needed, statements

_WRITES = r"\bprint\b|\bstdout\b|\.write\b"
_READS = r"\binput\b|\bstdin\b|\bopen\(0|\bfileinput\b|\bos\.read\b"


class Program(NamedTuple):
    source: str
    #: Definitions that it needs, from the prompt and from the response's other blocks.
    before: list[str]
    after: list[str]
    #: The names that all of these bind.
    defined: set[str]


def assemble(response: str, blocks: list[str], prompt_blocks: list[str], wanted: set[str]) -> Program:
    """For unit tests. `wanted` holds the names that the response must define."""
    if statements(response):  # any fences are inside its strings
        blocks = [response]
    if not blocks:
        raise ValueError("the response holds no code")
    prompt_definitions = definitions(prompt_blocks)
    stubs = [definition.source for definition in prompt_definitions if is_stub(definition.node)]
    openings = [*prompt_blocks[-1:], *stubs[-1:]]
    programs = [_continued(openings, block) for block in blocks]
    # A usage example or a signature often follows the solution.
    defining = [index for index, block in enumerate(blocks) if statements(block) and _implemented(block) & wanted]
    bodies = [index for index, block in enumerate(blocks) if programs[index] != block]
    compiling = [index for index, program in enumerate(programs) if statements(program)]
    main_index = max(defining or bodies or compiling or [len(blocks) - 1])
    source = programs[main_index]
    if blocks == [response] and not compiling and _implemented(response) & wanted:
        source = "\n".join(definition.source for definition in definitions([response]))
    if not statements(source):
        return Program(source, [], [], set())
    # A complete function in the prompt must not answer for the response.
    earlier = [definition for definition in prompt_definitions if not definition.names & wanted]
    earlier += definitions(blocks[:main_index])
    return _supplied(source, earlier, definitions(blocks[main_index + 1 :]), wanted)


def script(blocks: list[str]) -> str:
    """For input and output: the last of the blocks that are most like a whole program, with the helpers it needs."""

    def rank(index: int) -> tuple[bool, ...]:
        nodes = statements(blocks[index])
        code = "\n".join(map(ast.unparse, nodes))
        runs = any(not isinstance(node, FUNCTIONS_AND_CLASSES | ast.Import | ast.ImportFrom) for node in nodes)
        is_complete = bool(nodes) and ("import *" in code or global_names(code)[0] <= {*vars(builtins), "__file__"})
        return runs, bool(re.search(_WRITES, code)), bool(re.search(_READS, code)), is_complete

    main_index = max(reversed(range(len(blocks))), key=rank)
    if not statements(blocks[main_index]):
        return blocks[main_index]
    program = _supplied(blocks[main_index], definitions(blocks[:main_index] + blocks[main_index + 1 :]), [], set())
    return "\n".join([*program.before, program.source])


def _supplied(source: str, earlier: list[Definition], later: list[Definition], wanted: set[str]) -> Program:
    """The source, with the definitions that it needs from `earlier` and `later`."""
    missing, bound = global_names(source)
    # A later block only fills a gap, as it may be an example.
    known = {name for definition in earlier for name in definition.names}
    later = [definition for definition in later if not definition.names & known]
    required = needed(missing | wanted, earlier + later, bound)
    deferred = {id(definition) for definition in later if not definition.is_import}
    before = [definition.source for definition in required if id(definition) not in deferred]
    after = [definition.source for definition in required if id(definition) in deferred]
    return Program(source, before, after, bound.union(*(definition.names for definition in required)))


def _continued(openings: list[str], code: str) -> str:
    """The code, joined to the prompt's unfinished function if it cannot stand alone."""
    if statements(code):
        return code
    joins = []
    for opening in openings:
        line = opening.rstrip() + "\n"
        if not _is_finished(opening):
            joins += [opening + code, line + code, f"{line}    {code}"]
            joins += [line + textwrap.indent(code, " " * width) for width in (4, 8)]
    dedented = textwrap.dedent(code)
    if statements(dedented) and _implemented(dedented):
        joins.insert(len(joins) if any(_has_definition(opening) for opening in openings) else 0, dedented)
    return next((program for program in joins if statements(program)), code)


def _has_definition(source: str) -> bool:
    return any(isinstance(node, FUNCTIONS_AND_CLASSES) for node in statements(source))


def _implemented(source: str) -> set[str]:
    """The functions and classes that are more than a signature."""
    names = set()
    for definition in definitions([source]):
        node = definition.node
        methods = [node]
        if isinstance(node, ast.ClassDef):
            methods = [member for member in node.body if isinstance(member, FUNCTIONS_AND_CLASSES)]
        is_callable = isinstance(getattr(node, "value", node), FUNCTIONS_AND_CLASSES | ast.Lambda)
        if is_callable and not (methods and all(map(is_stub, methods))):
            names |= definition.names
    return names


def _is_finished(source: str) -> bool:
    last = next(reversed(statements(source)), None)
    if isinstance(last, FUNCTIONS_AND_CLASSES):
        return any(isinstance(node, ast.Return | ast.Yield) for node in ast.walk(last))
    return last is not None


if __name__ == "__main__":
    print(script(json.loads(input())))
