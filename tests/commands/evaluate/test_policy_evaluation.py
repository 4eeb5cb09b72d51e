"""`eval --model`: accuracy against tokens."""

import json
import random

import pytest
import tiny

import rewardkit as rk
from rewardkit.commands.evaluate import token_curves
from rewardkit.commands.evaluate.token_curves import Attempt, accuracy_among
from rewardkit.generation.generator import Completion
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.preference.rows import Row

SECRET = "zebra"
ROWS = [{"prompt": f"Q{n}", "reference": SECRET} for n in range(12)]


@pytest.fixture
def sampled(monkeypatch):
    """A model that writes three steps, each good or bad by a coin. The list has the length of all that it wrote."""
    tokenizer = tiny.tokenizer()
    lengths = []

    def complete(begun, seed, limit):
        rng = random.Random(seed)
        steps = [rng.choice(["good", "bad"]) for _ in range(3 - begun.count("."))]
        ids = tokenizer(".\n\n".join(steps) + ".<end>")["input_ids"]
        lengths.append(len(ids[:limit]))
        return Completion(ids[:limit], finished=len(ids) <= limit)

    def generate(self, requests, sampling):
        begun = [tokenizer.decode(request.prompt).rpartition("assistant\n")[2] for request in requests]
        return [
            [complete(prefix, seed, request.max_new_tokens or sampling.max_new_tokens) for seed in request.seeds()]
            for prefix, request in zip(begun, requests, strict=True)
        ]

    monkeypatch.setattr(LocalGenerator, "generate", generate)
    return lengths


def all_good(sample):
    return float("bad" not in sample.response)


@pytest.fixture
def evaluate(models, sampled):
    usual = {"model": models.get(), "data": ROWS, "reward": all_good, "verifier": all_good}
    return lambda **settings: rk.evaluate(**usual | {"budgets": "4", "max_new_tokens": 32} | settings)


def test_each_method_against_a_hand_count():
    group = [Attempt(1, "", True, 0.5, "4"), Attempt(1, "", False, 0.9, "5"), Attempt(1, "", True, 0.7, "4"), Attempt()]
    # Of the six pairs, the reward picks a right response from three, and five hold one.
    assert accuracy_among("best-of-n", group, 2) == pytest.approx(3 / 6)
    assert accuracy_among("oracle", group, 2) == pytest.approx(5 / 6)
    # Of the four pairs of neighbours, two are tied, and in two the only voter is right.
    assert accuracy_among("majority vote", group, 2) == (0.5 + 0.5 + 1 + 1) / 4
    assert accuracy_among("majority vote", group, 4) == 1


def test_search_is_compared_at_the_tokens_that_it_spent():
    rows = [Row("prompt", "prompts", prompt) for prompt in "ab"]
    pool = [[Attempt(10, "", True, 1.0, "4"), Attempt(10, "", False, 0.0, "5")]] * 2
    searches = {2: [[Attempt(10, "", True)], [Attempt(20, "", True)]]}
    figures, _ = token_curves.measure(rows, [[Attempt(10)]] * 2, pool, searches, [2])
    *_, over_vote, gain = figures["differences"]
    assert (over_vote["baseline"], over_vote["difference"]) == ("majority vote", 0.5)
    # 15 tokens buy one response or two equally often, which are right 50% and 100% of the time.
    assert (gain["method"], gain["baseline"], gain["tokens"], gain["difference"]) == ("search", "best-of-n", 15, 0.25)


@pytest.mark.parametrize("search", ["beam", "mcts"])
def test_the_guide_sees_nothing_that_gives_the_answer_away(evaluate, search):
    columns = {"answer": SECRET, "solution": SECRET, "tests": [SECRET], "note": {"deep": SECRET}, "response": SECRET}
    guided = []
    verified = []

    def guide(sample):
        guided.append(sample)
        return all_good(sample)

    def verifier(sample):
        verified.append(sample)
        return all_good(sample)

    evaluate(data=[row | columns for row in ROWS[:3]], reward=guide, verifier=verifier, search=search)
    assert {sample.finished for sample in guided} == {True, False}
    assert SECRET not in repr(guided)
    assert {sample.reference for sample in verified} == {SECRET}
    assert all(sample.meta["tests"] == [SECRET] for sample in verified)


