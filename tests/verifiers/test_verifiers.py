import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import rewardkit as rk
from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import ParsedResponse
from rewardkit.verifiers import schemas
from rewardkit.verifiers.references import NO_REFERENCE

PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
CITIES = ["London", "Paris", "Rome", "A town in Spain"]
SLOW_PATTERN = "^(a|aa)+$"
SLOW_TEXT = "a" * 80 + "!"


def judge(spec, response, reference=None, **meta):
    [score] = rk.load(spec).score([rk.Sample("The answer is B. Paris {}", response, reference, meta)])
    assert score.value == 1 or score.reason or "length" in str(spec)
    return score


def value(spec, response, reference=None, **meta):
    return judge(spec, response, reference, **meta).value


def turn(content="", **fields):
    return [{"role": "assistant", "content": content, **fields}]


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def tagged(*calls):
    return "".join(f"<tool_call>\n{json.dumps(tool_call)}\n</tool_call>" for tool_call in calls)


def test_json_is_strict():
    good = ['{"a": [1, null]}', " [] ", "0", "```json\n{}\n```", "```\n[1]\n```", "<think>hm</think>{}", '["```"]']
    bad = ["{'a': 1}", "[1,]", "NaN", "[-Infinity]", "1e999", "9" * 400, '{"a": 1, "a": 2}', "{} {}", "Here: {}"]
    bad += ["```json\n{}", "See\n```json\n{}\n```", "```\n{}\n```\n```\n{}\n```", "```python\n{}\n```", "<think>{}"]
    assert [value("json", response) for response in good + bad] == [1] * len(good) + [0] * len(bad)
    assert value({"type": "json", "allow_fence": False}, "```json\n{}\n```") == 0
    assert [value("json", "[" * depth + "]" * depth) for depth in (64, 65, 50_000)] == [1, 0, 0]


def test_a_schema_comes_from_the_spec_a_file_or_the_row(tmp_path):
    (tmp_path / "person.json").write_text(json.dumps(PERSON))
    (tmp_path / "spec.yaml").write_text("{type: json, schema: person.json}")
    ways = [({"type": "json", "schema": PERSON}, {}), (tmp_path / "spec.yaml", {})]
    for spec, meta in [*ways, ("json", {"schema": PERSON}), ("json", {"schema": json.dumps(PERSON)})]:
        assert [value(spec, response, **meta) for response in ('{"age": 3}', '{"age": true}', "{}", "3")] == [
            1,
            0,
            0,
            0,
        ]
    assert "$.age" in judge(ways[0][0], '{"age": "3"}').reason
    assert rk.load(tmp_path / "spec.yaml").describe()["schema"] == PERSON
    for bad in (None, "CREATE TABLE t", {"type": "thing"}, {"$ref": "#"}):
        assert value("json", "{}", schema=bad) is None


def test_a_schema_with_no_type_wants_what_its_rules_describe():
    address = {"required": ["city"]}
    cases = [
        ({"required": ["age"]}, [{"age": 1}], [4, "age", [], None]),
        ({"properties": {"home": address}}, [{"home": {"city": 1}}, {}], [{"home": 4}, 4]),
        ({"items": address}, [[{"city": 1}]], [[4], 4]),
        ({"anyOf": [address, {"minLength": 2}]}, [{"city": 1}, "ab"], [4, "a"]),
        ({"$defs": {"address": address}, "$ref": "#/$defs/address"}, [{"city": 1}], [4]),
        ({"minimum": 3}, [3, 3.5], ["3"]),
        ({"type": ["object", "null"], "allOf": [address]}, [None, {"city": 1}], [{}]),
        ({"anyOf": [{"type": "object"}, {"type": "null"}], **address}, [None, {"city": 1}], [4]),
        ({"properties": {"required": {"const": {"items": 1}}}}, [{"required": {"items": 1}}], [4]),
    ]
    for schema, good, bad in cases:
        values = [value("json", json.dumps(answer), schema=schema) for answer in good + bad]
        assert values == [1] * len(good) + [0] * len(bad), schema


def test_a_response_cannot_blame_its_failure_on_the_schema():
    nested = {"items": {"$ref": "#"}}
    for _ in range(8):
        nested = {"allOf": [nested]}
    assert value("json", "[" * 64 + "]" * 64, schema=nested) == 1
    looping = judge("json", '{"a": 1}', schema={"properties": {"a": {"$ref": "#/properties/a"}}})
    assert (looping.value, looping.response_fault) == (None, True)
    for response in ("{}", "no JSON"):
        broken = judge("json", response, schema={"$ref": "#"})
        assert (broken.value, broken.response_fault) == (None, False)
    assert judge("json", r'{"\ud800": 1}', schema={"additionalProperties": {"type": "string"}}).reason.encode()


