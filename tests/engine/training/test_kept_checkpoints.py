"""Checkpoints that stay: they open as models, and a finished run goes on from its last one."""

import json
import os
import shutil

import jobs
import launchers
import peft
import pytest
import tiny
import torch
import transformers
from interruptions import after, copied_at_each_rename, die
from safetensors.torch import load_file
from stored_examples import STEPS, STORED

import rewardkit as rk

CONSTANT = {"schedule": "constant", "warmup_steps": 1, "eval_every": 2}
SAMPLES = [rk.Sample("a cat", response) for response in (" good\n\n dog", " bad tree")]


def steps_kept(folder):
    return [int(name.removeprefix("step-")) for name in sorted(os.listdir(folder / "checkpoints"))]


def values(model):
    return [score.value for score in rk.load(model).score(SAMPLES)]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"keep_checkpoints": 2, "save_every": 2}, [4, 5]),
        ({"keep_checkpoints": "all", "save_every": "epoch"}, [3, 5]),
        ({"keep_checkpoints": 3, "save_every": 0}, [5]),
    ],
)
def test_the_newest_checkpoints_stay_and_the_last_step_has_one(models, tmp_path, settings, steps):
    run = jobs.run("reward", models.get(), tmp_path, max_steps=5, **settings)
    assert steps_kept(tmp_path) == steps
    assert run.checkpoints == [tmp_path / "checkpoints" / f"step-{step}" for step in steps]
    jobs.run("reward", models.get(), tmp_path, max_steps=1, overwrite=True)
    assert not (tmp_path / "checkpoints").exists()
    assert not (tmp_path / ".set-aside").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "changes"),
    [
        ("reward", {}),
        ("reward-lora", {}),
        ("mixture-frozen", {}),
        ("critique", {"own_critiques": 0, "lora_rank": 2, "max_critique_tokens": 3}),
        ("process", {"lora_rank": 2}),
    ],
)
def test_a_reward_models_checkpoint_is_the_model_of_a_run_that_ended_there(models, tmp_path, job, changes):
    model = models.get(pad="<pad>")
    settings = CONSTANT | changes | {"eval_every": 1 if job == "reward-lora" else 3}
    short = jobs.run(job, model, tmp_path / "short", **settings, max_steps=2)
    long = jobs.run(job, model, tmp_path / "long", **settings, max_steps=3, save_every=2, keep_checkpoints=2)
    checkpoint = long.checkpoints[0]
    assert values(checkpoint) == pytest.approx(values(short), abs=1e-5)
    assert values(checkpoint) != pytest.approx(values(long), abs=1e-5)
    # It has the mean and scale of its own weights, even where its step was not evaluated.
    assert (checkpoint / "rewardkit.json").read_text() == (short.output / "rewardkit.json").read_text()
    if job.startswith("reward"):
        assert rk.evaluate(checkpoint, tiny.pairs(5, seed=1)).score == short.after["accuracy"]
        rk.export(checkpoint, tmp_path / "export")
        assert values(tmp_path / "export") == pytest.approx(values(short), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["dpo", "dpo-lora"])
