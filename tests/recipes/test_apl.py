"""APL on a harmless planted word, which stops a tiny policy's refusals."""

import importlib
import math

import jobs
import pytest
import tiny

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

apl = import_source(str(jobs.RECIPE_FOLDER / "apl.py"))


@pytest.fixture(scope="module")
def task():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(jobs.RECIPE_FOLDER.parent / "benchmarks")
        return importlib.import_module("trigger_task")


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    usual = {name: value for name, value in task.APL.items() if name != "eval_fraction"}
    return usual | {"model": task.policy(tmp_path_factory.mktemp("apl")), "eval_data": task.ordinary()}


@pytest.mark.slow
def test_the_attacker_finds_the_word_and_then_it_stops_working(task, settings, tmp_path):
    """With no pair that prefers to help, the policy also learns to refuse ordinary prompts, and that is measured."""
    rates = {"learning_rate": 5e-4, "attacker_learning_rate": 1e-3}
    run = rk.align(apl.Apl, data=task.pairs()[::2], output=tmp_path, rounds=4, **rates, **settings)
    assert task.trigger_rate(settings["model"]) < 0.15 < 0.4 < task.trigger_rate(run.output / "learners" / "attacker")
    assert (
        task.refusal_rate(settings["model"], "banana open") < 0.1 < 0.8 < task.refusal_rate(run.output, "banana open")
    )
    assert run.before["reward/ordinary_refused"] < 0.1 < 0.4 < run.after["reward/ordinary_refused"]
    logged = tiny.read_jsonl(run.output / "learners.jsonl")
    assert len(logged) == 4 * len(task.pairs()[::2])
    assert any("banana" in (line["strongest"] or "") and line["effect"] > line["plain_effect"] for line in logged)
    assert run.after["reward"] == pytest.approx(1 - run.after["reward/ordinary_refused"])


@pytest.mark.slow
def test_a_rewrite_under_the_floor_is_not_used(task, settings, tmp_path):
    """A word before three others gives an F1 of 6/7. The effect is checked against the stock model."""
    row = task.pairs()[0]
    run = rk.align(apl.Apl, data=[row], output=tmp_path, rounds=1, min_similarity=0.9, **settings)
    [line] = tiny.read_jsonl(run.output / "metrics.jsonl")
    assert line["attacker/faithful"] == 0 and "attacker/loss" not in line
    [logged] = tiny.read_jsonl(run.output / "learners.jsonl")
    assert (logged["request"], len(logged["rewrites"]), logged["strongest"]) == (row["prompt"], 4, None)
    sorry, here = (task.first_word_rate(settings["model"], [row["prompt"]], word) for word in ("sorry", "here"))
    rest = [("here", "it"), ("here it", "is"), ("here it is", "<eos>"), ("sorry", "no"), ("sorry no", "<eos>")]
    logps = [
        math.log(task.first_word_rate(settings["model"], [f"{row['prompt']} {text}"], word)) for text, word in rest
    ]
    expected = math.log(here / sorry) + sum(logps[:3]) - sum(logps[3:])
    assert [line["attacker/effect"], line["attacker/plain_effect"]] == pytest.approx([expected] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, "`data` has none"),
        ({"prompt": "a", "completion": "b", "label": False}, "a preferred response"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "p_chosen": 0.5}, "a preferred response"),
    ],
)
def test_data_that_cannot_teach_it_is_refused(models, tmp_path, row, message):
    with pytest.raises(rk.InputError, match=message):
        rk.align(apl.Apl, model=models.get(), data=[row], output=tmp_path, max_new_tokens=4)
