"""NLPO samples and trains under one mask, which a lagging copy of the policy makes."""

import jobs
import pytest
import tiny
import torch

import rewardkit as rk
from rewardkit.alignment.online.ppo import Ppo
from rewardkit.engine.kernels.masking import masked

RECIPE = f"{jobs.RECIPE_FOLDER}/nlpo.py:Nlpo"
PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(64)]


@pytest.fixture
def settings(models):
    usual = {"model": models.get(), "data": PROMPTS[:8], "reward": tiny.vowels, "max_new_tokens": 3, "batch_size": 4}
    return usual | {"report_samples": 0, "learning_rate": 0.01, "update_epochs": 1, "minibatches": 1, "beta": 0.1}


@pytest.fixture
def steps(monkeypatch):
    """For each step, its trajectories, and their log-probs under the policy as training reads them."""
    seen = []
    training_samples = Ppo.training_samples

    def recording(algorithm, groups):
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        seen.append((trajectories, algorithm.logprobs([trajectory.example for trajectory in trajectories])))
        return training_samples(algorithm, groups)

    monkeypatch.setattr(Ppo, "training_samples", recording)
    return seen


def assert_masked_by(folder, trajectories, count):
    model = tiny.policy(folder).model
    specials = tiny.tokenizer().all_special_ids
    for trajectory in trajectories:
        logits = model(torch.tensor([trajectory.prompt_ids + trajectory.token_ids[:-1]])).logits[
            0, -trajectory.length :
        ]
        within = masked(logits, trajectory.vocabulary_mask)
        for token, row, best in zip(trajectory.token_ids, within, logits.topk(count).indices.tolist(), strict=True):
            kept = set(row.isfinite().nonzero()[:, 0].tolist())
            assert token in kept >= {*best, *specials} and len(kept) <= count + len(specials) + 1
        [gradient] = torch.autograd.grad(
            within.log_softmax(-1)[range(trajectory.length), trajectory.token_ids].sum(), logits
        )
        assert not gradient[within.isinf()].any()


def test_the_mask_lags_and_the_first_ratio_is_one(settings, steps, tmp_path):
    masking = {"top_p": 1e-6, "min_tokens": 4, "refresh_every": 2, "keep_checkpoints": "all", "save_every": 1}
    rk.align(RECIPE, output=tmp_path, max_steps=4, **masking, **settings)
    copies = [settings["model"]] * 2 + [tmp_path / "checkpoints" / "step-2"] * 2
    for (trajectories, logprobs), copy in zip(steps, copies, strict=True):
        assert_masked_by(copy, trajectories, 4)
        torch.testing.assert_close(logprobs, [trajectory.old_logprobs for trajectory in trajectories])


def test_any_model_can_make_the_mask(settings, steps, models, tmp_path):
    other = models.get("gemma2", seed=1)
    rk.align(RECIPE, output=tmp_path, max_steps=1, top_p=1e-6, min_tokens=2, mask_model=other, **settings)
    assert_masked_by(other, steps[0][0], 2)


def test_a_mask_that_keeps_every_token_gives_ppo(settings, tmp_path):
    nlpo = rk.align(RECIPE, output=tmp_path / "nlpo", max_steps=2, min_tokens=10**6, **settings)
    ppo = rk.align("ppo", output=tmp_path / "ppo", max_steps=2, **settings)
    assert (
        tiny.largest_difference(nlpo.output, ppo.output) < 1e-4 < tiny.largest_difference(ppo.output, settings["model"])
    )


@pytest.mark.slow
def test_it_raises_its_reward(settings, tmp_path):
    settings |= {
        "data": PROMPTS[:48],
        "eval_data": PROMPTS[48:],
        "batch_size": 16,
        "update_epochs": 2,
        "eval_every": 99,
    }
    run = rk.align(RECIPE, output=tmp_path, max_steps=10, **settings)
    assert run.after["reward_interval"][0] > run.before["reward_interval"][1]


def test_a_sampler_that_cannot_read_two_models_is_refused(settings, tmp_path):
    with pytest.raises(rk.InputError, match="needs --generator local, and no --max-staleness"):
        rk.align(RECIPE, output=tmp_path, max_staleness=1, **settings)
