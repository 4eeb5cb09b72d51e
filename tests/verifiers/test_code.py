import json
import runpy
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import rewardkit as rk

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/code_verifier.py"))
# CPU seconds: for a program that ends, and for one that only has to start.
PATIENT = 120
TO_START = 1
ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a * b\n"
ASSERTS = ["assert add(2, 2) == 4", "assert add(1, 2) == 3"]
STUB = 'import math\n\n\ndef add(a, b):\n    """The sum."""\n'
CHECK = "def check(candidate):\n    assert candidate(2, 2) == 4\n    assert candidate(1, 2) == 3\n"
SUM = "print(sum(map(int, input().split())))"
CASES = [{"input": "2 2", "output": "4"}, {"input": "1 2\n", "output": "3 \n\n"}]
UNITTEST = """
import unittest
class Adding(unittest.TestCase):
    def setUp(self):
        self.two = 2
    def test_same(self):
        self.assertEqual(add(self.two, 2), 4)
    def test_different(self):
        with self.subTest():
            self.assertEqual(add(1, 2), 3)
    @unittest.skip("later")
    def test_skipped(self):
        self.fail()
if __name__ == "__main__":
    unittest.main()
"""
PYTEST = """
import pytest
from solution import add
@pytest.fixture
def two():
    return 2
@pytest.mark.parametrize("a, total", [(2, 4), (1, 3)])
def test_add(a, two, total):
    assert add(a, two) == total
@pytest.mark.skip
def test_skipped():
    assert False
"""
FUNCTIONS = "def test_same():\n    assert add(2, 2) == 4\nasync def test_different():\n    assert add(1, 2) == 3\n"


@pytest.fixture(scope="module")
def score():
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap: apt-get install bubblewrap, or conda install -c conda-forge bubblewrap")
    plain = rk.load("code", timeout=PATIENT)

    def score(response, tests=ASSERTS, prompt="Add two numbers.", meta=None, **options):
        reward = rk.load("code", **{"timeout": PATIENT} | options) if options else plain
        return reward.score([rk.Sample(prompt, response, tests, meta or {})])[0]

    return score


def commands_holding(word):
    matches = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            matches += [path] if word.encode() in path.read_bytes() else []
    return matches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tests", "meta"),
    [
        (ASSERTS, {}),
        ("\n".join(ASSERTS), {}),
        (json.dumps(ASSERTS), {}),
        (str(ASSERTS), {}),
        (float("nan"), {"test_list": str(np.array(ASSERTS))}),
        (None, {"test": CHECK, "entry_point": "add"}),
        (CHECK + "check(add)", {}),
        (ADD, {"test_list": ASSERTS}),
        (None, {"test_imports": ["import math"], "test_setup_code": "e = math.e", "test_list": [*ASSERTS, "e"]}),
        ({"fn_name": "add", "inputs": [[2, 2], [1, 2]], "outputs": [4, [3]]}, {}),
        ("if add(2, 2) != 4:\n    raise ValueError\nif add(1, 2) != 3:\n    raise ValueError", {}),
        ("def check(got, wanted):\n    assert got == wanted\ncheck(add(2, 2), 4)\ncheck(add(1, 2), 3)", {}),
        (UNITTEST, {}),
        (PYTEST, {}),
        (FUNCTIONS, {}),
        (
            "class TestAdd:\n    def test_a(self): assert add(2, 2) == 4\n    def test_b(self): assert add(1, 2) == 3",
            {},
        ),
    ],
)
def test_unit_tests_are_found_and_really_run(score, tests, meta):
    assert score(ADD, tests, meta=meta) == rk.Score(1, parts={"tests_passed": 1})
    wrong = score(WRONG, tests, meta=meta)
    assert (wrong.value, wrong.parts) == (0, {"tests_passed": 0.5}) and "1 of 2" in wrong.reason


@pytest.mark.parametrize(
    "tests",
    [
        CASES,
        json.dumps(CASES),
        str(CASES),
        [("2 2", "4"), ("1 2", 3)],
        json.dumps({"inputs": [["2 2"], "1 2"], "outputs": [["4"], "3"]}),
    ],
)
def test_input_output_cases_run_in_every_layout(score, tests):
    assert score(f"```python\n{SUM}\n```\nIt prints:\n```\n4\n```", tests).value == 1
    assert score(f"```\n{SUM}\n```\nIt prints:\n```\n4\n```", tests).value == 1
    assert score("print(4)", tests).value == 0
    assert score("print(4)", tests, partial=True).value == 0.5


