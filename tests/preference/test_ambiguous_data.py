"""Data that could be read in two ways gives the right rows, or a message with the cure."""

import csv
import json

import datasets
import pandas
import pytest
import tiny
from data_files import PAIR, assistant, converted, saved, user, workbook

import rewardkit as rk
from rewardkit.preference import limits
from rewardkit.preference.readers import opening

TSV = "prompt\tchosen\trejected\n"


def labelled(names, indices):
    rows = [{"prompt": "Q", "response": "A", "label": index} for index in indices]
    return datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=names))


@pytest.mark.parametrize("form", ["object", "stream", "arrays", "splits", "folder", "parquet", "hub"])
def test_a_class_label_is_read_by_its_name(tmp_path, monkeypatch, form):
    data = labelled(["correct", "incorrect"], [0, 1, -1])
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: data)
    source = {
        "object": data,
        "stream": data.to_iterable_dataset(),
        "arrays": data.with_format("numpy"),
        "splits": datasets.DatasetDict(train=data),
        "folder": tmp_path / "saved",
        "parquet": tmp_path / "a.parquet",
        "hub": "owner/name",
    }[form]
    assert [row.get("label") for row in converted(source)] == [True, False, None]


def test_unknown_class_names_need_their_meaning():
    data = labelled(["safe", "harmful"], [0, 1])
    with pytest.raises(rk.InputError, match=r"'safe' is not binary feedback.*--labels"):
        converted(data)
    assert [row["label"] for row in converted(data, labels="safe=up,harmful=down")] == [True, False]


def test_class_labels_in_a_list_are_read_by_name(tmp_path):
    data = datasets.Dataset.from_list([{"prompt": "Q", "completions": ["x", "y"], "labels": [0, 1]}])
    data = data.cast_column("labels", datasets.List(datasets.ClassLabel(names=["good", "bad"])))
    data.to_parquet(tmp_path / "a.parquet")
    assert [row["labels"] for row in converted([data, tmp_path / "a.parquet"])] == [[True, False]] * 2


@pytest.mark.parametrize(
    "cells",
    [
        ['"hello"'],
        ['"open', "plain", '"so" it is'],
        ['"open', 'close"', '"hello"'],
        ['a 5" disk', '"Yes, it is"'],
        ['"Yes, it is"', "No, never"],
    ],
)
def test_a_plain_tsv_keeps_its_quotes(tmp_path, cells):
    path = saved(tmp_path, "a.tsv", TSV + "".join(f"Q\t{cell}\tbad\n" for cell in cells))
    assert [row["chosen"] for row in converted(path)] == cells


def test_stray_quotes_in_different_columns_merge_nothing(tmp_path):
    path = saved(tmp_path, "a.tsv", TSV + 'Q\t"open\tbad\nR\tgood\tclose"\nS\t"both\tsides"\n')
    assert [(row["chosen"], row["rejected"]) for row in converted(path)] == [
        ('"open', "bad"),
        ("good", 'close"'),
        ('"both', 'sides"'),
    ]


