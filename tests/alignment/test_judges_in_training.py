"""A judge or a verifier is a trainer's reward like any other."""

import launchers
import pytest
import tiny
from judge_server import by_quality

import rewardkit as rk

pytestmark = pytest.mark.slow

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(24)]
VERIFIER = {"type": "regex", "pattern": "[aeiou]"}


def vowels(text):
    return sum(map(text.count, "aeiou"))


@pytest.fixture
def settings(models):
    usual = {"model": models.get(), "data": PROMPTS[:16], "eval_data": PROMPTS[16:], "max_new_tokens": 2}
    return usual | {"batch_size": 4, "max_steps": 4, "eval_every": 2, "learning_rate": 5e-3}


@pytest.mark.parametrize("algorithm", ["p3o", "ppo"])
def test_p3o_learns_from_a_pairwise_judge_and_ppo_from_a_verifier(serve, settings, tmp_path, algorithm):
    reward = serve(by_quality(vowels)).spec(mode="pairwise") if algorithm == "p3o" else VERIFIER
    longer = {"max_steps": 24, "eval_every": 24, "batch_size": 16, "eval_samples": 4}
    run = rk.align(algorithm, reward=reward, monitor=VERIFIER, output=tmp_path, **settings | longer)
    assert run.after["monitor_interval"][0] > run.before["monitor_interval"][1]
    assert run.sampled["failed"] == 0
    assert ("Calls to judge" in repr(run)) == (algorithm == "p3o")


@pytest.mark.parametrize("budget", [28, 40])
def test_a_spent_budget_saves_the_run_which_ends_as_an_unbroken_one(serve, settings, tmp_path, budget):
    """The first runs out in a step, and the second in an evaluation."""
    spec = serve(by_quality(vowels)).spec(mode="pairwise")
    stops = []
    whole = rk.align("p3o", reward=spec, output=tmp_path / "whole", **settings)
    limited = spec | {"cache": str(tmp_path / "cache"), "budget_calls": budget}
    while not (tmp_path / "run/rewardkit.json").exists():
        try:
            rk.align("p3o", reward=limited, output=tmp_path / "run", **settings)
        except rk.BudgetError as error:
            stops.append(str(error))
    assert f"saved after step {1 + (budget == 40)}" in stops[0]
    assert tiny.largest_difference(whole.output, tmp_path / "run") == 0
    launchers.assert_same_logs(whole.output, tmp_path / "run", 0)


def test_two_processes_share_a_budget_and_stop_together(serve, settings, tmp_path):
    server = serve(by_quality(vowels))
    spec = server.spec(mode="pairwise", cache=str(tmp_path / "cache"), budget_calls=30)
    order = {"call": "align", "algorithm": "p3o", "reward": spec, "output": tmp_path / "run", **settings}
    _, said = launchers.carry_out(launchers.torchrun(), tmp_path, [order], status=1)
    assert ("saved after step 1" in said, len(server.bodies) <= 30) == (True, True)
    assert (tmp_path / "run/checkpoints/step-1/state.json").exists()


def test_a_correction_that_the_trainer_would_erase_is_refused_or_warned_of(settings, tmp_path):
    def run(algorithm, reward, **changes):
        short = settings | {"max_steps": 1, "overwrite": True} | changes
        return " ".join(rk.align(algorithm, reward=reward, output=tmp_path, **short).warnings)

    corrected = {"type": "corrected", "reward": VERIFIER, "false_negative": 0.2}
    with pytest.raises(rk.InputError, match="--no-scale-rewards"):
        run("ppo", corrected)
    with pytest.raises(rk.InputError, match="within a group"):
        run("p3o", corrected | {"method": "forward"}, scale_rewards=False)
    assert "whiten" in run("ppo", corrected, scale_rewards=False)
    assert "correction" in run("p3o", {"type": "sum", "members": [corrected, "length"]})
    assert "correction" not in run("p3o", corrected, scale_rewards=False)
