"""Critique-GRPO's loss by hand, its critiques, and that a right rewrite teaches a group that was all wrong."""

import guided_jobs
import jobs
import pytest
import tiny
import torch

import rewardkit as rk
from rewardkit.core.loading.imports import import_source
from rewardkit.extend import Tokens

RECIPE = jobs.RECIPE_FOLDER / "critique_grpo.py"
ALGORITHM = f"{RECIPE}:CritiqueGrpo"


@pytest.fixture
def settings(models):
    usual = {"model": models.get(), "data": guided_jobs.rows(16), "max_new_tokens": 2, "report_samples": 0}
    return usual | {"rewrite_template": "{prompt}|{response}|{critique}", "batch_size": 1, "max_steps": 1}


def gradient(probabilities, advantage, is_guided, entropy_bonus=0.0):
    """Of the loss, by each token's log-prob."""
    logprobs = probabilities.log().requires_grad_()
    tokens = Tokens(logprobs, logprobs.detach(), logprobs.detach(), torch.tensor(advantage), is_guided=is_guided)
    import_source(str(RECIPE)).shaped(tokens, shaping=0.1, entropy_bonus=entropy_bonus).sum().backward()
    return logprobs.grad


def test_the_weight_of_each_token_by_hand():
    p = torch.tensor([0.01, 0.09, 0.1, 0.11, 0.9])
    weights = -gradient(p, 1.0, is_guided=True)
    torch.testing.assert_close(weights, 0.1 * p / (p + 0.1) ** 2)
    assert weights.argmax() == 2
    assert gradient(p, 0.5, is_guided=False).tolist() == [-0.5] * 5


def test_the_bonus_has_the_gradient_of_the_entropy():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    p = logits.softmax(0).detach()
    expected_loss = (p * gradient(p, 0.0, is_guided=False, entropy_bonus=1.0) * logits.log_softmax(0)).sum()
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(*(torch.autograd.grad(value, logits)[0] for value in (expected_loss, -entropy)))


def test_the_first_right_rewrite_gives_an_all_wrong_group_a_gradient(settings, tmp_path):
    scored = []

    def reward(sample):
        scored.append(sample)
        return float(len(scored) in (10, 12))

    run = rk.align(ALGORITHM, output=tmp_path, reward=reward, entropy_bonus=0, **settings)
    *own, rewrite = tiny.read_jsonl(tmp_path / "rollouts.jsonl")
    assert [line["reward"] for line in own] == [0] * 7
    assert (rewrite["reward"], rewrite["response"]) == (1, scored[9].response)
    assert rewrite["guided_prompt"] == f"{own[2]['prompt']}|{own[2]['response']}|Wrong. The answer is dog"
    assert {sample.prompt for sample in scored} == {rewrite["prompt"]}
    [metrics] = run.metrics
    assert (metrics["reward"], metrics["guided/reward"], metrics["discarded/responses"]) == (0, 1, 6)
    assert metrics["grad_norm"] > 0
    # Seven responses of two tokens at A = -1/8, over 8 x 2 tokens; less the rewrite's, whose p is about 1/300.
    assert 14 / 8 / 16 - 0.02 < metrics["loss"] < 14 / 8 / 16


def test_each_kind_of_critique():
    critique_of = import_source(str(RECIPE)).critique_of
    sample = rk.Sample("Q", "A", meta={"answer": "9 * 2 = 18\n#### 18"})
    assert critique_of(sample, rk.Score(0), "reference") == "Wrong. The answer is 18"
    assert critique_of(sample, rk.Score(1), "verdict") == "Right."
    assert critique_of(sample, rk.Score(3.5, critique="Too vague."), "reward") == "Too vague."


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": lambda _: 0.5}, "0 or 1"),
        ({"critique": "reward"}, "wrote no critique"),
        ({"data": tiny.pairs(2)}, "`reference` is needed"),
        ({"minibatches": 2, "clip": 0.1}, "`clip` has no effect"),
    ],
)
def test_what_it_cannot_use_is_refused(settings, tmp_path, changes, message):
    with pytest.raises(rk.InputError, match=message):
        rk.align(ALGORITHM, output=tmp_path, **{"reward": guided_jobs.is_even, **settings, **changes})


@pytest.mark.slow
def test_it_learns(settings, tmp_path):
    settings |= {"data": guided_jobs.rows(12), "eval_data": guided_jobs.rows(6, seed=1), "batch_size": 4}
    settings |= {"max_steps": 25, "learning_rate": 0.01, "reward": lambda sample: float("e" in sample.response_text)}
    rk.align(ALGORITHM, output=tmp_path, **settings)
    first, *_, last = tiny.read_jsonl(tmp_path / "evaluations.jsonl")
    assert first["reward"] < 0.35 < 0.7 < last["reward"]
