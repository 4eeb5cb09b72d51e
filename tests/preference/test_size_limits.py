"""Data beyond a size limit is refused, with the file and the row."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from data_files import PAIR, converted, replace_in_zip, saved, workbook

import rewardkit as rk
from rewardkit.preference import limits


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
    ("a.xlsx", lambda path: (workbook(path, A=[["prompt"]]), replace_in_zip(path, b"</c>", b"</c>" + WIDE)), "16,384"),
    ("a.jsonl", lambda path: path.write_text('{"x": [' + "[]," * 6000), "lists and objects"),
    ("a.jsonl.gz", lambda path: path.write_bytes(gzip.compress(b"\n" * 10**6)), "more than 200 times"),
    ("a.parquet", lambda path: parquet(path, prompt=["a" * 10**6]), "more than 200 times"),
    ("a.parquet", lambda path: parquet(path, prompt=["a" * 10_000] * 1000), "more than 2,000 times"),
    (
        "a.xlsx",
        lambda path: (workbook(path, A=[["prompt"]]), replace_in_zip(path, b"prompt", b" " * 10**7)),
        "200 times",
    ),
]


@pytest.mark.parametrize(("name", "write", "message"), PAST_A_LIMIT)
def test_past_a_limit_comes_a_refusal(tmp_path, monkeypatch, name, write, message):
    monkeypatch.setattr(limits, "MAX_ROW_SIZE", 50_000)
    monkeypatch.setattr(limits, "MAX_BRACKETS", 5000)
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