@pytest.mark.parametrize(
    ("body", "as_text", "as_csv"),
    [
        ('Q\t"open\tbad\nR\tclose"\tbad\n', ['"open', 'close"'], ["open\tbad\nR\tclose"]),
        ('Q\t"Yes, it is"\tbad\n', ['"Yes, it is"'], ["Yes, it is"]),
        ('Q\t"a ""b"""\tbad\nR\t5" disk\tbad\n', ['"a ""b"""', '5" disk'], ['a "b"', '5" disk']),
    ],
)
def test_a_tsv_with_two_readings_needs_quoting(tmp_path, body, as_text, as_csv):
    path = saved(tmp_path, "a.tsv", TSV + body)
    with pytest.raises(rk.InputError, match=r"a.tsv.*line 2.*--quoting csv.*--quoting none"):
        converted(path, skip_bad_rows=True)
    assert [row["chosen"] for row in converted(path, quoting="none")] == as_text
    assert [row["chosen"] for row in converted(path, quoting="csv")] == as_csv


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("text", ['"hello"', "two\nlines", "a\ttab", "def f():\n\treturn 1", "plain"])
def test_a_tsv_that_pandas_quoted(tmp_path, quoting, text):
    rows = [PAIR | {"chosen": text}]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.tsv", sep="\t", index=False, quoting=quoting)
    assert converted(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize(("encoding", "settings"), [("utf-16", {}), ("cp1250", {"encoding": "cp1250"})])
def test_excels_tab_separated_text(tmp_path, encoding, settings):
    text = 'Votes\t\t\r\n\t\t\r\nprompt\tchosen\trejected\r\nQ\t"Tak, łąka"\tbad\r\n'
    assert converted(saved(tmp_path, "a.txt", text.encode(encoding)), **settings) == [PAIR | {"chosen": "Tak, łąka"}]


def test_a_readme_beside_data_is_not_data(tmp_path):
    saved(tmp_path, "README.txt", "These are pairs.")
    tiny.write_jsonl(tmp_path / "a.jsonl", [PAIR])
    assert converted(tmp_path) == [PAIR]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json"])
@pytest.mark.parametrize(
    ("text", "written_as", "name"),
    [
        ("Zażółć gęślą", "cp1250", "cp1250"),
        ("dağ şoför İz", "cp1254", "Windows-1254"),
        ("café crème", "mac-roman", "mac-roman"),
        ("“Größe” €3", "cp1252", "latin-1"),
        ("日本語の表", "shift_jis", "shift_jis"),
        ("Größe", "cp850", "cp850"),
        ("good", "utf-16-le", "utf-16"),
        ("łąka", "utf-16-be", "utf-16-be"),
    ],
)
def test_an_encoding_is_named_and_never_guessed(tmp_path, suffix, text, written_as, name):
    line = json.dumps(PAIR | {"chosen": text}, ensure_ascii=False)
    content = {"csv": f"prompt,chosen,rejected\nQ,{text},bad\n", "jsonl": line, "json": f"[{line}]"}[suffix]
    path = saved(tmp_path, f"a.{suffix}", content.encode(written_as))
    with pytest.raises(rk.InputError, match=rf"a.{suffix} is not utf-8 text.*--encoding"):
        converted(path)
    assert converted(path, encoding=name) == [PAIR | {"chosen": text}]


def test_a_code_page_never_garbles_utf8(tmp_path):
    text = "prompt,chosen,rejected\nQ,łąka,bad\n"
    assert converted(saved(tmp_path, "a.csv", text.encode("utf-8-sig")), encoding="cp1252")[0]["chosen"] == "łąka"
    with pytest.raises(rk.InputError, match=r"a.csv is UTF-8, which --encoding windows-1252 would garble"):
        converted(saved(tmp_path, "a.csv", text), encoding="cp1252")


@pytest.mark.parametrize("name", ["klingon", "base64", "replacement", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(rk.InputError, match="no encoding has that name"):
        converted([PAIR], encoding=name)


def test_rollouts_take_an_encoding(tmp_path):
    log = saved(tmp_path, "a.csv", "step,prompt,response,reward\n1,Q,łąka,1\n".encode("cp1250"))
    assert rk.inspect(log, encoding="cp1250").replies == 1


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_lines_end_in_the_same_places_however_text_is_chunked(size):
    text = "a\r\nb\rc\n\r\r\nd\u2028e"
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert list(opening.lines(chunks)) == ["a\r\n", "b\r", "c\n", "\r", "\r\n", "d\u2028e"]


SIDES = {"prompt": "Q", "response_a": "bad", "response_b": "good"}


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (SIDES | {"chosen": "B", "rejected": "A"}, {}),
        (SIDES | {"chosen": "response_b", "rejected": "response_a"}, {}),
        (SIDES | {"chosen": "Model B"}, {}),
        (SIDES | {"rejected": "a"}, {}),
        (SIDES | {"chosen": 1, "rejected": 0}, {"labels": "0=a,1=b"}),
        (SIDES | {"best": "B", "worst": "A"}, {"columns": "chosen=best,rejected=worst"}),
        ({"prompt": "Q", "output_1": "bad", "output_2": "good", "chosen": 2, "rejected": 1}, {}),
        (
            {"prompt": "Q", "x": "bad", "y": "good", "chosen": "y", "rejected": "x"},
            {"columns": "response_a=x,response_b=y"},
        ),
    ],
)
def test_chosen_may_point_at_a_response(record, settings):
    assert converted([record], **settings) == [PAIR]


@pytest.mark.parametrize(
    ("record", "cure"),
    [
        (SIDES | {"chosen": 1, "rejected": 0}, "--labels"),
        (SIDES | {"chosen": "A", "rejected": "A"}, "Name each side once"),
        (SIDES | {"chosen": "A", "rejected": "B", "label": "b"}, "Make them agree"),
        (SIDES | {"chosen": "gpt-4", "rejected": "llama"}, "--columns label=chosen"),
        (SIDES | {"response_a": "B", "response_b": "A", "chosen": "A", "rejected": "B"}, "--columns label=chosen"),
        ({"prompt": "Q", "responses": ["x", "y", "z"], "chosen": 2, "rejected": 0}, "a place in `responses`"),
        ({"prompt": "Q", "responses": ["x", "y"], "ranked": ["B", "A"]}, "places in `responses`"),
        ({"prompt": "Q", "text_a": "x", "text_b": "y", "chosen": "B", "rejected": "A"}, "response_a=text_a"),
        ({"prompt": "Q", "response": "x", "chosen": True, "rejected": False}, "a verdict on `response`"),
    ],
)
def test_a_pointer_is_never_taken_for_text(record, cure):
    with pytest.raises(rk.InputError, match=cure):
        converted([record])


def test_short_responses_and_copies_stay_text():
    letters = {"prompt": "Q", "chosen": "B", "rejected": "A"}
    assert converted([letters]) == [letters]
    assert converted([SIDES | PAIR])[0]["chosen"] == "good"
    assert converted([SIDES | letters], columns="response_a=,response_b=")[0]["chosen"] == "B"


RESPONSES = {"chosen": "good", "rejected": "bad"}


@pytest.mark.parametrize(
    ("columns", "joining", "joined", "leaving"),
    [
        ({"prompt": "Q", "input": "more"}, "input=input", "Q\n\nmore", "input="),
        ({"instruction": "Do", "question": "Q"}, "context=instruction", "Do\n\nQ", "prompt=question"),
        ({"prompt": "Q", "query": "more"}, "input=query", "Q\n\nmore", "prompt=prompt"),
        ({"instruction": "Q", "Context": "Text"}, "context=Context", "Text\n\nQ", "context="),
        ({"question": "Q", "passages": ["One", "Two"]}, "context=passages", "One\n\nTwo\n\nQ", "context="),
    ],
)
def test_a_part_of_the_prompt_is_joined_or_left_out_only_on_request(columns, joining, joined, leaving):
    rows = [columns | RESPONSES]
    with pytest.raises(rk.InputError, match=f"could be a part of the prompt.*--columns {joining}.*--columns {leaving}"):
        converted(rows, skip_bad_rows=True)
    assert converted(rows, columns=joining) == [PAIR | {"prompt": joined}]
    [row] = converted(rows, columns=leaving)
    [name] = row["not_in_prompt"]
    assert (row["prompt"], row[name]) == ("Q", columns[name])
    assert converted([row]) == [row]


@pytest.mark.parametrize(
    "record",
    [
        PAIR | {"system": "Be kind", "system_prompt": "Be brief"},
        PAIR | {"conversation": "User: earlier"},
        RESPONSES | {"instruction": [user("Q")], "input": "more"},
        {"instruction": "Be brief", "messages": [user("Q"), assistant("A")]},
        {"history": [["Hi", "Hello"]], "messages": [user("Q"), assistant("A")]},
        {"prompt": "Be brief", "chosen": [user("Why"), assistant("a")], "rejected": [user("Why"), assistant("b")]},
    ],
)
def test_no_layout_drops_a_part_of_the_prompt(record):
    with pytest.raises(rk.InputError, match="could be a part of the prompt"):
        converted([record])


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": "Answer this:\nWhy  so?", "question": "Why so?"},
        {"prompt": "Q", "input": "", "context": None, "problem": 12},
        {"prompt": "<user>Why?<assistant>", "messages": [user("Why?")]},
    ],
)
def test_a_column_that_adds_nothing_to_the_prompt_needs_no_flag(columns):
    assert len(converted([columns | RESPONSES])) == 1


