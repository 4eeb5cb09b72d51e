"""`best/` never holds a policy that measured worse than the starting one."""

from itertools import count

import jobs
import pytest
import tiny

import rewardkit as rk
from rewardkit.rollouts.best_policy import mean_beside_start

PROMPTS = [{"prompt": row["prompt"], "held_out": n >= 16} for n, row in enumerate(tiny.pairs(24))]


def align(models, output, **settings):
    usual = {"data": PROMPTS[:16], "eval_data": PROMPTS[16:], "eval_every": 1, "max_steps": 3, "batch_size": 4}
    return rk.align("p3o", model=models.get(), output=output, max_new_tokens=4, learning_rate=0.01, **usual | settings)


def falling():
    calls = count()
    return lambda sample: tiny.vowels(sample) - next(calls)


def assert_keeps_the_start(run, models):
    assert run.best["step"] == 0
    assert tiny.largest_difference(run.output / "best", models.get()) == 0
    assert tiny.largest_difference(run.output, models.get()) > 0
    assert "the starting policy" in repr(run)


def test_when_the_held_out_reward_only_falls(models, tmp_path):
    assert_keeps_the_start(align(models, tmp_path, reward=falling()), models)


def test_when_the_monitor_only_falls_and_nothing_is_held_out(models, tmp_path):
    nothing_held_out = {"eval_data": None, "eval_every": None, "max_steps": 5}
    run = align(models, tmp_path, reward=tiny.vowels, monitor=falling(), **nothing_held_out)
    assert_keeps_the_start(run, models)


def test_when_the_mean_rises_only_because_bad_responses_go_unscored(models, tmp_path):
    """The start scores 0, 1, 1, 1 in turn. Later policies score 1 half the time, and nothing otherwise."""
    calls = count()

    def reward(sample):
        if not sample.meta["held_out"]:
            return tiny.vowels(sample)
        call = next(calls)
        return float(call % 4 > 0) if call < 16 else [1.0, None][call % 2]

    run = align(models, tmp_path, reward=reward)
    assert (run.before["reward"], run.after["reward"]) == (0.75, 1.0)
    assert_keeps_the_start(run, models)


@pytest.mark.parametrize("later", [-100, 100])
def test_a_resumed_run_still_knows_the_start(models, tmp_path, later):
    shift = [0]

    def reward(sample):
        return tiny.vowels(sample) + shift[0]

    with pytest.raises(rk.StoppedError):
        align(models, tmp_path, reward=reward, eval_every=3, callbacks=[jobs.sigterm_after(1)])
    shift[0] = later
    assert align(models, tmp_path, reward=reward, eval_every=3).best["step"] == (3 if later > 0 else 0)


@pytest.mark.parametrize(
    ("values", "start", "mean"),
    [
        ([1, 3], [0, 2], 2),
        ([3, None, 3, None], [1, 2, 2, 2], 2),
        ([3, None, 3, None], [1, None, 2, None], 3),
        ([3, 3, 3, 3], [1, None], 3),
        ([None], [1], None),
        ([1], [None], None),
    ],
)
def test_only_failures_beyond_the_starts_count_against_a_policy(values, start, mean):
    assert mean_beside_start(values, start) == mean
