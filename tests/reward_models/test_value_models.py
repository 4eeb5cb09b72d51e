import pytest

import rewardkit as rk
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.detection import parse

ROW = {"prompt": "a tree", "completions": ["cat", "dog", "red"], "step_values": [0, None, 0.75], "label": None}


def test_values_after_a_zero_are_kept_and_written_back():
    row = parse(ROW, {}, {}, "", "")
    assert row.step_labels == (0, None, 0.75)
    assert row.desirable is None
    assert list(own_layout.records([row])) == [ROW]


@pytest.mark.parametrize("value", [-1, 1.5, "high"])
def test_a_value_outside_0_to_1_is_refused(value):
    with pytest.raises(rk.InputError, match="from 0 to 1"):
        parse(ROW | {"step_values": [value]}, {}, {}, "", "")


def test_a_process_model_refuses_values(models, tmp_path):
    with pytest.raises(rk.InputError, match="--kind value"):
        rk.train_rm(kind="process", model=models.get(), data=[ROW], output=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("head", "loss"), [("generative", "cross-entropy"), ("classifier", "squared")])
def test_a_prefix_gets_the_mean_of_its_targets(models, tmp_path, head, loss):
    rows = [ROW | {"step_values": [first, None, 0.75]} for first in (0, 0.4)]
    budget = {"epochs": 60, "batch_size": 2, "learning_rate": 3e-3, "eval_data": rows, "save_every": 0}
    run = rk.train_rm(kind="value", head=head, loss=loss, model=models.get(), data=rows, output=tmp_path, **budget)
    prefixes = [rk.Sample("a tree", text, finished=False) for text in ("cat\n\n", "cat\n\ndog\n\nred")]
    assert [score.value for score in rk.load(tmp_path).score(prefixes)] == pytest.approx([0.2, 0.75], abs=0.08)
    assert run.summary["after"]["value_rmse"] == pytest.approx((2 * 0.2**2 / 4) ** 0.5, abs=0.03)
    assert "the best constant has 0.309" in str(run)
