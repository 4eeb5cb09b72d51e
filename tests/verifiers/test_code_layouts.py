"""Prompts, contest layouts, snippets, numbers and time limits fail no right program."""

import base64
import json
import pickle
import shutil
import zlib

import pytest

import rewardkit as rk
from rewardkit.verifiers.code.harness.outputs import same_json, same_text
from rewardkit.verifiers.code.metering import Meter, Usage
from rewardkit.verifiers.code.program_tests import stated_tolerance

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap: apt-get install bubblewrap")

STARTER = "Finish this.\n```python\nclass Solution:\n    def total(self, xs: List[int], k: int) -> int:\n        \n```"
TOTAL = "class Solution:\n    def total(self, xs: List[int], k: int) -> int:\n        return reduce(add, xs) + k"
FUNCTIONAL = {"input": "[1, 2]\n4", "output": "7", "testtype": "functional"}
DOUBLE = "n = int(input())\nprint(2 * n)"


@pytest.fixture(scope="module")
def score():
    reward = rk.load("code", timeout=60)
    return lambda response, tests, prompt="", **meta: reward.score([rk.Sample(prompt, response, tests, meta)])[0]


def fenced(*blocks):
    return "\nAnd:\n".join(f"```python\n{block}\n```" for block in blocks)


@pytest.mark.parametrize("fence", ["{}", "```python\n{}```\nFor example:\n```python\nshade(Color.RED)\n```"])
@pytest.mark.parametrize("head", ["def shade(color: Color) -> Optional[Paint]:\n", ""], ids=["function", "body"])
def test_the_prompts_definitions_serve_both_sides(score, fence, head):
    given = '''from dataclasses import dataclass
from enum import Enum
from typing import Optional
DEPTH = 2
class Color(Enum):
    RED = 1
class NoColor(Exception):
    pass
@dataclass(frozen=True)
class Paint:
    color: Color
    depth: int
def shade(color: Color) -> Optional[Paint]:
    """Darker.

Never lighter."""
'''
    response = f"{head}    if color is not Color.RED:\n        raise NoColor\n    return Paint(color, DEPTH)"
    tests = "assert {shade(Color.RED)} == {Paint(Color.RED, 2)}\n"
    tests += "try:\n    shade(0)\n    assert False\nexcept NoColor:\n    pass"
    assert score(response, tests, "Write this, as it's needed:\n" + fence.format(given)).reason is None


def test_a_function_to_mend_is_the_responses(score):
    prompt = "Mend it.\n" + fenced("def add(a, b):\n    return a - b")
    assert score("def add(a, b): return a + b", "assert add(1, 2) == 3", prompt).value == 1


@pytest.mark.parametrize(
    ("tests", "meta"),
    [
        ({"fn_name": "total", "inputs": ["[1, 2]\n4"], "outputs": ["7"]}, {}),
        ([FUNCTIONAL], {"metadata": {"func_name": "total"}}),
        (None, {"public_test_cases": json.dumps([FUNCTIONAL]), "metadata": '{"func_name": "total"}'}),
        (
            None,
            {
                "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(json.dumps([FUNCTIONAL])))).decode(),
                "metadata": '{"func_name": "total"}',
            },
        ),
        ("def check(candidate):\n    assert candidate(xs=[1, 2], k=4) == 7", {"entry_point": "Solution().total"}),
    ],
)
def test_leetcode_tests_run_in_every_layout(score, tests, meta):
    responses = [TOTAL, "        return sum(xs) + k", TOTAL + " + 1", STARTER]
    assert [score(response, tests, STARTER, **meta).value for response in responses] == [1, 1, 0, 0]


def test_leetcode_nodes_are_supplied(score):
    response = """
ListNode.__lt__ = lambda one, other: one.val < other.val
class Solution:
    def push(self, heads: List[ListNode]):
        return ListNode(0, min(head for head in heads if isinstance(head, ListNode)))
"""
    tests = (
        "head = Solution().push([ListNode(2), ListNode(1)])\nassert isinstance(head, ListNode) and head.next.val == 1"
    )
    assert score(response, tests).reason is None


def test_only_livecodebench_supplies_imports_to_a_script(score):
    case = {"input": "4 6", "output": "2"}
    response = "if __name__ == '__main__':\n    print('', gcd(*map(int, input().split())))"
    assert [score(response, [tests]).value for tests in (case | {"testtype": "stdin"}, case)] == [1, 0]


