"""Running test functions and classes. Only those that the tests define count: the response may bring its own.

A test that is marked to be skipped is left out. One that skips while it runs fails, since the response can cause that.
"""

import inspect
import os
import sys
import unittest
from typing import Any

from .conventions import COLLECTED
from .report import Report


def run_with_unittest(namespace: dict[str, Any], names: list[str], report: Report, earlier: int) -> None:
    cases: list[unittest.TestCase] = []
    for test in (namespace[name] for name in names):
        if not isinstance(test, type):
            cases.append(_as_case(test))
            continue
        # A class with bases may still be in pytest's style.
        is_case = issubclass(test, unittest.TestCase)
        kind: Any = test if is_case else type(test.__name__, (test, unittest.TestCase), {})
        for name in unittest.defaultTestLoader.getTestCaseNames(kind):
            if not any(getattr(owner, "__unittest_skip__", False) for owner in (kind, getattr(kind, name))):
                cases.append(kind(name))
    report.send(planned=earlier + len(cases))
    result = _Result(report)
    unittest.TestSuite(cases).run(result)
    if result.errors:  # those of setUpClass belong to no test
        report.send(aborted=_last_line(result.errors[0][1]))


def _as_case(function: Any) -> unittest.TestCase:
    def call() -> None:
        result = function()
        if inspect.iscoroutine(result):
            import asyncio

            asyncio.run(result)
        elif inspect.isgenerator(result):
            list(result)

    call.__name__ = function.__name__
    return unittest.FunctionTestCase(call)


class _Result(unittest.TestResult):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report

    def stopTest(self, test: unittest.TestCase) -> None:
        faults = [*self.errors, *self.failures, *((case, "a skip") for case, _ in self.skipped)]
        faults += [(case, "an unexpected success") for case in self.unexpectedSuccesses]
        messages = [text for case, text in faults if getattr(case, "test_case", case) is test]
        if messages or sys.exc_info()[0] is None:  # it is also called while KeyboardInterrupt passes through
            self.report.result(test.id().removeprefix("__main__."), _last_line(messages[0]) if messages else None)


def _last_line(traceback: str) -> str:
    lines = traceback.strip().splitlines()
    return next((line for line in lines[1:] if not line.startswith(" ")), lines[-1])[:160]


def run_with_pytest(namespace: dict[str, Any], names: list[str], report: Report, earlier: int) -> None:
    import pytest

    class Plugin:
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            items[:] = [item for item in items if _top_level_name(item) in names and not _is_left_out(item)]
            report.send(planned=earlier + len(items))

        def pytest_runtest_logreport(self, report: Any) -> None:
            record(report)

    def record(phase: Any) -> None:
        if phase.when == "call" or not phase.passed:
            crash = getattr(phase.longrepr, "reprcrash", None)
            error = str(crash.message if crash else phase.outcome).partition("\n")[0][:160]
            report.result(phase.nodeid.partition("::")[2], None if phase.passed else error or "an error")

    # This folder is read-only, and pytest reads no file from any other.
    folder = os.path.dirname(__file__)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-qs", "--assert=plain", "--tb=line", "--noconftest", "-c", os.devnull, "-p", "no:cacheprovider"]
    options += ["--import-mode=importlib", f"--rootdir={folder}"]
    status = pytest.main([*options, os.path.join(folder, COLLECTED)], plugins=[Plugin()])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest stopped with status {int(status)}")


def _top_level_name(item: Any) -> str:
    return item.nodeid.split("::")[1].partition("[")[0]


def _is_left_out(item: Any) -> bool:
    conditional = [mark for name in ("skipif", "xfail") for mark in item.iter_markers(name)]
    return bool(item.get_closest_marker("skip")) or any(not mark.args or any(mark.args) for mark in conditional)
