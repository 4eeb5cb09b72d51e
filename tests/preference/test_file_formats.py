"""Files as people save them, the exports of labelling tools, and the limits on data."""

import datetime
import gzip
import json
import zipfile

import pandas
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from data_files import CHAT_PAIR, PAIR, converted, saved, workbook

import rewardkit as rk
from rewardkit.preference import limits

HEADER = "prompt,chosen,rejected\n"
SIDES = "prompt,response_a,response_b,label\nQ,bad,good,"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"Votes; May\nExported by,Ann\n\n{HEADER}Q,good,bad\n"),
        ("a.csv", 'The "final" votes, May, all\r\n;;\r\nPrompt ;CHOSEN;Rejected\r\nQ;good;bad\r\n'),
        ("a.csv", f"Input,Responses,\n{HEADER}Q,good,bad"),
        ("a.csv", "prompt,chosen,rejected\rQ,good,bad,\r"),
        ("a.csv", 'prompt, chosen, rejected\nQ, "good", bad\n'),
        ("a.csv", "prompt|chosen|rejected\nQ|good|bad\n"),
        ("a.csv", f"{HEADER}Q,good,bad\n".encode("utf-16")),
        ("a.csv", "Question,Response A,responseB,Winner\nQ,bad,good,Model B.\n"),
        ("a.csv", "question,Answer-1,Answer-2,winner\nQ,bad,good,Answer 2\n"),
        ("a.csv", "question,response0,response1,winner\nQ,bad,good,1.00\n"),
        ("A B.TSV.GZ", gzip.compress(b"Votes\n\nprompt\tchosen\trejected\nQ\tgood\tbad\n", mtime=0)),
        ("a.json", json.dumps(PAIR, indent=2)),
        ("a.jsonl", json.dumps(PAIR) + "\r \r"),
    ],
)
def test_each_variant_gives_the_clean_row(tmp_path, name, content):
    assert converted(saved(tmp_path, name, content)) == [PAIR]


def test_a_header_is_found_by_mapped_names_and_not_by_a_label(tmp_path):
    path = saved(tmp_path, "a.csv", "Made,today\nAsk,X,Y,Vote\nquestion,good,bad,response_a\n")
    assert converted(path, columns="prompt=ask,response_a=x,response_b=y,label=vote") == [PAIR | {"prompt": "question"}]


@pytest.mark.parametrize(
    ("cells", "settings", "margins"),
    [
        (["0,5", "1,125", "1.250", "1.234,5", "1\u00a0234,5"], {}, [0.5, 1.125, 1250, 1234.5, 1234.5]),
        (["0.5", "1,125", "1.250", "1,234.5", "80%", "1E-02"], {}, [0.5, 1125, 1.25, 1234.5, 0.8, 0.01]),
        (["1,125"], {"decimal": "comma"}, [1.125]),
        (["1,125"], {"decimal": "point"}, [1125]),
    ],
)
def test_numbers_follow_their_column_and_responses_stay_text(tmp_path, cells, settings, margins):
    path = saved(tmp_path, "a.csv", "prompt;chosen;rejected;margin\n" + "".join(f"Q;{it};b;{it}\n" for it in cells))
    assert [(row["chosen"], row["margin"]) for row in converted(path, **settings)] == [
        *zip(cells, margins, strict=True)
    ]


def test_the_empty_prompts_that_merged_cells_leave_are_counted(tmp_path):
    notes = rk.check_data(saved(tmp_path, "a.csv", f"{HEADER}Q,a,b\n,c,d\n")).notes
    assert notes == {"with an empty prompt": {"count": 1, "examples": [f"{tmp_path}/a.csv, row 2 (line 3)"]}}


