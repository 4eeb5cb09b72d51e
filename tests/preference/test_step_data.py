"""Step-level labels in the layouts of TRL, ProcessBench, PRM800K and Math-Shepherd."""

import json

import pandas
import pytest
from data_files import converted, reader

import rewardkit as rk

OWN = {"prompt": "Q", "completions": ["a", "b\n\nb", "c"], "labels": [True, False, None], "label": False}


def rated(*ratings, chosen=None, human=None):
    completions = [{"text": text, "rating": rating} for text, rating in ratings]
    return {"completions": completions, "chosen_completion": chosen, "human_completion": human}


def prm800k(steps, ending, **question):
    return {"question": {"problem": "Q", **question}, "label": {"steps": steps, "finish_reason": ending}}


SAME_SOLUTION = {
    "trl": {"prompt": "Q", "completions": OWN["completions"], "labels": [True, False, True]},
    "short labels": {"prompt": "Q", "steps": OWN["completions"], "labels": [1, 0]},
    "processbench": {"problem": "Q", "steps": OWN["completions"], "label": 1, "final_answer_correct": False},
    "prm800k": prm800k(
        [rated(("a", 0), chosen=0), rated(("x", 1), ("b\n\nb", -1))],
        "found_error",
        pre_generated_steps=OWN["completions"],
    ),
}


@pytest.mark.parametrize("record", SAME_SOLUTION.values(), ids=SAME_SOLUTION)
def test_each_layout_gives_one_response_and_no_label_after_the_first_error(record):
    [row] = reader([record]).rows([record])
    assert (row.responses, row.meta, row.first_error) == (("a\n\nb\n\nb\n\nc",), {"steps": OWN["completions"]}, 1)
    assert converted([record]) == converted([OWN]) == [OWN]


def test_math_shepherds_signs_become_step_labels():
    text = "How much? Step 1: 2 + 2 - 1 {}\nStep 2: так {}\nStep 3: 3 {}"
    [row] = converted([{"input": text.format(*["ки"] * 3), "label": text.format(*"+-+"), "task": "GSM8K"}])
    steps = ["Step 1: 2 + 2 - 1", "Step 2: так", "Step 3: 3"]
    assert row == {"prompt": "How much?", "completions": steps, "labels": OWN["labels"], "label": True, "task": "GSM8K"}


def test_prm800k_follows_the_labellers_choices_and_knows_no_verdict_on_an_unfinished_solution():
    steps = [rated(("x", -1), ("a", 1), chosen=1), rated(("y", -1), human={"text": "b"})]
    rows = converted(
        [prm800k(steps, ending, ground_truth_answer="4") for ending in ("solution", "give_up", "bad_problem")]
    )
    assert rows[0] == {"prompt": "Q", "completions": ["a", "b"], "labels": [True] * 2, "label": True, "reference": "4"}
    assert [(row["labels"], row["label"]) for row in rows[1:]] == [([True] * 2, None), ([None] * 2, None)]
    assert converted(rows) == rows


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_tables_keep_soft_labels_gaps_and_rationales(tmp_path, suffix):
    rows = [{**OWN, "labels": [0.25, None, 0.0], "rationales": ["r", None, "s"]}, {**OWN, "labels": [1.0, 0.0, None]}]
    table = pandas.DataFrame(rows)
    path = tmp_path / f"steps.{suffix}"
    getattr(table, f"to_{suffix}")(path, index=False)
    assert converted(path) == converted(table) == rows


def test_other_layouts_keep_their_meaning():
    beside_a_response = {"prompt": "Q", "response": "a b", "label": True, "steps": ["a", "b"]}
    assert converted([beside_a_response]) == [beside_a_response]
    assert converted([{"prompt": "Q", "completions": ["a", "b"]}]) == [{"prompt": "Q", "responses": ("a", "b")}]
    assert converted([{"prompt": "Q", "steps": 3}]) == [{"prompt": "Q", "steps": 3}]
    [row] = converted([{"prompt": "Q", "completions": ["a", "b"], "labels": [1, 0]}], columns="responses=completions")
    assert row["responses"] == ("a", "b")


def test_columns_and_labels_can_be_mapped():
    record = {"ask": "Q", "lines": OWN["completions"], "marks": [0, -1, 1]}
    assert converted([record], columns="prompt=ask,steps=lines,labels=marks", labels="1=up,0=up,-1=down") == [OWN]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({**OWN, "labels": [1] * 4}, "3 steps have 4 labels"),
        ({**OWN, "labels": [1, -1]}, "--labels"),
        ({**OWN, "labels": [2]}, "from 0 to 1"),
        ({**OWN, "completions": ["a", None, "c"]}, "list of texts"),
        ({"problem": "Q", "steps": ["a"], "label": 1}, "first wrong step"),
        ({"problem": "Q", "steps": [], "label": -1}, "empty"),
        ({"input": "Q Step 1: a ки", "label": "Q Step 1: b +"}, "the same"),
        (prm800k([{"completions": []}], "solution"), "PRM800K"),
    ],
)
def test_bad_rows_are_named(record, message):
    with pytest.raises(rk.InputError, match=f"row 1: .*{message}"):
        converted([record])


def test_the_published_files_are_read_as_they_come(real_data):
    data = real_data / "data"
    records = json.loads((data / "processbench/gsm8k.json").read_text())
    rows = list(reader(records).rows(records))
    assert [(row.first_error, row.desirable) for row in rows] == [
        (record["label"], record["final_answer_correct"]) for record in records
    ]
    result = rk.check_data(data / "prm_format_samples/samples_math-shepherd.jsonl")
    assert result.summary["steps"] == {"right": 5, "wrong": 7, "unlabelled": 13}
    assert [row["label"] for row in converted(data / "prm_format_samples/samples_prm800k.jsonl")] == [
        True,
        False,
        True,
        None,
        True,
    ]
