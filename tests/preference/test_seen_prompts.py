"""No prompt is on both sides of a split, however it is spelt, and a model knows which prompts it was trained on."""

import random
from pathlib import Path

import pytest
import tiny
import yaml
from stored_examples import STORED

import rewardkit as rk
from rewardkit.alignment.offline.settings import OfflineSettings
from rewardkit.engine.artifacts import trained_prompts
from rewardkit.preference.curation import split
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.rows import Row

QUICK = {"max_steps": 2, "batch_size": 4}


def key(prompt):
    return Row("prompt", "", prompt).prompt_key


def keys(rows):
    return {key(row["prompt"]) for row in rows}


def complete_keys(folder):
    prompts = trained_prompts.recorded(folder)
    return prompts.keys if prompts and prompts.is_complete else None


def respelt(rows):
    """Each row four times."""
    spellings = (str, str.upper, lambda text: f" {text}\n", lambda text: text.replace(" ", "\u00a0 \u200b"))
    return [row | {"prompt": spell(row["prompt"])} for row in rows for spell in spellings]


def stop(metrics):
    raise SystemExit


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Name a colour.", "  name\ta\r\nCOLOUR. "),
        ("What is 2+2?", "What is 2 + 2 ?"),
        ("caf\u00e9", "CAFE\u0301"),
        ("office 12", "o\ufb03ce\u3000\uff11\uff12"),
        ("hello world", "\ufeffhel\u00adlo\u200d \u2060world\u200e\x00"),
        ("Stra\u00dfe", "STRASSE"),
        ("\u0130zmir \u0131l\u0131k", "izmir ILIK"),
        ("\u4f60\u597d", "\u4f60 \u597d"),
        ("Hi there", [{"role": "user", "content": "hi  there"}]),
        ("Hi there", [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "HI THERE"}]),
    ],
)
def test_spellings_of_one_prompt_share_a_key(first, second):
    assert key(first) == key(second)


def test_other_prompts_have_other_keys():
    prompts = ["add 1 23", "add 12 3", "2+2", "2-2", "cafe", "caf\u00e9", "\ud800"]
    assert len(set(map(key, prompts))) == len(prompts)
    assert Row("pair", "", "", ("a", "b")).prompt_key != Row("pair", "", "", ("c", "d")).prompt_key


def test_the_data_commands_agree_on_what_one_prompt_is(tmp_path):
    rows = respelt(tiny.pairs(20))
    result = rk.split_data(rows, tmp_path / "split", test_fraction=0.25)
    train, test = (tiny.read_jsonl(tmp_path / "split" / f"{name}.jsonl") for name in ("train", "test"))
    train_ids, test_ids = ({int(row["prompt"].split()[0]) for row in part} for part in (train, test))
    assert (len(train_ids), len(test_ids), train_ids & test_ids, result.shared_prompts) == (15, 5, set(), 0)
    by_column = [row | {"batch": n % 4} for n, row in enumerate(rows)]
    assert rk.split_data(by_column, tmp_path / "by", by="batch", test_fraction=0.25).shared_prompts == 20
    checked = rk.check_data(rows)
    assert (checked.prompts, checked.duplicates["count"]) == (20, 60)
    assert rk.dedupe_data(rows, tmp_path / "deduped.jsonl").kept == 20
    assert rk.remove_overlap(rows, tmp_path / "clean.jsonl", against=tiny.pairs(5)).kept == 60


def test_opposite_verdicts_on_letter_case_are_no_duplicates(tmp_path):
    rows = [{"prompt": "Greet", "chosen": first, "rejected": first.swapcase()} for first in ("HI", "hi")]
    assert rk.dedupe_data(rows, tmp_path / "deduped.jsonl").kept == 2
    assert rk.check_data(rows).contradictions["count"] == 1


def test_random_labels_give_no_held_out_accuracy(models, tmp_path):
    rng = random.Random(0)
    responses = ([" ".join(rng.choices(tiny.WORDS, k=3)) for _ in range(2)] for _ in range(80))
    rows = [{"prompt": f"{n} so", "chosen": one, "rejected": other} for n, (one, other) in enumerate(responses)]
    settings = {"eval_fraction": 0.4, "epochs": 10, "batch_size": 32, "learning_rate": 0.01, "eval_every": 999}
    run = rk.train_rm(model=models.get(), data=respelt(rows), output=tmp_path, **settings)
    assert run.data["held_out"] == 32 * 4
    assert run.after["accuracy"] < 0.7
    assert complete_keys(tmp_path) == keys(rows) - keys(tiny.read_jsonl(tmp_path / "held_out.jsonl"))


def test_evaluation_rows_with_a_training_prompt_are_left_out_and_counted(models, tmp_path):
    rows = tiny.pairs(12)
    usual = {"model": models.get(), "data": rows[:8], **QUICK}
    mixed = rk.train_rm(eval_data=[*respelt(rows[:2]), *rows[8:]], output=tmp_path / "mixed", **usual)
    assert mixed.after == rk.train_rm(eval_data=rows[8:], output=tmp_path / "clean", **usual).after
    assert [note["count"] for note in mixed.data["notes"].values()] == [8]
    all_seen = rk.train_rm(eval_data=respelt(rows[:2]), output=tmp_path / "seen", **usual)
    assert "Training-prompt accuracy" in repr(all_seen)
    assert "Held-out" not in repr(all_seen)


