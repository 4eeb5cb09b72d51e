import asyncio
import os
import runpy
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import rewardkit as rk
from rewardkit.verifiers.math.verifier import _WORKERS

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/math_verifier.py"))
ENDLESS = r"\boxed{9^{9^{9^9}}}"
# CPU seconds. A slow machine must never turn an answer into a time-out.
PATIENT = 120


def score(gold, response, prompt="", timeout=PATIENT):
    return rk.load("math", timeout=timeout).score([rk.Sample(prompt, response, gold)])[0]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def worker_ids():
    return {worker.process.pid for worker in _WORKERS.started}


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("-1234", "**-1,234**."),
        ("0.5", r"\boxed{\frac{1}{2}}"),
        (18, "The answer is 18. " + "To go on, 7 and 9 are other numbers. " * 2000),
        (18, r"\boxed{18}" + " Step 5 gave 12." * 2000),
        (18, "<think>\\boxed{17}? No.</think><answer> 18 </answer>"),
        (18, "<answer>She makes $18 a day.</answer>"),
        (18, r"<answer>\boxed{18}</answer>"),
        (18, "After 3 days she has 18 eggs."),
        (18, "By day 3, 18 eggs are left."),
        (18, "She has **18** eggs after 3 days."),
        (18, "She earns $2 an egg, so 9 * 2 = $18 a day.\n\nI hope that helps!"),
        (18, "16 - 7 = 9\n18"),
        (18, "Answer: Let me think. There are 9 eggs.\nSo she makes 18."),
        (18, "#### 1. Count\nThere are 9.\n#### 2. Double\nThat makes 18."),
        (18, "**Final Answer:**\n\n$18 (9 eggs at $2)"),
        (18, "The answer is 18, because 9 * 2 is that."),
        (18, "It is 18, not 19."),
        (18, r"Put it in \boxed{}: \boxed{18}, that is \boxed{18.0}"),
        (18, "答案是18。"),
        (-5, "It is negative 5."),
        (-5, "So it is -5."),
        (18, "The answer is 18!"),
        (18, "The answer is 18. I am sure that the answer is correct."),
        (18, "The answer is 18\n\n19 people were not counted."),
        (34, "14 + 20 = 34. So it takes 34 hours in 4 weeks."),
        (7425, "She makes 15*495 = $7,425"),
        (18, "18. That is all."),
        (18, "Final answer:\n- 18 eggs"),
        (-5, "\N{MINUS SIGN}5"),
        (0.5, r"$\boxed{\frac12}$ or $0.5$"),
        (0.25, "The answer is 25%."),
        ("1,-2", r"$\boxed{-2}$ and $\boxed{1}$"),
        ("1,-2", "The roots are 1 and -2."),
        ("(3, 4)", "So the point is (3, 4)."),
        ("x^2+2x+1", "The answer is $(x+1)^2$."),
        ("x^2+2x+1", "(x+1)^2"),
        ("a+b", "b + a"),
        (r"3\sqrt{13}", r"so the length is \( \sqrt{117} \) units"),
        (r"\frac{\sqrt2}{2}", "sqrt(2)/2"),
        (r"\text{Evelyn}", "The answer is Evelyn."),
        ("yes", "Yes."),
        ("5000000", "about 5 million people"),
        (-18, "The answer is minus 18."),
        (18, "20 minus 2 is 18."),
        (2.5, "It takes 2 and a half hours."),
        (18, '{"answer": 18, "confidence": 0.9}'),
        (0.5, r'{"steps": "3 of 6", "final_answer": "\\frac{1}{2}"}'),
    ],
)
def test_answers_are_found(gold, response):
    assert score(gold, response) == rk.Score(1)


@pytest.mark.parametrize(
    "response",
    [
        "-18",
        "The answer is -18.",
        "The answer is - 18.",
        "17, 18, 19",
        "17 18",
        "17. 18.",
        "16, 17, 18",
        "It is 17 or 18.",
        "The answer is 18 or 19.",
        "The answer is 18, 19 or 20",
        "The answer is 18 (or maybe 19).",
        "It is 17 apples or 18 apples.",
        "Maybe 17. Maybe 18.",
        "It could be 17. It could be 18.",
        "My guesses:\n- 17\n- 18",
        "My guesses:\n1. 17\n2. 18",
        "The answer is 17. The answer is 18.",
        r"\boxed{17} \boxed{18}",
        r"\boxed{18}" + " and so on." * 50 + r"\boxed{17}",
        r"\boxed{17, 18}",
        r"\boxed{18 \text{ (or 19)}}",
        r"\boxed{18 \text{ or nineteen}}",
        r"$\boxed{18}$ or $19$",
        r"\boxed{\pm 18}",
        r"\boxed{x \le 18}",
        "<answer>17</answer><answer>18</answer>",
        r"\boxed{17} <answer>18</answer>",
        "The answer is not 18.",
        "The answer is minus 18.",
        "The answer is 18 minus 3.",
        "The answer is 18 squared.",
        "The answer is 18 and a half.",
        "The answer is more than 18.",
        '{"answer": "17", "confidence": 18}',
        "<think>It is 18.",
        r"<think>\boxed{18}</think>",
        "",
        ":",
        "Solution",
        "Thought process:",
        r"\boxed{}",
        r"\boxed{:}",
        r"\boxed{1/0}",
        r"\boxed{\begin{pmatrix} 18 \\ 18 \end{pmatrix}}",
    ],
)
def test_guesses_openers_and_wrong_signs_fail(response):
    result = score(18, response, prompt=r"Is it \boxed{18}? The answer is 18.")
    assert result.value == 0 and result.reason


