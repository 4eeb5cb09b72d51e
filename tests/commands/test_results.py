"""Results as tables, and runs that are opened again."""

import shutil

import jobs
import pytest
import tiny
from stored_examples import STORED

import rewardkit as rk


def test_a_run_that_is_loaded_is_the_run_that_was_returned(models, tmp_path):
    run = jobs.run("reward", models.get(), tmp_path, max_steps=2, eval_every=1)
    loaded = rk.Run.load(str(tmp_path))
    assert (repr(loaded), loaded.summary, loaded.checkpoints) == (repr(run), run.summary, [])
    assert loaded.to_pandas()["loss"].tolist() == [line["loss"] for line in run.metrics]
    assert loaded.to_pandas("evaluations").to_dict("records") == run.evaluations


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_runs_of_earlier_releases_load(version):
    for name in ("reward", "mixture", "critique", "process", "models", "heads", "policy", "online", "judge"):
        run = rk.Run.load(STORED / version / name)
        assert repr(run).startswith("Trained")
        assert run.metrics[-1]["step"] >= 2
    assert "Unfinished  align ppo, with 1 steps" in repr(rk.Run.load(STORED / version / "unfinished-run"))
    with pytest.raises(rk.InputError, match="not the folder of a training run"):
        rk.Run.load(STORED / version / "evaluation-of-length")


def test_a_run_that_was_killed_in_the_middle_of_a_line_of_its_log_loads(tmp_path):
    folder = shutil.copytree(STORED / "v2/unfinished-run", tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "lo')
    assert [line["step"] for line in rk.Run.load(folder).metrics] == [1]


def test_a_result_gives_its_items_or_else_its_summary_as_a_table():
    result = rk.evaluate("length", tiny.pairs(3))
    assert result.to_pandas().to_dict("records") == result.items
    assert rk.check_data(tiny.pairs(3)).to_pandas()["pairs"].tolist() == [3]
