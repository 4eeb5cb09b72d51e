"""Callbacks, and early stopping."""

import os
import shutil

import jobs
import launchers
import pytest
import tiny
import torch
import transformers
from extended_runs import CONTRARY
from interruptions import after, die

import rewardkit as rk
from rewardkit.engine.training.early_stopping import EarlyStopping

CONSTANT = {"schedule": "constant", "warmup_steps": 0}


class Recorder(rk.Callback):
    def __init__(self, stops_at=None):
        self.stops_at = stops_at
        self.steps = []
        self.evaluations = []

    def on_step(self, metrics, state):
        self.steps.append(metrics)
        if state.step == self.stops_at:
            self.logits = state.model(**state.tokenizer("a cat", return_tensors="pt")).logits
            state.model.generate(torch.tensor([[5, 6]]), max_new_tokens=2)
            state.stop()
        state.model.train()  # as code that is written for transformers' Trainer does

    def on_evaluation(self, metrics, state):
        self.evaluations.append(metrics)


@pytest.mark.parametrize("job", ["sft", pytest.param("ppo-lora", marks=pytest.mark.slow)])
def test_a_callback_sees_the_logs_and_the_model_and_ends_the_run_as_a_shorter_one(models, tmp_path, job):
    model = models.get(attention_dropout=0.5)
    recorder = Recorder(stops_at=2)
    plain = []
    stopped = jobs.run(job, model, tmp_path / "stopped", **CONSTANT, callbacks=[recorder, plain.append])
    short = jobs.run(job, model, tmp_path / "short", **CONSTANT, max_steps=2)
    assert recorder.steps == plain == stopped.metrics
    assert [line["step"] for line in recorder.evaluations] == [0, 2]
    assert tiny.largest_difference(stopped.output, short.output) == 0
    launchers.assert_same_logs(stopped.output, short.output, 0)
    assert (stopped.steps, stopped.stopped, stopped.after) == (2, 2, short.after)
    assert "after step 2 of 6, by a callback" in repr(stopped)
    inputs = transformers.AutoTokenizer.from_pretrained(model)("a cat", return_tensors="pt")
    expected = transformers.AutoModelForCausalLM.from_pretrained(short.output)(**inputs).logits
    torch.testing.assert_close(recorder.logits, expected)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (transformers.EarlyStoppingCallback(), "TrainerCallback is written for transformers.*`early_stopping`"),
        (transformers.PrinterCallback, "Subclass rewardkit.Callback"),
        (Recorder, r"an instance, as in Recorder\(\)"),
        ("print", "or a function"),
    ],
)
def test_what_is_no_callback_is_refused(tmp_path, callback, message):
    with pytest.raises(rk.InputError, match=message):
        rk.train_rm(model="m", data="d", output=tmp_path, callbacks=[callback])


@pytest.mark.parametrize(
    ("metric", "key", "values", "best_step", "waited"),
    [
        (None, "loss", [3, 2, 2, 4], 2, 2),
        (None, "reward", [None, 1, 0, 2, None], 4, 1),
        ("sets/a/accuracy", "sets/a/accuracy", [0.5, 0.7, 0.6], 2, 1),
        ("min:kl", "kl", [2, 1, 3], 2, 1),
        ("max:loss", "loss", [1, 2], 2, 0),
    ],
)
def test_the_best_evaluation_by_hand(metric, key, values, best_step, waited):
    stopping = EarlyStopping(2, metric)
    for step, value in enumerate(values, 1):
        stopping.choose_metric({key: value})
        stopping.observe({key: value}, step)
    assert (stopping.best_step, stopping.waited, stopping.has_stopped) == (best_step, waited, waited == 2)


@pytest.mark.parametrize(
    ("metric", "message"),
    [("acuracy", "have only: loss, accuracy, "), ("accuracy_rows", "max:accuracy_rows or min:accuracy_rows")],
)
def test_a_metric_that_cannot_be_followed_is_refused_before_the_first_step(models, tmp_path, metric, message):
    with pytest.raises(rk.InputError, match=message):
        jobs.run("reward", models.get(), tmp_path, early_stopping=1, early_stopping_metric=metric)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_early_stopping_needs_held_out_data(models, tmp_path):
    with pytest.raises(rk.InputError, match="`early_stopping` has no effect, as no rows are held out"):
        jobs.run("reward", models.get(), tmp_path, early_stopping=1, eval_data=None, eval_every=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "changes"),
    [
        ("reward", {"eval_data": CONTRARY}),
        ("mixture", {"eval_data": CONTRARY}),
        ("grpo", {"early_stopping_metric": "min:kl_k3"}),
    ],
)
def test_early_stopping_survives_a_kill_and_ends_with_the_best_model(models, tmp_path, job, changes):
    settings = CONSTANT | changes | {"eval_every": 1, "max_steps": 9, "early_stopping": 2, "save_every": 1}
    with pytest.raises(SystemExit):
        jobs.run(job, models.get(), tmp_path / "run", **settings, callbacks=after(2, die))
    run = jobs.run(job, models.get(), tmp_path / "run", **settings)
    key = "kl_k3" if job == "grpo" else "loss"
    best = min((line for line in run.evaluations if line["step"]), key=lambda line: line[key])
    assert (run.best_step, run.after) == (best["step"], best)
    assert run.steps == run.stopped == run.evaluations[-1]["step"] == best["step"] + 2
    plain = CONSTANT | {"eval_data": settings.get("eval_data", tiny.pairs(5, seed=1)), "max_steps": best["step"]}
    short = jobs.run(job, models.get(), tmp_path / "short", **plain)
    assert tiny.largest_difference(run.output, short.output) == 0
    for name in ("rewardkit.json", *["heads.safetensors"] * (job == "mixture")):
        assert (run.output / name).read_bytes() == (short.output / name).read_bytes()
    assert not (run.output / "checkpoints").exists()


def test_the_best_checkpoint_stays_beside_the_newest_and_an_extension_can_return_to_it(models, tmp_path):
    settings = CONSTANT | {"eval_data": CONTRARY, "eval_every": 1, "early_stopping": 3, "keep_checkpoints": 1}
    first = jobs.run("dpo", models.get(), tmp_path / "run", **settings, max_steps=2)
    best = shutil.copytree(first.output, tmp_path / "best")
    run = jobs.run("dpo", models.get(), tmp_path / "run", **settings, max_steps=9)
    assert (run.best_step, run.steps) == (1, 4)
    assert sorted(os.listdir(run.output / "checkpoints")) == ["step-1", "step-4"]
    assert tiny.largest_difference(run.output, best) == tiny.largest_difference(run.checkpoints[0], best) == 0
    with pytest.raises(rk.InputError, match="ended early, so it cannot be extended"):
        jobs.run("dpo", models.get(), tmp_path / "run", **settings, max_steps=10)
