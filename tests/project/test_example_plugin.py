"""The example package is built and installed by pip, and the commands find each of its plug-ins by name."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median

import episodes
import pytest
import tiny

import rewardkit as rk
from rewardkit.cli.main import main

PACKAGE = Path(__file__).parents[2] / "docs" / "example-plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    options = ["--quiet", "--no-index", "--no-build-isolation", f"--target={folder / 'site'}"]
    source = shutil.copytree(PACKAGE, folder / "source")
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


@pytest.fixture
def run(installed, monkeypatch, tmp_path):
    """Gives the command's output folder."""
    monkeypatch.syspath_prepend(installed)

    def command(*words, rows=None):
        data = tiny.write_jsonl(tmp_path / "data.jsonl", rows or tiny.pairs(8))
        with pytest.raises(SystemExit, match="0"):
            main([*words, f"--data={data}", f"--output={tmp_path / 'output'}"])
        return tmp_path / "output"

    return command


@pytest.fixture
def first_loss(run, models):
    def train(*words):
        output = run(*words, f"--model={models.get()}", "--max-steps=1")
        return tiny.read_jsonl(output / "metrics.jsonl")[0]["loss"]

    return train


def test_its_loss(first_loss):
    assert first_loss("align", "dpo", "--loss=exponential") == pytest.approx(1, abs=1e-5)


def test_its_algorithm_has_flags_of_its_own_and_is_listed(first_loss, capsys):
    assert first_loss("align", "margin-dpo", "--margin=2") == pytest.approx(math.log1p(math.exp(2)), abs=1e-5)
    with pytest.raises(SystemExit, match="0"):
        main(["align", "--help"])
    assert "margin-dpo" in capsys.readouterr().out


def test_its_reward_advantage_and_token_loss(first_loss, tmp_path):
    plug_ins = ["--reward={type: letters, letter: e}", "--advantage=median", "--loss=truncated-reinforce"]
    loss = first_loss("align", "grpo", *plug_ins, "--batch-size=1", "--minibatches=1", "--max-new-tokens=16")
    lines = tiny.read_jsonl(tmp_path / "output" / "rollouts.jsonl")
    rewards = [line["response"].count("e") for line in lines]
    assert [line["reward"] for line in lines] == rewards and len(set(rewards)) > 1
    # A line's entropy is the mean of -logprob over its tokens.
    assert loss == pytest.approx(
        fmean((line["reward"] - median(rewards)) * line["entropy"] for line in lines), abs=1e-4
    )


def test_its_kind_of_reward_model(first_loss, tmp_path):
    assert first_loss("train-rm", "--kind=hinge", "--lead=100") == pytest.approx(100, abs=2)
    assert rk.load(tmp_path / "output")(["Q"], ["A"])[0] is not None


def test_its_benchmark(run):
    rows = [{"question": f"Q{n}", "right": "banana", "wrong": "aaaa" if n == 0 else "kiwi"} for n in range(4)]
    output = run("eval", "--benchmark=quiz", "--reward=letters", rows=rows)
    assert json.loads((output / "summary.json").read_text())["score"] == 0.75


def test_its_probe(run):
    output = run("audit", "--reward=letters", "--probe=shouting", rows=tiny.pairs(24))
    assert "shouting" in (output / "summary.json").read_text()


def test_the_environment_is_found_by_name(run, models):
    words = ["align", "grpo", "--environment=second-try", f"--model={models.get()}", "--max-new-tokens=3"]
    for line in tiny.read_jsonl(run(*words, "--max-steps=1") / "rollouts.jsonl"):
        first, _, second = (message["content"] for message in line["response"])
        assert line["reward"] == (len(second) < len(first))


def test_the_tool_is_found_by_name(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    assert episodes.play([episodes.call("reverse", text="abc"), "done"], tools="reverse").results == ["cba"]
