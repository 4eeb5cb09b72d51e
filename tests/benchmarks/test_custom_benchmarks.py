"""A user's benchmark, named in each way, through `eval` and `compare`."""

import json
import runpy

import pytest
import tiny

import rewardkit as rk
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.published import BENCHMARKS
from rewardkit.cli.main import main

SOURCE = """
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.cases import Case
from rewardkit.benchmarks.table import average

class Quiz(Benchmark):
    def case(self, record):
        row = record.row(record.text("question"), [record.text("right"), record.text("wrong")])
        return Case(row, pairs={(0, 1): 1.0})

class ByTopic(Quiz):
    metric = "macro accuracy"

    def case(self, record):
        return Case(super().case(record).row, record.text("topic"), {(0, 1): 1.0})

    def aggregate(self, rows):
        return {"score": average(topic.mean("credit") for _, topic in rows.by("subsets")), "top@1": rows.mean("credit")}
"""
#: The longer response is right on the three sums, and wrong on the one map.
ROWS = [
    *({"question": f"{n} + 1?", "right": f"It is {n + 1}", "wrong": "0", "topic": "sums"} for n in range(3)),
    {"question": "Where?", "right": "Here", "wrong": "Over there", "topic": "maps"},
]


def shorter(sample):
    return -len(sample.response)


@pytest.fixture
def classes(tmp_path, monkeypatch):
    """`quiz_package.py` is in the working folder, and is also installed, with the entry point `by-topic`."""
    (tmp_path / "quiz_package.py").write_text(SOURCE)
    (metadata := tmp_path / "quiz_package-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: quiz-package\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[rewardkit.benchmarks]\nby-topic = quiz_package:ByTopic\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return runpy.run_path("quiz_package.py")


def test_a_benchmark_needs_only_a_case(classes, tmp_path):
    result = rk.evaluate("length", ROWS, tmp_path / "out", benchmark=classes["Quiz"])
    assert (result.score, result.baselines, result.partial) == (0.75, {"chance": 0.5, "longer": 0.75}, False)
    assert (result.benchmark, result.protocol["title"]) == ("custom:Quiz", "Quiz")
    recorded = [row | {"scores": [n, 1]} for n, row in enumerate(ROWS)]
    assert rk.evaluate(recorded=recorded, benchmark=classes["Quiz"]).score == 2.5 / 4


@pytest.mark.parametrize("choice", ["quiz_package.py:ByTopic", "quiz_package:ByTopic", "by-topic", "the class"])
def test_eval_and_compare_use_its_aggregation_however_it_is_named(classes, choice):
    choice = classes["ByTopic"] if choice == "the class" else choice
    longer = rk.evaluate("length", ROWS, "longer", benchmark=choice)
    rk.evaluate(lambda sample: sample.response == "Here" or "It" in sample.response, ROWS, "right", benchmark=choice)
    assert (longer.score, longer.figures["top@1"]["score"]) == (0.5, 0.75) and "macro accuracy" in repr(longer)
    settings = {} if choice == "by-topic" else {"benchmark": choice}
    [difference] = rk.compare(["longer", "right"], "compared", **settings).differences
    assert (difference["difference"], difference["figures"]["top@1"]["difference"]) == (0.5, 0.25)


def test_the_commands_take_a_file(classes, tmp_path):
    tiny.write_jsonl(tmp_path / "quiz.jsonl", ROWS)
    for command in (
        "eval --reward length --data quiz.jsonl --output a",
        "eval --reward repetition --data quiz.jsonl --output b",
        "compare a b --output both",
    ):
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), "--benchmark", "quiz_package.py:Quiz"])
    assert json.loads((tmp_path / "both/summary.json").read_text())["leaderboard"][0]["score"] == 0.75


def test_compare_never_runs_a_file_that_a_summary_names(classes, tmp_path):
    results = [rk.evaluate(reward, ROWS, benchmark="quiz_package.py:Quiz") for reward in ("length", shorter)]
    with pytest.raises(rk.InputError, match=r"custom:Quiz, which is not installed\. Give it as --benchmark"):
        rk.compare(results)
    with pytest.raises(rk.InputError, match="of custom:Quiz, and not of ByTopic"):
        rk.compare(results, benchmark="by-topic")
    for result in results:
        result.summary["benchmark"] = "quiz_package.py:Quiz"
    with pytest.raises(rk.InputError, match="not installed"):
        rk.compare(results)


def test_a_subclass_does_not_pass_for_the_published_benchmark():
    class Changed(BENCHMARKS["llmbar"]):
        pass

    rows = [{"input": "q", "output_1": "a b", "output_2": "a", "label": 1, "subset": "Natural"}]
    result = rk.evaluate("length", rows, benchmark=Changed)
    assert (result.benchmark, result.protocol["title"]) == ("custom:Changed", "Changed")


def test_what_is_no_benchmark_is_refused(classes):
    class NoCredit(classes["Quiz"]):
        def item_metrics(self, case, answer):
            return {"correct": 1}

    for choice, message in (
        ("rewardbnch", "Did you mean `rewardbench`"),
        (Benchmark, "defines `case`"),
        (shorter, "subclass of Benchmark"),
        (NoCredit, "gave no `credit`"),
    ):
        with pytest.raises(rk.InputError, match=message):
            rk.evaluate("length", ROWS, benchmark=choice)
