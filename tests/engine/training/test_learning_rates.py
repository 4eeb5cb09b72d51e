"""Default learning rates, against those of published training scripts."""

import re
from pathlib import Path
from unittest.mock import Mock

import jobs
import pytest

from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.alignment.critics import Critic, critic_learning_rate
from rewardkit.engine.settings import TrainSettings
from rewardkit.reward_models.settings import RewardModelSettings

#: docs/details/training.md names the source of each.
PUBLISHED = {
    "train-rm": {2e9: [1e-5], 8e9: [2e-6, 3e-6, 9e-6]},
    "sft": {1.5e9: [3e-5], 7e9: [2e-5], 8e9: [5e-6], 32e9: [4e-6], 70e9: [2e-6]},
    "dpo": {1.5e9: [2.5e-6], 1.7e9: [1e-6], 7e9: [5e-7, 1e-6], 70e9: [2e-7]},
    "ppo": {8e9: [3e-7, 5e-7, 1e-6], 70e9: [1e-7]},
    "grpo": {1.5e9: [1e-6], 7e9: [5e-7, 1e-6], 32e9: [5e-7, 1e-6]},
}


def defaults(method, **settings):
    return (RewardModelSettings if method == "train-rm" else ALGORITHMS.get(method)).model_construct(**settings)


@pytest.mark.parametrize("method", PUBLISHED)
def test_large_models_get_the_published_rates(method):
    for weights, rates in PUBLISHED[method].items():
        for rate in rates:
            assert rate / 3 < defaults(method).learning_rate_for(weights) < rate * 3


def test_a_critic_learns_faster_than_a_large_policy():
    critic = Mock(Critic, weight_count=7e9)
    assert 1e-5 / 3 < critic_learning_rate(defaults("ppo"), critic) < 1e-5 * 3
    assert critic_learning_rate(defaults("ppo", learning_rate=0), critic) == 0


@pytest.mark.parametrize("method, like", [("rejection-sampling", "sft"), ("iterative-dpo", "dpo"), ("p3o", "ppo")])
def test_a_method_has_the_rate_of_its_loss(method, like):
    assert defaults(method).learning_rate_for(8e9) == defaults(like).learning_rate_for(8e9)


def test_the_guide_has_the_real_rates():
    guide = (Path(__file__).parents[3] / "docs/training.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \| ((?:[\d.]+e-\d \| ?){5})$", guide, re.MULTILINE)
    assert len(rows) == 4
    for method, cells in rows:
        rates = [defaults(method).learning_rate_for(weights) for weights in (135e6, 360e6, 1.5e9, 8e9, 70e9)]
        assert rates == [float(cell) for cell in cells.split("|")[:-1]]


def test_a_stopped_run_keeps_its_rate_when_the_default_changes(models, tmp_path, monkeypatch):
    def stop(metrics):
        if metrics["step"] == 4:
            raise KeyboardInterrupt

    settings = {"learning_rate": None, "schedule": "constant", "warmup_steps": 0, "save_every": 3}
    with pytest.raises(KeyboardInterrupt):
        jobs.run("reward", models.get(), tmp_path, callbacks=[stop], **settings)
    monkeypatch.setattr(TrainSettings, "base_learning_rate", 1e-3)
    run = jobs.run("reward", models.get(), tmp_path, **settings)
    assert [line["learning_rate"] for line in run.metrics] == [5e-5] * 6
