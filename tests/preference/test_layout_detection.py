"""A record's layout is recognised from its columns, or the record is refused with the cure."""

import pytest
import tiny
from data_files import CHAT_PAIR, PAIR, SYSTEM, assistant, converted, user

import rewardkit as rk


def transcripts(*turns):
    return {"chosen": [*turns, assistant("good")], "rejected": [*turns, assistant("bad")]}


HH = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: More\n\nAssistant: "
AB = {"prompt": "Q", "response_a": "bad", "response_b": "good"}
LAYOUTS = [
    ({"Question": "Q", "Chosen": "good", "Rejected ": "bad", "id": 7}, [PAIR | {"id": 7}]),
    (
        {"instruction": "Q", "input": "in", "chosen": "good", "rejected": 4},
        [PAIR | {"prompt": "Q\n\nin", "rejected": "4"}],
    ),
    (
        {"chosen": "It is so good", "rejected": "It is sour"},
        [{"prompt": "It is", "chosen": " so good", "rejected": " sour"}],
    ),
    ({"chosen": [user("Q"), assistant("good")], "rejected": [user("Q"), assistant("bad")], "prompt": "Q"}, [CHAT_PAIR]),
    (CHAT_PAIR | {"system": "S"}, [CHAT_PAIR | {"prompt": [SYSTEM, user("Q")]}]),
    (
        {"chosen": HH + "good", "rejected": HH + "bad\n\nAssistant: worse"},
        [
            CHAT_PAIR
            | {"prompt": [user("Q"), assistant("A"), user("More")], "rejected": [assistant("bad\n\nAssistant: worse")]}
        ],
    ),
    (
        {
            "conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        [CHAT_PAIR | {"prompt": [SYSTEM, user("Q")]}],
    ),
    *((AB | {"label": label}, [PAIR]) for label in ("B", "model_b", "B>A", "response_b")),
    (AB | {"label": "b", "margin": 2}, [PAIR | {"margin": 2}]),
    (AB | {"winner": "tie"}, [{"prompt": "Q", "chosen": "bad", "rejected": "good", "p_chosen": 0.5}]),
    (AB | {"p_a": 0.25}, [PAIR | {"p_chosen": 0.75}]),
    (AB | {"score_a": 1, "score_b": 3}, [PAIR | {"chosen_score": 3, "rejected_score": 1}]),
    ({"input": "Q", "output_1": "good", "output_2": "bad", "label": 1}, [PAIR]),
    ({"prompt": "Q", "response_0": "bad", "response_1": "good", "label": 1}, [PAIR]),
    (PAIR | {"tie": True}, [PAIR | {"p_chosen": 0.5}]),
    (PAIR | {"label": 0.8}, [PAIR | {"p_chosen": 0.8}]),
    (PAIR | {"label": "maths"}, [PAIR | {"label": "maths"}]),
    ({"prompt": "Q", "responses": ["bad", "good"], "ranks": [2, 1]}, [PAIR]),
    ({"prompt": "Q", "answers": [{"answer": "bad", "rank": 1}, {"answer": "good", "rank": 0}]}, [PAIR]),
    ({"prompt": "Q", "ranked": ["good", "ok", "bad"]}, [PAIR | {"rejected": "ok"}, PAIR, PAIR | {"chosen": "ok"}]),
    (
        {"prompt": "Q", "responses": ["good", "bad"], "scores": [0, 0]},
        [PAIR | {"chosen_score": 0, "rejected_score": 0, "p_chosen": 0.5}],
    ),
    ({"prompt": "Q", "completion": "bad", "label": "👎"}, [{"prompt": "Q", "response": "bad", "label": False}]),
    (
        {"messages": [user("Q"), assistant("A")], "label": 1},
        [{"prompt": [user("Q")], "response": [assistant("A")], "label": True}],
    ),
    (PAIR | {"chosen_score": 3}, [PAIR | {"chosen_score": 3}]),
    (AB | {"margin": 2}, [{"prompt": "Q", "responses": ("bad", "good"), "margin": 2}]),
    (AB | {"p_a": 0, "label": 7}, [PAIR | {"original_label": 7}]),
    (
        {"prompt": "", "question": "Q", "chosen": "good", "rejected": "bad"},
        [PAIR],
    ),
    (
        {"Instruction": "Q", "Input": "in", "history": [["P", "A"]], "chosen": "good", "rejected": "bad"},
        [PAIR | {"prompt": [user("P"), assistant("A"), user("Q\n\nin")]}],
    ),
    *(
        (record, [CHAT_PAIR | {"prompt": [SYSTEM, user("Q")]}])
        for record in (
            {"prompt": [SYSTEM, user("Q")], **transcripts(user("Q"))},
            {"prompt": "Q", **transcripts(SYSTEM)},
            {"responses": list(transcripts(SYSTEM, user("Q")).values()), "ranks": [1, 2]},
            CHAT_PAIR | {"prompt": "Q", "messages": [SYSTEM]},
            CHAT_PAIR | {"prompt": None, "messages": [SYSTEM, user("Q"), assistant("good")]},
        )
    ),
    (
        PAIR | {"messages": [user("P"), assistant("A")]},
        [PAIR | {"prompt": [user("P"), assistant("A"), user("Q")]}],
    ),
    ({"response": [user("Q"), assistant("A")]}, [{"prompt": [user("Q")], "response": [assistant("A")]}]),
    ({"prompt": "Q", "reference": 0}, [{"prompt": "Q", "reference": 0}]),
]


@pytest.mark.parametrize(("record", "expected"), LAYOUTS)
def test_layouts_convert_to_ours_which_converts_to_itself(record, expected):
    assert converted([record]) == expected
    assert converted(expected) == expected


def test_columns_and_labels_can_be_mapped():
    row = {"q": "Q", "x": "bad", "y": "good", "vote": 1, "more": {"gap": 2}, "prompt": "other"}
    columns = "prompt=q,response_a=x,response_b=y,label=vote,margin=more.gap"
    expected = PAIR | {"margin": 2, "more": {"gap": 2}, "original_prompt": "other"}
    assert converted([row], columns=columns, labels="0=a,1=b") == [expected]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "a"}, "`rejected` is missing"),
        ({"ask": "Q", "chosen": "a", "rejected": "b"}, "--columns prompt=NAME"),
        (PAIR | {"margin": "wide"}, "`margin` holds 'wide'"),
        (PAIR | {"p_chosen": 80}, "from 0 to 1"),
        (PAIR | {"label": 0}, "--columns p_chosen=NAME"),
        (PAIR | {"chosen": "\ud83d"}, "half of a character"),
        (PAIR | {"chosen": [{"role": "robot", "content": "a"}]}, "a turn by 'robot'"),
        (AB | {"label": 1}, "could mean either response.*--labels"),
        ({"prompt": "Q", "response": "a", "label": 4}, "--labels 5=up"),
        ({"prompt": "Q", "responses": ["a", "b"], "scores": [1]}, "2 responses have 1 scores"),
        ({"chosen": [user("Q"), assistant("a")], "rejected": [user("R"), assistant("b")]}, "one prompt"),
        ({"prompt": None, "chosen": "It is good", "rejected": "It is bad"}, "`prompt` is missing"),
        ({"ask": "Is it?", "chosen": "It is good", "rejected": "It is bad"}, "--columns prompt=NAME"),
        *((PAIR | {"label": label}, "is unclear") for label in ("rejected", "B", False)),
        (PAIR | {"chosen": [{"role": "assistant", "content": [{"type": "text"}]}]}, "with no text"),
        ({"prompt": "Q", "output_1": "a", "output_2": "b", "output_3": "c", "label": 1}, "`output_3` is a third"),
        ({"messages": [user("Q"), assistant("A")], "chosen": "a", "rejected": "b"}, "does not end with the user"),
        ("text", "a row is an object"),
    ],
)
def test_a_bad_row_is_named_with_its_cure(tmp_path, record, message):
    with pytest.raises(rk.InputError, match=f"bad.jsonl, row 2: .*{message}"):
        converted(tiny.write_jsonl(tmp_path / "bad.jsonl", [PAIR, record]))


