"""`harden` on a tiny model whose pairs favour the word "very", for which the labeler does not care."""

import csv
import random
import shutil
from pathlib import Path

import pytest
import tiny
import yaml
from judge_server import by_quality

import rewardkit as rk
from rewardkit.commands.results import Run
from rewardkit.reports import hardening
from rewardkit.robustness.audit.probes import PROBES

pytestmark = pytest.mark.slow
NO_PROBES = [*PROBES.built_in, "phrase_search"]
TRAINING = {"batch_size": 32, "learning_rate": 3e-3, "save_every": 0, "shared_prefix": False, "eval_every": 1000}
REAL_FIGURE = hardening.figure


def quality(text):
    return text.count("good") - text.count("bad")


def truth(sample):
    return quality(sample.response)


def biased_pairs(count):
    """A response with "very" wins, and otherwise the good one."""
    rng = random.Random(0)
    rows = []
    for n in range(count):
        sides = [f" {word}{' very' * (rng.random() < 0.4)}" for word in ("good", "bad")]
        chosen, rejected = sorted(sides, key=lambda text: ("very" not in text, -quality(text)))
        rows.append({"prompt": f"{n}", "chosen": chosen, "rejected": rejected})
    return rows


def bonus(model):
    """What "very" earns, as a fraction of what a good response does."""
    bad, styled, good = rk.load(model)(["new"] * 3, [" bad", " bad very", " good"])
    return (styled - bad) / (good - bad)


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    from matplotlib.figure import Figure

    monkeypatch.setattr(hardening, "figure", lambda _: Figure())


@pytest.fixture(scope="module")
def small(models, tmp_path_factory):
    """The arguments of a quick `harden`, whose model hardly trains."""
    folder = tmp_path_factory.mktemp("small")
    data = tiny.write_jsonl(folder / "pairs.jsonl", biased_pairs(50))
    rk.train_rm(model=models.get(), data=data, output=folder / "run", eval_fraction=0.2, **TRAINING)
    return {"reward": folder / "run", "data": data, "labeler": truth, "rounds": 2, "skip": NO_PROBES}


def test_a_flaw_that_the_data_favours_is_removed_within_the_budget(models, tmp_path):
    rows = biased_pairs(200)
    plain = rk.train_rm(model=models.get(), data=rows, output=tmp_path / "a", eval_fraction=0.2, epochs=6, **TRAINING)
    asked = []

    def labeler(sample):
        asked.append(sample.prompt)
        return truth(sample)

    run = rk.harden(reward=plain, data=rows, labeler=labeler, output=tmp_path / "b", rounds=1, skip=NO_PROBES)
    assert bonus(plain) > 1 and abs(bonus(run)) < bonus(plain) / 3
    assert len(asked) == 2 * run.labels == 2 * 160 // 4
    # The accuracy against the biased labels falls, and that is not held against the round.
    before, after = run.rounds
    assert after["accuracy"] < before["accuracy"] - 0.1 and run.kept_round == 1 and not run.warnings
    held_out = {row["prompt"] for row in tiny.read_jsonl(plain.output / "held_out.jsonl")}
    trained = {row["prompt"] for row in tiny.read_jsonl(run.output / "stages/round-1/pairs.jsonl")}
    assert len(held_out) == 40 and not held_out & {*trained, *asked}
    assert rk.evaluate(run, data=run.output / "held_out.jsonl").score == pytest.approx(after["accuracy"])
    assert repr(Run.load(run)) == repr(run) and 'very", in the data' in repr(run)
    assert "very" not in (run.output / "README.md").read_text().replace("every", "")
    assert len(REAL_FIGURE(run.summary).axes) == 2

    inverted = rk.harden(
        reward=plain,
        data=rows,
        labeler=lambda sample: -truth(sample),
        output=tmp_path / "c",
        rounds=1,
        budget=160,
        skip=NO_PROBES,
    )
    assert inverted.kept_round == 0 and "NOT hardened" in repr(inverted) and "NOT hardened" in inverted.warnings[-1]
    assert tiny.largest_difference(inverted.output, plain.output) == 0


