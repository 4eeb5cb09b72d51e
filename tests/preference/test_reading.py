import csv
import gzip
import json
import tracemalloc

import datasets
import pandas
import pytest
import tiny
from data_files import CHAT_PAIR, PAIR, SYSTEM, assistant, converted, reader, user

import rewardkit as rk
from rewardkit.preference.curation import split
from rewardkit.preference.readers import opening

AWKWARD = [
    {"prompt": 'say "hi", then\na new line', "chosen": "007", "rejected": "NA"},
    {"prompt": "tab\there é\u2028😀", "chosen": "2024-01-02", "rejected": ""},
    {"prompt": "[1, 2]", "chosen": '{"a": 1}', "rejected": " padded "},
]


def write_table(path, rows, encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as stream:
        writer = csv.DictWriter(stream, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


WRITERS = {
    "a.jsonl": tiny.write_jsonl,
    "lines.json": tiny.write_jsonl,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1, ensure_ascii=False), "utf-8-sig"),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode())),
    "a b.CSV": write_table,
    "semicolons.csv": lambda path, rows: write_table(path, rows, "utf-8-sig", delimiter=";"),
    "a.tsv": lambda path, rows: write_table(path, rows, "utf-16", delimiter="\t"),
    "a.parquet": lambda path, rows: pandas.DataFrame(rows).to_parquet(path),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_keeps_text_as_it_is(tmp_path, name):
    WRITERS[name](tmp_path / name, AWKWARD)
    assert converted(tmp_path / name) == AWKWARD


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        iter,
        pandas.DataFrame,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    ],
)
def test_objects_from_a_notebook(wrap):
    rows = [CHAT_PAIR | {"margin": 2.0}, CHAT_PAIR | {"margin": None}]
    assert converted(wrap(rows)) == [rows[0], CHAT_PAIR]


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_a_json_array_streams_across_any_boundary(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(opening, "CHUNK", chunk)
    (tmp_path / "a.json").write_text(json.dumps(AWKWARD * 3))
    assert converted(tmp_path / "a.json") == AWKWARD * 3


def test_plain_tsv_may_hold_stray_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tchosen\trejected\nQ\t"open\tbad\nQ\t"so" it is\tbad\n')
    assert [row["chosen"] for row in converted(tmp_path / "a.tsv")] == ['"open', '"so" it is']


def test_messages_in_a_cell(tmp_path):
    write_table(tmp_path / "a.csv", [{name: json.dumps(value) for name, value in CHAT_PAIR.items()}])
    assert converted(tmp_path / "a.csv") == [CHAT_PAIR]


def test_a_list_of_texts_as_numpy_prints_it(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,ranked\nQ,['yes' 'no']\n")
    assert rk.score("length", tmp_path / "a.csv").responses == 2


@pytest.mark.parametrize("table", [pandas.DataFrame, datasets.Dataset.from_list])
def test_messages_as_pandas_and_datasets_write_them(tmp_path, table):
    row = CHAT_PAIR | {"prompt": [SYSTEM, user("it's\n {so}")]}
    table([row]).to_csv(tmp_path / "a.csv", index=False)
    assert converted(tmp_path / "a.csv") == [row]
    write_table(tmp_path / "cut.csv", [PAIR | {"prompt": json.dumps([user("Q")])[:-3]}])
    with pytest.raises(rk.InputError, match="opens as a list of messages"):
        converted(tmp_path / "cut.csv")


def test_one_ragged_row_does_not_change_how_the_others_are_read(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tchosen\trejected\nQ\t"say ""hi"""\tbad\nQ\tshort\n')
    assert converted(tmp_path / "a.tsv", skip_bad_rows=True) == [PAIR | {"chosen": 'say "hi"'}]


def test_hub_ids_choose_their_split(monkeypatch):
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_list([PAIR | {"prompt": name}]) for name in ("train", "test")}
    )
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *names, split: asked.append(names) or (splits[split] if split else splits)
    )
    assert [converted(name)[0]["prompt"] for name in ("org/set", "org/set@small:test")] == ["train", "test"]
    assert rk.evaluate("length", "org/set").items[0]["prompt"] == "test"
    assert asked[:2] == [("org/set", None), ("org/set", "small")]


def whole(*turns):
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
            {"prompt": [SYSTEM, user("Q")], **whole(user("Q"))},
            {"prompt": "Q", **whole(SYSTEM)},
            {"responses": list(whole(SYSTEM, user("Q")).values()), "ranks": [1, 2]},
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