def test_schemas_with_types_agree_with_the_stock_validator():
    rules = [
        {"uniqueItems": True},
        {"pattern": "^a+$"},
        {"properties": {"b": {}}, "patternProperties": {"^x": {"type": "integer"}}, "additionalProperties": False},
        {"patternProperties": {"^x": {}}, "additionalProperties": {"type": "string"}},
        {"$defs": {"n": {"type": "integer"}}, "items": {"$ref": "#/$defs/n"}},
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]},
    ]
    values = ["aa", "ab", 3, [1, 1.0], [1, True], ["1", 1], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], [[], {}]]
    values += [{"b": 1, "x1": 2}, {"x1": "s"}, {"c": 1}, {"c": "s"}]
    for rule in rules:
        schema = rule | {"type": ["object", "array", "string", "number"]}
        stock = jsonschema.validators.validator_for(schema)(schema)
        assert [value("json", json.dumps(instance), schema=schema) for instance in values] == list(
            map(stock.is_valid, values)
        )


def test_a_remote_ref_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/person.json"}
        with pytest.raises(InputError, match="Nothing is fetched"):
            rk.load("json", schema={"properties": {"a": remote}})
        # Under an unknown keyword, the reference is met only while a response is checked.
        for schema in (remote, {"$ref": "#/hidden", "hidden": remote}):
            assert value("json", "{}", schema=schema) is None
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_slow_checks_time_out_in_a_worker_thread(monkeypatch):
    doubling = {"$schema": "http://json-schema.org/draft-07/schema#", "allOf": [{"items": {"$ref": "#"}}] * 2}
    unevaluated = {"unevaluatedProperties": False, "patternProperties": {SLOW_PATTERN: {}}}
    cases = [
        ({"type": "regex", "pattern": SLOW_PATTERN}, SLOW_TEXT, "aa"),
        ({"type": "json", "schema": {"pattern": SLOW_PATTERN}}, json.dumps(SLOW_TEXT), '"aa"'),
        ({"type": "json", "schema": {"patternProperties": {SLOW_PATTERN: {}}}}, json.dumps({SLOW_TEXT: 1}), "{}"),
        ({"type": "json", "schema": doubling}, "[" * 60 + "]" * 60, "[]"),
        ({"type": "json", "schema": unevaluated}, json.dumps({SLOW_TEXT: 1}), "{}"),
    ]
    with ThreadPoolExecutor(1) as pool:
        for spec, slow, quick in cases:
            with monkeypatch.context() as hasty:
                hasty.setattr(schemas, "TIMEOUT_SECONDS", 0.1)
                score = pool.submit(judge, spec | {"timeout": 0.1} if "pattern" in spec else spec, slow).result()
            assert score.value is None and "timed out" in score.reason and score.response_fault
            assert pool.submit(value, spec, quick).result() == 1


def test_think_needs_closed_reasoning_and_then_an_answer():
    good = ["<think>a</think>b", "\n<think>\na\n</think>\n\n4", turn("b", reasoning_content="a")]
    good += [turn(None, reasoning_content="a", tool_calls=[call("f")])]
    bad = ["b", "a</think>b", "<think>a", "<think> </think>b", "<think>a</think> ", "<think>a</think>:"]
    bad += ["x<think>a</think>b", "<think>a</think>b<think>c</think>d", "<think>a</think>b</think>", []]
    bad += ["<think>a</think>**Answer:**", turn("", reasoning_content="a"), turn(good[0], reasoning_content="a")]
    assert [value("think", response) for response in good + bad] == [1] * len(good) + [0] * len(bad)
    assert "opened_in_prompt" in judge("think", "a</think>b").reason
    opened = {"type": "think", "opened_in_prompt": True}
    assert [value(opened, response) for response in ("a</think>b", good[2], good[0], "</think>b", "a")] == [
        1,
        1,
        0,
        0,
        0,
    ]


