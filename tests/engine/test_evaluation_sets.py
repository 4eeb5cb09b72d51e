"""Several evaluation sets are measured together, as one set is, and apart."""

import datasets
import jobs
import pytest
import tiny

import rewardkit as rk

ONE_STEP = {"max_steps": 1}


def figures(evaluation, name=None):
    prefix = f"sets/{name}/" if name else ""
    own = {key.removeprefix(prefix): value for key, value in evaluation.items() if key.startswith(prefix)}
    return {
        key: value
        for key, value in own.items()
        if isinstance(value, int | float) and not key.startswith(("sets/", "step"))
    }


@pytest.mark.slow
@pytest.mark.parametrize("job", ["reward", "mixture-frozen", "process", "dpo"])
def test_each_set_has_the_figures_that_it_would_have_alone(models, tmp_path, job):
    rows = jobs.JOBS[job][1].get("rows", tiny.pairs)(20, seed=1)[11:]
    sets = {"few": rows[:3], "more": rows[3:]}
    run = jobs.run(job, models.get(), tmp_path / "both", **ONE_STEP, eval_data=sets)
    for name, data in ((None, rows), ("more", sets["more"])):
        alone = jobs.run(job, models.get(), tmp_path / str(name), **ONE_STEP, eval_data=data)
        assert figures(run.after, name) == pytest.approx(figures(alone.after), abs=1e-5)
    assert figures(run.after, "few")["loss"] != figures(run.after, "more")["loss"]
    assert (run.output / "rewardkit.json").read_text() == (tmp_path / "None/rewardkit.json").read_text()
    assert rows[0]["prompt"] not in (run.output / "run.yaml").read_text()


@pytest.mark.slow
def test_a_model_that_caches_its_held_out_outputs_measures_each_set(models, tmp_path):
    rows = [
        {"prompt": pair["prompt"], "response": pair[side], "rating": rating}
        for pair in tiny.pairs(12)
        for side, rating in (("chosen", 5), ("rejected", 1))
    ]
    sets = {"first": rows[12:18], "second": rows[18:]}
    settings = {"kind": "regression", "data": rows[:12], "eval_data": sets, "keep_checkpoints": 1}
    run = jobs.run("reward", models.get(), tmp_path, **ONE_STEP, **settings)
    reward = rk.load(run.checkpoints[0])
    for name, part in sets.items():
        scores = reward.score([rk.Sample(row["prompt"], row["response"]) for row in part])
        errors = [abs(score.value - row["rating"]) for score, row in zip(scores, part, strict=True)]
        assert run.after[f"sets/{name}/mae"] == pytest.approx(sum(errors) / len(errors), abs=1e-4)


def test_an_online_run_reports_each_file_from_one_round_of_sampling(models, tmp_path):
    rows = tiny.pairs(16, seed=1)[11:]
    files = [tiny.write_jsonl(tmp_path / "maths.jsonl", rows[:2]), tiny.write_jsonl(tmp_path / "chat.jsonl", rows[2:])]
    run = jobs.run("grpo", models.get(), tmp_path / "run", **ONE_STEP, eval_data=files, monitor="length")
    lines = [line for line in tiny.read_jsonl(run.output / "rollouts.jsonl") if line["split"] == "held-out"]
    assert len(lines) == 2 * 5 * 3
    for name, part in (("maths", lines[15:21]), ("chat", lines[21:])):
        for key in ("reward", "monitor"):
            assert run.after[f"sets/{name}/{key}"] == pytest.approx(sum(line[key] for line in part) / len(part))
        assert name in repr(run)


@pytest.mark.slow
def test_an_ensemble_reports_each_set(models, tmp_path):
    rows = tiny.pairs(20, seed=1)[11:]
    sets = {"few": datasets.Dataset.from_list(rows[:3]), "more": datasets.Dataset.from_list(rows[3:])}
    run = jobs.run("reward", models.get(), tmp_path, **ONE_STEP, eval_data=sets, members=2)
    assert run.after["sets/more/accuracy"] == rk.evaluate(run, rows[3:]).score
    assert (run.after["sets/few/accuracy_rows"], run.after["accuracy_rows"]) == (3, 9)


def test_sets_get_distinct_names_and_an_empty_one_is_pointed_out(models, tmp_path):
    rows = tiny.pairs(15, seed=1)[11:]
    (tmp_path / "other").mkdir()
    files = [tiny.write_jsonl(tmp_path / name, rows) for name in ("test.jsonl", "other/test.jsonl")]
    run = jobs.run("reward", models.get(), tmp_path / "run", **ONE_STEP, eval_data=[*files, rows, tiny.pairs(2)])
    assert {key.split("/")[1] for key in run.after if "/" in key} == {"test-1", "test-2", "set-3"}
    assert any("set set-4 has no figures" in warning for warning in run.warnings)


def test_the_splits_of_one_data_set_are_not_sets(models, tmp_path):
    split = datasets.Dataset.from_list(tiny.pairs(14, seed=1)[11:])
    splits = datasets.DatasetDict({"test": split, "validation": split})
    run = jobs.run("reward", models.get(), tmp_path, **ONE_STEP, eval_data=splits)
    assert run.after["accuracy_rows"] == 3
    assert not any("/" in key for key in run.after)


def test_a_fault_names_its_set(models, tmp_path):
    with pytest.raises(rk.InputError, match="the evaluation set b: data, row 1"):
        jobs.run("reward", models.get(), tmp_path, eval_data={"a": tiny.pairs(2), "b": [{"prompt": "p"}]})
    with pytest.raises(rk.InputError, match="a name with no slash"):
        jobs.run("reward", models.get(), tmp_path, eval_data={"a/b": tiny.pairs(2)})
