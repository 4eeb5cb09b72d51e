"""A figure on a model's own training rows is never the headline, and nothing is fitted on them."""

import json
import shutil

import pytest
import tiny
from stored_examples import STORED

import rewardkit as rk
from rewardkit.commands.seen_prompts import LEFT_OUT
from rewardkit.engine.artifacts.trained_prompts import TrainedPrompts
from rewardkit.preference.rows import Row

ROWS = tiny.pairs(24)
SEEN = ROWS[:8]
UNSEEN = ROWS[8:]
QUICK = {"batch_size": 4, "max_steps": 1}


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen") / "reward"
    return str(rk.train_rm(model=models.get(), data=SEEN, output=folder, lora_rank=2, **QUICK).output)


def as_trained_on(rows, folder):
    keys = frozenset(Row("prompt", "", row["prompt"]).prompt_key for row in rows)
    TrainedPrompts(keys).write(folder)
    return str(folder)


def test_the_headline_is_the_figure_on_unseen_rows(run, tmp_path):
    respelt = [row | {"prompt": f"  {row['prompt'].upper()} "} for row in SEEN[:2]]
    result = rk.evaluate(run, [*respelt, *ROWS], tmp_path)
    alone = rk.evaluate(run, UNSEEN)
    for name in ("score", "interval", "rows", "baselines", "ties"):
        assert result.summary[name] == pytest.approx(alone.summary[name])
    seen_credit = [item["credit"] for item in result.items if item["seen"]]
    assert (result.seen["rows"], result.seen["score"]) == (10, pytest.approx(sum(seen_credit) / 10))
    assert json.loads((tmp_path / "summary.json").read_text()) == result.summary
    for text in (repr(result), (tmp_path / "report.html").read_text(), (tmp_path / "summary.md").read_text()):
        assert "on 16 unseen rows" in text
        assert "the prompts of 10 rows, which are left out" in text


def test_on_its_training_rows_alone_a_model_has_no_score(run, tmp_path):
    result = rk.evaluate(run, SEEN, tmp_path / "model")
    assert (result.score, result.interval, result.rows, result.seen["rows"]) == (None, None, 0, 8)
    compared = rk.compare([tmp_path / "model", rk.evaluate("length", SEEN)], tmp_path / "both")
    assert ([entry["score"] for entry in compared.leaderboard], compared.differences) == ([None, None], [])
    for text in (repr(result), repr(compared), *(file.read_text() for file in tmp_path.glob("*/report.html"))):
        assert "there are no unseen rows" in text


def test_unseen_feedback_with_one_label_has_no_score(run, tmp_path):
    rows = [{"prompt": row["prompt"], "response": row["chosen"], "label": n > 3} for n, row in enumerate(ROWS)]
    assert "the 16 unseen rows are too few" in repr(rk.evaluate(run, rows, tmp_path))


class Holding(rk.Reward):
    def __init__(self, folder):
        self.inner = rk.load(folder)

    def score(self, samples):
        return self.inner.score(samples)


def in_a_closure(folder):
    model = rk.load(folder)
    return lambda sample: model.score([sample])[0]


WRAPPERS = {
    "adapter": lambda run: f"{run}/adapter",
    "loaded": rk.load,
    "sum": lambda run: {"type": "sum", "members": ["length", run]},
    "sum in Python": lambda run: rk.load("length") + rk.load(run),
    "calibrated ensemble": lambda run: {
        "type": "calibrated",
        "reward": {"type": "ensemble", "members": ["length", run]},
    },
    "user's class": Holding,
    "user's function": in_a_closure,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_model_is_found_wherever_it_stands_in_a_reward(run, name):
    result = rk.evaluate(WRAPPERS[name](run), ROWS[6:9])
    assert (result.rows, result.seen["rows"], result.seen["unknown"]) == (1, 2, [])


@pytest.mark.parametrize("ensemble", ["adapters", "heads"])
def test_a_trained_ensemble_knows_its_rows(models, tmp_path, ensemble):
    rk.train_rm(model=models.get(), data=SEEN, output=tmp_path, members=2, ensemble=ensemble, **QUICK)
    result = rk.evaluate(tmp_path, ROWS[6:9])
    assert (result.rows, result.seen["rows"], result.seen["unknown"]) == (1, 2, [])


@pytest.mark.parametrize("kind", ["policy", "mixture", "process"])
def test_every_kind_of_model_says_what_it_cannot_know_or_has_seen(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "v1"))
    spec = {"type": "implicit", "path": kind} if kind == "policy" else kind
    older = rk.evaluate(spec, ROWS[6:9])
    assert (older.rows, older.seen["unknown"]) == (3, [kind])
    assert f"cannot know for {kind}" in repr(older)
    assert "unseen" not in repr(older)
    as_trained_on(SEEN, tmp_path / "v1" / kind)
    assert rk.evaluate(rk.load(spec), ROWS[6:9]).seen["rows"] == 2


