"""The process that holds the tests. It takes a job on stdin, and reports on stdout as it goes."""

import builtins
import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from . import lending
from .channel import Channel
from .checks import Tests
from .conventions import SOLUTION
from .definitions import supply
from .names import Names, patched_names
from .protocols import is_dunder, twin_member
from .proxies import Mirror, mirror_class, mirror_instance
from .report import Report, describe
from .surroundings import Surroundings, share_messages, share_seeds


def test(reading: int, writing: int) -> None:
    job = json.load(sys.stdin)
    report = Report(os.dup(1))
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    module = ModuleType(lending.TESTS_MODULE)
    module.__file__ = os.path.abspath("tests.py")
    sys.modules[module.__name__] = module
    tester = Tester(reading, writing, report, vars(module))
    tester.receive()  # the runner is ready
    try:
        run = _prepare_calls(tester, job) if "calls" in job else _prepare_tests(tester, job)
    except Exception as error:
        report.send(bad_tests=f"the tests cannot be run: {describe(error)}")
        return
    # From the `planned` event on, whatever goes wrong counts against the response.
    try:
        checks = run()
    except BaseException as error:
        report.send(aborted=describe(error))
    else:
        report.send(checks=checks, consulted=tester.was_consulted)


class Tester(Channel):
    def __init__(self, reading: int, writing: int, report: Report, namespace: dict[str, Any]) -> None:
        super().__init__(reading, writing, is_runner=False)
        self.report = report
        self.namespace = namespace
        self.surroundings = Surroundings((), watches_process=False)
        self.expects_stop_iteration = False
        #: Whether the response could have steered the tests.
        self.was_consulted = False
        #: The names that the prompt defines for the tests.
        self.prompt_names: set[str] = set()
        # Ids of proxies, which live as long as the channel.
        self.named: set[int] = set()
        self.built_from_arguments: set[int] = set()
        self.saw_operand: set[int] = set()
        self._failed_in_callback: list[AssertionError] = []
        self._cached_reads: dict[tuple, Any] = {}

    def broken(self, error: BaseException) -> NoReturn:
        """No exception, since the tests might expect one."""
        what = "exited" if isinstance(error, EOFError) else f"sent something unreadable ({type(error).__name__})"
        self.report.send(aborted=f"the program {what}, with tests still to run")
        os._exit(0)

    def request(self, operation: str, *arguments: Any) -> Any:
        with self.lock:
            self.was_consulted = True
            self._cached_reads = {}
            for change in self.surroundings.changes():
                super().request("adopt", *change)
            try:
                return super().request(operation, *arguments)
            except StopIteration as error:
                if self.expects_stop_iteration or (operation == "special" and arguments[1] == "__next__"):
                    raise
                # It would end `all(map(passes, cases))` early, as a pass.
                raise RuntimeError("the program raised StopIteration") from error
            finally:
                if not self._depth:
                    self.forget_old()
                    if self._failed_in_callback:  # though the program may have caught it
                        raise self._failed_in_callback.pop()

    def read(self, operation: str, proxy: Any, *arguments: Any) -> Any:
        """A request whose answer stands until the next other one, so that `1 < result < 2` sees one value."""
        cached_reads = self._cached_reads
        key = (operation, id(proxy), *arguments)
        if key not in cached_reads:
            cached_reads[key] = self.request(operation, proxy, *arguments)
        self._cached_reads = cached_reads
        return cached_reads[key]

    def perform(self, operation: str, *arguments: Any) -> Any:
        if not self.is_lent(arguments[0]):
            raise TypeError("not an object of the tests")
        try:
            return self.run_coroutine(*arguments) if operation == "await" else lending.perform(operation, *arguments)
        except AssertionError as error:
            self._failed_in_callback = [error]
            raise

    def pickled(self, value: Any) -> bytes | None:
        return lending.pickled(value)

    def describe(self, value: Any) -> tuple:
        return lending.describe(value)

    def make_proxy(self, *description: Any) -> Any:
        if description[0] == "class":
            return mirror_class(self, *description[1:])
        if description[0] == "number":
            return description[1]
        _, kind, value, member = description
        enum_member = twin_member(self.twin(kind.__name__), member)
        return mirror_instance(kind, value) if enum_member is None else enum_member

    def load(self, asked: set[str], wanted: set[str], has_prelude: bool) -> dict[str, Any]:
        """Run the response's code, and give what it defines of `asked`."""
        remote = self.request("load", tuple(sorted(wanted)), has_prelude)
        sys.modules[SOLUTION] = _solution_module(self, remote)
        defined = {name: value for name, value in self.request("lookup", tuple(sorted(asked))) if name in asked}
        self.named.update(id(value) for value in defined.values() if isinstance(value, Mirror))
        self.was_consulted = not all(callable(defined.get(name)) for name in asked)
        return defined