def test_a_guide_that_needs_the_reference_fails(evaluate):
    with pytest.raises(rk.ScoringError, match="reference"):
        evaluate(reward="math")


@pytest.mark.slow
def test_every_sampled_token_is_counted_and_the_report_has_the_plot(evaluate, sampled, tmp_path):
    result = evaluate(output=tmp_path / "eval")
    curves = result.curves
    spent = sum(curves[method][-1]["tokens"] for method in ("greedy", "best-of-n", "search"))
    assert spent * len(ROWS) == pytest.approx(sum(sampled))
    # This model writes on past its step, so the search spent more than four responses, and more were sampled.
    assert curves["best-of-n"][-1]["tokens"] >= curves["search"][0]["tokens"] > curves["best-of-n"][1]["tokens"]
    assert curves["best-of-n"] == curves["oracle"]
    assert "Search less best-of-n" in str(result)
    assert "Accuracy against tokens" in (tmp_path / "eval" / "report.html").read_text()
    assert json.loads((tmp_path / "eval" / "summary.json").read_text())["rows"] == len(result.items) == len(ROWS)
    assert not list((tmp_path / "eval").glob("samples-*"))


@pytest.mark.slow
def test_a_stopped_evaluation_samples_nothing_twice(evaluate, sampled, tmp_path, monkeypatch):
    settings = {"output": tmp_path, "reward": lambda _: 0.5}
    with monkeypatch.context() as patch:
        patch.setattr(token_curves, "measure", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            evaluate(**settings)
    sampled.clear()
    resumed = evaluate(**settings)
    assert resumed.rows == len(ROWS)
    assert "search 4: steps chosen blindly, as all candidates tied" in resumed.notes
    assert not sampled


@pytest.mark.parametrize("failing", ["reward", "verifier"])
def test_the_same_command_retries_what_failed_in_an_outage(evaluate, sampled, tmp_path, failing):
    outage = tmp_path / "outage"

    def flaky(sample):
        return rk.Score(None, "timed out") if sample.prompt == "Q1" and outage.exists() else all_good(sample)

    settings = {"output": tmp_path / "eval", "data": ROWS[:3], "search": "none", failing: flaky}
    outage.touch()
    assert evaluate(**settings).notes
    outage.unlink()
    with pytest.raises(rk.InputError, match="seed"):
        evaluate(**settings, seed=1)
    sampled.clear()
    retried = evaluate(**settings, batch_size=2)
    assert not sampled and not retried.notes
    assert not [*retried.output.glob("samples-*"), *retried.output.glob("*.unfinished")]
    with pytest.raises(rk.InputError, match="holds an evaluation"):
        evaluate(**settings)


def test_a_truncated_response_is_wrong(evaluate):
    result = evaluate(verifier=lambda _: 1.0, max_new_tokens=2, search="none")
    assert {point["accuracy"] for curve in result.curves.values() for point in curve} == {0}
    assert result.notes["samples: truncated, and counted as wrong"]["count"] == 4 * len(ROWS)


def test_there_is_no_vote_without_a_reference(evaluate):
    result = evaluate(data=[{"prompt": "Q"}], search="none")
    assert list(result.curves) == ["greedy", "best-of-n", "oracle"]
    assert any("no majority vote" in warning for warning in result.warnings)


def test_a_dry_run_samples_nothing(evaluate, sampled):
    assert list(evaluate(dry_run=True).stages) == ["samples", "search 4"]
    assert not sampled


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None}, "no effect without `model`"),
        ({"verifier": None}, "a `verifier`"),
        ({"temperature": 0}, "nothing to choose from"),
        ({"search": "none", "branches": 3}, "no effect when `search` is none"),
        ({"stop": "."}, "takes no `stop`"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_sampling(evaluate, sampled, settings, message):
    with pytest.raises(rk.InputError, match=message):
        evaluate(**settings)
    assert not sampled
