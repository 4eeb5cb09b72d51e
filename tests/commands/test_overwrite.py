"""A command deletes only files that it recorded as its own, and nothing of an earlier run reaches a new one."""

import shutil

import jobs
import pytest
import tiny
from interruptions import after, copied_at_each_rename, die, names
from stored_examples import STORED

import rewardkit as rk

ROWS = tiny.pairs(8)
SHORT = {"max_steps": 2, "save_every": 1}
#: Beside a run's files, and inside each folder that it makes.
ADDED = (
    *("notes.txt", "tokenizer_notes.md", "vocab.csv", "wandb/run-1/log", "tensorboard/mine", "model/config.json"),
    *("checkpoints/notes.txt", "checkpoints/step-1/notes.txt", "checkpoints/keep/state.json", "best/notes.txt"),
    *("adapter/notes.txt", "stages/notes.txt", "stages/sft/notes.txt", "members/1/notes.txt", "backbone/notes.txt"),
)


def add(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def in_place(folder, files):
    return all((folder / name).read_text() == f"my {name}" for name in files)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def set_aside(folder):
    return {name: content for batch in folder.glob(".set-aside/*") for name, content in contents(batch).items()}


def in_use(folder):
    return {name for name in contents(folder) if not name.startswith(".set-aside/")}


def train(models, output, **changes):
    return jobs.run("reward", models.get(), output, **SHORT | changes)


@pytest.fixture(scope="module")
def fresh(models, tmp_path_factory):
    return train(models, tmp_path_factory.mktemp("fresh")).output


def study(models, output, **changes):
    sampled = {"max_new_tokens": 2, "best_of": 4, "batch_size": 2, "eval_fraction": 0.25, **SHORT, **changes}
    return rk.study(model=models.get(), data=ROWS, proxy=tiny.vowels, gold="length", output=output, **sampled)


TRAINERS = {
    "lora": lambda models, output, **more: train(models, output, lora_rank=2, track="tensorboard", **more),
    "online": lambda models, output, **more: jobs.run("p3o", models.get(), output, **SHORT | more),
    "features": lambda models, output, **more: jobs.run("mixture-frozen", models.get(), output, **SHORT | more),
    "adapters": lambda models, output, **more: train(models, output, members=2, ensemble="adapters", **more),
    "averaged": lambda models, output, **more: train(models, output, members=2, ensemble="averaged", **more),
    "heads": lambda models, output, **more: train(models, output, members=2, ensemble="heads", **more),
    "study": study,
    "judge": lambda models, output, **more: rk.train_judge(
        model=models.get(max_position_embeddings=512), data=ROWS[:2], output=output, dpo=False, **SHORT, **more
    ),
}


@pytest.mark.parametrize("config", ["model: mine\n", "- not: [yaml\n", "format_version: 1\ncommand: make\n"])
def test_a_folder_that_was_never_ours_is_refused_and_left_alone(models, tmp_path, config):
    add(tmp_path, ["README.md", "config.json", "wandb/log", "summary.json", "reward/notes.txt"])
    (tmp_path / "run.yaml").write_text(config)
    before = contents(tmp_path)
    for command in (
        lambda: train(models, tmp_path, overwrite=True),
        lambda: train(models, tmp_path, members=2, overwrite=True),
        lambda: study(models, tmp_path, overwrite=True),
        lambda: rk.train_judge(model=models.get(), data=ROWS, output=tmp_path, overwrite=True),
        lambda: rk.export(models.classifier(), tmp_path, overwrite=True),
        lambda: rk.demo(output=tmp_path, overwrite=True),
    ):
        with pytest.raises(rk.InputError, match="Choose a new or empty folder"):
            command()
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_added_files_outlast_a_resume_and_an_overwrite_and_nothing_else_does(models, fresh, tmp_path, trainer):
    with pytest.raises(SystemExit):
        TRAINERS[trainer](models, tmp_path, callbacks=after(1, die))
    add(tmp_path, ADDED)
    TRAINERS[trainer](models, tmp_path)
    assert in_place(tmp_path, set(ADDED) - {"model/config.json"} if trainer == "averaged" else ADDED)
    add(tmp_path, ADDED)
    train(models, tmp_path, overwrite=True)
    assert in_place(tmp_path, ADDED)
    assert in_use(tmp_path) == in_use(fresh) | set(ADDED)
    assert list(set_aside(tmp_path)) == ["model/config.json"] * (trainer == "averaged")
    assert tiny.largest_difference(tmp_path, fresh) == 0


def test_a_file_with_one_of_our_names_is_set_aside_and_named(models, fresh, tmp_path):
    with pytest.raises(SystemExit):
        train(models, tmp_path, callbacks=after(1, die))
    added = ["README.md", "config.json", "rollouts.jsonl"]
    add(tmp_path, added)
    assert any("config.json stood in the way" in warning for warning in train(models, tmp_path).warnings)
    edited = ["report.html", "tokenizer.json", "run.yaml"]
    add(tmp_path, edited)
    train(models, tmp_path, overwrite=True)
    assert set_aside(tmp_path) == {name: f"my {name}".encode() for name in added + edited}
    assert in_use(tmp_path) == in_use(fresh)


def test_the_output_of_another_command_inside_a_run_is_not_the_runs(models, tmp_path):
    train(models, tmp_path, callbacks=after(1, lambda: rk.score("length", ROWS, tmp_path / "scores.jsonl")))
    rk.export(tmp_path, tmp_path / "model")
    rk.evaluate("length", ROWS, tmp_path / "eval")
    rk.split_data(ROWS, tmp_path)
    train(models, tmp_path / "best")
    others = {name: content for name, content in contents(tmp_path).items() if "/" in name}
    train(models, tmp_path, overwrite=True)
    assert others.items() <= contents(tmp_path).items()
    assert {"scores.jsonl", "train.jsonl"} <= in_use(tmp_path)


@pytest.mark.slow
def test_no_kill_of_a_run_or_of_its_overwrite_costs_a_file_or_leaves_one(models, fresh, tmp_path, monkeypatch):
    def stopped(**changes):
        with pytest.raises(SystemExit):
            jobs.run("p3o", models.get(), tmp_path / "run", callbacks=after(1, die), **SHORT, **changes)

    stopped()
    add(tmp_path / "run", ADDED)
    with copied_at_each_rename(tmp_path / "run", monkeypatch) as copies:
        stopped(overwrite=True)
    assert len(copies) > 8
    for copy in copies:
        train(models, copy, overwrite=True)
        assert in_place(copy, ADDED)
        assert set(contents(copy)) == in_use(fresh) | set(ADDED)
        assert tiny.largest_difference(copy, fresh) == 0


@pytest.mark.parametrize("name", ["reward", "unfinished-run", "adapters", "heads", "judge", "mixture"])
def test_a_run_without_a_ledger_is_replaced_and_only_its_checkpoint_is_deleted(models, fresh, tmp_path, name):
    folder = shutil.copytree(STORED / "v1" / name, tmp_path / "run")
    add(folder, ["README.md"])
    before = {name: content for name, content in contents(folder).items() if not name.startswith("checkpoints/")}
    added = set(ADDED) - {"model/config.json"}
    add(folder, added)
    train(models, folder, overwrite=True)
    assert in_place(folder, added)
    assert set_aside(folder) == before
    assert in_use(folder) == in_use(fresh) | added
    assert tiny.largest_difference(folder, fresh) == 0


@pytest.mark.parametrize("has_ledger", [True, False])
def test_an_export_keeps_added_files(models, tmp_path, has_ledger):
    folder = rk.export(models.classifier(), tmp_path / "export").output
    written = names(folder)
    add(folder, ["LICENSE", "plots/loss.png", "README.md"])
    if not has_ledger:
        (folder / "rewardkit-export.files").unlink()
        add(folder, ["model.safetensors.index.json"])
    rk.export(models.classifier(), folder, overwrite=True)
    assert in_place(folder, ["LICENSE", "plots/loss.png"])
    assert in_use(folder) == {*written, "LICENSE", "plots/loss.png"}
    assert set_aside(folder)["README.md"] == b"my README.md"
    assert (len(set_aside(folder)) == 1) == has_ledger
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_an_evaluation_replaces_only_its_own_files(tmp_path):
    add(tmp_path / "mine", ["summary.json", "report.html"])
    with pytest.raises(rk.InputError, match=r"summary\.json, which is not an evaluation's"):
        rk.evaluate("length", ROWS, tmp_path / "mine", overwrite=True)
    assert in_place(tmp_path / "mine", ["summary.json", "report.html"])

    old = shutil.copytree(STORED / "v1/evaluation-of-length", tmp_path / "old")
    before = contents(old)
    rk.evaluate("length", ROWS[:3], old, overwrite=True)
    assert set_aside(old) == before
    shutil.rmtree(old / ".set-aside")
    add(old, ["notes.txt", "summary.md"])
    rk.evaluate("length", ROWS, old, overwrite=True)
    assert in_place(old, ["notes.txt"])
    assert set_aside(old) == {"summary.md": b"my summary.md"}


def test_a_win_rate_sets_aside_a_file_with_the_name_of_its_responses(models, tmp_path):
    add(tmp_path, ["model.jsonl"])
    sides = {"model": models.get(), "baseline": models.get(), "max_new_tokens": 2}
    rk.winrate(reward="length", data=[{"prompt": "the"}], output=tmp_path, overwrite=True, **sides)
    assert set_aside(tmp_path) == {"model.jsonl": b"my model.jsonl"}


def test_a_split_replaces_only_its_own_files(tmp_path):
    add(tmp_path, ["train.jsonl", "test.jsonl"])
    for seed in range(2):
        rk.split_data(ROWS, tmp_path, seed=seed, test_fraction=0.5, overwrite=True)
    assert set_aside(tmp_path) == {"train.jsonl": b"my train.jsonl", "test.jsonl": b"my test.jsonl"}
    assert rk.check_data(tmp_path / "train.jsonl").rows == 4


def test_a_model_without_its_run_yaml_is_not_replaced_unasked(models, fresh, tmp_path):
    folder = shutil.copytree(fresh, tmp_path / "run", ignore=shutil.ignore_patterns("run.yaml"))
    before = contents(folder)
    with pytest.raises(rk.InputError, match="--overwrite"):
        train(models, folder)
    assert contents(folder) == before


def test_a_ledger_cannot_name_a_file_outside_its_folder(models, fresh, tmp_path):
    folder = shutil.copytree(fresh, tmp_path / "run")
    add(tmp_path, ["mine"])
    with (folder / "rewardkit-run.files").open("a") as ledger:
        ledger.write(f'\n["../mine", "growing"]\n["{tmp_path}/mine", "growing"]\n["cut sho')
    train(models, folder, overwrite=True)
    assert in_place(tmp_path, ["mine"])