def test_columns_and_labels():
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
        ({"prompt": "Q", "responses": ["a", "b"], "scores": [1]}, "2 replies have 1 scores"),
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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "It is empty"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": ', "row 2: not valid JSON"),
        ("a.json", b'[{"prompt": "a"}, {"prompt": ', "row 2: not valid JSON"),
        ("a.json", b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "goes on after its array"),
        ("a.csv", b'prompt,chosen,rejected\n"a\nb",c,d\na,b,c,d\n', r"row 2 \(line 4\): 4 cells"),
        ("a.csv", b'prompt,chosen,rejected\na,"b,c\nd,e,f\n', "line 2: unexpected end"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns"),
        ("a.csv", b"prompt\n\xef\xf0\xe8\xe2\xe5\xf2\n", "--encoding"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 99, mtime=0)[:-9], "cannot be read"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.xml", b"<a/>", "unknown kind of file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(rk.InputError, match=f"{name}.*{message}"):
        converted(tmp_path / name)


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


def test_a_file_given_twice_counts_twice(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [PAIR])
    assert rk.convert_data([path, path], tmp_path / "out.jsonl").summary == {"rows": 2, "written": 2, "notes": {}}


def test_skipping_counts_bad_rows_but_never_guesses():
    result = rk.check_data([PAIR, {"chosen": "a"}, PAIR], skip_bad_rows=True)
    assert (result.rows, result.notes["dropped as malformed"]["count"]) == (2, 1)
    with pytest.raises(rk.InputError, match="could mean either response"):
        rk.check_data(
            [{"prompt": "Q", "output_1": "a", "output_2": "b", "label": n} for n in (1, 0)], skip_bad_rows=True
        )


def test_the_1_of_a_scale_is_not_taken_for_a_thumbs_up():
    rows = [{"prompt": "Q", "response": "a", "label": stars} for stars in (5, 2, 1)]
    with pytest.raises(rk.InputError, match="row 3: the label 1 is not a thumbs up or down"):
        converted(rows, labels="5=up,2=down")
    assert [row["label"] for row in converted(rows, labels="5=up,2=down,1=down")] == [True, False, False]


def test_files_and_folders_mix_but_splits_do_not(tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", [PAIR])
    write_table(tmp_path / "more.csv", [PAIR])
    assert converted([tmp_path, [CHAT_PAIR]]) == [PAIR, PAIR, CHAT_PAIR]
    tiny.write_jsonl(tmp_path / "test.jsonl", [PAIR])
    with pytest.raises(rk.InputError, match="both training and test files"):
        converted(tmp_path)


def test_data_check_on_a_hand_worked_case():
    flipped = {"prompt": "Q", "chosen": "bad", "rejected": "good"}
    long = {"prompt": "R", "chosen": "w " * 20, "rejected": "w"}
    result = rk.check_data([PAIR, CHAT_PAIR, flipped, long, PAIR | {"rejected": "good", "tie": True}], max_length=10)
    assert (result.rows, result.prompts, result.pairs, result.ties) == (5, 2, 5, 1)
    assert result.duplicates == {"count": 1, "examples": ["data, row 2"]}
    assert result.contradictions == {"count": 1, "examples": ["data, row 3 against data, row 1"]}
    assert (result.cut["examples"], result.identical_replies["examples"]) == (["data, row 4"], ["data, row 5"])
    assert result.longer_wins == (0.5 * 3 + 1) / 4
    assert result.lengths["reply"]["max"] == 20


def test_data_check_counts_a_models_tokens(models):
    rows = [PAIR, {"prompt": "Q", "chosen": " cat" * 30 + " good", "rejected": " cat" * 30 + " bad"}]
    result = rk.check_data(rows, model=models.get(), max_length=24)
    assert (result.cut["examples"], result.erased["examples"]) == (["data, row 2"], ["data, row 2"])


def test_rows_are_held_out_by_first_turn_whatever_their_order():
    rows = [
        PAIR | {"prompt": [user(f"Q{n}"), *[assistant("A"), user("More")] * depth]}
        for n in range(200)
        for depth in (0, 1)
    ]

    def openings(rows, fraction=None):
        return [
            {row.prompt[0]["content"] for row in part}
            for part in split.hold_out(reader(rows).read_to_disk(rows), fraction)
        ]

    train, held_out = openings(rows)
    assert (len(train), len(held_out), train & held_out) == (190, 10, set())
    assert openings(rows[::-1]) == [train, held_out]
    assert openings(rows[2:])[1] == openings(rows, 0)[1] == set()
    assert len(openings(rows[:20], 0.2)[1]) == 2


def test_rows_are_not_held_in_memory(tmp_path):
    path = tiny.write_jsonl(tmp_path / "big.jsonl", [PAIR | {"prompt": f"{n}" + "x" * 10_000} for n in range(3000)])
    tracemalloc.start()
    rows = reader(path).read_to_disk(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows[2999].prompt.startswith("2999x")
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize(
    ("path", "settings", "layout", "rows", "longer"),
    [
        ("data/hh_rlhf_helpful", {}, "whole transcripts", 5164, 0.556),
        ("data/llamafactory_demo/dpo_en_demo.json.gz", {}, "ShareGPT pairs", 252, 0.448),
        ("data/llamafactory_demo/kto_en_demo.json", {}, "thumbs", 254, None),
        ("data/mtbench_human_slice", {}, "two replies and a label", 171, 0.681),
        (
            "data/ukp_convarg1/UKPConvArg1Strict-CSV",
            {"columns": "prompt=,response_a=a1,response_b=a2"},
            "two replies and a label",
            9689,
            0.760,
        ),
        ("workloads/arguments_test.jsonl.gz", {}, "plain pairs", 1625, 0.756),
        ("workloads/review_openings.jsonl", {}, "prompts", 1024, None),
    ],
)
def test_public_data_as_it_comes(real_data, path, settings, layout, rows, longer):
    result = rk.check_data(real_data / path, **settings)
    assert {name for layouts in result.layouts.values() for name in layouts} == {layout}
    assert (result.rows, result.longer_wins) == (rows, longer and pytest.approx(longer, abs=0.002))


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\r\nprompt;chosen;rejected\r\nq;a,b;c\r\n",
        'prompt,chosen,rejected\n  \nq,"a,b",c\n , ,\n',
        'prompt,chosen,rejected,,\nq,"a,b",c,,\n',
    ],
)
def test_what_spreadsheets_leave_around_a_table_is_not_data(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert converted(tmp_path / "a.csv") == [{"prompt": "q", "chosen": "a,b", "rejected": "c"}]