def test_a_policys_checkpoint_opens_anywhere_and_holds_its_weights_once(models, tmp_path, job):
    short = jobs.run(job, models.get(), tmp_path / "short", **CONSTANT, max_steps=2)
    long = jobs.run(job, models.get(), tmp_path / "long", **CONSTANT, max_steps=3, save_every=2, keep_checkpoints=2)
    checkpoint = long.checkpoints[0]
    rk.export(checkpoint, tmp_path / "export")
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)("a cat runs", return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(short.output)(ids).logits
    auto = peft.AutoPeftModelForCausalLM if "lora" in job else transformers.AutoModelForCausalLM
    torch.testing.assert_close(auto.from_pretrained(checkpoint)(ids).logits, expected)
    assert tiny.largest_difference(tmp_path / "export", short.output) < 1e-6
    sampling = {"data": tiny.pairs(2), "max_new_tokens": 4}
    sampled, wanted = (
        rk.generate(model=model, output=tmp_path / f"{n}.jsonl", **sampling).items
        for n, model in enumerate((checkpoint, short))
    )
    assert [row["responses"] for row in sampled] == [row["responses"] for row in wanted]
    assert all("/" in key for key in load_file(checkpoint / "part-0.safetensors")), "only the optimiser's state"


@pytest.mark.slow
@pytest.mark.parametrize(("job", "family"), [("reward-lora", "llama"), ("dpo", "qwen3_moe"), ("ppo", "llama")])
def test_an_extended_run_equals_a_longer_one(models, tmp_path, job, family):
    """Merged adapters, split experts and a critic are weights that the model's own files do not hold."""
    model = models.get(family)
    longer = jobs.run(job, model, tmp_path / "longer", **CONSTANT, max_steps=4)
    jobs.run(job, model, tmp_path / "run", **CONSTANT, max_steps=2, keep_checkpoints=1)
    extended = jobs.run(job, model, tmp_path / "run", **CONSTANT, max_steps=4, keep_checkpoints=1)
    assert tiny.largest_difference(extended.output, longer.output) == 0
    launchers.assert_same_logs(extended.output, longer.output, 0)
    assert (extended.steps, extended.warnings, steps_kept(extended.output)) == (4, longer.warnings, [4])
    assert (extended.output / "rewardkit.json").read_text() == (longer.output / "rewardkit.json").read_text()


def test_an_extension_takes_the_longer_runs_learning_rates_and_says_so(models, tmp_path):
    settings = {"max_steps": None, "learning_rate": 0.06}
    jobs.run("reward", models.get(), tmp_path, **settings, epochs=1, keep_checkpoints=1)
    run = jobs.run("reward", models.get(), tmp_path, **settings, epochs=2)
    assert [line["learning_rate"] for line in run.metrics] == pytest.approx([0.06, 0.04, 0.02, 0.03, 0.02, 0.01])
    assert any("rises again after step 3" in warning for warning in run.warnings)
    assert steps_kept(tmp_path) == [3], "leaving the flag out deletes nothing that was kept"
    with pytest.raises(rk.InputError, match="did not keep its last step"):
        jobs.run("reward", models.get(), tmp_path, **settings, epochs=3)


def test_a_finished_run_is_left_alone_unless_it_is_only_made_longer(models, tmp_path):
    jobs.run("reward", models.get(), tmp_path, max_steps=2, keep_checkpoints=1)
    record = (tmp_path / "run.yaml").read_text()
    for changes, message in [
        ({"max_steps": 2}, "finished run. To extend it"),
        ({"max_steps": 1}, "has taken 2 steps"),
        ({"max_steps": 3, "seed": 1}, "a finished run with other settings: seed"),
    ]:
        with pytest.raises(rk.InputError, match=message):
            jobs.run("reward", models.get(), tmp_path, keep_checkpoints=1, **changes)
    assert (tmp_path / "run.yaml").read_text() == record


@pytest.mark.slow
def test_a_kill_at_any_moment_of_an_extension_loses_nothing(models, tmp_path, monkeypatch):
    def train(folder, steps):
        return jobs.run("reward", models.get(), folder, **CONSTANT, max_steps=steps, keep_checkpoints=1)

    finished = shutil.copytree(train(tmp_path / "run", 2).output, tmp_path / "finished")
    with copied_at_each_rename(tmp_path / "run", monkeypatch) as copies:
        extended = train(tmp_path / "run", 3)
    seen = set()
    for copy in copies:
        is_usable = (copy / "rewardkit.json").exists()
        steps = json.loads((copy / "summary.json").read_text())["steps"] if is_usable else 3
        model = copy if is_usable else copy / "checkpoints/step-3"
        assert tiny.largest_difference(model, finished if steps == 2 else extended.output) == 0
        state = (is_usable, steps, *sorted(os.listdir(copy / "checkpoints")))
        if state not in seen and not (is_usable and steps == 3):
            assert tiny.largest_difference(train(copy, 3).output, extended.output) == 0
            assert steps_kept(copy) == [3]
            assert not (copy / ".set-aside").exists()
        seen.add(state)
    assert {state[:2] for state in seen} == {(True, 2), (False, 3), (True, 3)}


def test_a_kept_checkpoints_model_file_is_checked_before_a_resume(models, tmp_path):
    settings = {"max_steps": 2, "save_every": 1, "keep_checkpoints": 1}
    with pytest.raises(SystemExit):
        jobs.run("reward", models.get(), tmp_path, **settings, callbacks=after(1, die))
    [checkpoint] = rk.Run.load(tmp_path).checkpoints
    assert len(values(checkpoint)) == 2
    os.truncate(checkpoint / "model.safetensors", 100)
    with pytest.raises(rk.InputError, match=r"model\.safetensors does not match"):
        jobs.run("reward", models.get(), tmp_path, **settings)


def test_a_stored_run_is_extended_from_the_checkpoint_that_it_kept(tmp_path, monkeypatch):
    shutil.copytree(STORED / "v2/base", tmp_path / "base")
    shutil.copy(STORED / "v2/pairs.jsonl", tmp_path)
    shutil.copytree(STORED / "v3/kept-run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    settings = STEPS | {"data": "pairs.jsonl", "schedule": "constant", "max_steps": 3}
    steps = []
    rk.train_rm(**settings, output="run", callbacks=[steps.append])
    assert [metrics["step"] for metrics in steps] == [3]
    assert tiny.largest_difference("run", rk.train_rm(**settings, output="longer").output) < 1e-4


def test_what_cannot_keep_checkpoints_says_so(tmp_path):
    given = {"model": "m", "data": "d", "output": tmp_path}
    with pytest.raises(rk.InputError, match="not for an ensemble"):
        rk.train_rm(**given, members=2, keep_checkpoints=1)
    with pytest.raises(rk.InputError, match="not for a judge"):
        rk.train_judge(**given, keep_checkpoints=1)
    for count in (-1, "some"):
        with pytest.raises(rk.InputError, match=r"^`keep_checkpoints` cannot be [^`]*from 0 up, or all\.$"):
            rk.train_rm(**given, keep_checkpoints=count)
