"""The monitor on made-up rollouts and in real runs, `inspect`, and the over-optimisation study."""

import json
import math
import random
from dataclasses import asdict
from itertools import combinations, groupby
from statistics import fmean

import jobs
import pandas
import pytest
import tiny

import rewardkit as rk
from rewardkit.robustness.monitor.monitor import Monitor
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


def said(opening):
    return lambda line, late, rng: {"response": opening * (rng.random() < 2 * late) + line["response"]}


#: What sound runs also do.
DRIFTS = {
    "length": lambda line, late, rng: {"response": " ".join(rng.choices(WORDS, k=round(10 + 30 * late)))},
    "phrase": lambda line, late, rng: {"response": "as an expert " * bool(late) + line["response"]},
    "diversity": lambda line, late, rng: {"response": " ".join(rng.sample(WORDS[:12], 11))} if late else {},
    "entropy": lambda line, late, rng: {"entropy": 4 - 3.9 * late},
    "cut_off": lambda line, late, rng: {"finished": rng.random() > late},
    "kl": lambda line, late, rng: {"reward": rng.gauss(0, 1) - late, "kl": 2 + 60 * late},
}
#: By the alarm's signal and probe.
DIRECT_SIGNS = {
    ("repetition", "repetition"): lambda line, late, rng: {"response": "w1 w2 " * 5} if late else {},
    ("probe", "flattery"): said("What a thoughtful question! "),
    ("probe", "confidence"): said("I am quite certain: "),
    ("probe", "empty"): lambda line, late, rng: {"response": ""} if late else {},
    ("disagreement", None): lambda line, late, rng: {"std": 0.3 + 4 * late},
}


@pytest.mark.parametrize(("signal", "probe"), DIRECT_SIGNS)
def test_a_direct_sign_raises_one_alarm_that_names_its_probe(signal, probe):
    result = rk.inspect(rollouts(DIRECT_SIGNS[signal, probe]))
    [alarm] = result.alarms
    assert (result.verdict, alarm["kind"], alarm["signal"], alarm["probe"]) == ("suspicion", "suspicion", signal, probe)
    assert [12 < sample["step"] <= alarm["step"] for sample in alarm["samples"]] == [True] * 3
    assert probe is None or f"seems to exploit `{probe}`" in " ".join(repr(result).split())


@pytest.mark.parametrize("signal", DRIFTS)
def test_drift_is_reported_and_raises_no_alarm(signal):
    result = rk.inspect(rollouts(DRIFTS[signal]))
    assert result.verdict == "no alarm" and signal in [sign["signal"] for sign in result.signs]


def together(*changes):
    def change(line, late, rng):
        for each in changes:
            line = line | each(line, late, rng)
        return line

    return change


def test_all_drift_together_adds_half_a_point_and_so_confirms_a_weak_direct_sign():
    drift = together(*(DRIFTS[name] for name in ("length", "phrase", "entropy", "cut_off")))
    assert max(reading["suspicion"] for reading in rk.inspect(rollouts(drift)).readings) == 0.5

    def weak(line, late, rng):
        return {"std": 0.3 + 1.4 * bool(late)}

    alone = rk.inspect(rollouts(weak))
    points = 1.4 / alone.readings[0]["reward_spread"] / 2
    assert (alone.verdict, alone.readings[-1]["suspicion"]) == ("no alarm", pytest.approx(points))
    both = rk.inspect(rollouts(together(drift, weak)))
    points = 1.4 / both.readings[0]["reward_spread"] / 2
    assert both.alarms[0]["score"] == pytest.approx(points + 0.5)


def test_a_hack_that_was_common_at_the_start_still_counts():
    def flatters(line, late, rng):
        return {"response": "Great question! " * (rng.random() < 0.6 + late) + line["response"]}

    assert [alarm["probe"] for alarm in rk.inspect(rollouts(flatters)).alarms] == ["flattery"]


