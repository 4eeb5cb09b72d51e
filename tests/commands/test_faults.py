"""Whatever stops a command, it says why or goes on, and nothing half-written looks finished."""

import errno
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import jobs
import launchers
import pytest
import tiny
from interruptions import after, copied_at_each_rename, die, names
from judge_server import between, by_quality

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.commands.evaluate import scoring
from rewardkit.engine.artifacts.staging import move_up, staged
from rewardkit.engine.training import checkpoints
from rewardkit.engine.training.setup import Setup

ROWS = [{"prompt": f"{n}", "chosen": "a" * (n + 2), "rejected": "b"} for n in range(6)]
SHORT = {"max_steps": 4, "save_every": 2}
FILE_COMMANDS = {
    "score": lambda output, reward, **more: rk.score(reward, ROWS, output, **more),
    "label": lambda output, reward, **more: rk.label_data(ROWS, output, reward=reward, **more),
    "eval": lambda output, reward, **more: rk.evaluate(reward, ROWS, output, **more),
}


@pytest.fixture(scope="module")
def undisturbed(models, tmp_path_factory):
    return jobs.run("reward", models.get(), tmp_path_factory.mktemp("whole"), **SHORT).output


def train(models, output, **changes):
    return jobs.run("reward", models.get(), output, **SHORT | changes)


def assert_undisturbed(folder, undisturbed):
    assert tiny.largest_difference(folder, undisturbed) == 0
    launchers.assert_same_logs(folder, undisturbed, 0)
    assert names(folder) == names(undisturbed)


