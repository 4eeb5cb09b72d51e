"""A text of tests, rewritten so that each test reports its result and each check counts itself."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from .conventions import SOLUTION
from .definitions import FUNCTIONS, FUNCTIONS_AND_CLASSES, names_in
from .report import Report


class Tests:
    """A test is a statement that checks something, at the top level or in HumanEval's `check`, or a test function."""

    def __init__(self, source: str, entry_point: str | None) -> None:
        tree = ast.parse(source, "<tests>")
        if not _holds_check(tree):
            raise ValueError("they hold no assert")
        if any(map(_hides_failure, ast.walk(tree))):
            raise ValueError("an `except` catches their own failed asserts. Remove it, or raise again inside it")
        check = _called_check(tree, entry_point)
        functions = [node for node in tree.body if isinstance(node, FUNCTIONS)]
        #: With the call of `check`, and before any rewriting.
        self.source = ast.unparse(tree)
        self.imports = [node for node in tree.body if _imports_library(node)]

        helpers = {node.name for node in functions if node.args.args} & _called(tree)
        suite = [
            node
            for node in tree.body
            if isinstance(node, FUNCTIONS_AND_CLASSES) and _is_test(node) and node.name not in helpers
        ]
        self.suite = [node.name for node in suite]
        self.needs_pytest = (
            any(map(_needs_pytest, suite))
            or any("pytest" in ast.unparse(node) for node in self.imports)
            or any(node.name in ("setup_function", "setup_module") for node in functions)
        )

        self.statements: list[str] = []
        checkers = {node.name for node in functions if node is not check and _holds_check(node)}
        for body in [tree.body, check.body] if check else [tree.body]:
            for index, statement in enumerate(body):
                is_definition = isinstance(statement, FUNCTIONS_AND_CLASSES)
                if not is_definition and (_holds_check(statement) or _called(statement) & checkers):
                    body[index] = self._reporting(statement)
        self.code = compile(ast.fix_missing_locations(_Counting().visit(tree)), "<tests>", "exec")
        self.checks_run = 0

    def import_needs(self, namespace: dict[str, Any]) -> None:
        """Before the response is loaded, so that a missing library is not held against it."""
        if self.needs_pytest and not find_spec("pytest"):
            raise ValueError("they need pytest. Install it beside rewardkit: pip install pytest")
        exec(compile(ast.Module(self.imports, []), "<tests>", "exec"), namespace)

    def run(self, namespace: dict[str, Any], report: Report) -> None:
        namespace.update(__testing__=report.testing, __count__=self._count, __checking__=_checking)
        exec(self.code, namespace)
        if self.suite:
            from .suites import run_with_pytest, run_with_unittest

            run = run_with_pytest if self.needs_pytest else run_with_unittest
            run(namespace, self.suite, report, len(self.statements))

    def _count(self) -> None:
        self.checks_run += 1

    def _reporting(self, statement: ast.stmt) -> ast.stmt:
        self.statements.append(f"test {len(self.statements) + 1} ({ast.unparse(statement).splitlines()[0][:90]})")
        item = ast.withitem(_call("__testing__", ast.Constant(self.statements[-1])))
        return ast.copy_location(ast.With([item], [statement]), statement)


class _Counting(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Expr | ast.Raise) and _starts_runner(node):
            return ast.Pass()  # it would exit when done, and we run the same tests ourselves
        is_check = _is_check(node)
        self.generic_visit(node)
        if isinstance(node, ast.With | ast.AsyncWith):
            _guard_checks(node)
        return [ast.Expr(_call("__count__")), node] if is_check else node


def _called_check(tree: ast.Module, entry_point: str | None) -> ast.FunctionDef | None:
    """HumanEval's `check`, with a call added if the text has none. One that is called all over is only a helper."""
    check = next((node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    callers = [node for node in tree.body if "check" in names_in(node)]
    if not check or callers:
        return check if callers == tree.body[-1:] else None
    if check.args.args and not entry_point:
        raise ValueError("nothing calls `check`. Add a column `entry_point` that names the function to test")
    tree.body += ast.parse(f"check({entry_point if check.args.args else ''})").body
    return check


def _guard_checks(block: ast.With | ast.AsyncWith) -> None:
    """Put the body, up to its last check, under `_checking`."""
    if indices := [index for index, statement in enumerate(block.body) if _holds_check(statement)]:
        end = indices[-1] + 1
        block.body[:end] = [ast.With([ast.withitem(_call("__checking__"))], block.body[:end])]


@contextmanager
def _checking() -> Iterator[None]:
    """Marks an error that kept a check from passing, so that no context manager of the response can suppress it."""
    try:
        yield
    except BaseException as error:
        vars(error)["__skipped_check__"] = True
        raise


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.If | ast.Try):  # "if wrong: raise", or "try: ... else: assert False"
        failing = (ast.Raise, ast.Assert) if isinstance(node, ast.Try) else ast.Raise
        return any(
            isinstance(statement, failing) and not _starts_runner(statement) for statement in (*node.body, *node.orelse)
        )
    call = (
        node.items[0].context_expr if isinstance(node, ast.With) else node.value if isinstance(node, ast.Expr) else None
    )
    if isinstance(call, ast.Call):
        return ast.unparse(call.func).rpartition(".")[2].startswith(("assert", "raises"))
    return isinstance(node, ast.Assert)


def _holds_check(node: ast.AST) -> bool:
    return any(map(_is_check, ast.walk(node)))


def _hides_failure(node: ast.AST) -> bool:
    """As in `try: assert ... except Exception: print("failed")`, which any response would pass."""
    if not isinstance(node, ast.Try) or not any(map(_holds_check, node.body)):
        return False
    return any(
        (handler.type is None or names_in(handler.type) & {"AssertionError", "Exception", "BaseException"})
        and not any(isinstance(child, ast.Raise) or _is_check(child) for child in ast.walk(handler))
        and not any(name.endswith(("exit", "fail")) for name in _called(handler))
        for handler in node.handlers
    )


def _called(node: ast.AST) -> set[str]:
    return {ast.unparse(child.func) for child in ast.walk(node) if isinstance(child, ast.Call)}


def _starts_runner(node: ast.AST) -> bool:
    return bool(_called(node) & {"unittest.main", "pytest.main"})


def _imports_library(node: ast.stmt) -> bool:
    if isinstance(node, ast.Import):
        return all(alias.name != SOLUTION for alias in node.names)
    return isinstance(node, ast.ImportFrom) and node.module != SOLUTION


def _is_test(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        return bool(node.bases and node.name.startswith("Test")) or any(map(_is_test, node.body))
    return isinstance(node, FUNCTIONS) and node.name.startswith("test")


def _needs_pytest(node: ast.stmt) -> bool:
    return not node.bases if isinstance(node, ast.ClassDef) else isinstance(node, FUNCTIONS) and bool(node.args.args)