def test_tool_calls_are_read_in_every_form():
    wanted = call("run", code="```x```", n=1)
    text = json.dumps(wanted)
    api = {"id": "1", "type": "function", "function": {"name": "run", "arguments": json.dumps(wanted["arguments"])}}
    forms = [turn(tool_calls=[api]), turn(None, tool_calls=[wanted]), f"Sure. {tagged(wanted)}", text, f"[{text}]"]
    forms += [text.replace("arguments", "parameters"), f"<think>{tagged(call('x'))}</think>{tagged(wanted)}"]
    for reference in [*forms, wanted, [api], [text], np.array([wanted]), str([wanted])]:
        assert [value("tools", response, reference) for response in [*forms, f"```json\n{text}\n```"]] == [1] * 8
    assert value("tools", f"I will.\n```json\n{json.dumps(call('f', a=1))}\n```\nDone.", call("f", a=1)) == 1


@pytest.mark.parametrize(
    ("made", "names", "arguments"),
    [
        ([call("g"), call("f", b=2.0, a=1)], 1, 1),
        ([call("g"), call("f", a=True, b=2)], 1, 3 / 4),
        ([call("g"), call("f", a="1")], 1, 1 / 2),
        ([call("g"), call("f", a=1, b=2, c=3, d=None)], 1, 3 / 4),
        ([call("f", a=1, b=2)], 1 / 2, 1 / 2),
        ([call("f", a=1, b=2), call("h")], 1 / 3, 1 / 3),
        ([call("g"), call("f", a=0, b=0), call("f", a=1, b=2), call("g")], 1 / 2, 1 / 2),
        ([call("f", a=1, b=2), {"name": "g", "arguments": "{"}], 1 / 3, 1 / 3),
        ([call("f", a=1, b=2), {"name": "g", "params": {"x": 1}}], 1 / 3, 1 / 3),
        ([], 0, 0),
    ],
)
def test_tool_calls_earn_partial_credit(made, names, arguments):
    expected = [call("f", a=1, b=2), call("g")]
    score = judge("tools", tagged(*made), expected)
    assert score.parts == pytest.approx({"names": names, "arguments": arguments})
    assert score.value == pytest.approx((names + arguments) / 2)
    assert value({"type": "tools", "partial": False}, tagged(*made), expected) == (arguments == 1)


def test_tool_calls_take_the_best_assignment():
    # Greedy pairing takes 2/3 and is left with 0. The best takes 1/3 and 2/3.
    expected = [call("f", a=1, b=1, c=1), call("f", a=2, b=1, c=2)]
    made = tagged(call("f", a=1, b=1, c=2), call("f", a=1, b=0, c=0))
    assert judge("tools", made, expected).parts["arguments"] == pytest.approx(1 / 2)
    assert value("tools", tagged(call("f", a=[{"on": 1}])), call("f", a=[{"on": True}])) == 0.5
    assert value("tools", tagged(call("f", a={"x": 1})), call("f", a={"x": 1, "y": None}, b=None)) == 1