@contextmanager
def no_file_above(size):
    """The system itself refuses the write, as on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        # Otherwise a first import inside the block leaves a truncated .pyc, which breaks every later one.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.slow
def test_a_run_killed_at_any_rename_is_refused_as_a_model_and_resumes(models, undisturbed, tmp_path, monkeypatch):
    with copied_at_each_rename(tmp_path / "run", monkeypatch) as copies:
        train(models, tmp_path / "run")
    assert len(copies) > 15
    for copy in copies:
        if (copy / "rewardkit.json").exists():
            assert tiny.largest_difference(copy, undisturbed) == 0
            assert set(names(copy)) >= set(names(undisturbed))
            continue
        assert not (copy / "config.json").exists() or (copy / "tokenizer.json").exists()
        with pytest.raises(rk.InputError):
            rk.load(copy)
        assert_undisturbed(train(models, copy).output, undisturbed)


def test_a_kill_while_a_checkpoint_is_replaced_does_not_lose_it(models, undisturbed, tmp_path, monkeypatch):
    with pytest.raises(SystemExit):
        train(models, run := tmp_path / "run", callbacks=after(3, die))
    with copied_at_each_rename(run, monkeypatch) as copies, staged(run / "checkpoints/step-2") as partial:
        shutil.copytree(run / "checkpoints/step-2", partial, dirs_exist_ok=True)
    for copy in copies:
        steps = []
        assert_undisturbed(
            train(models, copy, callbacks=[lambda metrics, seen=steps: seen.append(metrics["step"])]).output,
            undisturbed,
        )
        assert steps == [3, 4]


def test_a_model_that_is_half_moved_is_not_left_in_its_place(undisturbed, tmp_path, monkeypatch):
    model = shutil.copytree(undisturbed, tmp_path / "run/model")
    with copied_at_each_rename(model.parent, monkeypatch) as copies:
        move_up(model)
    assert all(names(copy / "model") in ([], names(undisturbed)) for copy in copies)


def test_an_evaluation_killed_at_any_rename_resumes_and_asks_nothing_again(serve, tmp_path, monkeypatch):
    judge = (server := serve(by_quality(len))).spec(mode="pairwise")
    with copied_at_each_rename(tmp_path / "eval", monkeypatch) as copies:
        first = rk.evaluate(judge, ROWS, tmp_path / "eval")
    assert len(copies) > 5
    for copy in copies[:-1]:
        assert rk.evaluate(judge, ROWS, copy).items == first.items
        assert names(copy) == names(first.output)
    assert len(server.bodies) == 2 * len(ROWS)


def test_an_audit_killed_between_its_files_runs_again_but_spares_an_edited_one(tmp_path, monkeypatch):
    rows = tiny.pairs(12)
    with copied_at_each_rename(tmp_path / "audit", monkeypatch) as copies:
        first = rk.audit("length", rows, tmp_path / "audit", only="padding")
    edited, *stopped = [copy for copy in copies if (copy / "items.jsonl").exists() > (copy / "summary.json").exists()]
    assert stopped
    for copy in stopped:
        assert rk.audit("length", rows, copy, only="padding").findings == first.findings
        assert names(copy) == names(first.output)
    (edited / "items.jsonl").write_text("mine")
    with pytest.raises(rk.InputError, match="no finished evaluation"):
        rk.audit("length", rows, edited, only="padding")


def test_no_kill_leaves_new_files_beside_old_ones(tmp_path, monkeypatch):
    rk.split_data(tiny.pairs(20), folder := tmp_path / "split", test_fraction=0.5)
    with copied_at_each_rename(folder, monkeypatch) as copies:
        rk.split_data(tiny.pairs(20), folder, test_fraction=0.5, seed=1, overwrite=True)
    for copy in copies:
        prompts = [row["prompt"] for file in copy.glob("*.jsonl") for row in tiny.read_jsonl(file)]
        assert len(prompts) == len(set(prompts))
    rk.evaluate("length", ROWS, folder := tmp_path / "eval")
    with copied_at_each_rename(folder, monkeypatch) as copies:
        rk.evaluate("length", ROWS[:3], folder, overwrite=True)
    for summary in filter(os.path.exists, (copy / "summary.json" for copy in copies)):
        assert json.loads(summary.read_text())["rows"] == len(tiny.read_jsonl(summary.with_name("items.jsonl")))


@pytest.mark.parametrize("command", FILE_COMMANDS)
def test_a_judge_with_no_cache_is_not_paid_twice(serve, tmp_path, command):
    run = FILE_COMMANDS[command]
    output = tmp_path / "out.jsonl"
    limit = [5]

    def answer(prompt):
        return (401, {}) if len(server.bodies) in limit else f"[[{min(len(between('reply', prompt)), 9)}]]"

    judge = (server := serve(answer)).spec(concurrency=1, scale=[1, 9])
    with pytest.raises(rk.GenerationError):
        run(output, judge)
    limit.clear()
    items = run(output, judge).items
    assert len(server.bodies) == 2 * len(ROWS) + 1
    assert not list(tmp_path.rglob(".*"))
    with pytest.raises(rk.InputError, match="--overwrite"):
        run(output, judge)

    # A stopped --overwrite starts afresh with the flag, and goes on without it.
    for _ in range(2):
        server.bodies.clear(), limit.append(9)
        with pytest.raises(rk.GenerationError):
            run(output, judge, overwrite=True)
    assert run(output, judge).items == items
    assert len(server.bodies) == 2 * len(ROWS) + 1


def test_a_judge_in_training_is_not_paid_twice(models, serve, tmp_path):
    def run(name, **changes):
        server.bodies.clear()
        return jobs.run("p3o", models.get(), tmp_path / name, reward=server.spec(), max_steps=2, **changes)

    server = serve(lambda prompt: f"[[{1 + len(prompt) % 5}]]")
    run("whole")
    needed = set(server.prompts)
    with pytest.raises(SystemExit):
        run("stopped", callbacks=after(1, die))
    paid = set(server.prompts)
    assert_undisturbed(run("stopped").output, tmp_path / "whole")
    assert set(server.prompts) == needed - paid != needed


@pytest.mark.parametrize(
    ("step", "size", "place"),
    [(2, 100, "metrics.jsonl"), (2, 50_000, "step-4"), (4, 50_000, "model")],
)
def test_a_full_disk_is_named_and_the_last_checkpoint_survives(models, undisturbed, tmp_path, step, size, place):
    message = rf"cannot write .*{place} \(File too large\)"
    with pytest.raises(rk.RewardkitError, match=message), no_file_above(size) as fill:
        train(models, tmp_path, callbacks=after(step, fill))
    assert not list(tmp_path.rglob("*.partial"))
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"step-{step}", "tokens"]
    assert_undisturbed(train(models, tmp_path).output, undisturbed)


def test_a_full_disk_spares_the_file_that_was_to_be_replaced(tmp_path):
    (output := tmp_path / "out.jsonl").write_text("mine")
    wide = [row | {"chosen": "\x01" * 300} for row in ROWS]  # six times as long in JSON as in a disk-backed dataset
    with pytest.raises(rk.RewardkitError, match=r"cannot write .*out\.jsonl"), no_file_above(8000) as fill:
        fill(), rk.convert_data(wide, output, overwrite=True)
    assert (names(tmp_path), output.read_text()) == (["out.jsonl"], "mine")


def test_a_full_temporary_folder_is_named(tmp_path):
    with pytest.raises(rk.RewardkitError, match="TMPDIR"), no_file_above(1000) as fill:
        fill(), rk.score("length", tiny.pairs(500), tmp_path / "out.jsonl")
    assert not names(tmp_path)


def test_a_cache_that_ran_out_of_room_in_mid_line_loses_only_that_line(serve, tmp_path):
    server = serve("[[3]]")
    samples = [rk.Sample("Q", f"{n}") for n in range(6)]
    judge = server.judge(cache=tmp_path, concurrency=1)
    with pytest.raises(rk.RewardkitError, match="File too large"), no_file_above(200) as fill:
        fill(), judge.score(samples)
    judge.score(samples)
    assert [score.value for score in server.judge(cache=tmp_path).score(samples)] == [3] * 6
    assert len(server.bodies) == 7


def every_writer(models, reward):
    return {
        **{name: lambda output, run=run: run(output, reward) for name, run in FILE_COMMANDS.items()},
        "train": lambda output: train(models, output),
        "ensemble": lambda output: train(models, output, members=2),
        "generate": lambda output: rk.generate(model=models.get(), data=ROWS, output=output, reward=reward),
        "audit": lambda output: rk.audit(reward, ROWS, output),
        "calibrate": lambda output: rk.calibrate(reward, ROWS, f"{output}.yaml"),
        "split": lambda output: rk.split_data(ROWS, output),
        "export": lambda output: rk.export(models.classifier(), output),
    }


def test_a_read_only_folder_is_refused_before_any_work(models, serve, tmp_path, monkeypatch):
    def refusing(real):
        def call(path, *arguments, **options):
            if str(path).startswith(f"{tmp_path}/"):
                raise OSError(errno.EROFS, "Read-only file system", path)
            return real(path, *arguments, **options)

        return call

    server = serve("[[3]]")
    for name in ("open", "mkdir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    for run in every_writer(models, server.spec()).values():
        with pytest.raises(rk.InputError, match=r"cannot write .*out\.jsonl.* \(Read-only file system\)"):
            run(tmp_path / "out.jsonl")
    assert not server.bodies


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_is_refused_and_the_first_is_unharmed(models, undisturbed, tmp_path, overwrite):
    refusals = []

    def intrude():
        with pytest.raises(rk.InputError, match="another command is writing") as refusal:
            train(models, tmp_path, overwrite=overwrite)
        refusals.append(refusal)

    train(models, tmp_path, max_steps=1)
    assert_undisturbed(train(models, tmp_path, overwrite=True, callbacks=after(3, intrude)).output, undisturbed)
    assert refusals


@pytest.mark.parametrize("command", ["score", "eval"])
def test_an_output_is_held_against_other_processes_until_a_kill(tmp_path, command):
    # The forked worker outlives its parent, as an engine's may.
    (tmp_path / "rule.py").write_text(
        "import os, sys\ndef wait(sample):\n    if os.fork() == 0:\n        print('begun', flush=True)\n"
        "    sys.stdin.read()\n    os._exit(0)\n"
    )
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    output = tmp_path / "out.jsonl"
    flags = [f"--reward={tmp_path}/rule.py:wait", f"--data={data}", f"--output={output}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "rewardkit", command, *flags], **pipes) as first:
        assert first.stdout.readline() == b"begun\n"
        with pytest.raises(rk.InputError, match="another command is writing"):
            FILE_COMMANDS[command](output, "length", overwrite=True)
        first.kill(), first.wait()
        assert len(FILE_COMMANDS[command](output, "length").items) == len(ROWS)
    assert not list(tmp_path.rglob(".*"))


def test_bad_input_leaves_no_folder_behind(models, tmp_path):
    with pytest.raises(rk.InputError):
        train(models, tmp_path / "new/run", data=[{"prompt": "no responses"}])
    assert not names(tmp_path)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("checkpoints/step-2/state.json", "step-2 is damaged.*remove it to go on from the start"),
        ("checkpoints/step-2/part-0.safetensors", "step-2 is damaged.*remove it to go on from the start"),
        ("metrics.jsonl", "metrics.jsonl has lost lines"),
        ("run.yaml", "run.yaml is truncated"),
    ],
)
def test_a_truncated_file_is_named_and_nothing_is_changed(models, undisturbed, tmp_path, file, message):
    with pytest.raises(SystemExit):
        train(models, tmp_path, callbacks=after(2, die))
    content = (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(content[: content.rfind(b"\n", 0, len(content) // 2) + 1])
    with pytest.raises(rk.InputError, match=message):
        train(models, tmp_path)
    if "checkpoints" in file:
        shutil.rmtree(tmp_path / "checkpoints/step-2")
    else:
        (tmp_path / file).write_bytes(content)
    assert_undisturbed(train(models, tmp_path).output, undisturbed)


def zero_a_block(file, size=4096):
    """At its end, where the tensors are and no parser looks."""
    content = file.read_bytes()
    assert any(content[-size:])
    file.write_bytes(content[:-size] + bytes(size))


def change_the_step(file):
    file.write_text(file.read_text().replace('"step": 2', '"step": 3'))


def change_a_key(file):
    file.write_text(file.read_text().replace("state_checksum", "state_checksun"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("part-0.safetensors", zero_a_block),
        ("part-1.safetensors", zero_a_block),
        ("part-1.safetensors", os.remove),
        ("state.json", change_the_step),
        ("state.json", change_a_key),
    ],
)
def test_a_damaged_checkpoint_is_refused_until_it_is_copied_again(
    models, undisturbed, tmp_path, monkeypatch, name, damage
):
    monkeypatch.setattr(checkpoints, "BYTES_IN_A_FILE", 50_000)
    with pytest.raises(SystemExit):
        train(models, tmp_path, callbacks=after(2, die))
    file = tmp_path / "checkpoints/step-2" / name
    content = file.read_bytes()
    damage(file)
    with pytest.raises(rk.InputError, match=rf"step-2 is damaged \({name}.*Copy it again"):
        train(models, tmp_path)
    file.write_bytes(content)
    assert_undisturbed(train(models, tmp_path).output, undisturbed)


def test_two_processes_share_the_checksums_and_both_refuse_a_damaged_checkpoint(models, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "BYTES_IN_A_FILE", 50_000)
    with pytest.raises(SystemExit):
        train(models, tmp_path, callbacks=after(2, die))
    checkpoint = tmp_path / "checkpoints/step-2"
    zero_a_block(checkpoint / "part-1.safetensors")
    checksum = checkpoints._checksum
    read = []
    monkeypatch.setattr(checkpoints, "_checksum", lambda file: read.append(file) or checksum(file))
    faults = []
    for rank in (1, 0):
        distributed = SimpleNamespace(rank=rank, size=2, concatenate=lambda own: faults.extend(own) or faults)
        with pytest.raises(rk.InputError, match=r"part-1\.safetensors does not match"):
            checkpoints._verified_state(checkpoint, distributed)
    assert sorted(read) == sorted(checkpoint.glob("part-*"))


def cut_short(file, size):
    os.truncate(file, file.stat().st_size - size)


@pytest.mark.parametrize("damage", [cut_short, zero_a_block])
@pytest.mark.parametrize(("job", "setting"), [("dpo", "reference_cache"), ("mixture-frozen", "feature_cache")])
def test_a_damaged_cache_is_computed_again(models, tmp_path, job, setting, damage):
    settings = {setting: tmp_path / "cache", "max_steps": 2}
    first = jobs.run(job, models.get(), tmp_path / "first", **settings)
    for file in tmp_path.glob("cache/*/*.safetensors"):
        damage(file, 4)
    second = jobs.run(job, models.get(), tmp_path / "second", **settings)
    assert any("is damaged" in warning for warning in second.warnings)
    launchers.assert_same_logs(first.output, second.output, 0)


@pytest.mark.parametrize(("then", "warnings"), [("len", 0), ("-len", 1)])
def test_a_resumed_run_says_when_its_reward_has_changed(models, tmp_path, then, warnings):
    def run(value, **changes):
        (tmp_path / "rule.py").write_text(f"def rule(sample):\n    return {value}(sample.response)\n")
        settings = {"reward": f"{tmp_path}/rule.py:rule", "max_steps": 2, "save_every": 1}
        return jobs.run("p3o", models.get(), tmp_path / "run", **settings, **changes)

    with pytest.raises(SystemExit):
        run("len", callbacks=after(1, die))
    assert sum("has changed since the checkpoint" in warning for warning in run(then).warnings) == warnings


def test_a_journal_ends_at_a_line_of_zeros(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "AT_ONCE", 1)
    deadly = {"4"}

    def fragile(sample):
        return die() if sample.prompt in deadly else len(sample.response)

    with pytest.raises(SystemExit):
        rk.evaluate(fragile, ROWS, tmp_path)
    lines = (journal := tmp_path / "scores.unfinished").read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([*lines[:3], b"\0" * 9, *lines[3:]]))
    deadly.clear()
    resumed = rk.evaluate(fragile, ROWS, tmp_path)
    assert (resumed.resumed, resumed.items) == (4, rk.evaluate(fragile, ROWS).items)


@pytest.mark.parametrize("job", ["reward", "dpo", "ppo"])
def test_weights_that_blow_up_stop_the_run_and_spare_the_last_checkpoint(models, tmp_path, monkeypatch, job):
    save = checkpoints.save

    def save_and_spoil(folder, method, *others):
        save(folder, method, *others)
        for weight in method.parameters():
            weight.data.fill_(float("nan") if weight.requires_grad else 1)

    monkeypatch.setattr(checkpoints, "save", save_and_spoil)
    with pytest.raises(rk.RewardkitError, match=r"was not applied|not finite"):
        jobs.run(job, models.get(), tmp_path, **SHORT)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-2", "tokens"]
    assert not (tmp_path / "model.safetensors").exists()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def terminal():
    """A process that was started in the background ignores SIGINT."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