def test_the_record_follows_a_model_wherever_it_goes(models, tmp_path):
    rows = tiny.pairs(20)
    sft = rk.align("sft", model=models.get(), data=rows[:8], output=tmp_path / "sft", report_samples=0, **QUICK)
    reward = rk.train_rm(model=sft.output, data=rows[8:16], output=tmp_path / "reward", lora_rank=2, **QUICK)
    rk.export(reward.output, tmp_path / "export")
    assert complete_keys(sft.output) == keys(rows[:8])
    for folder in (reward.output, reward.output / "adapter", tmp_path / "export"):
        assert complete_keys(folder) == keys(rows[:16])
    assert complete_keys(Path(models.get())) is None
    calls = iter(range(10**6))
    online = {"reward": lambda sample: next(calls), "max_new_tokens": 2, "report_samples": 0, "eval_every": 1}
    policy = rk.align(
        "grpo", model=models.get(), data=rows[:8], eval_data=rows[16:], output=tmp_path / "policy", **online, **QUICK
    )
    assert complete_keys(policy.output / "best") == keys(rows[:8])


def test_a_start_without_a_record_leaves_the_prompts_unknown(tmp_path):
    rk.train_rm(model=STORED / "v1/reward", data=tiny.pairs(8), output=tmp_path, **QUICK)
    assert complete_keys(tmp_path) is None
    assert trained_prompts.recorded(tmp_path).keys == keys(tiny.pairs(8))


@pytest.mark.parametrize("ensemble", ["adapters", "averaged"])
def test_an_ensemble_and_its_members_record_their_prompts(models, tmp_path, ensemble):
    rk.train_rm(model=models.get(), data=tiny.pairs(8), output=tmp_path, members=2, ensemble=ensemble, **QUICK)
    assert complete_keys(tmp_path) == complete_keys(tmp_path / "members/2") == keys(tiny.pairs(8))


def test_a_judge_records_the_prompts_of_its_rows_and_not_its_questions(models, tmp_path):
    model = models.get(max_position_embeddings=512)
    rk.train_judge(model=model, data=tiny.pairs(4), output=tmp_path, dpo=False, **QUICK)
    assert complete_keys(tmp_path) == complete_keys(tmp_path / "stages/sft") == keys(tiny.pairs(4))


def stopped_in_format_1(train, monkeypatch, folder):
    """As the release that wrote format 1 left it."""
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(split, "PROMPT_KEY", split.format_1_key)
        train(callbacks=[stop])
    for file in folder.rglob("run.yaml"):
        record = yaml.safe_load(file.read_text()) | {"format_version": 1}
        del record["began_in_format"]
        for name in ("weight_decay", "template_date", "show_reasoning", "router_aux_loss_coef"):
            record["settings"].pop(name, None)
            record["left_open"].pop(name, None)
        file.write_text(yaml.safe_dump(record))
        file.with_name(trained_prompts.FILE).unlink()
    for ledger in folder.rglob("*.files"):
        ledger.unlink()


@pytest.mark.parametrize("members", [{}, {"members": 2, "ensemble": "models"}])
def test_a_format_1_run_keeps_its_split_through_every_stop_and_stage(models, tmp_path, monkeypatch, members):
    rows = respelt(tiny.pairs(6))
    usual = {"model": models.get(), "data": rows, "output": tmp_path, "eval_fraction": 0.25, "save_every": 1}

    def train(**changes):
        return rk.train_rm(**usual, **QUICK, **members, **changes)

    stopped_in_format_1(train, monkeypatch, tmp_path)
    with pytest.raises(SystemExit):
        train(callbacks=[stop])
    run = train()
    own, held_out = split.hold_out(
        DiskDataset(Row("prompt", "", row["prompt"]) for row in rows), 0.25, split.format_1_key
    )
    for file in tmp_path.rglob("held_out.jsonl"):
        assert [row["prompt"] for row in tiny.read_jsonl(file)] == [row.prompt for row in held_out]
    assert run.data["held_out"] == 6
    assert complete_keys(tmp_path) == {row.prompt_key for row in own}
    assert train(overwrite=True).data["held_out"] == 8


@pytest.mark.parametrize(("given", "expected"), [({}, 0.25), ({"weight_decay": 0.5}, 0.5)])
def test_a_format_1_run_keeps_its_defaults_unless_told(models, tmp_path, monkeypatch, given, expected):
    def train(**changes):
        usual = {"model": models.get(), "data": tiny.pairs(8), "report_samples": 0, "save_every": 1}
        return rk.align("dpo", output=tmp_path, **usual, **QUICK, **changes)

    def recorded():
        return yaml.safe_load((tmp_path / "run.yaml").read_text())["settings"]["weight_decay"]

    stopped_in_format_1(train, monkeypatch, tmp_path)
    monkeypatch.setattr(OfflineSettings, "format_1_defaults", {"weight_decay": 0.25})
    with pytest.raises(SystemExit):
        train(callbacks=[stop], **given)
    train(**given)
    assert recorded() == expected
    train(overwrite=True)
    assert recorded() == 0
