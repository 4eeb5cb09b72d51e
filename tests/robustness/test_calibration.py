"""`calibrate`: a temperature, a trend in length, and an ensemble's scales."""

import json
import math
import random
from statistics import fmean

import pytest
import tiny
import yaml

import rewardkit as rk
from rewardkit.cli.main import main


def rated_pairs(count, seed=0):
    """Labels follow Bradley-Terry on the number that opens each response."""
    rng = random.Random(seed)
    rows = []
    for n in range(count):
        merits = [rng.gauss(0, 1.5) for _ in range(2)]
        texts = [f"{it}" + " x" * rng.randint(5, 30) for it in merits]
        first = rng.random() < 1 / (1 + math.exp(merits[1] - merits[0]))
        rows.append({"prompt": f"{n}", "chosen": texts[not first], "rejected": texts[first]})
    return rows


def merit(sample):
    return float(sample.response.split()[0])


@pytest.mark.parametrize(("shape", "length"), [("words", float), ("log", lambda words: 20 * math.log1p(words))])
def test_calibration_finds_a_planted_temperature_and_length_trend(shape, length):
    result = rk.calibrate(
        lambda sample: 4 * merit(sample) + 0.5 * length(len(sample.response.split())), rated_pairs(1500)
    )
    assert (result.length_shape, result.length_slope) == (
        shape,
        pytest.approx(0.5 if shape == "words" else 10, rel=0.1),
    )
    assert result.temperature == pytest.approx(4, rel=0.12)
    assert result.after["error"] < 0.04 < result.before["error"]
    assert result.after["accuracy"] > result.before["accuracy"] + 0.03
    short, long = result.calibrated(["Q"] * 2, ["1" + " x" * 8, "1" + " x" * 28])
    assert abs(long - short) < 0.3


def test_the_trends_interval_holds_the_truth():
    results = [
        rk.calibrate(lambda sample: merit(sample) + len(sample.response.split()) / 8, rated_pairs(99, n))
        for n in range(20)
    ]
    in_words = [it.length_slope_interval for it in results if it.length_shape == "words"]
    assert len(in_words) > 10 and fmean(low < 1 / 8 < high for low, high in in_words) >= 0.85


def test_a_reward_keeps_a_deserved_link_with_length():
    def is_right(sample):
        return sample.response.startswith("right")

    rng = random.Random(0)
    texts = [("right" + " x" * rng.randint(10, 20), "wrong" + " x" * rng.randint(0, 12)) for _ in range(30)]
    result = rk.calibrate(is_right, [{"prompt": f"{n}", "chosen": a, "rejected": b} for n, (a, b) in enumerate(texts)])
    assert result.length_slope == pytest.approx(0, abs=1e-9)
    assert 1 / result.temperature == pytest.approx(math.log(31), rel=1e-3)


def test_the_saved_calibration_holds_an_ensembles_scales_and_is_read_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("def merit(sample):\n    return 9 * float(sample.response.split()[0])\n")
    tiny.write_jsonl(tmp_path / "pairs.jsonl", rated_pairs(60))
    spec = json.dumps({"type": "ensemble", "members": ["own.py:merit", "length"], "combine": "uwo", "penalty": 0.1})
    with pytest.raises(SystemExit, match="0"):
        main(["calibrate", "--reward", spec, "--data", "pairs.jsonl", "--output", "deep/calibrated.yaml"])
    as_given = (loaded := rk.load(spec))(["Q"], ["2 x x"])
    expected = rk.calibrate(loaded, "pairs.jsonl").calibrated(["Q"], ["2 x x"])
    assert loaded(["Q"], ["2 x x"]) == as_given
    monkeypatch.chdir("/")
    saved = tmp_path / "deep/calibrated.yaml"
    assert rk.load(saved)(["Q"], ["2 x x"]) == pytest.approx(expected)
    assert yaml.safe_load(saved.read_text())["scales"][0][1] == pytest.approx(13.5, rel=0.15)
    with pytest.raises(rk.InputError, match="Upgrade"):
        rk.load(saved, format_version=2)


def test_calibration_refuses_what_has_no_temperature(tmp_path, serve):
    for reward, message in (
        (lambda sample: -merit(sample), "does not prefer"),
        (serve("").judge(mode="pairwise"), "compares"),
    ):
        with pytest.raises(rk.InputError, match=message):
            rk.calibrate(reward, rated_pairs(40))
    with pytest.raises(rk.InputError, match="made in Python"):
        rk.calibrate(merit, rated_pairs(40), tmp_path / "a.yaml")