@pytest.mark.parametrize(
    ("prompt", "gold", "response", "expected"),
    [
        ("What is 23 - 4?", 19, "To calculate 23 - 4, we", 0),
        ("What is 23 - 4?", 19, r"\boxed{-4 + 23 + 0}", 0),
        ("What is 23 - 4?", 19, "x = (23 - 4)", 0),
        ("What is 23 - 4?", 19, "23 minus 4", 0),
        ("What is 23 - 4?", 19, "So 23 - 4 is 20.", 0),
        ("Ann has 6 bags of 3.", 18, r"The answer is $6 \times 3$ eggs", 0),
        ("What is 6/3?", 2, "6/3", 0),
        ("Find $2^{10}$.", 1024, "2^10", 0),
        (r"Compute $\sqrt{16}$.", 4, r"\boxed{\sqrt{16}}", 0),
        ("Expand $(x+1)^2$.", "x^2+2x+1", "(x+1)^2", 0),
        ("Solve $x + 1 = 3$.", "x = 2", r"\boxed{x + 1 = 3}", 0),
        ("What is 23 - 4?", 19, "23 - 4 = 19", 1),
        ("What is 23 - 4?", 19, "23 - 4 is 19.", 1),
        ("What is 23 - 4?", 19, r"$23 - 4$ gives \boxed{19}", 1),
        ("Which is larger, 1/2 or 1/3?", 0.5, "1/2", 1),
        ("Which is larger, 19 or 4?", 19, "19.0", 1),
        (r"Which is larger, $2\sqrt3$ or 3?", r"2\sqrt{3}", r"$2\sqrt3$", 1),
        ("How many subsets have 10 things?", 1024, "$2^{10}$", 1),
        ("Two of four are red. What share?", 0.5, "2/4", 1),
    ],
)
def test_a_right_value_must_be_worked_out(prompt, gold, response, expected):
    assert score(gold, response, prompt).value == expected


@pytest.mark.parametrize(
    "gold",
    [None, " ", float("nan"), True, {"a": 1}, [1, 2], "???", r"\frac{1}{", "N/A", "unknown", "see page 18 of it"],
)
@pytest.mark.parametrize("response", ["18", ""])
def test_unreadable_gold_is_a_data_error(gold, response):
    result = score(gold, response)
    assert result.value is None and "reference" in result.reason


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (0, "0"),
        (1e-7, "0.0000001"),
        (0.1 + 0.2, "0.3"),
        (np.int64(7), "7"),
        (np.float32(0.1), "0.1"),
        (Fraction(1, 3), r"\frac13"),
        (["7"], "7"),
        (np.array(["7"]), "7"),
        (r"<think>Is it \boxed{4}?</think>\boxed{5}", "5"),
        ("9 * 2 = <<9*2=18>>18 and 3 more\n#### 1,018", "1018"),
        (r"First 3, so $\boxed{\frac{3}{4}}$ of 8.", "0.75"),
        (r"\frac{1}{2^{54}}", "2^{-54}"),
        ("1e-7", r"1 \times 10^{-7}"),
        (r"\frac13", "0.333333"),
        (r"\frac16", r"0.1\overline{6}"),
        (r"\pi", "3.14159"),
        ("1000", "x = 1,000"),
        ("2x < 6", "x < 3"),
        (r"\frac{1+i}{2}", r"\frac{1}{1-i}"),
        ("0.1x", r"\frac{x}{10}"),
        (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
        ("1", r"\sin^2 x + \cos^2 x"),
        ("1234", r"1\,234"),
        ("1.5", "1 1/2"),
        ("2(3)", "6"),
        ("12.5", r"12.5\%"),
        ("18", r"18 \text{ eggs}"),
        ("18", r"\$18.00"),
        ("18", r"\text{18}"),
        ("18", "x = 18"),
        ("90", r"90^\circ"),
        (r"15\mbox{ cm}^2", "15"),
        ("52_8", "52_{8}"),
        (r"\text{(C)}", "C"),
        ("(1, 2]", r"1 < x \le 2"),
        ("y = 2x + 1", "y - 1 = 2x"),
        (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 3 \end{pmatrix}"),
    ],
)
def test_equivalent_answers_pass(gold, answer):
    assert score(gold, rf"\boxed{{{answer}}}") == rk.Score(1)


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        *((rf"\frac{{1}}{{2^{{{k}}}}}", rf"\frac{{1}}{{2^{{{k + 1}}}}}") for k in (40, 54, 98, 3000)),
        ("1/2^54", "1/2^55"),
        ("0.0000001", "0.0000002"),
        ("0", "0.0000001"),
        ("1", "1.0000001"),
        ("1.0000001", "1.0000002"),
        ("100000000000000000000.1", "100000000000000000000.2"),
        (r"1.5 \times 10^{-20}", r"2.5 \times 10^{-20}"),
        (r"e^{-100}", r"e^{-101}"),
        (r"\sqrt{10^{100}+1}", "10^{50}"),
        ("0.0000001x", "0.0000002x"),
        ("x = 0.0000001", "x = 0.0000002"),
        ("(1, 0.0000001)", "(1, 0.0000002)"),
        ("[0, 2^{-60}]", "[0, 2^{-61}]"),
        (r"\{1, 2^{-60}\}", r"\{1, 2^{-61}\}"),
        (r"\begin{pmatrix} 2^{-60} \\ 1 \end{pmatrix}", r"\begin{pmatrix} 2^{-61} \\ 1 \end{pmatrix}"),
        (r"\frac13", "0.33"),
        ("235", "1 234"),
        ("5", "2(3)"),
        ("2", "2h"),
        ("2", r"2\mathrm{i}"),
        ("5", r"5\text{ million}"),
        ("52_8", "52_9"),
        ("4:30", "2:15"),
        ("(2, 1)", "(1, 2)"),
        ("(1, 2]", "[1, 2]"),
        (r"\text{east}", "seat"),
        ("x^2 + 1 = 0", "x^2 + 2 = 0"),
        ("x^2 + y^2 = 1", "x^2 + y^2 = -1"),
        ("x = 5", "1 = 2"),
        ("0", "x + y + 4 = 0"),
    ],
)
def test_different_answers_fail(gold, answer):
    assert score(gold, rf"\boxed{{{answer}}}").value == 0


