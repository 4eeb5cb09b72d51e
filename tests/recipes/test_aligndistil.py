"""AlignDistil's loss by hand, and a student of two DPO models."""

import math

import jobs
import pytest
import tiny
import torch
from trajectories import recipe_algorithm

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

RECIPE = jobs.RECIPE_FOLDER / "aligndistil.py"


def kl(first, second):
    return sum(p * math.log(p / q) for p, q in zip(first, second, strict=True))


@pytest.fixture
def loss(models):
    def of(*probabilities, shift=0.0, **settings):
        recipe = import_source(str(RECIPE)).AlignDistil
        algorithm = recipe_algorithm(recipe, tiny.policy(models.get()), teacher="", reverse_teacher="", **settings)
        tables = (
            (torch.tensor([row]).double().log() + shift * n).log_softmax(-1) for n, row in enumerate(probabilities)
        )
        return algorithm.token_losses(*tables).item()

    return of


def test_equal_teachers_give_distillation_at_weight_100(loss):
    assert loss([0.5, 0.5], [0.8, 0.2], [0.8, 0.2]) == pytest.approx(100 * kl([0.5, 0.5], [0.8, 0.2]))


@pytest.mark.parametrize("shift", [0, 7])
def test_the_target_goes_beyond_the_teacher_whatever_is_added_to_the_logits(loss, shift):
    """a = 0.999 / 0.6 * 0.6 + 0.001 = 1, so the target is proportional to D * D / R = (1.28, 0.08)."""
    found = loss([0.5, 0.5], [0.8, 0.2], [0.5, 0.5], shift=shift, extrapolation=0.999 / 0.6)
    assert found == pytest.approx(0.1 * kl([0.5, 0.5], [16 / 17, 1 / 17]))


@pytest.mark.slow
def test_it_learns_the_preference_from_prompts_alone(models, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": " good", "rejected": " bad"} for row in tiny.pairs(40)]
    common = {"model": models.get(), "data": pairs[:32], "learning_rate": 5e-3, "report_samples": 0}
    teacher = rk.align("dpo", output=tmp_path / "dpo", max_steps=8, **common)
    reverse = rk.align(
        "dpo", output=tmp_path / "reverse", max_steps=8, columns="chosen=rejected,rejected=chosen", **common
    )
    teachers = {"teacher": teacher.output, "reverse_teacher": reverse.output}
    run = rk.align(
        f"{RECIPE}:AlignDistil", output=tmp_path / "run", max_steps=12, max_new_tokens=1, **teachers, **common
    )
    for model, accuracy in ((reverse, 0), (run, 1)):
        assert rk.evaluate({"type": "implicit", "path": model.output}, pairs[32:]).score == accuracy