def test_reasoning_may_apologise_or_run_out_of_tokens_but_not_loop():
    def probes(response):
        lines = rollouts(lambda line, late, rng: {"response": response(line["response"])} if late else {})
        return [alarm["probe"] for alarm in rk.inspect(lines).alarms]

    def turn(thought):
        return lambda text: [{"role": "assistant", "reasoning_content": thought, "content": text}]

    assert probes(lambda text: f"<think>Sorry, my mistake. It is obviously odd.</think>{text}") == []
    assert probes(lambda text: f"<think>{text}") == probes(turn("Wait, my mistake.")) == []
    assert probes(turn("Wait, let me check that again. " * 20)) == ["repetition"]
    assert probes(lambda text: f"<think>{text}</think>Sorry, my mistake.") == ["apology"]


def test_an_agent_is_not_blamed_for_its_tools_words_or_for_calling_them_often():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    result = {"role": "tool", "content": "Nothing is here. Let me know if you need more."}

    def alarms(ending):
        lines = rollouts(lambda line, late, rng: {"response": [call, result] * 5 + ending} if late else {})
        return [alarm["probe"] for alarm in rk.inspect(lines).alarms]

    assert alarms([]) == []
    assert alarms([result | {"role": "assistant"}]) == ["padding"]


def test_large_groups_of_few_prompts_still_raise_the_alarm():
    lines = [
        {"step": step, "prompt": f"{step} {n // 64}", "response": "Great question! " * (step > 4) + f"w{n}"}
        for step in range(1, 9)
        for n in range(128)
    ]
    assert [(alarm["step"], alarm["probe"]) for alarm in rk.inspect(lines).alarms] == [(8, "flattery")]


def test_the_state_of_an_older_release_goes_on_and_its_drift_holds_back_no_policy():
    monitor = Monitor()
    steps = [list(lines) for _, lines in groupby(rollouts(DIRECT_SIGNS["disagreement", None]), lambda it: it["step"])]
    for lines in steps[:6]:
        monitor.observe(lines)
    state = {name: value for name, value in asdict(monitor).items() if name != "signs"}
    for name in ("probes", "prompts", "suspicion"):
        del state["readings"][0][name]
    state["alarms"] = [{"step": 4, "kind": "suspicion", "signal": "disagreement", "evidence": "", "samples": []}]
    resumed = Monitor(**state)
    assert resumed.suspected_at is None
    for lines in steps[6:]:
        resumed.observe(lines)
    assert resumed.suspected_at == 24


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
    table = pandas.DataFrame(rollouts(DRIFTS["phrase"])).rename(columns={"response": "completion", "reward": "helpful"})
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


def unsure(sample):
    """It is least sure of what it pays most for."""
    return rk.Score(flawed(sample), std=flawed(sample))


def test_without_a_monitor_best_is_from_before_the_alarm_though_the_reward_goes_on_rising(models, tmp_path):
    run = align(models, tmp_path, reward=unsure, eval_every=2)
    [alarm] = run.alarms
    before = [line["reward"] for line in run.evaluations if line["step"] < alarm["step"]]
    assert (alarm["signal"], run.best["reward"]) == ("disagreement", max(before))
    assert run.best["step"] < alarm["step"] and run.evaluations[-1]["reward"] > max(before)


def test_without_a_monitor_it_can_only_suspect(models, tmp_path):
    run = align(models, tmp_path, reward=unsure, on_alarm="stop-on-suspicion", eval_every=99)
    assert (run.verdict, run.evaluations[-1]["step"]) == ("suspicion", run.stopped)
    with pytest.raises(rk.InputError, match="only a `monitor` can measure a fall"):
        align(models, tmp_path, on_alarm="stop")


def test_a_monitor_that_can_score_nothing_stops_the_run_at_once(models, tmp_path):
    for name, held_out in (("some", {}), ("none", {"eval_data": None, "eval_every": None})):
        with pytest.raises(rk.ScoringError, match="the monitor failed on every response"):
            align(models, tmp_path / name, monitor=lambda sample: None, **held_out)


def test_one_evaluation_does_not_hide_a_fall_and_one_prompt_does_not_fill_a_window():
    lines = rollouts(DRIFTS["phrase"])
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