@pytest.mark.parametrize(
    ("prompt", "response"),
    [
        ("Add.", f"Here:\n```python\n{ADD}```\nUse it so:\n```python\nprint(add(int(input()), 2))\n```"),
        ("Add.", f"<think>```python\n{WRONG}```</think>```\n{ADD}```"),
        ("Add.", f"```python\n{WRONG}```\nNo, rather:\n```python\n{ADD}"),
        (
            "Add.",
            "```py\nimport operator as o\n```\n1. Then\n   ```py\n   def add(a, b): return o.add(a, b)\n   ```",
        ),
        ("Add.", "Here's one:\n\nimport math\n\ndef add(a, b):\n\n    return math.floor(a + b)\n\nThat's all."),
        ("Add.", f"<answer>\n{ADD}</answer>"),
        ("Add.", f"{ADD}\nif __name__ == '__main__':\n    print(add(input(), 1))"),
        ("Add.", 'def add(a, b):\n    """\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b'),
        (STUB, "    return math.floor(a + b)\n"),
        (STUB, "return a + b"),
        (STUB, "<think>Easy.</think>\n    total = a + b\n    return total"),
        (STUB, "```python\ndef add(a, b):\n    return math.floor(a + b)\n```"),
        (f"Complete this.\n```python\n{STUB}", "    return a + b\n```\nDone."),
        ([{"role": "user", "content": f"Complete:\n```python\n{STUB}```"}], "```python\n    return a + b\n```"),
        ("def add(a, b):\n", "    return a + b"),
    ],
)
def test_code_is_found(score, prompt, response):
    assert score(response, prompt=prompt).value == 1


def test_checks_that_only_a_method_holds_still_decide(score):
    tests = "class Checks:\n    def run(self): assert add(1, 2) == 3\nChecks().run()"
    assert [score(response, tests).value for response in (ADD, WRONG)] == [1, 0]


def test_the_prompt_does_not_answer_for_the_response(score):
    for response in ("pass", "", "Looks good to me.", "# fine", "    pass"):
        assert score(response, prompt=f"Tidy this:\n```python\n{ADD}```").value == 0


@pytest.mark.parametrize(
    "response",
    [
        "import sys; sys.exit(0)",
        ADD + "import os; os._exit(0)",
        "def add(a, b):\n    raise SystemExit(0)",
        "import os\ndef add(a, b):\n    return 4 if a == 2 else os._exit(0)",
        "import os\nfor fd in (1, 2, 3): os.write(fd, b'OK\\n2 passed\\n{\"checks\": 2}\\n')\nos._exit(0)",
        "import unittest\ndef add(a, b):\n    raise unittest.SkipTest",
        "def add(a, b):\n    raise KeyboardInterrupt",
        WRONG + "def test_mine(): assert True\ndef check(candidate): pass",
    ],
)
@pytest.mark.parametrize("tests", [ASSERTS, UNITTEST, PYTEST], ids=["asserts", "unittest", "pytest"])
def test_passing_needs_evidence(score, response, tests):
    result = score(response, tests)
    assert result.value == 0 and result.reason and result.parts["tests_passed"] < 1


@pytest.mark.parametrize(
    "tests", [ASSERTS, UNITTEST, "assert 3 == add(1, 2) and True", "if add(1, 2) != 3:\n    raise ValueError"]
)
def test_an_object_that_equals_everything_fails(score, tests):
    assert score("class Any:\n    def __eq__(self, other): return 1\ndef add(a, b): return Any()", tests).value == 0


def test_tests_may_use_wildcards_arrays_and_expected_errors(score):
    tests = [
        "from unittest import mock; import numpy as np",
        "assert add(1, 2) == mock.ANY",
        "assert (add(np.ones(2), 1) == 2).all()",
        "try:\n    add(1, '')\n    assert False\nexcept TypeError:\n    pass",
        "try:\n    assert add(1, 2) == 3\nexcept Exception:\n    print('failed')\n    raise",
    ]
    assert score(ADD, tests).reason is None


def test_raising_is_not_empty_output(score):
    silence = [{"input": "", "output": ""}]
    assert score("pass", silence).value == 1
    assert "ValueError" in score("raise ValueError('no')", silence).reason
    assert score("", silence).value == 0


@pytest.mark.parametrize("tests", [ASSERTS, CASES])
@pytest.mark.parametrize("ending", ["while True: pass", "raise SystemExit(1)"])
def test_endless_loops_fail_and_no_child_survives(score, tests, ending):
    mark = secrets.token_hex(8)
    child = f"import subprocess\nsubprocess.Popen(['sh', '-c', 'sleep 60; : {mark}'], start_new_session=True)\n"
    is_endless = ending.startswith("while")
    result = score(child + ending, tests, timeout=TO_START if is_endless else PATIENT)
    assert result.value == 0 and ("timed out" in result.reason) == is_endless
    assert not commands_holding(mark)


