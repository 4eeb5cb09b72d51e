import pytest
import tiny

import rewardkit as rk
from rewardkit.extend import read_prompts, run_stage


def test_a_finished_stage_is_skipped_unless_it_would_come_out_otherwise(tmp_path):
    calls = []

    def command(output, **settings):
        calls.append(settings)
        output.write_text("done")

    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    output = tmp_path / "round/rows.jsonl"
    settings = {"model": model, "data": [{"prompt": "Q"}], "reward": len}
    assert run_stage(command, output, **settings) == output
    assert run_stage(command, output, **settings, micro_batch_tokens=64) == output
    for change in ({"seed": 1}, {"data": [{"prompt": "R"}]}, {"reward": max}):
        with pytest.raises(rk.InputError, match=f"another `{next(iter(change))}`"):
            run_stage(command, output, **settings | change)
    (model / "config.json").write_text('{"trained": "again"}')
    with pytest.raises(rk.InputError, match="another `model`"):
        run_stage(command, output, **settings)
    assert calls == [settings]

    output.unlink()
    run_stage(command, output, **settings)
    assert len(calls) == 2


@pytest.mark.parametrize(("name", "value"), [("data", "{}"), ("reward", "{}:score")])
def test_a_finished_stage_is_refused_once_a_file_that_it_read_has_changed(tmp_path, name, value):
    def command(output, **settings):
        output.write_text("done")

    file = tmp_path / "input"
    settings = {"output": tmp_path / "rows.jsonl", name: value.format(file)}
    for _ in range(2):
        file.write_text("first")
        run_stage(command, **settings)
    file.write_text("other")
    with pytest.raises(rk.InputError, match=f"another `{name}`"):
        run_stage(command, **settings)


def test_an_outage_stops_the_script_which_then_asks_again(models, tmp_path):
    output = tmp_path / "rows.jsonl"
    settings = {"model": models.get(), "data": tiny.pairs(8), "max_new_tokens": 2, "reward": Flaky()}
    with pytest.raises(rk.ScoringError, match="2 of the 8 responses"):
        run_stage(rk.generate, output, **settings)
    run_stage(rk.generate, output, **settings)
    assert [row["scores"] for row in tiny.read_jsonl(output)] == [[1]] * 8
    run_stage(rk.generate, output, **settings)
    assert Flaky.calls == 10


class Flaky(rk.Reward):
    calls = 0

    def score(self, samples):
        numbers = range(Flaky.calls, Flaky.calls + len(samples))
        Flaky.calls += len(samples)
        return [rk.Score(None, "the server is down") if number < 2 else rk.Score(1) for number in numbers]


def test_a_stage_with_no_rows_is_refused(tmp_path):
    with pytest.raises(rk.InputError, match="gave it no rows"):
        run_stage(rk.align, tmp_path / "run", data=[])


def test_prompts_are_read_from_any_layout(tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"task": "Q", "reference": "4", "level": 2}])
    assert read_prompts(file, columns={"prompt": "task"}) == [{"prompt": "Q", "reference": "4", "level": 2}]
