"""DR-IRL's weights by hand, and a reward that is learnt from demonstrations alone."""

import math
from statistics import fmean

import jobs
import pytest
import tiny

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

RECIPE = jobs.RECIPE_FOLDER / "dr_irl.py"
DEMONSTRATIONS = [{"prompt": row["prompt"], "response": " good good"} for row in tiny.pairs(48)]


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


@pytest.fixture
def settings(models):
    usual = {"model": models.get(), "data": DEMONSTRATIONS[:32], "eval_data": DEMONSTRATIONS[32:], "max_new_tokens": 2}
    return usual | {"encoder": models.get("bert", "MaskedLM"), "report_samples": 0}


def test_the_weights_by_hand():
    weights = import_source(str(RECIPE)).hardness_weights
    assert weights([0.3, 0.3], [2.0, 2.0]) == pytest.approx([1, 1])
    hard = sigmoid(0.8) / sigmoid(0.5) * sigmoid(3) / sigmoid(1)
    easy = sigmoid(0.2) / sigmoid(0.5) * sigmoid(-1) / sigmoid(1)
    assert weights([0.8, 0.2], [3.0, -1.0]) == pytest.approx([hard, easy])


def test_with_equal_weights_its_step_is_that_of_grpo(models, settings, tmp_path):
    """One prompt is its step's mean. Several are not, and standardising does not cancel their weights."""
    settings |= {"reward": models.classifier(), "max_steps": 1, "learning_rate": 0.01, "adam_epsilon": 0.1}
    plain = {name: value for name, value in settings.items() if name != "encoder"}
    differences = []
    for size in (1, 4):
        ours = rk.align(
            f"{RECIPE}:DrIrl", output=tmp_path / f"ours-{size}", batch_size=size, reward_warmup=0, **settings
        )
        grpo = rk.align("grpo", output=tmp_path / f"grpo-{size}", batch_size=size, **plain)
        differences.append(tiny.largest_difference(ours.output, grpo.output))
    assert differences[0] < 1e-7 < 1e-5 < differences[1]


@pytest.mark.slow
def test_it_learns_a_reward_and_a_policy_from_demonstrations(settings, tmp_path):
    def imitates(sample):
        return float("good" in sample.response)

    rates = {"learning_rate": 0.01, "reward_learning_rate": 0.003, "beta": 0, "batch_size": 8, "group_size": 16}
    length = {"max_steps": 16, "reward_warmup": 3, "eval_every": 16, "eval_samples": 4}
    run = rk.align(f"{RECIPE}:DrIrl", output=tmp_path, monitor=imitates, **settings, **rates, **length)
    assert run.before["monitor"] < 0.1 < 0.5 < run.after["monitor"]
    assert [line["loss"] is None for line in tiny.read_jsonl(tmp_path / "metrics.jsonl")[:4]] == [True] * 3 + [False]
    firsts = [line for line in tiny.read_jsonl(tmp_path / "rollouts.jsonl") if line["step"] == 0]
    reward = rk.load(tmp_path / "learners/reward_model")
    prompts = [line["prompt"] for line in firsts]
    pairs = zip(
        reward(prompts, [" good good"] * len(firsts)),
        reward(prompts, [line["response"] for line in firsts]),
        strict=True,
    )
    assert fmean(demonstration > response for demonstration, response in pairs) > 0.9


def test_a_row_needs_a_demonstration(settings, tmp_path):
    with pytest.raises(rk.InputError, match="a response to learn from is needed"):
        rk.align(f"{RECIPE}:DrIrl", output=tmp_path, **settings | {"data": [{"prompt": "the cat"}]})


@pytest.mark.parametrize("algorithm", [f"{RECIPE}:DrIrl", "ppo"], ids=["learner", "critic"])
def test_beta_does_not_adapt_while_the_policy_waits(settings, tmp_path, algorithm):
    if algorithm == "ppo":
        del settings["encoder"]
    warm_up = {"critic_warmup": 2, "reward": tiny.vowels} if algorithm == "ppo" else {"reward_warmup": 2}
    adaptive = {"beta": 0.04, "kl_target": 1, "kl_horizon": 10, "max_steps": 4, "batch_size": 2, "eval_every": 4}
    rk.align(algorithm, output=tmp_path, **settings, **warm_up, **adaptive)
    *waiting, last = (line["beta"] for line in tiny.read_jsonl(tmp_path / "metrics.jsonl"))
    assert waiting == [0.04] * 3 and last < 0.04


def test_early_stopping_may_not_count_the_warm_up(settings, tmp_path):
    stopping = {"early_stopping": 2, "eval_every": 1, "monitor": tiny.vowels, "max_steps": 20}
    with pytest.raises(rk.InputError, match="early stopping would count"):
        rk.align(f"{RECIPE}:DrIrl", output=tmp_path, **settings, **stopping)
