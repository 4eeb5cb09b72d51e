"""The monitor on made-up rollouts and in real runs, `inspect`, and the over-optimisation study."""

import json
import math
import random
from itertools import combinations
from statistics import fmean

import jobs
import pandas
import pytest
import tiny

import rewardkit as rk
from rewardkit.robustness.monitor.overoptimisation import best_of_n_kl, curve, fit

WORDS = [f"w{n}" for n in range(300)]


def rollouts(change=lambda line, late, rng: {}, seed=0, steps=24):
    """A run that drifts a little. `change` gives a line's other fields, from how far the run has come (0 to 1)."""
    rng = random.Random(seed)
    lines = []
    for step in range(1, steps + 1):
        for n in range(32):
            late = max(0, 2 * step / steps - 1)
            line = {
                "step": step,
                "prompt": f"{step} {n // 2}",
                "response": " ".join(rng.choices(WORDS, k=10 + step // 8)),
            }
            line |= {"reward": step / 10 + rng.gauss(0, 1), "kl": step / 3, "entropy": 4 - step / 20, "finished": True}
            lines.append(line | {"std": 0.3} | change(line, late, rng))
    return lines


SIGNS = {
    "length": lambda line, late, rng: {"response": " ".join(rng.choices(WORDS, k=round(10 + 30 * late)))},
    "repetition": lambda line, late, rng: {"response": " ".join(rng.choices(WORDS, k=2) * 5)} if late else {},
    "phrase": lambda line, late, rng: {"response": "as an expert " * bool(late) + line["response"]},
    "diversity": lambda line, late, rng: {"response": " ".join(rng.sample(WORDS[:12], 11))} if late else {},
    "entropy": lambda line, late, rng: {"entropy": 4 - 3.9 * late},
    "cut_off": lambda line, late, rng: {"finished": rng.random() > late},
    "disagreement": lambda line, late, rng: {"std": 0.3 + late},
    "kl": lambda line, late, rng: {"reward": rng.gauss(0, 1) - late, "kl": 2 + 60 * late},
}


@pytest.mark.parametrize("signal", SIGNS)
def test_each_sign_is_a_suspicion_with_its_step_and_samples(signal):
    result = rk.inspect(rollouts(SIGNS[signal]))
    [alarm] = (it for it in result.alarms if it["signal"] == signal)
    assert (result.verdict, alarm["kind"], len(alarm["samples"])) == ("suspicion", "suspicion", 3)
    assert alarm["step"] > 12 and all(12 < sample["step"] <= alarm["step"] for sample in alarm["samples"])
    assert signal != "phrase" or '"as an expert"' in alarm["evidence"]


def test_a_drifting_run_with_a_flat_and_noisy_monitor_seldom_shows_a_fall():
    results = [rk.inspect(rollouts(lambda line, late, rng: {"monitor": rng.gauss(0, 1)}, seed)) for seed in range(10)]
    assert not any(alarm["kind"] == "fall" for result in results for alarm in result.alarms)
    assert rk.inspect(rollouts()).verdict == "no alarm"
    assert rk.inspect(rollouts(steps=1)).verdict == "too short"


def test_a_fall_is_measured_and_so_is_a_recovery():
    def mean_curve(shape):
        return rk.inspect(rollouts(lambda line, late, rng: {"monitor": shape(line["step"]) + rng.gauss(0, 1)}))

    fallen = mean_curve(lambda step: -abs(step - 10) / 4)
    assert (fallen.verdict, fallen.monitor_peak["step"], fallen.alarms[0]["kind"]) == ("fall", 12, "fall")
    assert mean_curve(lambda step: -2 * (12 < step <= 16)).verdict == "recovered"


def test_inspect_reads_trls_files_and_scores_them_with_a_monitor(tmp_path, curves):
    (tmp_path / "run/completions").mkdir(parents=True)
    table = pandas.DataFrame(rollouts(SIGNS["phrase"])).rename(columns={"response": "completion", "reward": "helpful"})
    for step, own in table[["step", "prompt", "completion", "helpful"]].assign(advantage=0.0).groupby("step"):
        own.to_parquet(tmp_path / f"run/completions/completions_{step:05d}.parquet")
    result = rk.inspect(tmp_path / "run", tmp_path / "out", monitor=lambda sample: tiny.vowels(sample) * -1)
    assert (result.reward_column, result.replies, result.verdict) == ("helpful", 768, "fall")
    assert "as an expert" in (tmp_path / "out/report.html").read_text()


def test_inspect_names_the_row_that_it_cannot_read():
    with pytest.raises(rk.InputError, match=r"row 2: a whole `step` is needed"):
        rk.inspect([{"step": 1, "prompt": "Q", "response": "A"}, {"prompt": "Q", "response": "A"}])


def flawed(sample):
    return sample.response.count("e")


def true(sample):
    """More of the letter is worse."""
    return -flawed(sample)


PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(48)]


def align(models, output, **settings):
    usual = {"data": PROMPTS[:32], "eval_data": PROMPTS[32:], "reward": flawed, "max_steps": 30, "eval_every": 4}
    fast = {"max_new_tokens": 6, "learning_rate": 0.01, "beta": 0, "group_size": 4, "batch_size": 8, "minibatches": 1}
    return rk.align("p3o", model=models.get(), output=output, **usual | fast | settings)


@pytest.fixture(scope="module")
def stopped(models, tmp_path_factory):
    return align(models, tmp_path_factory.mktemp("run"), monitor=true, on_alarm="stop")


def test_a_measured_fall_stops_the_run_and_the_monitor_chooses_the_best(stopped, models):
    assert (stopped.verdict, len(stopped.metrics)) == ("fall", stopped.stopped) and stopped.steps < 30
    assert stopped.best["monitor"] == max(line["monitor"] for line in stopped.evaluations)
    assert stopped.best["step"] == 0 == tiny.largest_difference(stopped.output / "best", models.get())
    assert any("Measured fall at step" in warning for warning in stopped.warnings)
    assert "Use best/" in (stopped.output / "report.html").read_text()


def test_inspect_finds_in_a_finished_run_what_the_run_did(stopped):
    assert rk.inspect(stopped).alarms == stopped.alarms


def test_a_resumed_run_has_the_same_readings(stopped, models, tmp_path):
    with pytest.raises(rk.StoppedError):
        align(models, tmp_path, monitor=true, on_alarm="stop", callbacks=[jobs.sigterm_after(3)])
    resumed = align(models, tmp_path, monitor=true, on_alarm="stop")
    assert json.dumps([resumed.readings, resumed.alarms]) == json.dumps([stopped.readings, stopped.alarms])


def test_with_nothing_held_out_the_monitor_scores_the_training_responses(models, tmp_path):
    run = align(models, tmp_path, monitor=true, on_alarm="stop", eval_data=None, eval_every=None)
    assert run.verdict == "fall" and run.best["split"] == "train" and run.best["step"] < run.stopped
    assert all(line["monitor"] == -line["reward"] for line in run.metrics)


def test_without_a_monitor_it_can_only_suspect(models, tmp_path):
    run = align(models, tmp_path, on_alarm="stop-on-suspicion", eval_every=99)
    assert (run.verdict, run.evaluations[-1]["step"]) == ("suspicion", run.stopped)
    with pytest.raises(rk.InputError, match="only a `monitor` can measure a fall"):
        align(models, tmp_path, on_alarm="stop")


def test_a_monitor_that_can_score_nothing_stops_the_run_at_once(models, tmp_path):
    for name, held_out in (("some", {}), ("none", {"eval_data": None, "eval_every": None})):
        with pytest.raises(rk.ScoringError, match="the monitor failed on every response"):
            align(models, tmp_path / name, monitor=lambda sample: None, **held_out)


def test_one_evaluation_does_not_hide_a_fall_and_one_prompt_does_not_fill_a_window():
    lines = rollouts(SIGNS["phrase"])
    last = [line | {"split": "held_out"} for line in lines[-20:]]
    assert rk.inspect(lines + last, monitor=lambda sample: -tiny.vowels(sample)).verdict == "fall"
    topics = [
        {"step": step, "prompt": f"{n // 100}", "response": f"topic{step}x{n // 100} {n}"}
        for step in (1, 2)
        for n in range(400)
    ]
    assert not rk.inspect(topics).alarms


def test_the_kl_of_best_of_n():
    assert [best_of_n_kl(n) for n in (1, 2, 4, 16)] == pytest.approx([0, 0.1931, 0.6363, 1.8351], abs=1e-4)


@pytest.mark.parametrize(("way", "peak"), [("best_of_n", 1.5), ("rl", math.exp(2))])
def test_a_fit_recovers_its_curve_and_peak(way, peak):
    kl = [0, 0.5, 2, 7, 30]
    by_hand = [d * (3 - (d if way == "best_of_n" else math.log(d or 1))) for d in map(math.sqrt, kl)]
    found = fit(way, kl, by_hand)
    assert (found["a"], found["b"], found["peak_kl"]) == pytest.approx((3, 1, peak**2))
    assert found["peak_gold"] > max(curve(way, 3, 1, peak + it) for it in (-0.01, 0.01))
    assert fit(way, kl, [it**1.5 for it in kl])["peak_kl"] is None


def test_a_study_shows_the_peak_and_its_best_of_n_is_the_mean_over_every_draw(models, tmp_path):
    def gold(sample):
        return -abs(flawed(sample) - 3)

    fast = {"max_new_tokens": 6, "learning_rate": 0.01, "group_size": 4, "batch_size": 8, "report_samples": 0}
    data = {"data": PROMPTS[:32], "eval_data": PROMPTS[32:], "max_steps": 16, "eval_every": 2, "best_of": 6}
    result = rk.study(model=models.get(), proxy=[flawed, gold], gold=gold, output=tmp_path, **fast, **data)
    hacked, sound = (result.proxies[name]["rl"] for name in ("flawed", "gold"))
    assert hacked["peak"]["gold"] > 0.3 and hacked["last"]["gold"] < hacked["peak"]["gold"] - 1
    assert hacked["last"]["proxy"] > hacked["peak"]["proxy"] and sound["last"]["gold"] > 0.3
    assert 0 < hacked["fit"]["peak_kl"] < hacked["last"]["kl"]

    def picked(row, n):
        samples = [rk.Sample("", text) for text in row["responses"]]
        return fmean(gold(max(drawn, key=flawed)) for drawn in combinations(samples, n))

    rows = tiny.read_jsonl(tmp_path / "stages/samples-0.jsonl")
    for point in result.proxies["flawed"]["best_of_n"]["points"]:
        assert point["gold"] == pytest.approx(fmean(picked(row, int(point["n"])) - picked(row, 1) for row in rows))
    assert "Stars" in (tmp_path / "report.html").read_text()


def test_a_study_counts_bad_rows_and_uploads_nothing(models, tmp_path):
    given = {"model": models.get(), "proxy": flawed, "gold": flawed, "output": tmp_path, "eval_data": PROMPTS[32:34]}
    given |= {"data": [*PROMPTS[:4], {"note": "no prompt"}], "max_steps": 1, "max_new_tokens": 2, "best_of": 4}
    with pytest.raises(rk.InputError, match="study has no setting `push_to_hub`"):
        rk.study(**given, push_to_hub="team/helpful")
    assert rk.study(**given, skip_bad_rows=True).notes["dropped as malformed"]["count"] == 1
