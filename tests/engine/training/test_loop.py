"""However a step is cut up or interrupted, the result is the same."""

import shutil
import signal
import sys

import jobs
import launchers
import pytest
import tiny
import yaml

import rewardkit as rk
from rewardkit.engine.training import checkpoints
from rewardkit.engine.training.setup import Setup


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    """Each job in one process and one micro-batch."""
    folder = tmp_path_factory.mktemp("whole")
    runs = {}

    def get(job):
        if job not in runs:
            runs[job] = jobs.run(job, models.get(), folder / job)
        return runs[job]

    return get


@pytest.mark.slow
@pytest.mark.parametrize("job", ["reward", "sft", "dpo", "ppo", "p3o"])
def test_micro_batches_and_padding_change_nothing(models, unbroken, tmp_path, job):
    split = jobs.run(job, models.get(), tmp_path, micro_batch_tokens=1, shared_prefix=False)
    assert all("padded forward mode" in path for path in split.paths.values())
    assert tiny.largest_difference(split.output, unbroken(job).output) < 1e-6
    start = tiny.weights(models.get())["model.norm.weight"]
    assert (tiny.weights(split.output)["model.norm.weight"] - start).abs().max() > 1e-4


def interrupt(job, model, output, after=5, **changes):
    def stop(metrics):
        if metrics["step"] == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jobs.run(job, model, output, save_every=3, callbacks=[stop], **changes)


@pytest.mark.slow
@pytest.mark.parametrize("job", jobs.JOBS)
def test_the_same_command_resumes_exactly(models, unbroken, tmp_path, job):
    interrupt(job, models.get(), tmp_path)
    taken = []
    jobs.run(job, models.get(), tmp_path, callbacks=[lambda metrics: taken.append(metrics["step"])])
    assert taken == [4, 5, 6]
    assert tiny.largest_difference(tmp_path, unbroken(job).output) == 0
    launchers.assert_same_logs(tmp_path, unbroken(job).output, 0)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_a_new_process_resumes_bit_for_bit(models, unbroken, tmp_path):
    orders = [{"job": job, "model": models.get(), "output": tmp_path / job} for job in jobs.JOBS]
    for order in orders:
        interrupt(**order, after=3)
    _, stderr = launchers.carry_out([sys.executable], tmp_path, orders)
    assert stderr.count("resuming after step 3") == len(orders)
    for job in jobs.JOBS:
        assert tiny.largest_difference(tmp_path / job, unbroken(job).output) == 0
        launchers.assert_same_logs(tmp_path / job, unbroken(job).output, 0)


def test_an_unfinished_run_is_neither_loaded_nor_continued_with_changes(models, tmp_path):
    interrupt("reward", models.get(), tmp_path)
    with pytest.raises(rk.InputError, match="is an unfinished run"):
        rk.load(tmp_path)
    with pytest.raises(rk.InputError, match="seed was 0 and is now 1"):
        jobs.run("reward", models.get(), tmp_path, seed=1)
    (tmp_path / "checkpoints/step-3/part-0.safetensors").write_bytes(b"cut")
    with pytest.raises(rk.InputError, match="step-3 is damaged"):
        jobs.run("reward", models.get(), tmp_path)


def test_changed_data_is_not_resumed(models, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.pairs(11))
    interrupt("reward", models.get(), tmp_path / "run", data=data)
    tiny.write_jsonl(data, tiny.pairs(11, seed=2))
    with pytest.raises(rk.InputError, match="the data has changed"):
        jobs.run("reward", models.get(), tmp_path / "run", data=data)


def test_a_changed_model_is_not_resumed(models, unbroken, tmp_path):
    model = shutil.copytree(models.get(), tmp_path / "model")
    interrupt("dpo", model, tmp_path / "run")
    shutil.copy(unbroken("dpo").output / "model.safetensors", model)
    with pytest.raises(rk.InputError, match="model has changed since"):
        jobs.run("dpo", model, tmp_path / "run")


def test_a_run_that_stopped_after_its_last_step_ends_the_same(models, unbroken, tmp_path):
    interrupt("reward", models.get(), tmp_path, after=6)
    jobs.run("reward", models.get(), tmp_path)
    assert (tmp_path / "rewardkit.json").read_text() == (unbroken("reward").output / "rewardkit.json").read_text()


