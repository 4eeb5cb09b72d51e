"""The exports of Argilla and Label Studio give a row for each rater."""

import json

import pytest
from data_files import PAIR, converted, saved

import rewardkit as rk

FIELDS = {"prompt": "Q", "answer1": "bad", "answer2": "good"}
RANKS = [{"value": "answer1", "rank": 2}, {"value": "answer2", "rank": 1}]


def studio(kind, value, data=FIELDS, name="q"):
    done = {"completed_by": "ann", "result": [{"from_name": name, "to_name": "x", "type": kind, "value": value}]}
    return {"id": 1, "data": data, "annotations": [done, done | {"was_cancelled": True}], "predictions": []}


def studio_flat(**answers):
    return {**FIELDS, "id": 1, **answers, "annotator": "ann", "annotation_id": 4, "lead_time": 2.5}


def argilla(name, value):
    responses = {name: [{"value": value, "user_id": "ann"}]}
    suggestions = {name: {"value": "answer1", "score": None, "agent": None}}
    rest = {"metadata": {}, "vectors": {}, "status": "completed", "_server_id": "x"}
    return {"id": 1, "fields": FIELDS, "responses": responses, "suggestions": suggestions, **rest}


def argilla_flat(name, value):
    by_suffix = {"": [value, value], ".users": ["ann", "bo"], ".status": ["submitted", "draft"]}
    responses = {f"{name}.responses{end}": values for end, values in by_suffix.items()}
    return {"id": 1, "status": "pending", "_server_id": "x", **FIELDS, **responses, f"{name}.suggestion": "answer1"}


def argilla_1(value):
    responses = [{"user_id": "ann", "value": value, "status": "submitted"}]
    return {**FIELDS, "q": responses, "q-suggestion": None, "q-suggestion-metadata": {}, "external_id": None}


ITEMS = {"prompt": "Q", "items": [{"id": "x", "title": "1", "body": "bad"}, {"id": "y", "title": "2", "body": "good"}]}


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (studio("pairwise", {"selected": "right"}), {}),
        (studio("pairwise", {"selected": "right"}, FIELDS | {"label": "a"}), {}),
        (studio("choices", {"choices": ["Answer 2"]}, name="preference"), {}),
        (studio("choices", {"choices": ["No"]}), {"columns": "label=q", "labels": "yes=a,no=b"}),
        (studio("ranker", {"ranker": {"q": ["y", "x"]}}, ITEMS), {}),
        (studio_flat(q=[{"selected": "right"}]), {}),
        (studio_flat(q='[{"selected": "right"}]'), {}),
        (studio_flat(winner="B"), {}),
        (argilla("preference", "answer2"), {}),
        (argilla_flat("q", 2), {"columns": "label=q"}),
        (argilla_flat("q", RANKS), {}),
        (argilla_1(RANKS), {}),
        (argilla_1({"value": ["answer1", "answer2"], "rank": [2, 1]}), {}),
    ],
)
def test_each_export_gives_a_pair_and_its_rater(tmp_path, record, settings):
    [row] = converted(saved(tmp_path, "a.json", json.dumps([record])), **settings)
    assert {name: row[name] for name in (*PAIR, "rater")} == PAIR | {"rater": "ann"}
    assert converted([row]) == [row]


def test_an_exports_answers_are_votes_and_the_rest_is_counted(tmp_path):
    task = studio("pairwise", {"selected": "right"})
    task["annotations"].append(task["annotations"][0] | {"completed_by": {"id": 2, "email": "bo"}})
    tasks = [task, {"id": 2, "data": FIELDS | {"prompt": "R", "label": "a"}, "annotations": []}]
    result = rk.evaluate("length", tasks)
    assert (result.rows, [note["count"] for note in result.notes.values()]) == (2, [1, 1])
    assert [rater["rater"] for rater in rk.aggregate_votes(tasks, tmp_path / "out.jsonl").raters] == ["ann", "bo"]
    assert converted(rk.score("length", tasks).items)[0]["chosen"] == "good"


def test_a_flat_export_keeps_earlier_turns_and_not_the_edits_of_an_annotation():
    [row] = converted([studio_flat(winner="B", history=[["Hi", "Hello"]])])
    assert [turn["content"] for turn in row["prompt"]] == ["Hi", "Hello", "Q"]
    edited = studio_flat(winner="B", history='[{"id": 1, "action": "updated"}]')
    assert converted([edited]) == converted([studio_flat(winner="B")])


def test_an_export_is_not_guessed_at():
    with pytest.raises(rk.InputError, match="has no ranks"):
        converted([argilla("preference", ["answer1", "answer2"])])
    with pytest.raises(rk.InputError, match=r"a preference is needed.*worse"):
        rk.check_judge("length", [argilla("worse", "a")])