def test_expecting_no_tool_call():
    responses = ["It is 4.", '{"name": "Ann", "age": 3}', tagged(call("f")), "<tool_call>{", json.dumps(call("f"))[:-1]]
    for nothing in ([], "[]", turn("No need.")):
        assert [value("tools", response, nothing) for response in responses] == [1, 1, 0, 0, 0]
    for unreadable in ("get_weather(city)", ["f"], {"arguments": {}}, 0, turn([{"text": "x"}])):
        assert value("tools", "Hello", unreadable) is None


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("B", "B"),
        ("(b)", "B"),
        ("**A.**", "A"),
        ("B) Paris", "B"),
        ("Option C", "C"),
        ("A good guess is hard. The answer is C.", "C"),
        ("The answer is A because B is too small.", "A"),
        ("The answer is B, not A.", "B"),
        ("The answer is B, and A is wrong.", "B"),
        ("The answer is A. No, wait. Final answer: **D**", "D"),
        ("A) no\nB) no\nC) yes\n\n**Answer:**\nC", "C"),
        ("Answer: B\n\nA. is too big\nC. is too small", "B"),
        ("Answer: B. I hope this answer is helpful. A wrong answer is C.", "B"),
        ("The correct option is (C) Vitamin D", "C"),
        (r"So $\boxed{\text{D}}$", "D"),
        ("<think>The answer is A</think><answer>b</answer>", "B"),
        ('{"answer": "C"}', "C"),
        ("I think it's B.", "B"),
        ("C is correct.", "C"),
        ("It lies on the Seine.\n\nB", "B"),
        ("(A) Too big.\n(B) Fits.\n(C) Too small.\nThat leaves:\n**B**", "B"),
        ("So the answer seems to be (C).", "C"),
        ("Answer: (A) 2 mol/L", "A"),
        ("C) Both A and B", "C"),
        ("Answer: D. Neither A nor B.", "D"),
        ("Answer: C) Both A and B, or D", None),
        ("The answer is both A and B", None),
        ("A or\nB", None),
        ("This one is wrong: B", None),
        ("答案是B。", "B"),
        ("A city on the Seine.", None),
        ("The answer is a city.", None),
        ("The answer is A Tale of Two Cities", None),
        ("The answer is I think unclear", None),
        ("The answer is B-cells", None),
        ("The answer is A or B.", None),
        ("The answer is a or b", None),
        ("The answer is B. Or maybe C.", None),
        ("The answer is (A) 3 or (B) 4", None),
        ("Answer: A, B, C, D", None),
        ("Answer: A B C D", None),
        ("Answer: A/B", None),
        ("Answer: AB", None),
        ("Answer: A. B. C. D.", None),
        ("Answer:\nA. London\nB. Paris", None),
        (r"\boxed{A} or \boxed{B}", None),
        (r"\boxed{A}, \boxed{B}", None),
        ("\\boxed{A}\nOn second thought: \\boxed{B}", None),
        ("<answer>A</answer><answer>B</answer>", None),
        (r"So \boxed{B}. <answer>B</answer>", "B"),
        ("A\nB\nC\nD", None),
        ("A) London B) Paris", None),
        ("A is correct. B is correct.", None),
        ("A is wrong.", None),
        ("The answer is B. No, the answer is not B.", None),
        ("The answer is B. Final answer: none of these", None),
        ("Let us look at option A:", None),
        ("<think>The answer is B", None),
    ],
)
def test_choice_by_letter(response, letter):
    assert [option for option in "ABCDI" if value("choice", response, option)] == ([letter] if letter else [])


def test_choice_on_recorded_answers(real_data):
    rows = []
    for task in ("logical_deduction", "tracking_shuffled_objects"):
        with (real_data / f"data/bigbench_mistake/{task}.jsonl").open(encoding="utf-8") as lines:
            rows += map(json.loads, lines)
    responses = ["\n".join(row["steps"]) for row in rows]
    targets = [row["target"] for row in rows]
    recorded = [(row["answer"] or "").strip() == row["target"] for row in rows]
    assert len(rows) == 478 and rk.load("choice")(responses, responses, targets) == recorded


def test_choice_with_options():
    layouts = [CITIES, json.dumps(CITIES), np.array(CITIES), dict(zip("ABCD", CITIES, strict=True))]
    for choices in [*layouts, {"text": CITIES, "label": list("ABCD")}]:
        for reference in (0, 0.0, "0", "A", "(a)", "london"):
            assert [value("choice", response, reference, choices=choices) for response in ("A", "London.", "B")] == [
                1,
                1,
                0,
            ]
    responses = ["The answer is Paris.", "B. Paris", "B. Rome", "Paris or Rome", "B) Paris or Rome", "Not Paris"]
    assert [value("choice", response, 1, choices=CITIES) for response in responses] == [1, 1, 0, 0, 0, 0]
    assert value("choice", "The answer is A town in Spain", "D", choices=CITIES) == 1
    assert value("choice", "Answer: C) Both A and B.", "C", choices=["x", "y", "Both A and B"]) == 1
    for reference, choices in [(1, None), (4, CITIES), ("E", CITIES), (True, CITIES), ("Oslo", CITIES), ("A", "x")]:
        assert value("choice", "A", reference, choices=choices) is None


def test_options_that_differ_only_in_marks_or_case():
    for choices in (["5", "5%"], ["f(x)", "f'(x)"], ["Co", "CO"]):
        responses = [f"The answer is {choices[0]}.", f"The answer is {choices[1]}.", f"A) {choices[1]}"]
        assert [value("choice", response, "B", choices=choices) for response in responses] == [0, 1, 0]
        assert [value("choice", response, "A", choices=choices) for response in responses] == [1, 0, 0]


def test_choice_does_not_guess_at_a_reference_with_two_readings():
    numbers = ["0", "2", "4"]
    assert value("choice", "C", 2, choices=numbers) == 1
    assert "reference_is" in judge("choice", "C", "2", choices=numbers).reason
    assert value({"type": "choice", "reference_is": "text"}, "B", "2", choices=numbers) == 1
    assert value({"type": "choice", "reference_is": "index"}, "C", "2", choices=numbers) == 1