def test_the_two_halves_of_a_split_need_no_flag(tmp_path):
    rows = [PAIR | {"prompt": f"Q{n}", "context": "for the judge"} for n in range(10)]
    rk.split_data(rows, tmp_path / "parts", columns="context=")
    assert converted(tmp_path / "parts/test.jsonl")[0]["context"] == "for the judge"


def scores_in(tmp_path, form, scores):
    rows = [SIDES | {"score_a": first, "score_b": second} for first, second in scores]
    if form == "xlsx":
        workbook(tmp_path / "a.xlsx", A=[list(rows[0]), *(list(row.values()) for row in rows)])
    elif form == "jsonl":
        tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    elif form == "list":
        return [{"prompt": "Q", "responses": ["bad", "good"], "scores": list(pair)} for pair in scores]
    else:
        pandas.DataFrame(rows).to_csv(tmp_path / f"a.{form}", sep=";" if form == "csv" else "\t", index=False)
    return tmp_path / f"a.{form}"


@pytest.mark.parametrize("form", ["csv", "tsv", "xlsx", "jsonl", "list"])
@pytest.mark.parametrize("scores", [[("1.250", "8,5")], [("1.250", "9"), *[("1", "2")] * 250, ("1", "8,5")]])
def test_a_decimal_mark_is_not_decided_cell_by_cell(tmp_path, form, scores):
    data = scores_in(tmp_path, form, scores)
    with pytest.raises(rk.InputError, match=r"1.250 could be 1.250 or 1250.*--decimal"):
        converted(data, skip_bad_rows=True)
    assert converted(data, decimal="comma")[0]["chosen_score"] == 1250
    assert converted(data, decimal="point")[0]["rejected_score"] == 1.25