def test_a_soft_label_with_a_decimal_comma(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt;chosen;rejected;label\nQ;good;bad;0,8\n")
    assert converted(path) == [PAIR | {"p_chosen": 0.8}]


def test_what_score_writes_of_a_table_reads_as_the_table_did(tmp_path):
    responses = {side: json.dumps(CHAT_PAIR[side]) for side in ("chosen", "rejected")}
    pandas.DataFrame([{"prompt": "Q", **responses, "margin": "1,125"}]).to_csv(tmp_path / "a.csv", index=False)
    rk.score("length", tmp_path / "a.csv", tmp_path / "out.jsonl", decimal="comma")
    [row] = converted(tmp_path / "out.jsonl")
    assert (row["chosen"], row["margin"]) == (CHAT_PAIR["chosen"], 1.125)


def test_values_where_text_is_expected(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"prompt": 1e3, "chosen": 3.10, "rejected": true, "system": null}')
    assert converted(path) == [{"prompt": "1e3", "chosen": "3.10", "rejected": "true"}]
    assert converted([PAIR | {"chosen": datetime.date(2024, 1, 2)}]) == [PAIR | {"chosen": "2024-01-02"}]


def test_the_nan_of_an_empty_cell_is_no_input_and_no_reference(tmp_path):
    path = saved(tmp_path, "a.csv", "instruction,input,chosen,rejected,reference\nQ,,good,bad,\n")
    assert converted(pandas.read_csv(path).to_dict("records")) == [PAIR]


def test_messages_in_a_table_that_was_saved_again():
    as_text = {name: json.dumps(value) for name, value in CHAT_PAIR.items()}
    assert converted(pandas.DataFrame([as_text])) == [CHAT_PAIR]
    asks_for_json = PAIR | {"chosen": as_text["chosen"]}
    assert converted([asks_for_json]) == [asks_for_json]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"{SIDES}1\n", "could mean either response.*--labels"),
        ("a.csv", "prompt;chosen;rejected;margin\nQ;a;b;1,125\n", "1.125 or 1125. Say which with --decimal"),
        ("a.csv", "prompt,Chosen,chosen,rejected\nQ,a,b,c\n", "--columns chosen=Chosen"),
        ("a.csv", f"{HEADER}Q,a,b\n{HEADER}", r"row 2 \(line 3\): it repeats the column names"),
        ("a.csv", f"\ufeff{HEADER}Q,a,b\n" * 2, "it repeats the column names"),
        ("a.csv", '\ufeff"prompt","chosen","rejected"\nQ,a,b\n' * 2, "it repeats the column names"),
        ("a.csv", "prompt,chosen,rejected,margin\nQ,a,b,1\nTotal,,,1\n", "row of totals"),
        ("a.jsonl", '{"prompt": "Q", "chosen": "a", "chosen": "b"}', "row 1: `chosen` stands twice"),
        ("a.jsonl", '{"prompt": "Q", "chosen": "a", "rejected": null}', "`rejected` is missing"),
        ("a.xlsx", "prompt", "not a whole .xlsx"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cure(tmp_path, name, content, message):
    with pytest.raises(rk.InputError, match=f"{name}.*{message}"):
        converted(saved(tmp_path, name, content))


def test_benchmarks_and_rollouts_are_read_in_the_same_way(tmp_path):
    table = "LLMBar\n\nInput;Output 1;Output 2;Label\nQ;café au lait;7;1\nR;no;007 wins;2.0\n"
    result = rk.evaluate("length", saved(tmp_path, "a.csv", table), benchmark="llmbar")
    assert [(it["chosen"], it["credit"]) for it in result.items] == [("café au lait", 1), ("007 wins", 1)]
    log = saved(tmp_path, "b.csv", "Run 7\nStep;Prompt;Response;Reward\n1;Q;a;1,125\n2;Q;b;2,125\n")
    with pytest.raises(rk.InputError, match=r"b.csv, row 1 .*--decimal"):
        rk.inspect(log)
    assert rk.inspect(log, decimal="comma").responses == 2


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    rows = [
        ["Votes"],
        [],
        [None, *PAIR, "margin"],
        [None, "Q_x000D_\n", 7, datetime.datetime(2024, 1, 2), 1.125],
        [None, None, 0.5, None, "=1+1"],
    ]
    book = workbook(path := tmp_path / "a b.XLSX", Notes=[["Read me"]], Pairs=rows)
    book["Pairs"]["C4"].number_format = "000"
    book["Pairs"]["C5"].number_format = "0%"
    book["Pairs"].merge_cells("B4:B5")
    book.save(path)
    with pytest.raises(rk.InputError, match="E5 holds a formula that was never computed"):
        converted(path)
    rewrite(path, b"</f><v />", b"</f><v>2</v>")
    assert converted(path, decimal="comma") == [
        {"prompt": "Q\r\n", "chosen": "007", "rejected": "2024-01-02", "margin": 1.125},
        {"prompt": "Q\r\n", "chosen": "50%", "rejected": "", "margin": 2},
    ]


def test_sheets_are_chosen_by_name_and_error_cells_are_no_text(tmp_path):
    workbook(path := tmp_path / "a.xlsx", Train=[[*PAIR], [*PAIR.values()]], Test=[[*PAIR], ["Q", "#NAME?", "b"]])
    with pytest.raises(rk.InputError, match=r"Choose one, as in .*a.xlsx:Train"):
        converted(path)
    assert converted(f"{path}:train") == [PAIR]
    with pytest.raises(rk.InputError, match="B2 holds the error #NAME"):
        converted(f"{path}:Test")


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
    own = {"": [value, value], ".users": ["ann", "bo"], ".status": ["submitted", "draft"]}
    responses = {f"{name}.responses{end}": it for end, it in own.items()}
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
def test_exports_of_labelling_tools(tmp_path, record, settings):
    [row] = converted(saved(tmp_path, "a.json", json.dumps([record])), **settings)
    assert {name: row[name] for name in (*PAIR, "rater")} == PAIR | {"rater": "ann"}
    assert converted([row]) == [row]


def test_an_exports_answers_are_votes_and_the_rest_is_counted(tmp_path):
    task = studio("pairwise", {"selected": "right"})
    task["annotations"].append(task["annotations"][0] | {"completed_by": {"id": 2, "email": "bo"}})
    tasks = [task, {"id": 2, "data": FIELDS | {"prompt": "R", "label": "a"}, "annotations": []}]
    result = rk.evaluate("length", tasks)
    assert (result.rows, [note["count"] for note in result.notes.values()]) == (2, [1, 1])
    assert [it["rater"] for it in rk.aggregate_votes(tasks, tmp_path / "out.jsonl").raters] == ["ann", "bo"]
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


def parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, compression="zstd")