def test_a_mapping_that_matches_nothing_is_refused():
    with pytest.raises(rk.InputError, match="No column is called gap"):
        converted([PAIR], columns={"margin": "gap"})


def test_mapped_columns_decide_the_layout_or_are_refused():
    assert converted([PAIR], columns="response=chosen")[0]["response"] == "good"
    assert converted([{"ask": "Q", "messages": [user("R")]}], columns="prompt=ask")[0]["prompt"] == "Q"
    assert converted([PAIR | {"topic": 0}], columns="subset=topic") == [PAIR | {"topic": 0, "subset": 0}]
    assert converted([PAIR | {"label": 0}], columns="label=") == [PAIR | {"original_label": 0}]
    with pytest.raises(rk.InputError, match="p_a=sure has no effect on this row of plain pairs"):
        converted([PAIR | {"sure": 0.2}], columns="p_a=sure")


def test_skipping_counts_bad_rows_but_never_guesses():
    result = rk.check_data([PAIR, {"chosen": "a"}, PAIR], skip_bad_rows=True)
    assert (result.rows, result.notes["dropped as malformed"]["count"]) == (2, 1)
    with pytest.raises(rk.InputError, match="could mean either response"):
        rk.check_data(
            [{"prompt": "Q", "output_1": "a", "output_2": "b", "label": n} for n in (1, 0)], skip_bad_rows=True
        )


def test_the_1_of_a_scale_is_not_taken_for_desirable():
    rows = [{"prompt": "Q", "response": "a", "label": stars} for stars in (5, 2, 1)]
    with pytest.raises(rk.InputError, match="row 3: the label 1 is not binary feedback"):
        converted(rows, labels="5=up,2=down")
    assert [row["label"] for row in converted(rows, labels="5=up,2=down,1=down")] == [True, False, False]
