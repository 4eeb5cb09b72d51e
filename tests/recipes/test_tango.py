"""Tango's advantages and class weights by hand, and its verifier as a reward."""

from types import SimpleNamespace

import checking
import jobs
import pytest
import tiny
import torch
from trajectories import trajectory_of

import rewardkit as rk
from rewardkit.alignment.learners.step_verifier import Check
from rewardkit.core.loading.imports import import_source
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.generation.local.generator import LocalGenerator

TANGO = import_source(str(jobs.RECIPE_FOLDER / "tango.py"))


@pytest.fixture
def settings(models):
    verifier = {"verifier": checking.step_checker(models.folder), "verifier_tokens": 2, "verifier_warmup": 1}
    return {"model": models.get(), **verifier}


def test_the_policys_advantages_by_hand(models, monkeypatch):
    """The marks pay 1/2 and -1/2, and then -1: their mean is -1/3, and their variance 7/12."""
    tango = checking.algorithm_of(TANGO.Tango, models.get(), verifier_warmup=0, marks_weight=0.8, marks_decay=0.0625)
    encode = tango.sampler.renderer.tokenizer.encode
    group = checking.scored([1, 0], [encode(" red\n\n cat<end>"), encode(" dog<end>")])
    spans = [(rk.Span(1, 4, 1.0), rk.Span(7, 10, 0.0)), (rk.Span(1, 4, 0.0),)]
    checks = [[Check(None, marks, True)] for marks in spans]
    tango.learners = {"verifier": SimpleNamespace(verify=lambda *_: checks)}
    monkeypatch.setattr(TANGO.TangoAlgorithm, "progress", 0.5)  # so the marks' weight is 0.8 / 4
    first, second, third = (reward / (7 / 12) ** 0.5 for reward in (5 / 6, -1 / 6, -2 / 3))
    returns = [[first + second, second, second, second, 0], [third, 0]]
    for advantages, outcome, to_go in zip(tango.advantages([group])[0], [1, -1], returns, strict=True):
        expected = [0.8 * outcome * 0.5**0.5 + 0.2 * value for value in to_go]
        assert advantages.tolist() == pytest.approx(expected, abs=1e-4)


def verifier_that_says(finals):
    verifier = object.__new__(TANGO.Verifier)
    vars(verifier).update(distributed=DistributedContext(), metrics={}, settings=SimpleNamespace(group_size=3, beta=0))
    checks = [Check(trajectory_of(None), (), final) for final in finals]
    verifier.verify = lambda groups, *_, **__: [checks for group in groups for _ in group.trajectories]
    return verifier


def test_a_rare_class_weighs_more_and_an_unreadable_check_earns_least():
    verifier = verifier_that_says([True, False, None])
    samples = verifier.training_samples([checking.scored([1] * 9 + [0])])
    advantages = torch.stack([sample.advantages for sample in samples]).view(10, 3)
    rewards = torch.tensor([1.8, 0.8, 0])
    standardised = (rewards - rewards.mean()) / rewards.std()
    # The weights are as 1/3 to 1, and their mean is 0.4.
    torch.testing.assert_close(advantages[0], standardised / 3 / 0.4)
    torch.testing.assert_close(advantages[9], standardised[[1, 0, 2]] / 0.4)
    verifier.training_samples([checking.scored([0] * 10)])
    assert verifier.class_counts == pytest.approx([0.8 * 1 + 0.2 * 10, 0.8 * 9])


def test_always_saying_right_has_a_balanced_accuracy_of_a_half():
    verifier = verifier_that_says([True] * 3)
    verifier.training_samples([checking.scored([1] * 9 + [0])])
    assert verifier.metrics["balanced_accuracy"] == 0.5


@pytest.mark.slow
def test_with_no_weight_on_marks_it_is_grpo(models, settings, tmp_path):
    shared = {**checking.BRIEF, "max_steps": 2, "group_size": 4, "beta": 0.001}
    rk.align(TANGO.Tango, output=tmp_path / "tango", **settings | {"verifier_warmup": 0}, **shared, marks_weight=0)
    rk.align("grpo", model=models.get(), output=tmp_path / "grpo", **shared)
    assert tiny.largest_difference(tmp_path / "tango", tmp_path / "grpo") == 0
    assert tiny.largest_difference(tmp_path / "tango", models.get()) > 0


@pytest.mark.slow
def test_the_saved_verifier_is_asked_as_in_training_and_sees_no_reference(models, settings, tmp_path, monkeypatch):
    prompts = []
    generate = LocalGenerator.generate
    monkeypatch.setattr(
        LocalGenerator,
        "generate",
        lambda self, asked, sampling: prompts.extend(asked) or generate(self, asked, sampling),
    )
    start = checking.terse_model(models)
    rows = [{"prompt": "red", "reference": "zebra"}]
    changes = {"model": start, "verifier": None, "data": rows, "batch_size": 1, "group_size": 2, "verifier_warmup": 0}
    run = rk.align(TANGO.Tango, output=tmp_path / "run", max_steps=1, **checking.BRIEF | settings | changes)
    assert any("could be read" in warning for warning in run.warnings)
    [message] = tiny.read_jsonl(run.output / "learners.jsonl")[0]["prompt"]
    assert "<step n=1>" in message["content"]
    trained = [request.prompt for request in prompts[1:]]
    assert trained and not any("zebra" in tiny.tokenizer().decode(prompt) for prompt in trained)
    prompts.clear()
    responses = [line["response"] for line in tiny.read_jsonl(run.output / "rollouts.jsonl")]
    rk.load(run.output / "learners/verifier").score([rk.Sample("red", response) for response in responses])
    assert all(prompt in [request.prompt for request in prompts] for prompt in trained)


@pytest.mark.slow
def test_the_verifier_learns_its_format_and_the_policy_its_task(settings, tmp_path):
    run = rk.align(TANGO.Tango, output=tmp_path, **settings, **checking.LEARNING, verifier_every=2, group_size=4)
    checking.assert_learnt(run)
    lines = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in lines[:6] if line.get("verifier/loss") is not None] == [1, 3, 5]
    assert lines[0]["verifier/readable"] < 0.5 < lines[-1]["verifier/readable"]
    folder = run.output / "learners/verifier"
    [score] = rk.load(folder).score([rk.Sample("red", " a cat")])
    assert score.value == score.parts["final"] and [(span.start, span.end) for span in score.spans] == [(1, 6)]
    checking.assert_opens_in_eval_and_audit(folder)