DEEP = '{"prompt": "Q", "x": ' + "[" * 100 + "]" * 100 + "}"
LONG = "".join(map(str, range(20_000)))
WIDE = "".join(f'<c s="{n}"/>' for n in range(100_000)).encode()
PAST_A_LIMIT = [
    ("a.jsonl", lambda path: tiny.write_jsonl(path, [PAIR, {"prompt": LONG}]), "row 2 is larger"),
    ("a.json", lambda path: path.write_text(json.dumps([PAIR, {"prompt": LONG}])), "row 2 is larger"),
    ("a.csv", lambda path: path.write_text('prompt\n"' + "a\n" * 50_000), "line 2 .* is larger"),
    ("a.parquet", lambda path: parquet(path, prompt=["Q", LONG]), "row 2 is larger"),
    ("a.xlsx", lambda path: workbook(path, A=[["prompt"], [LONG[:30_000]] * 2]), "line 2 is larger"),
    ("a.jsonl", lambda path: path.write_text(DEEP), "more than 100 deep"),
    ("a.json", lambda path: path.write_text(f"[{DEEP}]"), "more than 100 deep"),
    ("a.json", lambda path: path.write_text("[" * 40_000), "more than 100 deep"),
    ("a.jsonl", lambda path: tiny.write_jsonl(path, [{"prompt": "Q", "ranked": ["a"] * 1025}]), "at most 1,024"),
    ("a.csv", lambda path: path.write_text("a," * 20_000), "more than 16,384 columns"),
    ("a.xlsx", lambda path: (workbook(path, A=[["prompt"]]), rewrite(path, b"</c>", b"</c>" + WIDE)), "16,384"),
    ("a.jsonl", lambda path: path.write_text('{"x": [' + "[]," * 6000), "lists and objects"),
    ("a.jsonl.gz", lambda path: path.write_bytes(gzip.compress(b"\n" * 10**6)), "more than 200 times"),
    ("a.parquet", lambda path: parquet(path, prompt=["a" * 10**6]), "more than 200 times"),
    ("a.parquet", lambda path: parquet(path, prompt=["a" * 10_000] * 1000), "more than 2,000 times"),
    ("a.xlsx", lambda path: (workbook(path, A=[["prompt"]]), rewrite(path, b"prompt", b" " * 10**7)), "200 times"),
]


@pytest.mark.parametrize(("name", "write", "message"), PAST_A_LIMIT)
def test_past_a_limit_comes_a_refusal(tmp_path, monkeypatch, name, write, message):
    monkeypatch.setattr(limits, "LARGEST_ROW", 50_000)
    monkeypatch.setattr(limits, "MOST_BRACKETS", 5000)
    write(tmp_path / name)
    with pytest.raises(rk.InputError, match=f"{name}.*{message}"):
        converted(tmp_path / name, skip_bad_rows=True)


def test_nesting_up_to_the_limit_is_written_again_and_a_row_that_holds_itself_is_refused(tmp_path):
    path = saved(tmp_path, "a.jsonl", DEEP.replace("[]", ""))
    rk.convert_data(path, tmp_path / "out.jsonl")
    assert tiny.read_jsonl(tmp_path / "out.jsonl") == tiny.read_jsonl(path)
    row = dict(PAIR)
    row["self"] = [row, row]
    with pytest.raises(rk.InputError, match="row 1 has lists or objects nested"):
        converted([row])