def test_nothing_is_overwritten_unasked(models, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(rk.InputError, match="holds files that are not a run's"):
        jobs.run("reward", models.get(), tmp_path, overwrite=True)
    output = jobs.run("reward-lora", models.get(), tmp_path / "run", max_steps=1).output
    (output / "notes.txt").write_text("mine")
    with pytest.raises(rk.InputError, match="holds a finished run"):
        jobs.run("reward", models.get(), output)
    with pytest.raises(rk.InputError, match="`model` lies in the output folder"):
        jobs.run("reward", output, output, overwrite=True)
    with pytest.raises(rk.InputError, match="does not exist"):
        jobs.run("reward", tmp_path / "missing", output, overwrite=True)
    assert (output / "adapter").exists()
    assert len(jobs.run("reward", models.get(), output, overwrite=True, max_steps=2).metrics) == 2
    assert (output / "notes.txt").exists()
    assert not (output / "adapter").exists()


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "constant", "warmup_steps": 3}, [0.25, 0.5, 0.75, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 1}, [0.5, 1, 0.75, 0.25]),
    ],
)
def test_the_learning_rate_follows_its_schedule(models, tmp_path, settings, factors):
    run = rk.train_rm(
        model=models.get(), data=tiny.pairs(3), output=tmp_path, batch_size=2, epochs=2, learning_rate=0.01, **settings
    )
    assert [line["learning_rate"] / 0.01 for line in run.metrics] == pytest.approx(factors)


def test_clipping_bounds_the_step(models, tmp_path):
    # With epsilon far above the gradient, Adam's first step is the gradient times learning rate / epsilon.
    settings = {"data": tiny.pairs(4), "learning_rate": 1e3, "adam_epsilon": 1e3, "max_grad_norm": 0.01}
    run = rk.train_rm(model=models.classifier(), output=tmp_path, **settings)
    before = tiny.weights(models.classifier())
    after = tiny.weights(run.output)
    assert run.metrics[0]["grad_norm"] > 0.1
    assert sum(float((before[name] - after[name]).square().sum()) for name in before) ** 0.5 == pytest.approx(
        0.01, rel=1e-2
    )


def test_a_loss_that_is_not_finite_stops_the_run(models, tmp_path):
    with pytest.raises(rk.TrainingError, match="was not applied"):
        jobs.run("reward", models.get(), tmp_path, learning_rate=1e30, eval_every=99)
    assert not (tmp_path / "model.safetensors").exists()


def test_the_effective_settings_are_saved(models, tmp_path):
    run = rk.align(
        "rpo", model=models.get(), data=tiny.pairs(200), output=tmp_path, max_steps=1, lora_rank=2, report_samples=0
    )
    record = yaml.safe_load((tmp_path / "run.yaml").read_text())
    expected = {"beta": 0.5, "eta": 0.2, "learning_rate": 1e-4, "max_length": 256, "lora_alpha": 4}
    assert record["settings"]["data"] == "<200 rows>"
    assert expected.items() <= record["settings"].items()
    assert {"rewardkit", "torch", "transformers"} <= record["versions"].keys()
    assert len(tiny.read_jsonl(tmp_path / "held_out.jsonl")) == run.after["accuracy_rows"] == 10
    assert all((tmp_path / name).exists() for name in ("README.md", "report.html", "rewardkit.json", "summary.json"))


def test_a_newer_format_is_refused(models, tmp_path):
    jobs.run("reward", models.get(), tmp_path, max_steps=1)
    (tmp_path / "rewardkit.json").write_text('{"format_version": 99}')
    with pytest.raises(rk.InputError, match="has format 99"):
        rk.load(tmp_path)


def test_an_old_checkpoint_goes_only_once_the_new_one_is_complete(models, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "BYTES_IN_A_FILE", 50_000)
    save_file = checkpoints.save_file

    def fills_up(tensors, path):
        if "step-4" in str(path) and path.name == "part-1.safetensors":
            raise KeyboardInterrupt
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save_file", fills_up)
        jobs.run("reward", models.get(), tmp_path, save_every=1)
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-3"]
    assert tiny.largest_difference(jobs.run("reward", models.get(), tmp_path).output, unbroken("reward").output) == 0


def test_sigterm_while_the_model_is_saved_lets_the_run_finish(models, tmp_path, monkeypatch):
    save = Setup.save
    usual = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(Setup, "save", lambda *given: signal.raise_signal(signal.SIGTERM) or save(*given))
    assert (jobs.run("reward", models.get(), tmp_path, max_steps=1).output / "rewardkit.json").exists()
    assert signal.getsignal(signal.SIGTERM) == usual