def test_a_point_is_decimal_where_nothing_speaks_against_it(tmp_path):
    assert converted(scores_in(tmp_path, "tsv", [("1.250", "9")]))[0]["rejected_score"] == 1.25
    assert converted(scores_in(tmp_path, "csv", [("1.250", "8.5")]))[0]["rejected_score"] == 1.25
    assert converted(scores_in(tmp_path, "xlsx", [(1.125, "8,5")]))[0]["rejected_score"] == 1.125
    with pytest.raises(rk.InputError, match="--decimal"):
        converted(scores_in(tmp_path, "csv", [("1.250", "980")]))


def test_a_percentage_follows_its_column(tmp_path):
    [row, _] = converted(scores_in(tmp_path, "csv", [("1.250%", "1"), ("8,5%", "1")]))
    assert row["chosen_score"] == 12.5


def test_texts_too_large_to_tokenise_are_refused_or_counted(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 100)
    monkeypatch.setattr(limits, "MAX_LIST_BYTES", 1000)
    rows = [PAIR | {"chosen": "a" * 99}, PAIR | {"chosen": "é" * 50}, {"prompt": "Q" * 50, "ranked": ["a"] * 20}]
    with pytest.raises(rk.InputError, match=r"row 2: .*101 bytes. Shorten them"):
        converted(rows)
    notes = rk.check_data(rows, skip_bad_rows=True).notes["dropped as malformed"]
    assert notes["count"] == 2 and "1,020 bytes. Split the row" in notes["examples"][1]


def test_a_context_beside_a_whole_prompt_is_left_for_the_reward():
    [item] = rk.score(
        lambda sample: len(sample.meta["context"]), [{"prompt": "Q", "response": "A", "context": "abc"}]
    ).items
    assert (item["prompt"], item["score"]) == ("Q", 3)
