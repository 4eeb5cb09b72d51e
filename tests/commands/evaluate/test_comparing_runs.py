"""`compare` on training runs."""

import shutil
from statistics import fmean

import pytest
import tiny

import rewardkit as rk
from rewardkit.reports import plots

PAIRS = tiny.pairs(20)


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    """Two finished runs, and the folder of one that was stopped after step 3."""
    folder = tmp_path_factory.mktemp("runs")

    def train(name, **settings):
        usual = {"data": PAIRS[:16], "eval_data": PAIRS[16:], "eval_every": 2, "max_steps": 4, "report_samples": 0}
        return rk.align("dpo", model=models.get(), output=folder / name, batch_size=2, **usual | settings)

    def stop(metrics):
        if metrics["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("stopped", beta=0.1, callbacks=[stop])
    return train("low", beta=0.1), train("_high$", beta=0.5), folder / "stopped"


def test_it_overlays_the_curves_and_shows_final_figures_and_the_settings_that_differ(runs, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "as_svg", lambda figure: figures.append(figure) or "<svg/>")
    result = rk.compare(list(runs), tmp_path)
    assert result.settings["beta"] == {"low": 0.1, "_high$": 0.5, "stopped": 0.1}
    assert result.settings.keys() <= {"beta", "callbacks"} and not result.warnings
    low, high, stopped = result.items
    assert (low["held_out"], high["held_out"], stopped["held_out"]["step"]) == (runs[0].after, runs[1].after, 2)
    assert high["training"]["loss"] == fmean(line["loss"] for line in runs[1].metrics)
    assert "3 of 4, unfinished" in repr(result) and "Settings that differ" in (tmp_path / "report.html").read_text()
    for figure, log in zip(figures, ("evaluations", "metrics"), strict=True):
        [panel] = (axes for axes in figure.axes if axes.get_title().strip() == "loss")
        drawn = [list(line.get_ydata()) for line in panel.lines]
        assert drawn[:2] == [[line["loss"] for line in getattr(run, log)] for run in runs[:2]] and len(drawn) == 3
        assert len(figure.legends[0].get_texts()) == 3


def test_a_half_written_line_is_left_for_later(runs, tmp_path):
    copy = shutil.copytree(runs[2], tmp_path / "going")
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    assert rk.compare([runs[0], copy]).runs[1]["step"] == 3


def test_it_warns_of_other_data_and_other_methods(runs, models, tmp_path):
    other = rk.train_rm(model=models.get(), data=PAIRS[:4], output=tmp_path, max_steps=1)
    first, second = rk.compare([runs[0], other]).warnings
    assert "rows" in first and "different methods" in second


def test_what_cannot_be_overlaid_is_refused(runs, tmp_path):
    evaluation = rk.evaluate("length", PAIRS, tmp_path / "evaluation")
    for sources, settings, said in [
        ([evaluation, runs[0]], {}, "low is a training run, and .*evaluation is not"),
        ([runs[0], tmp_path / "evaluation"], {}, "Give only runs"),
        ([runs[0], tmp_path / "typo"], {}, "typo does not exist"),
        ([runs[0], runs[0].output], {}, "given twice"),
        (runs[:2], {"benchmark": "llmbar"}, "no effect"),
        (runs[:2], {"output": runs[0].output}, "a training run"),
    ]:
        with pytest.raises(rk.InputError, match=said):
            rk.compare(sources, **settings)