def test_exact_ignores_case_punctuation_and_articles():
    same = [("The Eiffel  Tower!", "eiffel tower"), ("U.S.", "US"), ("**-1,234**.", "-1234"), ("\u22125", -5)]
    same += [("0", 0), ("false", False), ("5", 5.0), ("$5", "5"), ("A", "a"), ("«Straße»", "STRASSE"), ("?", "?")]
    same += [("東京。", "東京"), ("cafe\u0301", "café"), ("NYC", ["New York", "NYC"]), ("NYC", '["New York", "NYC"]')]
    same += [("NYC", "['New York' 'NYC']"), ("NYC", {"text": ["NYC"], "answer_start": [3]}), ("[1, 2]", "[1, 2]")]
    different = [("-5", "5"), ("3.5", "35"), (".5", "5"), ("1/2", "12"), ("3,5", "35"), ("-$5", "5"), ("10²", "102")]
    different += [("1e-5", "1e5"), ("是-5", "是5"), ("C++", "C"), ("C#", "C"), ("x<5", "x>5"), ("-x", "x")]
    different += [("the", "A"), (":", "A"), ("vitamin", "vitamin A"), ("1", "[1, 2]"), ("कम", "काम"), ("a b", "b a")]
    assert [pair for pair in same if value("exact", *pair) != 1] == []
    assert [pair for pair in different if value("exact", *pair) != 0] == []
    assert value("exact", "Paris", answer="paris") == 1
    assert value("exact", "x", {"value": "x"}) is None


def test_short_answers_are_read_from_tags():
    responses = ["I looked it up. <answer> Paris </answer>", "<answer>Rome</answer><answer>Paris</answer>"]
    assert [value("exact", response, "Paris") for response in [*responses, "Paris <answer></answer>"]] == [1, 0, 0]
    assert [value("f1", response, "Paris") for response in responses] == pytest.approx([1, 2 / 3])


def test_f1_scores_the_overlap_of_words():
    assert value("f1", "the big red dog", "a red dog barks loudly") == pytest.approx(4 / 7)
    assert value("f1", "dog dog dog", ["cat", "dog"]) == pytest.approx(1 / 2)
    assert value("f1", "北京大学", "北京") == pytest.approx(2 / 3)
    assert value("f1", "-5", "5") == 0


def test_regex_finds_its_pattern_or_compares_its_group():
    assert [value({"type": "regex", "pattern": r"\d{3}"}, response) for response in ("a 123", "12", "<think>123")] == [
        1,
        0,
        0,
    ]
    assert [value("regex", "abc", pattern=pattern) for pattern in ("b", "^b", "(", None)] == [1, 0, None, None]
    assert value("regex", " ", pattern=".*") == 0
    spec = {"type": "regex", "pattern": r"#### (\S+)?", "compare": True}
    assert [value(spec, response, 0) for response in ("#### 1 #### 0.", "#### 0 #### 1", "#### !", "0")] == [1, 0, 0, 0]


def test_length_bounds_and_overlong_penalty():
    responses = ["w " * count for count in (0, 1, 6, 7, 10, 30)]
    assert rk.load("length")(responses, responses) == [0, 1, 6, 7, 10, 30]
    assert rk.load("length", min=6, max=7)(responses, responses) == [0, 0, 1, 1, 0, 0]
    assert rk.load("length", max=6)(responses, responses) == [0, 1, 1, 0, 0, 0]
    assert rk.load("length", max=10, buffer=4)(responses, responses) == [0, 0, 0, -0.25, -1, -1]
    gated = rk.gate(rk.load("length"), must_pass=[rk.load("length", unit="characters", max=3)], otherwise=-1)
    assert gated(["p", "p"], ["a b", "a bc"]) == [2, -1]


def test_length_counts_each_character_of_an_unspaced_script_as_a_word():
    assert rk.load("length")(["p"], ["我不知道 at all"]) == [6]
    assert value({"type": "length", "max": 10}, "我不知道" * 50) == 0


