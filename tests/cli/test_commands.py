import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.engine.models.loading.source import ModelSource


def pair(prompt, chosen_words, rejected_words, **more):
    return {"prompt": prompt, "chosen": "a " * chosen_words, "rejected": "b " * rejected_words, **more}


def shorter(sample):
    return None if sample.prompt == "fails" else -len(sample.response)


def test_score_gives_each_row_again(tmp_path):
    rows = [
        {"prompt": "p", "response": "abc", "id": 1, "score": "old"},
        {"prompt": "fails", "response": "a"},
        pair("p", 1, 2),
        {"prompt": "p", "responses": ["a", "ab", "abc"]},
    ]
    result = rk.score(shorter, rows, tmp_path / "out.jsonl")
    added = [
        {"score": -3, "previous_score": "old"},
        {"score": None, "score_reason": "the reward gave no value"},
        {"score": 2, "chosen_score": -2, "rejected_score": -4},
        {"scores": [-1, -2, -3]},
    ]
    assert tiny.read_jsonl(tmp_path / "out.jsonl") == [row | more for row, more in zip(rows, added, strict=True)]
    assert (result.failed, result.replies) == (1, 7)
    assert rk.score(shorter, rows).items == result.items
    with pytest.raises(rk.InputError, match="the input"):
        rk.score(shorter, tmp_path / "out.jsonl", tmp_path / "out.jsonl", overwrite=True)


def test_scoring_leaves_the_datas_own_order_and_no_stale_detail():
    rows = [
        {"prompt": "p", "responses": ["a", "a b", "a b c"], "scores": [9, 5, 5]},
        {"prompt": "q", "response_a": "a", "response_b": "a b", "score_a": 9, "score_b": 1},
    ]
    assert rk.evaluate("length", rk.score("length", rows).items).score == rk.evaluate("length", rows).score == 0
    [failed] = rk.score(shorter, [{"prompt": p, "response": "a", "label": 5} for p in ("fails", "p")]).items[:1]
    [again] = rk.score("length", [failed]).items
    assert (again["score"], "score_reason" in again, again["previous_score_reason"]) == (
        1,
        False,
        failed["score_reason"],
    )
    assert rk.score("length", [{"prompt": "p", "responses": ["a"]}]).items[0]["scores"] == [1]


def test_a_failed_conversion_leaves_no_file(tmp_path):
    with pytest.raises(rk.InputError, match="row 2"):
        rk.convert_data([pair("p", 1, 2), {"chosen": "a"}], tmp_path / "out.jsonl")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def command(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(8))
    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Q", "best": "A"}])
    Path("model").symlink_to(models.get())
    Path("encoder").symlink_to(models.classifier("bert"))
    Path("twice.yaml").write_text("seed: 1\nseed: 2\n")
    Path("typo.yaml").write_text("learning_rat: 1e-5\n")

    def run(line):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        return exit.value.code, *capsys.readouterr()

    return run


def test_flags_override_a_config_and_data_files_mix(command):
    Path("run.yaml").write_text("model: model\nlearning-rate: 1e-5\nbatch_size: 2\nshuffle: true\n")
    status, out, err = command(
        "train-rm --config run.yaml --data pairs.jsonl --data pairs.jsonl --batch-size 8 --no-shuffle --output run"
    )
    settings = yaml.safe_load(Path("run/run.yaml").read_text())["settings"]
    assert (status, settings["learning_rate"], settings["batch_size"], settings["shuffle"]) == (0, 1e-5, 8, False)
    assert "16 rows gave 16 examples" in out
    assert "2 steps at learning rate" in err
    status, out, _ = command("score --reward run --data pairs.jsonl")
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == [row["prompt"] for row in tiny.pairs(8)]


def test_a_config_may_be_a_pipe_which_can_be_read_only_once(command):
    reader, writer = os.pipe()
    with open(writer, "w") as stream:
        stream.write("model: model\ndata: pairs.jsonl\noutput: run\n")
    with open(reader):
        status, _, err = command(f"train-rm --config /dev/fd/{reader} --dry-run")
    assert status == 0, err


