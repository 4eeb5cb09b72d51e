"""Every form of a message gives the same one, in a `Sample`, on the wire, in a trainer's wrapper and in a file."""

import json

import datasets
import pandas
import pytest
from data_files import assistant, reader, user
from tool_messages import RESULT, call, calling, rows, tool

import rewardkit as rk
from rewardkit.integrations.foreign import sample_of
from rewardkit.preference.layouts.columns import tools_of
from rewardkit.serving.wire import read_sample


def part(kind, text):
    return {"type": kind, "text": text}


ADD = '{"name": "add", "arguments": {"a": 1}}'
REASONED = assistant("4") | {"reasoning_content": "2+2"}
FORMS = {
    "parts": ([assistant([part("text", "a"), part("input_text", "b"), part("output_text", "c")])], [assistant("abc")]),
    "refusal": ([assistant(None) | {"refusal": "No."}], [assistant("No.")]),
    "refusal part": ([assistant([{"type": "refusal", "refusal": "No."}])], [assistant("No.")]),
    "nulls of a log": ([assistant("a") | dict.fromkeys(("refusal", "audio", "function_call"))], [assistant("a")]),
    "reasoning": ([assistant("4") | {"reasoning": "2+2"}], [REASONED]),
    "thinking": ([assistant("4") | {"thinking": "2+2"}], [REASONED]),
    "both keys": ([REASONED | {"reasoning": "2+2"}], [REASONED]),
    "reasoning alone": ([assistant(None) | {"reasoning": "2+2"}], [REASONED | {"content": ""}]),
    "thinking part": ([assistant([{"type": "thinking", "thinking": "2+2"}, part("text", "4")])], [REASONED]),
    "thinking parts": (
        [assistant([{"type": "thinking", "thinking": [part("text", "2+2")]}, part("text", "4")])],
        [REASONED],
    ),
    "arguments as text": ([calling(call("f", '{"a":1}'), text=None)], [calling(call("f", '{"a":1}'))]),
    "flat call": ([calling(json.loads(ADD))], [calling(json.loads(ADD))]),
    "calls as text": ([assistant("") | {"tool_calls": f"[{ADD}]"}], [calling(json.loads(ADD))]),
    "function_call": (
        [assistant(None) | {"function_call": {"name": "f", "arguments": "{}"}}, RESULT | {"role": "function"}],
        [calling(call("f", "{}")), RESULT],
    ),
    "ShareGPT": (
        [{"from": "function_call", "value": f"<think>Sum.</think>[{ADD}]"}, {"from": "observation", "value": "1"}],
        [calling(call("add", {"a": 1})) | {"reasoning_content": "Sum."}, RESULT],
    ),
    "ms-swift": (
        [assistant("Wait."), *[{"role": "tool_call", "content": ADD}] * 2, RESULT | {"role": "tool_response"}],
        [calling(*[call("add", {"a": 1})] * 2, text="Wait."), RESULT],
    ),
    "object result": (
        [assistant("a"), RESULT | {"content": {"é": None}}, RESULT | {"content": [{"type": "bus"}]}],
        [assistant("a"), RESULT | {"content": '{"é": null}'}, RESULT | {"content": '[{"type": "bus"}]'}],
    ),
    "Anthropic": (
        [
            assistant([{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]),
            user([{"type": "tool_result", "tool_use_id": "c", "content": [part("text", "1")]}]),
        ],
        [calling(call("f", {"a": 1}, id="c")), RESULT | {"tool_call_id": "c"}],
    ),
    "Responses API": (
        [
            {"type": "reasoning", "summary": [part("summary_text", "Sum.")]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        [calling(call("f", "{}", id="c")) | {"reasoning_content": "Sum."}, RESULT | {"tool_call_id": "c"}],
    ),
}
ENTRANCES = {
    "Python": lambda response: rk.Sample("Q", response),
    "server": lambda response: read_sample({"prompt": "Q", "response": response}),
    "wrapper": lambda response: sample_of("Q", response, {}),
    "reader": lambda response: rows([{"prompt": "Q", "response": response}])[0].samples()[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_entrance_gives_the_same_messages(form):
    given, expected = FORMS[form]
    before = json.dumps(given)
    for entrance in ENTRANCES.values():
        assert entrance(given).response == expected
        assert entrance(expected).response == expected
    assert json.dumps(given) == before


@pytest.mark.parametrize(
    "message",
    [
        assistant([part("text", "a"), {"type": "image_url", "image_url": {"url": "a.png"}}]),
        assistant([{"type": "input_audio", "input_audio": {"data": "AA=="}}]),
        assistant(None) | {"audio": {"id": "a"}},
        assistant("a") | {"images": ["AA=="]},
        RESULT | {"content": [{"type": "image", "source": {}}]},
    ],
)
def test_images_and_audio_are_refused(message):
    for entrance in ENTRANCES.values():
        with pytest.raises(rk.InputError, match="Only text is supported"):
            entrance([message])


def test_a_column_of_images_is_refused_unless_it_is_left_out():
    data = [{"prompt": "<image>What is it?", "response": "A cat.", "images": ["cat.png"]}]
    with pytest.raises(rk.InputError, match=r"row 1.*`images`.*--columns media="):
        rows(data)
    assert next(reader(data, columns="media=").rows(data)).meta == {"images": ["cat.png"]}
    assert len(rows([{"prompt": "Q", "image": "python:3.12"}, {"prompt": "Q", "images": []}])) == 2


def test_a_call_turn_that_holds_no_call_is_refused():
    with pytest.raises(rk.InputError, match="`tool_call` turn holds 'add 1'"):
        rk.Sample("Q", [{"role": "tool_call", "content": "add 1"}])


RECORDS = [
    {
        "messages": [user("Q"), calling(call(name, {key: 1}))],
        "tools": [tool(name, **{key: schema})],
        "extra": {key: 1},
    }
    for name, key, schema in (("f", "x", {"type": "integer", "default": 1}), ("g", "y", {"type": "integer"}))
]
RECORDS[1]["tools"][0]["function"]["parameters"]["properties"]["x"] = {"type": "string"}


@pytest.mark.parametrize("form", ["datasets", "Parquet", "DataFrame"])
def test_nulls_that_arrow_adds_are_removed_from_calls_and_tools(form, tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS)
    assert dataset[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": 1, "y": None}
    dataset.to_parquet(path := tmp_path / "rows.parquet")
    read = rows({"datasets": dataset, "Parquet": path, "DataFrame": pandas.read_parquet(path)}[form])
    assert [row.prompt + row.responses[0] for row in read] == [record["messages"] for record in RECORDS]
    assert [tools_of(row.meta) for row in read] == [record["tools"] for record in RECORDS]
    assert read[0].meta["extra"] == {"x": 1, "y": None}


def test_a_null_that_json_holds_stays(tmp_path):
    tools = [tool("f", x={"default": None, "enum": [None, 1]})]
    records = [{"messages": [user("Q"), calling(call("f", {key: None}))], "tools": tools} for key in "xy"]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in ("messages", "tools")})
    dataset = datasets.Dataset.from_list(records, features=features)
    dataset.to_parquet(tmp_path / "rows.parquet")
    for data in (path, records, pandas.DataFrame(records), dataset, tmp_path / "rows.parquet"):
        first = rows(data)[0]
        assert (first.responses[0], tools_of(first.meta)) == ([calling(call("f", {"x": None}))], tools)


def test_tools_may_be_json_texts_or_have_passed_through_a_table():
    complete = tool("f", x={"type": "string"})
    padded = tool("f", x={"type": "string", "enum": None}, y=None)
    for tools in (json.dumps([complete]), [json.dumps(complete)], [json.dumps(complete["function"])], [padded]):
        assert tools_of({"tools": tools}) == [complete]
