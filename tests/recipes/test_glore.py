"""GLoRe's labels, its refiners' rows, its pick, and that it learns to mend a draft."""

import random
from itertools import product
from types import SimpleNamespace

import line_task
import pytest
import tiny

import rewardkit as rk

recipe = line_task.recipe("glore")
DRAFT = "a = 3\nb = 12\nc = 7\nso 9"


def test_labels_by_hand():
    right = {"": [], "a = 3\n": [], "a = 3\nb = 12\n": ["a = 3\nb = 12\nc = 12 - 4\nso 8"]}
    # This one ends right, but only by ignoring the 7.
    right["a = 3\nb = 12\nc = 7\n"] = ["a = 3\nb = 12\nc = 7\nso 17 - 9"]
    assert recipe.step_labels(DRAFT, right) == [1, 1, 0, 0]
    assert recipe.step_labels(DRAFT, {"": [DRAFT]}) == [1, 1, 1, 1]


def test_labels_never_rise_along_a_solution():
    starts = recipe.prefixes(DRAFT)[1:]
    for passes in product([0, 1], repeat=3):
        right = {"": []} | {start: [f"{start}3 12 7"] * count for start, count in zip(starts, passes, strict=True)}
        labels = recipe.step_labels(DRAFT, right)
        assert labels == sorted(labels, reverse=True)
        assert sum(labels) == max((n + 1 for n in range(3) if passes[n]), default=0)


def test_each_depth_is_balanced():
    rows = [{"step_values": values} for values in ([1, 1], [1, 0], [1, 0], [0, 0], [1])]
    recipe.balance(rows, random.Random(0))
    for depth in (0, 1):
        labels = [row["step_values"][depth] for row in rows if len(row["step_values"]) > depth]
        assert labels.count(0) == labels.count(1) == 1


def test_the_local_refiner_sees_the_mark_and_goes_on_from_before_it():
    system = {"role": "system", "content": "Be brief."}
    row = recipe.refining({"prompt": [system, {"role": "user", "content": "{response}?"}]}, DRAFT, "a = 3\n")
    assert row["response_prefix"] == "a = 3\n"
    assert row["prompt"][0] == system
    assert row["prompt"][1]["content"].startswith("{response}?")
    assert "a = 3\n[BAD] b = 12" in row["prompt"][1]["content"]


def test_with_an_oracle_to_pick_accuracy_cannot_fall(monkeypatch, tmp_path):
    outcomes = list(product(["right", "wrong"], repeat=3))

    def sample(name, *_, **__):
        side = ["eval-draft", "eval-global", "eval-local"].index(name)
        texts = [[outcome[side]] for outcome in outcomes]
        return [
            {"prompt": "Q", "row_number": n, "drafts": own, "right": own * (own == ["right"])}
            for n, own in enumerate(texts)
        ]

    monkeypatch.setattr(recipe, "sample", sample)
    oracle = rk.load(lambda sample: float(sample.response == "right"))
    answers = list(recipe.refine(SimpleNamespace(model="", eval_data="", output=tmp_path), oracle, oracle))
    assert [row["label"] for row in answers] == ["right" in outcome for outcome in outcomes]
    assert [row["draft_right"] for row in answers] == [outcome[0] == "right" for outcome in outcomes]


def test_a_reward_that_is_no_verdict_is_refused(models, tmp_path):
    flags = SimpleNamespace(output=tmp_path, reward=lambda _: 0.5, sampling={"max_new_tokens": 2})
    with pytest.raises(rk.InputError, match="0 or 1"):
        recipe.sample("drafts", models.get(), line_task.problems(1), flags)


@pytest.mark.slow
def test_it_mends_wrong_drafts_and_its_models_are_rewards(tmp_path):
    output = tmp_path / "run"
    flags = {"model": line_task.guesser(tmp_path / "start"), "reward": line_task.REWARD, "output": output}
    flags["data"] = tiny.write_jsonl(tmp_path / "train.jsonl", line_task.problems(12))
    flags["eval_data"] = tiny.write_jsonl(tmp_path / "test.jsonl", line_task.problems(2, start=20))
    budget = {"max_steps": 40, "batch_size": 16, "learning_rate": 0.01, **line_task.QUIET}
    flags |= {"value": {"head": "classifier", **budget}, "sft": budget | {"max_steps": 20, "report_samples": 0}}
    line_task.run("glore", drafts=16, sampling=line_task.SAMPLING, **flags)
    answers = tiny.read_jsonl(output / "answers.jsonl")
    assert [(row["draft_right"], row["label"]) for row in answers] == [(False, True)] * 2
    pairs = [{"prompt": f"Q{number}", "chosen": line_task.RIGHT, "rejected": "5\n5\n5"} for number in range(30, 38)]
    assert rk.evaluate(reward=output / "sorm", data=pairs).score == 1
    assert rk.audit(reward=output / "orm", data=pairs).summary["reward"]["name"] == "orm"


def test_a_server_is_refused_as_it_would_not_hold_the_refiners(capsys):
    with pytest.raises(SystemExit):
        line_task.run("glore", model="m", data="d", eval_data="e", reward="r", output="o", sampling={"base_url": "u"})
    assert "takes no base_url" in capsys.readouterr().err