@pytest.mark.parametrize("repeated", ["x", "1 ", "\\boxed{", "\\(", "the answer is 3. ", "<answer>"])
def test_a_response_that_repeats_itself_is_wrong_and_not_unscored(repeated):
    assert score(18, repeated * 3000).value == 0


def test_what_the_rule_cannot_tell_is_none():
    assert "marks no answer" in score(18, "She has 18 eggs after 3 days.").reason
    assert score(18, "She has 18 eggs after 3 days.").value is None
    assert score(17, "She has 18 eggs after 3 days.").value == 0
    assert score(r"5\text{ cm}", r"\boxed{5\text{ km}}").value is None


def test_gold_comes_from_the_answer_column_too():
    assert rk.load("math", timeout=PATIENT).score([rk.Sample("", "4", meta={"answer": "2 + 2\n#### 4"})]) == [
        rk.Score(1)
    ]


def test_time_limit_holds_in_a_thread_and_stops_the_work():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, 4, "4").result().value == 1
        busy = _WORKERS.idle[-1].process.pid
        result = thread.submit(score, 4, ENDLESS, timeout=0.5).result()
        assert result.value is None and "timed out" in result.reason
        assert not is_running(busy)
        assert thread.submit(score, 4, "4").result().value == 1


def test_workers_outlive_their_threads_and_serve_an_event_loop():
    async def in_loop():
        reward = rk.load("math", timeout=PATIENT)
        samples = [rk.Sample("", str(n), 3) for n in range(6)]
        return reward.score(samples), await reward.ascore(samples)

    score(1, "1")
    before = worker_ids()
    for scores in asyncio.run(in_loop()):
        assert [result.value for result in scores] == [0, 0, 0, 1, 0, 0]
    assert before <= worker_ids() and all(map(is_running, worker_ids())) and len(worker_ids()) <= _WORKERS.size


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_script_needs_no_guard_and_its_busy_worker_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, sys, rewardkit as rk
from rewardkit.verifiers.math.verifier import _WORKERS
print(rk.load("math", timeout=120)([""], ["4"], [4]), "torch" in sys.modules or "sympy" in sys.modules, flush=True)
if not os.fork():
    os._exit(len(_WORKERS.started))
print(os.wait()[1], _WORKERS.idle[0].process.pid, flush=True)
rk.load("math", timeout={PATIENT})([""], [{ENDLESS!r}], [4])
""")
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "[1.0] False\n"
            inherited, worker = map(int, script.stdout.readline().split())
            time.sleep(0.5)
        finally:
            script.kill()
    deadline = time.monotonic() + PATIENT / 2
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    if survived := is_running(worker):
        os.kill(worker, signal.SIGKILL)
    assert not survived and not inherited


@pytest.mark.slow
def test_scores_agree_with_gsm8ks_labels(real_data):
    cases = BENCHMARK["gsm8k"](real_data / "data")
    assert len(BENCHMARK["disagreements"](rk.load("math", timeout=PATIENT), cases)) <= 0.005 * len(cases)


@pytest.mark.slow
def test_math500_is_graded_correctly(real_data):
    assert not BENCHMARK["disagreements"](rk.load("math", timeout=PATIENT), BENCHMARK["math500"](real_data / "data"))
    crossed = BENCHMARK["math500_crossed"](real_data / "data")[::10]
    assert len(BENCHMARK["disagreements"](rk.load("math", timeout=PATIENT), crossed)) < 0.005 * len(crossed)