TRAIN = "--model model --data pairs.jsonl --output run"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"train-rm {TRAIN} --config typo.yaml", "no setting `learning_rat`. Did you mean `learning_rate`?"),
        (f"train-rm {TRAIN} --config twice.yaml", "twice.yaml, line 2: `seed` stands twice"),
        (f"train-rm {TRAIN} --batch-size 0", "`batch_size` cannot be '0'"),
        (f"train-rm {TRAIN} --learning-rate nan", "`learning_rate` cannot be 'nan'"),
        (f"train-rm {TRAIN} --lora-alpha 8", "`lora_alpha` has no effect without `lora_rank`"),
        (f"train-rm {TRAIN} --max-length 999", "reads at most 256 tokens"),
        (f"train-rm {TRAIN} --input pair", "`input` is for encoders"),
        (f"train-rm {TRAIN} --eval-every 5", "no rows are held out"),
        (f"train-rm {TRAIN} --data missing.jsonl", "missing.jsonl does not exist"),
        (f"train-rm {TRAIN} --eval-data prompts.jsonl", "prompts.jsonl, row 1: this reads as a row of prompts"),
        ("train-rm --model model --data pairs.jsonl", "needs `output`"),
        (f"align dpo {TRAIN} --group-size 2", "--group-size"),
        (f"align dpo {TRAIN} --model encoder", "does not write text"),
        (f"align sft {TRAIN} --data prompts.jsonl", "Its other columns are best; --columns maps them"),
        (f"align rpo {TRAIN} --distance squared", "unless `variant` is reward-aware"),
        (f"align ppo {TRAIN}", "needs `reward`"),
        (f"align ppo {TRAIN} --reward model", "not a reward model"),
        (f"align ppo {TRAIN} --reward encoder --critic rewrd", "`critic` cannot be 'rewrd'"),
        (f"align ppo {TRAIN} --reward encoder --critic reward", "cannot be the critic"),
        (f"align ppo {TRAIN} --reward length --max-new-tokens 256", "leaves no room for a prompt"),
        (f"align p3o {TRAIN} --reward length --group-size 1", "`group_size` cannot be '1'"),
        (f"align p3o {TRAIN} --reward length --clipping separate --ratio-limit 2", "no effect with separate clipping"),
        (f"align p3o {TRAIN} --reward length --reward encoder", "--reward is given twice"),
        (f"align ppo {TRAIN} --reward length --minibatches 1 --clip 0.1", "`clip` has no effect"),
        (f"align p3o {TRAIN} --reward length --minibatches 1 --clipping separate", "`clipping` has no effect"),
        (f"align trpa {TRAIN} --reward length --minibatches 1 --trust-weight 1", "`trust_weight` has no effect"),
        (f"align ppo {TRAIN} --reward length --max-new-tokens 4 --critic-warmup 1", "takes all 1 steps"),
        (f"train-rm {TRAIN} --data=", "the name of the data is empty"),
        ("eval --reward encoder --data prompts.jsonl", "a preference is needed"),
        ("score --reward encoder --data pairs.jsonl --output out.csv", "End its name in .jsonl"),
        ("data check pairs.jsonl --columns question=prompt", "our field goes on the left"),
    ],
)
def test_bad_input_exits_2_before_any_model_loads(command, monkeypatch, line, message):
    monkeypatch.setattr(ModelSource, "load", lambda *args, **kwargs: pytest.fail("a model was loaded"))
    status, out, err = command(line)
    assert (status, out, err.lower().count("error: ")) == (2, "", 1)
    assert message in err
    assert not Path("run").exists()


def test_the_light_commands_import_no_torch(tmp_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(4))
    programs = Path(sys.executable).parent
    for line in (
        ["train-rm", "--help"],
        ["align", "ppo", "--help"],
        ["rewardkit", "eval", "--reward", "length", "--data", data],
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", programs / line[0], *line[1:]],
            capture_output=True,
            text=True,
            check=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "rewardkit" in imported
        assert not imported & {"torch", "transformers"}


def test_every_public_name_is_there():
    assert all(getattr(rk, name) for name in rk.__all__)


def test_a_result_keeps_its_warnings_when_the_logger_is_silenced(caplog, capsys):
    caplog.set_level("ERROR", "rewardkit")
    rows = [{"prompt": "Q", "chosen": "a " * (n + 2), "rejected": "b"} for n in range(12)]
    assert "all pairs have one prompt" in "".join(rk.calibrate("length", rows, length=False).warnings)
    assert capsys.readouterr().err == ""


def test_data_check_prints_its_count_of_steps():
    assert "6 right, 2 wrong, 0 unlabelled" in repr(rk.check_data(tiny.labelled_steps(4)))