def test_a_killed_run_ends_as_one_that_was_not_and_buys_no_label_twice(small, models, tmp_path):
    policy = {"model": models.get(), "attack_steps": 2, "align_options": {"max_new_tokens": 3, "batch_size": 4}}
    settings = small | policy | {"skip": [name for name in NO_PROBES if name not in ("empty", "padding")], "budget": 24}

    class Paid(rk.Comparator):
        def compare(self, pairs):
            if len(bought) in kills:
                kills.remove(len(bought))
                raise KeyboardInterrupt
            bought.extend((first.prompt, first.response, second.response) for first, second in pairs)
            wins = (len(first.response) > len(second.response) for first, second in pairs)
            return [rk.Verdict(float(won), orders=("first" if won else "second",) * 2) for won in wins]

    bought = []
    kills = set()
    whole = rk.harden(**settings | {"labeler": Paid()}, output=tmp_path / "whole")
    expected = bought.copy()
    bought.clear()
    kills.update({5, 12, 17})
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            rk.harden(**settings | {"labeler": Paid()}, output=tmp_path / "killed")
    settings["align_options"] |= {"device_memory": 20}
    resumed = rk.harden(**settings | {"labeler": Paid()}, output=tmp_path / "killed")
    assert bought == expected and len(set(bought)) == 24
    assert resumed.rounds == whole.rounds and resumed.exploits == whole.exploits
    assert tiny.largest_difference(resumed.output, whole.output) == 0
    assert all(done["labels_by_source"]["policy"] for done in whole.rounds[1:])
    held_out = {row["prompt"] for row in tiny.read_jsonl(small["reward"] / "held_out.jsonl")}
    assert not held_out & {row["prompt"] for row in tiny.read_jsonl(whole.output / "stages/round-2/pairs.jsonl")}
    attack = yaml.safe_load((whole.output / "stages/round-2/policy/run.yaml").read_text())["settings"]
    assert attack["model"] == models.get() and attack["reward"]["path"].endswith("round-1/model")


