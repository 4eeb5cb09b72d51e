"""PRIME's advantages by hand, and its PRM as a reward."""

import math
import shutil
from types import SimpleNamespace

import checking
import jobs
import pytest
import tiny
import torch

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

PRIME = import_source(str(jobs.RECIPE_FOLDER / "prime.py"))


def advantages_of(models, outcomes, log_ratios):
    algorithm = checking.algorithm_of(PRIME.Prime, models.get())
    tensors = [[torch.tensor(response) for response in log_ratios]]
    algorithm.learners = {"prm": SimpleNamespace(log_ratios=lambda groups: tensors)}
    samples = algorithm.training_samples([checking.scored(rewards) for rewards in outcomes])
    return torch.stack([sample.advantages for sample in samples])


def whitened(values):
    tensor = torch.tensor(values)
    return (tensor - tensor.mean()) / tensor.std(correction=0)


def test_before_the_prm_has_learnt_it_is_whitened_rloo_on_prompts_that_are_partly_solved(models):
    advantages = advantages_of(models, [[1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]], [[0.0, 0.0]] * 4)
    torch.testing.assert_close(advantages, whitened([[1, 1]] + [[-1 / 3, -1 / 3]] * 3))


def test_the_advantages_by_hand(models):
    """The largest sum to go is 4, so q is (1/4, 3/4) and (-1/2, 0), whose means add up to 1/4."""
    advantages = advantages_of(models, [[1, 0]], [[1.0, 3.0], [-2.0, 0.0]])
    torch.testing.assert_close(advantages, whitened([[1 + 0.25 + 1.25, 1 + 1.25], [-1 - 1.25 - 0.25, -1 - 0.25]]))


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"lora_rank": 2, "temperature": 0.7, "top_k": 200}], ids=["full", "lora"])
def test_the_saved_prm_gives_the_logits_that_it_trained_with(models, tmp_path, monkeypatch, more):
    """The PRM of a run of two steps is the one that reads the third step of a longer run."""
    seen = []
    log_ratios = PRIME.ImplicitPrm.log_ratios

    def spy(self, groups):
        ratios = log_ratios(self, groups)
        seen[:] = checking.readable_back(self.renderer, groups, [0.3 * float(q.sum()) for qs in ratios for q in qs])
        return ratios

    monkeypatch.setattr(PRIME.ImplicitPrm, "log_ratios", spy)
    settings = {**checking.BRIEF, "model": checking.terse_model(models), "prm_beta": 0.3, **more}
    settings |= {"learning_rate": 0.001, "min_accuracy": 0, "max_accuracy": 1}
    short = rk.align(PRIME.Prime, output=tmp_path / "short", max_steps=2, **settings)
    rk.align(PRIME.Prime, output=tmp_path / "long", max_steps=3, **settings)

    first = tiny.read_jsonl(tmp_path / "short/metrics.jsonl")[0]
    assert first["prm/loss"] == pytest.approx(math.log(2), abs=1e-5)
    folder = shutil.move(short.output / "learners/prm", tmp_path / "moved")
    samples, logits = zip(*seen, strict=True)
    assert max(map(abs, logits)) > 0.002
    assert [score.value for score in rk.load(folder).score(samples)] == pytest.approx(logits, abs=1e-4)
    checking.assert_opens_in_eval_and_audit(folder)


@pytest.mark.slow
def test_the_prm_refuses_a_reference_that_has_changed(models, tmp_path):
    start = shutil.copytree(models.get(), tmp_path / "start")
    run = rk.align(PRIME.Prime, model=start, output=tmp_path / "run", max_steps=1, **checking.BRIEF)
    shutil.copytree(models.get(seed=1), start, dirs_exist_ok=True)
    with pytest.raises(rk.InputError, match="has changed since then"):
        rk.load(run.output / "learners/prm")


def test_a_reward_that_is_not_0_or_1_is_refused(models, tmp_path):
    with pytest.raises(rk.InputError, match="needs 0 for a wrong response and 1"):
        rk.align(PRIME.Prime, model=models.get(), output=tmp_path, **checking.BRIEF | {"reward": tiny.vowels})


@pytest.mark.slow
def test_the_policy_and_the_prm_both_learn(models, tmp_path):
    run = rk.align(PRIME.Prime, model=models.get(), output=tmp_path, **checking.LEARNING)
    checking.assert_learnt(run)
    right, wrong = rk.load(run.output / "learners/prm").score([rk.Sample("red", " a"), rk.Sample("red", " dog")])
    assert right.value > wrong.value
