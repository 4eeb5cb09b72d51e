"""Files as people save them."""

import datetime
import gzip
import json

import pandas
import pytest
from data_files import CHAT_PAIR, PAIR, converted, replace_in_zip, saved, workbook

import rewardkit as rk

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
    path = saved(
        tmp_path, "a.csv", "prompt;chosen;rejected;margin\n" + "".join(f"Q;{cell};b;{cell}\n" for cell in cells)
    )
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


def test_a_number_or_date_where_text_is_expected_is_read_as_written(tmp_path):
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
    assert [(item["chosen"], item["credit"]) for item in result.items] == [("café au lait", 1), ("007 wins", 1)]
    log = saved(tmp_path, "b.csv", "Run 7\nStep;Prompt;Response;Reward\n1;Q;a;1,125\n2;Q;b;2,125\n")
    with pytest.raises(rk.InputError, match=r"b.csv, row 1 .*--decimal"):
        rk.inspect(log)
    assert rk.inspect(log, decimal="comma").replies == 2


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
    replace_in_zip(path, b"</f><v />", b"</f><v>2</v>")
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


@pytest.mark.parametrize("form", ["{0}\n{0}\n", "[{0}, {0}]", "[{0},\n{0},\n]"], ids=["lines", "array", "last comma"])
def test_json_lines_and_arrays_give_the_values_of_the_standard_library(tmp_path, form):
    values = rf'[NaN, Infinity, -Infinity, {10**30}, 1e400, -0.0, "a\ud800b", "\udc00", "\ud800\u0041"]'
    record = f'{{"prompt": 1e3, "chosen": 3.10, "rejected": 0.0000001, "values": {values}}}'
    first, second = converted(saved(tmp_path, "a.json", form.format(record)))
    assert [first[name] for name in PAIR] == ["1e3", "3.10", "0.0000001"]
    assert json.dumps(first["values"]) == json.dumps(second["values"]) == json.dumps(json.loads(values))


def test_a_repeated_key_in_a_json_array_is_refused(tmp_path):
    with pytest.raises(rk.InputError, match="row 2: `prompt` stands twice"):
        converted(saved(tmp_path, "a.json", '[{"prompt": "Q"}, {"prompt": "Q", "prompt": "R"}]'))