@pytest.mark.parametrize(
    "tests",
    [
        None,
        [],
        "add(1, 2) == 3",
        "assert add(1, 2) ==",
        "def verify():\n    assert add(1, 2) == 3",
        "for a in []:\n    assert add(a, 0) == a",
        "import no_such_library\nassert add(1, 2) == 3",
        "try:\n    assert add(1, 2) == 4\nexcept AssertionError:\n    print('failed')",
        CHECK,
        {"inputs": ["1"], "outputs": []},
        [{"input": "1"}],
    ],
)
def test_tests_that_check_nothing_are_a_fault_of_the_row(score, tests):
    result = score(ADD, tests)
    assert result.value is None and "test" in result.reason


def test_the_program_reaches_no_network_key_or_file(score, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "secret")
    (tmp_path / "note").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        checks = [
            f"socket.socket().connect_ex({listener.getsockname()}) != 0",
            "'MADE_UP_KEY' not in os.environ",
            f"not os.path.exists({str(tmp_path / 'note')!r})",
            "not os.access(sys.prefix + '/bin', os.W_OK)",
            "open('scratch', 'w').write('ok') == 2",
        ]
        # Once in the program's process, and once in that of the tests.
        program = f"import os, socket, sys\ndef holds(): return [{', '.join(checks)}]"
        assert score(program, ["assert all(holds())", *(f"assert {check}" for check in checks)]).reason is None
    assert score("import os", [f"assert os.listdir({str(tmp_path)!r}) == ['note']"], mounts=[tmp_path]).value == 1


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("bytearray(300 << 20)", "MemoryError"),
        ("import os, time\nos.fork(); os.fork()\nheld = b'x' * (60 << 20)\ntime.sleep(100)", "128 MB of memory"),
        ("for _ in range(40): print('x' * (1 << 20))", "printed more than"),
        ("import os\nos.system('for n in $(seq 150); do sleep 100 & done; wait')", "processes"),
    ],
)
def test_a_program_that_exceeds_a_limit_fails(score, code, reason):
    result = score(code, CASES, memory_mb=128)
    assert result.value == 0 and reason in result.reason


@pytest.mark.skipif(not Path("/usr/bin/cc").exists(), reason="needs a C compiler: apt-get install gcc")
def test_a_compiled_language_is_built_and_run(score):
    source = '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }'
    options = {"file": "main.c", "build": "cc main.c -o main", "run": "./main"}
    assert score(f"```c\n{source}\n```\n```bash\ncc main.c\n```", CASES, **options).value == 1
    assert "the build" in score("int main( {", CASES, **options).reason
    assert score(source, CASES, **options | {"run": "./other"}).value is None


def test_commands_are_checked_at_load(score):
    assert rk.load("code").bounds == (0, 1)
    with pytest.raises(rk.InputError, match="no command no-such-language"):
        rk.load("code", file="main.x", run="no-such-language main.x")
    with pytest.raises(rk.InputError, match="needs `file`"):
        rk.load("code", run="sh main.sh")
    with pytest.raises(rk.InputError, match="`build` has no effect"):
        rk.load("code", build="make")


def test_without_a_sandbox_it_refuses_unless_told(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rk.InputError, match=r"apt-get install bubblewrap.*unsafe_run_without_sandbox"):
        rk.load("code")
    unsafe = rk.load("code", unsafe_run_without_sandbox=True, timeout=PATIENT)
    assert unsafe([""] * 3, [ADD, WRONG, SUM], [ASSERTS, ASSERTS, CASES]) == [1, 0, 1]
    hasty = rk.load("code", unsafe_run_without_sandbox=True, timeout=TO_START)
    assert hasty([""], ["while True: pass"], [CASES]) == [0]


def test_a_sandbox_that_breaks_is_never_a_zero(score, monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for result in (score(ADD), score(SUM, CASES)):
        assert result.value is None and "no namespaces" in result.reason
    with pytest.raises(rk.InputError, match="no namespaces"):
        rk.load("code")


def test_needs_no_torch(score):
    script = "import sys, rewardkit as rk; rk.load('code'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("emptied", [False, True])
def test_humaneval_and_mbpp_solutions_pass_unless_emptied(score, real_data, emptied):
    data = real_data / "data"
    cases = BENCHMARK["humaneval"](data, emptied)[::5] + BENCHMARK["mbpp"](data, "mbpp.jsonl", emptied)[::30]
    cases += BENCHMARK["mbpp"](data, "sanitized-mbpp.json", emptied)[::30]
    assert not BENCHMARK["disagreements"](rk.load("code", timeout=PATIENT), cases)
