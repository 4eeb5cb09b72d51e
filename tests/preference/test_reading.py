"""Every format and source gives the same rows."""

import csv
import gzip
import json
import tracemalloc

import datasets
import pandas
import pytest
import tiny
from data_files import CHAT_PAIR, PAIR, SYSTEM, converted, reader, user

import rewardkit as rk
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
def test_lists_dataframes_and_datasets_are_read(wrap):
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


def test_a_cell_may_hold_messages_as_json(tmp_path):
    write_table(tmp_path / "a.csv", [{name: json.dumps(value) for name, value in CHAT_PAIR.items()}])
    assert converted(tmp_path / "a.csv") == [CHAT_PAIR]


def test_a_list_of_texts_as_numpy_prints_it(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,ranked\nQ,['yes' 'no']\n")
    assert rk.score("length", tmp_path / "a.csv").replies == 2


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


def test_a_file_given_twice_counts_twice(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [PAIR])
    assert rk.convert_data([path, path], tmp_path / "out.jsonl").summary == {"rows": 2, "written": 2, "notes": {}}


def test_files_and_folders_mix_but_splits_do_not(tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", [PAIR])
    write_table(tmp_path / "more.csv", [PAIR])
    assert converted([tmp_path, [CHAT_PAIR]]) == [PAIR, PAIR, CHAT_PAIR]
    tiny.write_jsonl(tmp_path / "test.jsonl", [PAIR])
    with pytest.raises(rk.InputError, match="both training and test files"):
        converted(tmp_path)


def test_rows_are_not_held_in_memory(tmp_path):
    path = tiny.write_jsonl(tmp_path / "big.jsonl", [PAIR | {"prompt": f"{n}" + "x" * 10_000} for n in range(3000)])
    tracemalloc.start()
    rows = reader(path).read_to_disk(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows[2999].prompt.startswith("2999x")
    assert peak < path.stat().st_size / 5


@pytest.mark.slow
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
