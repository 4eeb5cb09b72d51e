"""The machinery of `tests/gpu` and `benchmarks/gpu`, on a CPU."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from reward_server import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
UNFINISHED = 75
HEADER = """
import os, signal, subprocess, sys, time
from pathlib import Path
import pytest

@pytest.fixture(autouse=True)
def noted(request):
    with open("ran.txt", "a") as ran:
        print(request.node.name, file=ran)
"""
HANGS = """
def test_hangs():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    Path("child.txt").write_text(str(child.pid))
    time.sleep(600)
"""


class Suite:
    """Stand-in tests under the real plugin."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "tests").mkdir()
        (folder / "pytest.ini").touch()

    def write(self, tests):
        (self.folder / "tests" / "test_cases.py").write_text(HEADER + tests)

    def run(self, *flags):
        """The exit status, and the tests that began."""
        ran = self.folder / "ran.txt"
        ran.write_text("")
        paths = os.pathsep.join([str(ROOT / "tests" / "gpu"), str(ROOT / "benchmarks" / "gpu")])
        environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-p", "resumable", "--rehearse", "--results=results", *flags]
        status = subprocess.run(command, cwd=self.folder, env=environment, timeout=300).returncode
        return status, [name.removeprefix("test_") for name in ran.read_text().split()]

    def statuses(self):
        stored = json.loads((self.folder / "results" / "results.json").read_text())
        return {case.rpartition("::test_")[2]: result["status"] for case, result in stored.items()}

    def summary(self):
        return (self.folder / "results" / "summary.md").read_text()


@pytest.fixture
def suite(tmp_path):
    return Suite(tmp_path)


def test_failures_are_survived_kept_and_retried(suite):
    suite.write("""
def test_poisons():
    os.environ["POISONED"] = "1"
    assert Path("mended").exists(), "a wrong number"

def test_dies():
    os.kill(os.getpid(), signal.SIGKILL)

def test_after(record_property):
    record_property("figure", 42)
    assert "POISONED" not in os.environ

def test_skips():
    pytest.skip("no such device")

@pytest.mark.importance(1)
def test_important():
    pass
""")
    assert suite.run() == (1, ["important", "poisons", "dies", "after", "skips"])
    failed = {"poisons": "failed", "dies": "failed"}
    assert suite.statuses() == {"important": "passed", **failed, "after": "passed", "skips": "skipped"}
    assert all(words in suite.summary() for words in ("a wrong number", "status -9", "figure: 42", "no such device"))
    assert suite.run() == (1, [])
    (suite.folder / "mended").touch()
    assert suite.run("--retry-failed", "-k", "not dies") == (0, ["poisons"])
    assert suite.run("--fresh", "-k", "after") == (0, ["after"])


def test_the_results_of_other_code_do_not_count(suite):
    suite.write("def test_one(): pass")
    assert suite.run() == (0, ["one"])
    suite.write("def test_one(): assert False")
    assert suite.run("--minutes=0.001") == (UNFINISHED, [])
    assert "1 out of date" in suite.summary()
    assert "passed" not in suite.summary()
    assert suite.run() == (1, ["one"])


def test_a_run_that_reaches_its_limit_goes_on_and_a_hanging_case_fails(suite):
    suite.write(f"def test_first(): pass\n{HANGS}\ndef test_last(): pass")
    assert suite.run("--minutes=0.25") == (UNFINISHED, ["first", "hangs"])
    assert suite.statuses() == {"first": "passed"}
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((suite.folder / "child.txt").read_text()))
        until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert suite.run("--case-minutes=0.15") == (1, ["hangs", "last"])
    assert suite.statuses() == {"first": "passed", "hangs": "failed", "last": "passed"}


def run_from_checkout(folder, *arguments):
    places = [f"--results={folder}", f"--models={folder}/models"]
    command = [sys.executable, *arguments, "--rehearse", *places]
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=600)
    assert finished.returncode == 0
    return json.loads((folder / "results.json").read_text())


def test_a_gpu_test_is_rehearsed(tmp_path):
    [result] = run_from_checkout(tmp_path, "-m", "pytest", "tests/gpu", "-k", "test_dpo_learns").values()
    assert result["status"] == "passed"


def test_a_benchmark_case_is_rehearsed_and_not_repeated(tmp_path):
    has_peer = find_spec("trl") and find_spec("datasets")
    cases = ["dpo-1.5b-1k/ours", "dpo-1.5b-1k/trl-4"] if has_peer else ["dpo-1.5b-1k/ours"]
    results = run_from_checkout(tmp_path, "benchmarks/gpu", "--cases", *cases)
    assert list(results) == ["matrix-rate", *cases]
    ours = results[cases[0]]
    summary = (tmp_path / "summary.md").read_text()
    assert f"| {ours['tokens_per_second']:,.0f} / " in summary
    assert "without vLLM" in summary
    if has_peer:
        assert ours["losses"] == pytest.approx(results[cases[1]]["losses"], abs=1e-5)
    else:
        assert "TRL was not run" in summary
    assert run_from_checkout(tmp_path, "benchmarks/gpu", "--cases", *cases) == results