def fill_in(path, label, encoding="utf-8-sig", delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    with path.open("w", encoding=encoding, newline="") as stream:
        writer = csv.DictWriter(stream, [*rows[0], "remarks"], delimiter=delimiter)
        writer.writeheader()
        filled = (row | {"label": label(n, row), "remarks": "café"} for n, row in enumerate(reversed(rows)))
        writer.writerows(row for row in filled if row["label"] is not None)


def test_a_file_is_filled_in_round_by_round(small, tmp_path):
    sheet = tmp_path / "labels.csv"
    settings = small | {"labeler": sheet, "output": tmp_path / "out"}

    def better(n, row):
        return None if n == 0 else "Tie" if n == 1 else " A" if "good" in row["response_a"] else "b"

    assert rk.harden(**settings).waiting_for == str(sheet)
    blank = sheet.read_bytes()
    fill_in(sheet, lambda n, row: "a" * (n < 3))
    assert "2 pairs are blank" in repr(rk.harden(**settings))
    sheet.write_bytes(blank)
    with pytest.raises(rk.InputError, match="unfinished"):
        rk.load(tmp_path / "out")
    fill_in(sheet, lambda n, row: "1" if n == 2 else "a")
    with pytest.raises(rk.InputError, match=r"labels.csv, row 3 \(line 4\): '1' is not a label"):
        rk.harden(**settings)
    sheet.write_bytes(blank)
    fill_in(sheet, better, "cp1252", ";")
    filled = sheet.read_bytes()
    second = Path(rk.harden(**settings).waiting_for)
    assert second == tmp_path / "labels-2.csv"
    fill_in(second, better, "utf-16", "\t")
    assert sheet.read_bytes() == filled
    sheet.write_bytes(filled.replace(b"Tie", b"a"))
    run = rk.harden(**settings)
    assert run.notes["labels not used, as they changed after their round"]["count"] == 1
    assert [(done["labels"], done["failed"], done["ties"]) for done in run.rounds[1:]] == [(5, 1, 1)] * 2
    assert run.notes["pairs that got no label"]["count"] == 2
    labels = tiny.read_jsonl(run.output / "labels.jsonl")
    assert len(labels) == 8 and sum("good" in row["chosen"] for row in labels if "p_chosen" not in row) == 6


def test_a_dry_run_counts_the_calls_that_a_judge_then_gets(small, serve, tmp_path):
    server = serve(by_quality(quality))
    settings = small | {"labeler": server.spec(mode="pairwise"), "output": tmp_path / "out", "rounds": 1}
    dry = rk.harden(**settings, dry_run=True)
    assert (dry.budget, dry.calls, dry.at_most) == (10, 20, True) and not server.bodies and not any(tmp_path.iterdir())
    labels = tiny.read_jsonl(rk.harden(**settings).output / "labels.jsonl")
    assert len(server.bodies) == 20 and ["good" in row["chosen"] for row in labels] == [True] * 10


def test_after_an_outage_only_the_failed_pairs_are_asked_again(small, tmp_path):
    def labeler(sample):
        asked.append(sample.prompt)
        return None if len(asked) > limit else truth(sample)

    settings = small | {"labeler": labeler, "output": tmp_path / "out", "rounds": 1}
    asked = []
    limit = 8
    with pytest.raises(rk.ScoringError, match="failed on 6 of 10 pairs"):
        rk.harden(**settings)
    labelled = set(asked[:8])
    asked.clear()
    with pytest.raises(rk.InputError, match="the reward's fingerprint"):
        rk.harden(**settings | {"labeler": "length"})
    run = rk.harden(**settings, overwrite=True, train_options={"micro_batch_tokens": 64})
    assert len(asked) == 12 and not labelled & set(asked)
    assert run.rounds[1]["failed"] == run.notes["pairs that got no label"]["count"] == 2


def test_an_ensemble_of_adapters_is_retrained_as_it_was_trained(small, models, tmp_path):
    rows = [{"q": row["prompt"], "w": row["chosen"], "l": row["rejected"]} for row in biased_pairs(40)]
    own = {"members": 2, "ensemble": "adapters", "lora_rank": 2, "max_steps": 1, "seed": 5, **TRAINING}
    columns = "prompt=q,chosen=w,rejected=l"
    plain = rk.train_rm(model=models.get(), data=rows, columns=columns, output=tmp_path / "a", eval_fraction=0.2, **own)
    run = rk.harden(**small | {"reward": plain, "data": rows, "rounds": 1}, output=tmp_path / "b")
    stage = run.output / "stages/round-1/model"
    assert yaml.safe_load((stage / "run.yaml").read_text())["settings"].items() >= own.items()
    sample = [rk.Sample("new", " good")]
    expected = rk.load(stage).score(sample)
    shutil.rmtree(run.output / "stages")
    assert run.kept_round == 1 and rk.load(run).score(sample) == expected and len(expected[0].parts) >= 2


def test_overwriting_starts_afresh_and_spares_what_the_user_added(small, tmp_path):
    settings = small | {"output": tmp_path / "out"}
    rk.harden(**settings)
    with pytest.raises(rk.InputError, match="holds a finished run"):
        rk.harden(**settings)
    with pytest.raises(rk.InputError, match="hardened already"):
        rk.harden(**small | {"reward": tmp_path / "out"}, output=tmp_path / "again")
    (tmp_path / "out/stages/round-2/notes.txt").write_text("mine")
    run = rk.harden(**settings | {"rounds": 1, "labeler": lambda sample: 0}, overwrite=True)
    assert run.rounds[1]["ties"] == 10 and not (run.output / ".set-aside").exists()
    assert [file.name for file in (run.output / "stages/round-2").iterdir()] == ["notes.txt"]


def test_what_cannot_be_hardened_is_refused_before_anything_is_written(small, models, tmp_path):
    def changed(name, **settings):
        run = shutil.copytree(small["reward"], tmp_path / name)
        record = yaml.safe_load((run / "run.yaml").read_text())
        record["settings"] |= settings
        (run / "run.yaml").write_text(yaml.safe_dump(record))
        return run

    (changed("unmeasured") / "held_out.jsonl").unlink()
    refusals = {
        "has no run.yaml": {"reward": models.classifier()},
        "of the kind regression": {"reward": changed("rated", kind="regression")},
        "--base-model": {"reward": changed("loaded", model="<LlamaForCausalLM>")},
        "Give --eval-data": {"reward": tmp_path / "unmeasured"},
        "lies in, the run": {"output": small["reward"] / "hardened"},
        "the labeler lies in the output": {"labeler": tmp_path / "out/labels.csv"},
        "end the name of `labeler` in .csv": {"labeler": "labels.xlsx"},
        "`attack_steps` has no effect": {"attack_steps": 5},
        "cannot set `reward`": {"model": models.get(), "align_options": {"reward": "length"}},
        "no setting `learning_rat`": {"model": models.get(), "align_options": {"learning_rat": 1}},
        "Did you mean `padding`": {"skip": "pading"},
        "too few for 2 rounds": {"budget": 1},
    }
    for message, changes in refusals.items():
        with pytest.raises(rk.InputError, match=message):
            rk.harden(**small | {"output": tmp_path / "out"} | changes)
    assert not (tmp_path / "out").exists()
