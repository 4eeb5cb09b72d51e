"""Whatever the standard library, pandas or openpyxl writes reads back as it was, and nothing crashes a reader."""

import csv
import gzip
import io
import json
from collections import Counter
from contextlib import suppress
from unittest import mock

import numpy as np
import openpyxl
import pandas
import pytest
from data_files import converted
from hypothesis import assume, given
from hypothesis import strategies as st

import rewardkit as rk
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.readers import opening
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.values.column_names import KNOWN_NAMES

TRICKY = [
    "007",
    "NA",
    "2024-01-02",
    "1,5",
    "1.234",
    "null",
    "tie",
    "[1]",
    '"',
    ",",
    ";",
    "\t",
    "\r\n",
    " ",
    "é",
    "sep=;",
]


def texts(characters):
    return st.lists(st.sampled_from(TRICKY) | st.text(characters, max_size=4), max_size=4).map("".join)


def pairs(text):
    prompt = text.map("Q{}".format)
    return st.lists(st.builds(dict, prompt=prompt, chosen=text, rejected=text), min_size=1, max_size=4)


NAMED = ("prompt", "chosen", "rejected")
PAIRS = pairs(texts(st.characters(codec="utf-8")))
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from([*TRICKY, "a", "up", "user", "assistant"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "from", "value", "rank", "result", "steps"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def saved(folder, name, content):
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


@given(
    rows=PAIRS,
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    above=st.sampled_from([[], [["Votes, May; final"], []], [["Exported", "today"]]]),
    spelt=st.sampled_from([str, str.upper, str.title, "{} ".format]),
    name=st.sampled_from(["a.csv", "a b.TSV", "a.csv.gz"]),
)
def test_any_table_reads_back(folder, rows, delimiter, quoting, encoding, above, spelt, name):
    writer = csv.writer(text := io.StringIO(newline=""), delimiter=delimiter, quoting=quoting)
    writer.writerows([*above, map(spelt, NAMED), *(map(row.get, NAMED) for row in rows), []])
    path = saved(folder, name, text.getvalue().encode(encoding))
    settings = {"encoding": encoding} if encoding == "utf-16-be" else {}
    assert converted(path, quoting="csv", **settings) == rows
    try:
        assert converted(path, **settings) == rows
    except rk.InputError as error:
        assert delimiter == "\t" and "--quoting" in str(error)


@given(pairs(st.lists(st.sampled_from(['"', "a", "b c", ","]), max_size=4).map("".join)))
def test_plain_tsv_keeps_its_quotes_or_is_refused(folder, rows):
    text = "".join("\t".join(cells) + "\n" for cells in [NAMED, *(map(row.get, NAMED) for row in rows)])
    path = saved(folder, "a.tsv", text.encode())
    assert converted(path, quoting="none") == rows
    assume('""' not in text)  # a doubled quote inside quotes is taken for a CSV writer's
    try:
        assert converted(path) == rows
    except rk.InputError as error:
        assert "--quoting" in str(error)


@given(
    st.lists(st.dictionaries(st.text(max_size=3), VALUES), max_size=4), st.integers(3, 40), st.sampled_from([None, 1])
)
def test_json_streams_as_the_standard_library_loads_it(folder, records, chunk, indent):
    array = json.dumps(records, indent=indent)
    lines = "\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    for text in (array, lines):
        with mock.patch.object(opening, "CHUNK", chunk):
            read = [record for _, record in read_file(saved(folder, "a.json", text.encode()))]
        assert json.dumps(read, indent=indent) == array


@given(pairs(texts(st.characters(categories=["L", "N", "P", "Zs"], exclude_characters="#_"))))
def test_workbooks_and_parquet_read_back(folder, rows):
    rows = [{name: text.replace("\r", "") for name, text in row.items()} for row in rows]  # XML has no raw CR
    book = openpyxl.Workbook()
    for cells in (NAMED, *(map(row.get, NAMED) for row in rows)):
        book.active.append(list(cells))
    book.save(folder / "a.xlsx")
    pandas.DataFrame(rows).to_parquet(folder / "a.parquet")
    assert converted(folder / "a.xlsx") == converted(folder / "a.parquet") == rows


@given(
    st.lists(st.integers(-(10**10), 10**10).filter(bool), min_size=1), st.integers(0, 4), st.sampled_from([",.", ".,"])
)
def test_a_number_is_read_rightly_or_refused(folder, integers, places, marks):
    values = [integer / 10**places for integer in integers]
    cells = [f"{value:,.{places}f}".translate(str.maketrans(",.", marks)) for value in values]
    path = saved(folder, "a.csv", "\n".join(["prompt;chosen;rejected;margin", *map("Q;a;b;{}".format, cells)]).encode())
    assert [row["margin"] for row in converted(path, decimal="comma" if marks == ".," else "point")] == values
    try:
        assert [row["margin"] for row in converted(path)] == values
    except rk.InputError as error:
        assert "--decimal" in str(error)


NAMES = sorted(
    KNOWN_NAMES - {name for name in KNOWN_NAMES if name[-1] in "012"} | {"annotations", "data", "_server_id"}
)


@given(st.sampled_from([{}, {"prompt": "Q"}, {"prompt": "Q", "chosen": "a", "rejected": "b"}]), st.data())
def test_any_record_is_refused_or_converts_to_what_converts_to_itself(start, data):
    record = start | data.draw(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4))
    try:
        rows = converted([record])
    except rk.InputError:
        return
    sides = ("prompt", "chosen", "rejected", "response", "p_chosen", "margin")
    assert [[*map(row.get, sides)] for row in converted(rows)] == [[*map(row.get, sides)] for row in rows]


@pytest.fixture(scope="module")
def intact_files(folder):
    table = pandas.DataFrame([{"prompt": "Qé", "chosen": 'a,"b"', "rejected": "c\nd"}] * 3)
    table.to_csv(folder / "intact.csv")
    table.to_csv(folder / "intact.tsv.gz", sep="\t")
    table.to_json(folder / "intact.json", orient="records")
    table.to_parquet(folder / "intact.parquet")
    table.to_excel(folder / "intact.xlsx")
    return sorted(folder.glob("intact.*"))


@given(st.integers(0, 4), st.floats(0, 1), st.integers(0, 10_000), st.binary(max_size=4))
def test_damage_never_ends_in_a_traceback(folder, intact_files, kind, fraction, length, inserted):
    content = intact_files[kind].read_bytes()
    start = int(fraction * len(content))
    (path := folder / f"damaged-{intact_files[kind].name}").write_bytes(
        content[:start] + inserted + content[start + length :]
    )
    with suppress(rk.InputError):
        assert converted(path)


@given(st.lists(st.tuples(*[st.sampled_from(["a", "b b", "c c c c c c c"])] * 3), min_size=1, max_size=30))
def test_data_check_counts_as_a_plain_count_does(triples):
    result = rk.check_data([dict(zip(NAMED, triple, strict=True)) for triple in triples])
    counts = Counter(triples)
    lengths = [len(response.split()) for _, *responses in triples for response in responses]
    assert (result.prompts, result.duplicates["count"]) == (
        len({triple[0] for triple in triples}),
        len(triples) - len(counts),
    )
    assert result.contradictions["count"] == sum(a < b and (prompt, b, a) in counts for prompt, a, b in counts)
    assert [*result.lengths["reply"].values()] == [int(value + 1e-9) for value in np.percentile(lengths, [50, 95, 100])]


@given(st.lists(st.text() | st.integers(-5, 5)))
def test_a_disk_dataset_behaves_like_a_list(steps):
    dataset = DiskDataset(["first"])
    expected = ["first"]
    for step in steps:
        if isinstance(step, str):
            dataset.append(step)
            expected.append(step)
        elif -len(expected) <= step < len(expected):
            assert dataset[step] == expected[step]
    assert list(dataset) == expected
