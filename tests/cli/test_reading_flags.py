"""The flags that say how a file is read reach every file of a command, and never bar a resume."""

import pytest
import tiny
from data_files import PAIR, converted, saved

import rewardkit as rk
from rewardkit.preference import limits

LLMBAR = "input,output_1,output_2,label\nGdzie łąka?,łąka jest tam,nie,1\n".encode("cp1250")


def test_a_benchmarks_file_takes_an_encoding(tmp_path):
    path = saved(tmp_path, "a.csv", LLMBAR)
    with pytest.raises(rk.InputError, match="--encoding"):
        rk.evaluate("length", path, benchmark="llmbar")
    assert rk.evaluate("length", path, benchmark="llmbar", encoding="cp1250").items[0]["chosen"] == "łąka jest tam"


@pytest.mark.parametrize("settings", [{}, {"benchmark": "llmbar"}])
def test_the_test_set_of_overlap_takes_an_encoding(tmp_path, settings):
    rows = [PAIR, PAIR | {"prompt": "Gdzie łąka?"}]
    against = saved(tmp_path, "a.csv", LLMBAR)
    result = rk.remove_overlap(rows, tmp_path / "out.jsonl", against=against, encoding="cp1250", **settings)
    assert result.items == [PAIR]


def test_recorded_scores_share_a_decimal_mark():
    rows = [{"prompt": "Q", "responses": ["a", "b"], "ranks": [1, 2]}]
    recorded = [{"scores": ["1.250", "8,5"]}]
    with pytest.raises(rk.InputError, match="--decimal"):
        rk.evaluate(data=rows, recorded=recorded)
    assert rk.evaluate(data=rows, recorded=recorded, decimal="comma").score == 1


def test_a_run_resumes_with_other_reading_flags_only_if_its_rows_stay(tmp_path, models):
    def stop(*_):
        raise KeyboardInterrupt

    rows = [row | {"input": "more"} for row in tiny.pairs(8)]
    settings = {"model": models.get(), "data": rows, "output": tmp_path / "run", "max_steps": 2, "batch_size": 2}
    with pytest.raises(KeyboardInterrupt):
        rk.train_rm(**settings, columns="input=", callbacks=[stop])
    with pytest.raises(rk.InputError, match="the data has changed"):
        rk.train_rm(**settings, columns="input=input")
    assert rk.train_rm(**settings, columns="input=,context=", encoding="cp1252").steps == 2


def test_a_list_with_too_many_pairs_to_write_can_still_be_measured(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PAIRS_BYTES", 1000)
    rows = [{"prompt": "Q", "ranked": ["a " * size for size in range(20, 0, -1)]}]
    with pytest.raises(rk.InputError, match=r"row 1: its 20 responses make 190 pairs.*Split it"):
        converted(rows)
    assert rk.evaluate("length", rows).score == 1