@pytest.mark.parametrize(("answer", "words"), [("It is 4.", 13), ("", 10)])
def test_length_and_repetition_count_the_reasoning_that_a_server_gives_apart(answer, words):
    reasoning = " ".join(["hm so"] * 5)
    served = rk.Sample("p", answer, parsed=ParsedResponse(reasoning, answer, is_closed=bool(answer)))
    saved = rk.Sample("p", [{"role": "assistant", "content": answer, "reasoning_content": reasoning}])
    assert [score.value for score in rk.load("length").score([served, saved])] == [words, words]
    as_served, as_saved = rk.load("repetition").score([served, saved])
    assert as_served.value == as_saved.value < 0.5


def test_verifiers_declare_their_bounds():
    for kind in ("math", "instructions", "json", "think", "tools", "choice", "exact", "f1", "regex", "repetition"):
        assert rk.load(kind).bounds == (0, 1)
    lengths = [rk.load("length", **options) for options in ({}, {"min": 0}, {"max": 9, "buffer": 3})]
    assert [reward.bounds for reward in lengths] == [None, (0, 1), (-1, 0)]


def test_repetition_scores_the_fraction_of_distinct_ngrams():
    assert value("repetition", "Yes") == value("repetition", "The cat sat on the mat, and the dog sat by it.") == 1
    assert value({"type": "repetition", "n": 2}, "a b a b A b") == pytest.approx(2 / 5)
    for loop in ("I am sure. " * 50, "我不知道" * 50, "abc" * 100, "Hi" + "\n" * 500, f"<think>{'hm ' * 99}</think>4"):
        assert value("repetition", loop) < 0.1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "json", "schema": {"type": "thing"}}, "not valid"),
        ({"type": "json", "schema": {"pattern": "("}}, "not valid"),
        ({"type": "json", "schema": {"name": "person", "schema": PERSON}}, "accept anything"),
        ({"type": "json", "schema": {"items": {"$ref": "#/$defs/none"}}}, "not inside it"),
        ({"type": "json", "schema": {"$schema": "draft-99"}}, "no known draft"),
        ({"type": "json", "schema": "absent.json"}, "cannot read"),
        ({"type": "regex", "pattern": "("}, "not valid"),
        ({"type": "regex", "pattern": "a", "compare": True}, "one group"),
        ({"type": "length", "min": 3, "max": 2}, "no response could pass"),
        ({"type": "length", "buffer": 3}, "Set `max`"),
        ({"type": "length", "min": 1, "max": 9, "buffer": 3}, "no effect"),
    ],
)
def test_bad_options_fail_at_load(spec, message):
    with pytest.raises(InputError, match=message):
        rk.load(spec)


NEED_REFERENCES = [("exact", "B"), ("f1", "B"), ("choice", "B"), ("tools", [call("f")])]
NEED_REFERENCES += [({"type": "regex", "pattern": r"(\w+)", "compare": True, "timeout": 60}, "B")]
OTHERS = [("json", None), ("think", None), ("tools", []), ("repetition", None), ({"type": "length", "max": 9}, None)]


def test_no_reference_is_no_score():
    for spec, _ in NEED_REFERENCES:
        assert {judge(spec, "B", nothing).reason for nothing in (None, "", " ", np.nan)} == {NO_REFERENCE}
    assert value("exact", "B", []) is None


def test_empty_responses_never_pass():
    for spec, reference in NEED_REFERENCES + OTHERS:
        assert {value(spec, response, reference) for response in ("", " \n", ":", turn(None), [])} == {0}
    for spec, reference in NEED_REFERENCES + OTHERS[:2]:
        assert {
            value(spec, response, reference) for response in ("Thought process:", "Let's solve it step by step.")
        } == {0}


@pytest.mark.parametrize(
    "repeated", ["[", " ", "-", "1", "1,", "A\n", "answer is (", "<tool_call>", "<answer>", '```{"name":', "\ud800"]
)
def test_runaway_responses_end(repeated):
    response = repeated * (100_000 // len(repeated)) + "x"
    started = time.process_time()
    for spec, reference in NEED_REFERENCES + OTHERS:
        assert value(spec, response, reference, choices=CITIES) is not None
    assert time.process_time() - started < 20  # it takes under 1 s, unless some pattern is quadratic


def test_verifiers_do_not_import_torch():
    program = """
import sys, rewardkit as rk
meta = {"instruction_id_list": ["change_case:english_lowercase"], "pattern": "f", "schema": {"type": "object"}}
for name in "instructions json think tools choice exact f1 regex length repetition".split():
    reference = {"name": "f"} if name == "tools" else "A"
    assert rk.load(name).score([rk.Sample("p", '{"name": "f"}', reference, meta)])[0].value is not None, name
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
