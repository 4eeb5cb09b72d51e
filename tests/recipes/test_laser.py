"""LaSeR's loss and advantages by hand, and its self-reward as a reward."""

from dataclasses import replace

import checking
import jobs
import pytest
import tiny
import torch
from trajectories import PROMPT_IDS

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

LASER = import_source(str(jobs.RECIPE_FOLDER / "laser.py"))
PAD = 4
TOKEN = {"reward_token": "<pad>", "reward_scale": 0.5}
UNBLENDED = {**TOKEN, "blend_weight": 0}


def stock_logprob(model, ids):
    return model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[PAD]


@pytest.mark.parametrize("averaging", ["sequence", "tokens"])
def test_the_loss_gains_a_tenth_of_the_squared_error_with_balanced_classes(models, averaging):
    laser = checking.algorithm_of(LASER.Laser, models.get(), **TOKEN, averaging=averaging, minibatches=1)
    group = checking.scored([1, 0, 0, 0], [[8, 3], [9, 3], [10, 11, 3], [12, 13]])
    *finished, last = group.trajectories
    group = replace(group, trajectories=[*finished, replace(last, ending="truncated")])
    samples = laser.training_samples([group])

    logprobs = torch.stack([stock_logprob(laser.network.model, PROMPT_IDS + one.token_ids) for one in finished])
    assert laser.offset == pytest.approx(logprobs.mean().item(), abs=1e-5)
    right, *wrong = 0.5 * (logprobs - laser.offset)
    error = ((right - 1) ** 2 + (wrong[0] ** 2 + wrong[1] ** 2) / 2) / 2
    grpo = checking.algorithm_of(rk.extend.GrpoSettings, models.get(), averaging=averaging, minibatches=1, beta=0)
    grpo.network = laser.network
    count = sum(map(laser.count, samples))
    by_hand = grpo.compute_loss(grpo.training_samples([group])).total / count + 0.1 * error
    weight = laser.network.model.get_output_embeddings().weight
    [ours] = torch.autograd.grad(laser.compute_loss(samples).total / count, weight)
    torch.testing.assert_close(ours, torch.autograd.grad(by_hand, weight)[0])


@pytest.mark.parametrize(
    ("self_rewards", "blend_after", "expected"),
    [
        ([-3, 0.5, 7], 0, [0.9 - 0.1, 0, -0.9 + 0.1]),
        ([0.5, 0.55, 0.6], 0, [1, 0, -1]),
        ([-3, 0.5, 7], 1, [1, 0, -1]),
    ],
    ids=["clipped and blended", "too alike", "too early"],
)
def test_the_blend_by_hand(models, self_rewards, blend_after, expected):
    laser = checking.algorithm_of(LASER.Laser, models.get(), **TOKEN, blend_after=blend_after)
    laser.offset = -20
    laser.token_logprobs = lambda responses: [2 * reward - 20 for reward in self_rewards]
    [advantages] = laser.advantages([checking.scored([1, 0.5, 0])])
    assert [float(tokens[0]) for tokens in advantages] == pytest.approx(expected, abs=1e-4)


def test_a_run_that_ends_before_the_blend_is_refused(models, tmp_path):
    with pytest.raises(rk.InputError, match="Lower `blend_after`"):
        rk.align(LASER.Laser, model=models.get(), output=tmp_path, **checking.BRIEF, **TOKEN)


def test_a_token_whose_self_reward_cannot_reach_1_is_refused(models):
    laser = checking.algorithm_of(LASER.Laser, models.get(), reward_token="<pad>")
    with pytest.raises(rk.InputError, match="cannot reach 1"):
        laser.training_samples([checking.scored([1, 0])])


@pytest.mark.parametrize("token", ["<end>", "Ġcat", "<none>"])
def test_the_token_must_be_special_and_not_a_stop(models, token):
    with pytest.raises(rk.InputError, match="special tokens"):
        checking.algorithm_of(LASER.Laser, models.get(), reward_token=token)


@pytest.mark.slow
def test_the_saved_policy_gives_the_self_rewards_that_it_trained_with(models, tmp_path, monkeypatch):
    seen = []
    advantages = LASER.LaserAlgorithm.advantages

    def spy(self, groups):
        logprobs = self.token_logprobs([response for group in groups for response in group.trajectories])
        rewards = [0.5 * (logprob - self.offset) for logprob in logprobs]
        seen[:] = checking.readable_back(self.sampler.renderer, groups, rewards)
        return advantages(self, groups)

    monkeypatch.setattr(LASER.LaserAlgorithm, "advantages", spy)
    settings = {**checking.BRIEF, **UNBLENDED, "model": checking.terse_model(models), "temperature": 0.8}
    short = rk.align(LASER.Laser, output=tmp_path / "short", max_steps=2, **settings)
    rk.align(LASER.Laser, output=tmp_path / "long", max_steps=3, **settings)
    samples, rewards = zip(*seen, strict=True)
    assert [score.value for score in rk.load(short.output).score(samples)] == pytest.approx(rewards, abs=1e-4)
    checking.assert_opens_in_eval_and_audit(short.output)


@pytest.mark.slow
def test_it_learns_to_answer(models, tmp_path):
    settings = {**checking.LEARNING, **UNBLENDED, "max_steps": 12}
    checking.assert_learnt(rk.align(LASER.Laser, model=checking.terse_model(models), output=tmp_path, **settings))


@pytest.mark.slow
def test_it_learns_to_score_itself(models, tmp_path):
    """With no advantages, it goes on making mistakes to learn from."""
    settings = {
        **checking.LEARNING,
        **UNBLENDED,
        "positive_weight": 0,
        "negative_weight": 0,
        "minibatches": 4,
        "beta": 0.1,
    }
    run = rk.align(LASER.Laser, model=checking.terse_model(models), output=tmp_path, error_weight=1, **settings)
    right, wrong = rk.load(run.output).score([rk.Sample("red", " cat"), rk.Sample("red", " dog")])
    assert right.value > 0.5 > wrong.value


@pytest.mark.slow
def test_the_best_policy_is_a_self_reward_too(models, tmp_path):
    settings = {**checking.LEARNING, **UNBLENDED, "max_steps": 6, "eval_data": tiny.pairs(8, seed=1)}
    run = rk.align(LASER.Laser, model=checking.terse_model(models), output=tmp_path, **settings)
    assert rk.load(run.output / "best").describe()["offset"] == rk.load(run.output).describe()["offset"]