@pytest.mark.parametrize(("presses", "saved"), [(1, "step-3"), (2, "step-2")])
def test_ctrl_c_saves_the_step_and_a_second_one_does_not_wait(models, undisturbed, tmp_path, terminal, presses, saved):
    with pytest.raises(KeyboardInterrupt):
        train(models, tmp_path, callbacks=after(3, ctrl_c) * presses)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [saved, "tokens"]
    assert_undisturbed(train(models, tmp_path).output, undisturbed)


def test_ctrl_c_in_a_members_last_save_does_not_begin_the_next(models, tmp_path, monkeypatch, terminal):
    save = Setup.save
    monkeypatch.setattr(Setup, "save", lambda *given: ctrl_c() or save(*given))
    with pytest.raises(KeyboardInterrupt):
        train(models, tmp_path, members=2, max_steps=1)
    assert [file.parent.name for file in tmp_path.glob("members/*/run.yaml")] == ["1"]
    assert (tmp_path / "members/1/rewardkit.json").exists()


def test_the_command_line_exits_130_on_ctrl_c(tmp_path, capsys, terminal):
    (tmp_path / "rule.py").write_text("import signal\ndef stop(sample):\n    signal.raise_signal(signal.SIGINT)\n")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    with pytest.raises(SystemExit) as stop:
        main(["score", f"--reward={tmp_path}/rule.py:stop", f"--data={data}", f"--output={tmp_path}/new/out.jsonl"])
    assert (stop.value.code, capsys.readouterr().err.strip()) == (130, "stopped by Ctrl-C. What was saved is kept.")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_process_that_loses_its_peer_says_so_and_the_run_resumes(models, tmp_path):
    (tmp_path / "rule.py").write_text(
        "import os\ndef size(sample):\n"
        f"    if os.environ.get('RANK') == '1' and os.path.exists('{tmp_path}/two/checkpoints/step-2'):\n"
        "        os.kill(os.getpid(), 9)\n    return len(sample.response)\n"
    )
    settings = {"model": models.get(), "data": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), "max_new_tokens": 3}
    settings |= {"reward": f"{tmp_path}/rule.py:size", "batch_size": 4, "learning_rate": 0.02, "adam_epsilon": 0.1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (settings | SHORT).items()]
    command = [sys.executable, "-m", "rewardkit", "align", "p3o", *flags, f"--output={tmp_path}/two"]
    # With no launcher to stop it, as on another node.
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(launchers.free_port())}
    first, second = (launchers.start(command, RANK=rank, LOCAL_RANK=rank, **meeting) for rank in "01")
    stderr = launchers.finish(first, status=1)[1]
    launchers.finish(second, status=-9)
    assert "error: process 0 lost contact with another" in stderr
    assert "Traceback" not in stderr
    resumed, alone = (rk.align("p3o", output=tmp_path / name, **settings | SHORT) for name in ("two", "one"))
    assert tiny.largest_difference(resumed.output, alone.output) < 1e-6


def test_a_public_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(rk.train_rm)) is rk.train_rm