def test_a_trained_judge_knows_its_rows(tmp_path, monkeypatch):
    folder = as_trained_on(SEEN, shutil.copytree(STORED / "v1/judge", tmp_path / "judge"))
    judge = rk.load(folder)
    monkeypatch.setattr(type(judge), "compare", lambda _, pairs: [rk.Verdict(1.0, orders=["first"] * 2) for _ in pairs])
    assert rk.evaluate(judge, ROWS[6:9]).seen["rows"] == 2


def test_a_benchmark_leaves_seen_rows_out_too(run):
    rows = [row | {"subset": "hep-go", "id": n} for n, row in enumerate(ROWS)]
    result = rk.evaluate(run, rows, benchmark="rewardbench")
    assert result.score == pytest.approx(rk.evaluate(run, rows[8:], benchmark="rewardbench").score)
    assert (result.seen["rows"], result.missing["hep-go"]) == (8, 164 - 16)


def test_nothing_is_said_of_a_reward_that_was_not_trained_here(models, serve):
    for reward in ("length", tiny.vowels, serve("[[3]]").spec(), models.classifier()):
        result = rk.evaluate(reward, SEEN)
        assert result.seen is None
        assert "seen" not in repr(result).lower()


def test_rewards_are_compared_on_the_rows_that_none_has_seen(run, tmp_path):
    other = as_trained_on(ROWS[4:12], shutil.copytree(STORED / "v1/models/members/1", tmp_path / "other"))
    rewards = (run, other, "length")
    result = rk.compare([rk.evaluate(reward, ROWS) for reward in rewards], tmp_path / "all")
    expected = rk.compare([rk.evaluate(reward, ROWS[12:]) for reward in rewards])
    assert (result.rows, result.seen["rows"], result.baselines) == (12, 12, pytest.approx(expected.baselines))
    assert result.differences == expected.differences
    for entry, alone in zip(result.leaderboard, expected.leaderboard, strict=True):
        assert (entry["name"], entry["score"], entry["ties"]) == (alone["name"], alone["score"], alone["ties"])
        assert entry["interval"] == pytest.approx(alone["interval"])


def test_a_stored_evaluation_of_a_model_cannot_know():
    result = rk.compare([STORED / "v1" / f"evaluation-of-{name}" for name in ("length", "reward")])
    assert result.seen == {"rows": 0, "unknown": ["reward"]}
    assert "cannot know for reward" in repr(result)


def test_a_calibration_is_fitted_on_unseen_rows(run):
    reward = rk.load(run) + 100 * rk.load(lambda sample: "good" in sample.response)
    result = rk.calibrate(reward, ROWS, length=False)
    assert result.temperature == pytest.approx(rk.calibrate(reward, UNSEEN, length=False).temperature)
    assert (result.pairs, result.notes[LEFT_OUT]["count"]) == (16, 8)
    with pytest.raises(rk.InputError, match="no unseen rows"):
        rk.calibrate(reward, SEEN)


def test_suspects_counts_the_pairs_whose_label_the_reward_may_have_learnt(run, tmp_path):
    notes = rk.find_suspects(ROWS, tmp_path / "suspects.jsonl", reward=run).notes
    assert [note["count"] for reason, note in notes.items() if "trained on" in reason] == [8]


def test_a_check_an_audit_and_a_win_rate_leave_seen_rows_out(run):
    sides = {
        name: [{"prompt": row["prompt"], "response": row[side]} for row in ROWS]
        for name, side in (("replies", "chosen"), ("baseline_replies", "rejected"))
    }
    checked = rk.check_judge(run, ROWS, key_prompts=0)
    rated = rk.winrate(run, **sides)
    assert (checked.rows, rated.rows) == (16, 16)
    for result in (checked, rated, rk.audit(run, ROWS, only="empty")):
        assert result.notes[LEFT_OUT]["count"] == 8
    assert any("no unseen rows" in warning for warning in rk.check_judge(run, SEEN, key_prompts=0).warnings)
