"""The loss on groups of equivalent responses."""

import math

import factual_jobs
import jobs
import pytest
import tiny
import torch

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

RECIPE = jobs.RECIPE_FOLDER / "gepo.py"


@pytest.fixture
def train(models, tmp_path):
    def run(name, algorithm=f"{RECIPE}:Gepo", **settings):
        return rk.align(algorithm, model=models.get(), output=tmp_path / name, report_samples=0, **settings)

    return run


def test_by_hand_and_in_any_order():
    loss = import_source(str(RECIPE)).group_loss
    expected = math.log(1 + math.exp(-1.5)) + 3 * 1.0
    for rewards, is_right in (([1.0, 3.0, 0.0, 1.0], [1, 1, 0, 0]), ([1.0, 3.0, 1.0, 0.0], [0, 1, 1, 0])):
        assert loss(torch.tensor(rewards), torch.tensor(is_right).bool(), 3).item() == pytest.approx(expected)


def test_sets_of_one_give_dpo(train):
    settings = {"data": tiny.pairs(8), "max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 0.01}
    assert tiny.largest_difference(train("gepo", **settings).output, train("dpo", "dpo", **settings).output) < 1e-5


@pytest.mark.slow
def test_it_learns_and_a_larger_weight_draws_the_right_responses_together(train):
    rows = [
        row | {"responses": [" good", " good cat", " bad", " bad cat"], "scores": [1, 1, 0, 0]}
        for row in factual_jobs.groups(40)
    ]
    spreads = []
    for weight in (0, 30):
        data = {"data": rows[:32], "eval_data": rows[32:], "eval_every": 99}
        run = train(f"run-{weight}", variance_weight=weight, learning_rate=5e-3, max_steps=20, **data)
        assert run.after["accuracy"] > 0.9
        reward = rk.load({"type": "implicit", "path": run.output})
        scores = (reward.score([rk.Sample(row["prompt"], text) for text in row["responses"][:2]]) for row in rows[32:])
        spreads.append(sum(abs(first.value - second.value) for first, second in scores))
    assert spreads[1] < spreads[0] / 2


def test_graded_scores_are_refused(train):
    with pytest.raises(rk.InputError, match="must be right or wrong"):
        train("run", data=[{"prompt": "q", "responses": ["a", "b", "c"], "scores": [0, 0.5, 1]}])
