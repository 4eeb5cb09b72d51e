"""Commands that label, pick or fit on pairs leave out and count those with a truncated response."""

import pytest
import tiny

import rewardkit as rk
from rewardkit.preference.layouts.unfinished import READ_IN_PART, UNFINISHED


def first_ten(sample):
    """It reads ten characters, and pays for each."""
    return rk.Score(len(sample.response[:10]), truncated=len(sample.response) > 10)


class Longer(rk.Comparator):
    def compare(self, pairs):
        return [
            rk.Verdict(float(len(first.response) > len(second.response)), truncated=len(first.response) > 10)
            for first, second in pairs
        ]


SHORT = {"prompt": "whole", "chosen": "aaa", "rejected": "a"}
LONG = {"prompt": "long", "chosen": "a" * 20, "rejected": "aa"}


@pytest.mark.parametrize("reward", [first_ten, Longer])
def test_a_pair_that_the_reward_read_in_part_gets_no_label(tmp_path, reward):
    result = rk.label_data([SHORT, LONG], tmp_path / "out.jsonl", reward=reward)
    assert [item["prompt"] for item in result.items] == ["whole"]
    assert (result.pairs, result.truncated, result.notes[READ_IN_PART]["count"]) == (2, 1, 1)
    assert rk.evaluate(reward, [SHORT, LONG]).truncated == 1


def test_a_response_that_generate_marked_as_unfinished_is_neither_judged_nor_labelled(tmp_path):
    rows = [
        {"prompt": "list", "responses": ["a", "cut", "bb"], "finished": [True, False, True]},
        {"prompt": "scored", "responses": ["cut", "a", "bb"], "scores": [1, 2, 3], "finished": [False, True, True]},
        {"prompt": "pair", "chosen": "a", "rejected": "cut", "chosen_finished": True, "rejected_finished": False},
        {"prompt": "kept", "chosen": "a", "rejected": "bb", "chosen_finished": True, "rejected_finished": True},
    ]
    judged = set()
    result = rk.label_data(
        rows, tmp_path / "out.jsonl", reward=lambda sample: judged.add(sample.response) or len(sample.response)
    )
    labelled = [(item["prompt"], item["chosen"], item["rejected"]) for item in result.items]
    assert labelled == [(prompt, "bb", "a") for prompt in ("list", "scored", "kept")]
    assert (result.pairs, result.truncated, judged) == (8, 5, {"a", "bb"})
    assert rk.label_data(tmp_path / "out.jsonl", tmp_path / "again.jsonl", reward=first_ten).written == 3
    selected = rk.select_data(rows, tmp_path / "selected.jsonl", reward=first_ten, count=8)
    assert (selected.written, selected.notes[UNFINISHED]["count"]) == (3, 5)


def test_the_marks_are_read_from_a_table(tmp_path):
    table = tmp_path / "pairs.csv"
    table.write_text("prompt,chosen,rejected,Chosen Finished\np,aa,b,FALSE\n")
    with pytest.raises(rk.InputError, match=r"no pair is left.*--max-new-tokens"):
        rk.label_data(table, tmp_path / "out.jsonl", reward="length")


def test_picking_does_not_take_a_truncated_pair_for_a_tie(tmp_path):
    rows = [SHORT, {"prompt": "long", "chosen": "a" * 20, "rejected": "a" * 15}]
    selected = rk.select_data(rows, tmp_path / "selected.jsonl", reward=first_ten, count=1)
    assert [item["prompt"] for item in selected.items] == ["whole"]
    filtered = rk.filter_data(rows, tmp_path / "kept.jsonl", reward=first_ten, max_gap=5)
    assert [row["prompt"] for row in tiny.read_jsonl(tmp_path / "kept.jsonl")] == ["whole"]
    assert filtered.notes[READ_IN_PART]["count"] == 1


def test_truncated_pairs_do_not_move_a_calibration():
    rows = [{"prompt": f"{n}", "chosen": "a" * (n % 6 + 2), "rejected": "aaa"} for n in range(18)]
    with_long = rk.calibrate(first_ten, rows + [LONG] * 5, length=False)
    assert with_long.temperature == rk.calibrate(first_ten, rows, length=False).temperature
    assert with_long.notes[READ_IN_PART]["count"] == 5