def _solution_module(tester: Tester, remote: Any) -> ModuleType:
    class Solution(ModuleType):
        __all__ = ()  # `import *` brings nothing: the names that the tests may take are there already
        __file__ = os.path.abspath(f"{SOLUTION}.py")

        def __getattr__(self, name: str) -> Any:
            if is_dunder(name):
                raise AttributeError(name)
            was_consulted = tester.was_consulted
            attribute = tester.request("getattr", remote, name)
            tester.was_consulted = was_consulted or not callable(attribute)
            if isinstance(attribute, Mirror):
                tester.named.add(id(attribute))
            return attribute

        def __setattr__(self, name: str, value: Any) -> None:
            tester.request("setattr", remote, name, value)

        def __delattr__(self, name: str) -> None:
            tester.request("delattr", remote, name)

    return Solution(SOLUTION)


def _prepare_tests(tester: Tester, job: dict[str, Any]) -> Callable[[], int]:
    tests = Tests(job["tests"], job["entry_point"])
    tests.import_needs(tester.namespace)
    names = Names(tests.source, job["entry_point"], job["prompt_blocks"], tester.namespace)
    supply((helper.source for helper in names.helpers), tester.namespace)
    tester.prompt_names = {name for helper in names.helpers for name in helper.names}
    for name in names.asked:  # as by the prompt's `from math import *`
        tester.namespace.pop(name, None)
    changes_process = any(word in tests.source for word in ("chdir", "environ", "setenv"))
    tester.surroundings = Surroundings(patched_names(tests.source), watches_process=changes_process)
    tester.expects_stop_iteration = "StopIteration" in tests.source
    if "seed" in tests.source:
        share_seeds(tester.request)
    return partial(_run_tests, tester, tests, names, job["has_prelude"])


def _run_tests(tester: Tester, tests: Tests, names: Names, has_prelude: bool) -> int:
    tester.report.send(planned=len(tests.statements) + len(tests.suite))
    defined = tester.load(names.asked, names.wanted, has_prelude)
    if missing := sorted((names.asked - defined.keys()) & vars(builtins).keys()):
        raise NameError(f"the response does not define {missing[0]}")
    tester.namespace.update(defined)
    if re.search("(?i)warns|catch_warnings|recwarn|assertLogs|assertNoLogs|caplog", tests.source):
        share_messages(tester.request)
    tests.run(tester.namespace, tester.report)
    return tests.checks_run


def _prepare_calls(tester: Tester, job: dict[str, Any]) -> Callable[[], int]:
    from .outputs import same_json

    def run() -> int:
        tester.report.send(planned=len(job["calls"]))
        name = job["function"]
        names = {"Solution", name}
        defined = tester.load(names, names, job["has_prelude"])
        if not defined:
            raise NameError(f"the response does not define {name}")
        for number, (arguments, accepted) in enumerate(job["calls"], 1):
            with tester.report.testing(f"call {number}"):
                has_method = hasattr(defined.get("Solution"), name) or name not in defined
                function = getattr(defined["Solution"](), name) if has_method else defined[name]
                result = json.loads(tester.request("call with JSON", function, json.dumps(arguments)))
                if not any(same_json(result, expected, job["tolerance"]) for expected in accepted):
                    raise AssertionError(f"it gave {result!r:.60}, not {accepted[0]!r:.60}")
        return len(job["calls"])

    sys.set_int_max_str_digits(0)
    return run