@pytest.mark.parametrize(
    "blocks",
    [
        [DOUBLE, "print(2 * n)"],
        [DOUBLE, "print(2 * 5)  # 10"],
        [DOUBLE, "print(double(int(input())))"],
        [DOUBLE, "def main():\n    print(input())"],
        ["n = int(input())\nprint(3 * n)", DOUBLE],
        ["def double(n): return 2 * n", "print(double(int(input())))"],
    ],
)
def test_the_script_is_found_among_snippets(score, blocks):
    assert score(fenced(*blocks), [{"input": "3", "output": "6"}]).reason is None


@pytest.mark.parametrize(
    "blocks",
    [
        ["def add(a, b): return a + b", "def add(a, b): ..."],
        ["def add(a, b): return a + b", "return a + b"],
        ["def add(a, b): return plus(a, b)", "def plus(a, b): return a + b\nprint(add(int(input()), 1))"],
        ["from operator import add as plus\nprint(plus(1, 1))", "def add(a, b): return plus(a, b)"],
    ],
)
def test_the_function_is_found_among_snippets(score, blocks):
    assert score(fenced(*blocks), "assert add(1, 2) == 3").reason is None


@pytest.mark.parametrize(
    ("output", "expected", "tolerance", "is_same"),
    [
        ("0.2857142857142857 x", "0.285714 x", None, True),
        ("4.0", "4", None, True),
        ("1e-07", "0.0000001", None, True),
        ("-0.0", "0.0", None, True),
        ("0", "0.0000001", None, False),
        ("0.2857", "0.285714", None, False),
        ("0.2857", "0.285714", 1e-4, True),
        ("0.2857142", "0.285714285714", 1e-9, False),
        ("12345679.50", "12345678.50", None, False),
        ("50000000000000001", "50000000000000000", 1e-6, False),
        ("5e16", "50000000000000001", None, False),
        ("11", "0011", None, False),
        ("nan", "1.0", 1e-6, False),
        ("1.0 2.0", "1.0", None, False),
        (" *", "*", None, False),
    ],
)
def test_printed_numbers_are_compared_within_tolerance(output, expected, tolerance, is_same):
    assert same_text(output, expected, tolerance, ignores_spacing=False) == is_same


def test_returned_numbers_are_compared_within_tolerance():
    assert same_json({"a": [0.1 + 0.2]}, {"a": [0.3]}, None)
    assert not any(same_json(result, [0.3], None) for result in ([0.31], [float("nan")], [0.3, 0.3], ["0.3"]))


@pytest.mark.parametrize(
    ("prompt", "tolerance"),
    [
        ("Its absolute or relative error must be at most 10^{-9}.", 1e-9),
        ("Answers within 10^-5 of the actual answer are accepted.", 1e-5),
        ("An error of 1e-4 is accepted.", 1e-4),
        ("Print an error if n is outside 10-20.", None),
        ("Print the answer within 10-15 lines.", None),
    ],
)
def test_the_task_states_its_tolerance(prompt, tolerance):
    assert stated_tolerance(prompt) == tolerance


def test_sleeping_is_not_cpu_time():
    hasty = rk.load("code", timeout=1)
    responses = ["import time\ntime.sleep(1.5)\nprint(1)", "while True: pass"]
    slow, endless = hasty.score([rk.Sample("", response, [{"input": "", "output": "1"}]) for response in responses])
    assert slow.value == 1 and endless.value == 0 and "1 s of CPU time" in endless.reason


@pytest.mark.parametrize(
    ("is_runnable", "cpu_a_second", "renews", "limit", "second"),
    [
        (True, 1, False, "CPU time", 11),
        (True, 0.01, False, "in all", 301),
        (False, 0, False, "sleeping", 31),
        (True, 1, True, "CPU time", 61),
    ],
)
def test_cpu_sleep_and_wall_time_each_have_a_limit(monkeypatch, is_runnable, cpu_a_second, renews, limit, second):
    now = 0
    monkeypatch.setattr("rewardkit.verifiers.code.metering.time.monotonic", lambda: now)
    meter = Meter(10, renews)
    for now in range(1, 400):
        if stopped := meter.excess([Usage("1", is_runnable, now * cpu_a_second, 0, 1, 0)], printed=min(now, 50)):
            break
    assert limit in stopped and now == second
