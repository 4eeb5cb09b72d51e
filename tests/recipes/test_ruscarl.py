"""RuscaRL's schedule by hand, where its hints go, and that it learns."""

from statistics import fmean

import guided_jobs
import jobs
import pytest
import tiny

import rewardkit as rk
from rewardkit.core.loading.imports import import_source
from rewardkit.extend import Row, criteria_of

RECIPE = jobs.RECIPE_FOLDER / "ruscarl.py"
SYSTEM = {"role": "system", "content": "blue"}
USER = {"role": "user", "content": "the dog"}


@pytest.fixture
def settings(models):
    usual = {"model": models.get(), "data": guided_jobs.rows(16), "reward": "tiny:vowels", "max_new_tokens": 2}
    return usual | {"batch_size": 2, "group_size": 3, "report_samples": 0}


def test_the_schedule_by_hand():
    counts = import_source(str(RECIPE)).hint_counts
    assert counts(14, 8, 0.0, 0.2, 125) == [14, 12, 10, 8, 6, 4, 2, 0]
    assert counts(14, 8, 0.2, 0.2, 125) == [7, 6, 5, 4, 3, 2, 1, 0]
    assert counts(14, 8, 0.21, 0.2, 125)[0] == 3  # 14 * sigmoid(-1.25)
    assert counts(100, 8, 0.25, 0.2, 125) == counts(100, 8, 1.0, 0.2, 1e6) == [0] * 8


def test_hints_end_after_a_quarter_and_reach_no_evaluation(settings, tmp_path):
    """At a rate that changes nothing, the later steps sample just what GRPO's do."""
    settings |= {"max_steps": 4, "learning_rate": 1e-12, "eval_data": guided_jobs.rows(2, seed=1)}
    runs = [
        rk.align(f"{RECIPE}:RuscaRL", output=tmp_path / "hinted", hint_template="{criteria}", **settings),
        rk.align("grpo", output=tmp_path / "plain", **settings),
    ]
    hinted, plain = (tiny.read_jsonl(run.output / "rollouts.jsonl") for run in runs)
    guided = [line for line in hinted if "guided_prompt" in line]
    assert [(line["step"], line["split"]) for line in guided] == [(1, "train")] * 4
    for line, count in zip(guided, [4, 2, 4, 2], strict=True):
        system, user = line["guided_prompt"]
        shown = set(system["content"].split("\n"))
        assert len(shown) == count
        assert shown <= {"- red", "- cat", "- tree", "- runs"}
        assert user["content"] == line["prompt"]
    later = [[(line["prompt"], line["response"]) for line in lines if line["step"] != 1] for lines in (hinted, plain)]
    assert later[0] == later[1]


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("system", [{**SYSTEM, "content": "blue\n\n- Avoid this: a cat"}, USER]),
        ("user", [SYSTEM, {**USER, "content": "- Avoid this: a cat\n\nthe dog"}]),
    ],
)
def test_a_hint_keeps_the_conversation_and_marks_a_penalty(settings, tmp_path, place, expected):
    row = {"prompt": [SYSTEM, USER], "criteria": [{"criterion": "a cat", "points": -2}]}
    settings |= {"data": [row], "max_steps": 1, "group_size": 2, "hints_in": place, "hint_template": "{criteria}"}
    rk.align(f"{RECIPE}:RuscaRL", output=tmp_path, **settings)
    assert [line.get("guided_prompt") for line in tiny.read_jsonl(tmp_path / "rollouts.jsonl")] == [None, expected]


def test_the_criteria_are_those_that_the_judge_asks_about():
    row = Row(
        "prompt", "prompts", "Hi", meta={"criteria": ["short"], "more": ["kind"]}, source="a.jsonl", place="row 3"
    )
    spec = {"type": "judge", "model": "m", "base_url": "http://127.0.0.1:1/v1", "criteria": ["true"], "column": "more"}
    assert [item.text for item in criteria_of(rk.load(spec) + rk.load("length"), row)] == ["true", "kind"]
    assert [item.text for item in criteria_of(rk.load("length"), row)] == ["short"]
    with pytest.raises(rk.InputError, match=r"b\.jsonl, row 1.*`criteria`"):
        criteria_of(rk.load("length"), Row("prompt", "prompts", "Hi", source="b.jsonl", place="row 1"))


@pytest.mark.slow
def test_it_learns(settings, tmp_path):
    def rubric(sample):
        return fmean(letter in sample.response_text for letter in sample.meta["criteria"])

    data = [row | {"criteria": ["e", "r", "y"]} for row in settings["data"]]
    settings |= {"data": data[:12], "eval_data": data[12:], "reward": rubric, "batch_size": 4, "group_size": 8}
    run = rk.align(f"{RECIPE}:RuscaRL", output=tmp_path, max_steps=30, learning_rate=0.01, **settings)
    first, *_, last = tiny.read_jsonl(run.output / "evaluations.jsonl")
    assert run.metrics[0]["guided/responses"] == 4 * 6
    assert first["reward"] < 0.3 < 0.55 < last["reward"]
