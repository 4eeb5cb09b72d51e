"""Settings and specs as people save them, and the limits on them."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.core.loading.specs import MAX_NESTING
from rewardkit.core.storage.documents import parse_yaml, read_document, to_yaml
from rewardkit.core.storage.files import read_yaml
from rewardkit.judges.settings import JudgeSettings
from rewardkit.reward_models.kinds import KINDS
from rewardkit.reward_models.spec import ModelSpec

SPEC = "type: sum\nweights: [1e-5]\nmembers:\n  - type: length\n    name: café\n"
AS_JSON = json.dumps(
    {"type": "sum", "weights": [1e-5], "members": [{"type": "length", "name": "café"}]}, indent="\t", ensure_ascii=False
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("my spec.YAML", SPEC), ("tabs.yml", SPEC.replace(": ", ":\t").replace("sum", "sum\t# why")), ("a.JSON", AS_JSON)],
    ids=["yaml", "tabs", "json"],
)
def test_a_spec_reads_the_same_however_it_was_saved(name, text, encoding, newline):
    Path(name).write_text(text, encoding=encoding, newline=newline)
    [score] = rk.load(name).score([rk.Sample("Q", "one two")])
    [length] = rk.load("length")(["Q"], ["one two"])
    assert (score.value, score.parts) == (1e-5 * length, {"café": length})


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16-be"])
@pytest.mark.parametrize("text", [SPEC, "type: length # ÿ"])
def test_a_spec_in_an_unmarked_encoding_is_refused(text, encoding):
    Path("spec.yaml").write_text(text, encoding=encoding)
    with pytest.raises(rk.InputError, match=r"spec.yaml.*as UTF-8"):
        rk.load("spec.yaml")


@pytest.mark.parametrize(
    "text", ["no", "Off", "007", "010", "7", "2024-01-02", "2024-13-45", "1:30", "0x1F", "NA", "="]
)
def test_text_stays_as_it_was_written(text):
    assert rk.load(f"{{type: length, name: {text}}}").name == text


def test_numbers_and_switches_are_read_as_they_were_meant():
    text = """{model: m, data: d, output: 2024, learning_rate: 1e-5,
        seed: 010, max_steps: 1_000, shuffle: no, batch_size: 1e1}"""
    settings = KINDS.parse(parse_yaml(text, "the text"), "train-rm")
    values = settings.output, settings.learning_rate, settings.seed, settings.max_steps, settings.batch_size
    assert values == ("2024", 1e-5, 10, 1000, 10) and settings.shuffle is False
    judge = JudgeSettings.parse(parse_yaml("{mode: pairwise, labels: {yes: A, no: B}}", "the text"), "a judge")
    assert [judge.with_labels(judge.form).value(word) for word in ("yes", "no")] == [1, 0]


def test_a_task_is_found_whatever_type_its_name_was_given():
    reward = rk.load("{type: by-task, rewards: {007: 1e-5, 7: 2, true: 3, no: 4}, otherwise: 0}")
    samples = [rk.Sample("Q", "A", meta={"task": task}) for task in ("007", "7", 7, 7.0, True, "no", 1)]
    assert [score.value for score in reward.score(samples)] == [1e-5, 2, 2, 2, 3, 4, 0]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("revision: 1.10", "put it in quotes"),
        ("label: true", "put it in quotes"),
        ("micro_batch_tokens: true", "switch"),
    ],
)
def test_a_value_whose_text_is_lost_is_refused(setting, message):
    with pytest.raises(rk.InputError, match=message):
        ModelSpec.parse(parse_yaml(f"path: m\n{setting}", "the text"), "a model")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "type: sum\nmembers:\n  - name: a\n    name: b\n", "a.yaml, line 4: `name` stands twice"),
        ("a.json", '{"type": "length", "type": "math"}', "a.json: `type` stands twice"),
        ("a.yaml", "type: sum\nmembers:\n\t- length\n", "line 3 .* not tabs"),
        ("a.yaml", 'type: model\npath: "C:\\models\\x"\n', "line 2 .* single quotes"),
        ("a.yaml", "!!python/object/apply:pathlib.Path [x]", "not valid YAML"),
        ("a.json", '{"type": "length",}', "not valid JSON .*line 1"),
        ("a.yaml", "# nothing\n", "a.yaml: it holds no spec"),
    ],
)
def test_a_fault_is_named_with_its_place(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(rk.InputError, match=message):
        rk.load(name)


def test_anchors_and_merges_work():
    text = "a: {deep: &one {<<: {x: 1, y: 1}, x: 2}}\nb: {<<: *one, y: 3}"
    assert parse_yaml(text, "the text") == {"a": {"deep": {"x": 2, "y": 1}}, "b": {"x": 2, "y": 3}}


def test_file_names_may_have_spaces_and_capitals(capsys):
    Path("My Rules.PY").write_text("def seven(sample):\n    return 7\n")
    Path("rows.jsonl").write_text('{"prompt": "Q", "response": "A"}\n')
    Path("My Settings.YML").write_text("reward: My Rules.PY:seven\ndata: rows.jsonl\n", "utf-16", newline="\r\n")
    with pytest.raises(SystemExit) as stop:
        main(["score", "--config", "My Settings.YML"])
    assert (stop.value.code, json.loads(capsys.readouterr().out)["score"]) == (0, 7)


LOOKS_LIKE_MORE = st.text("0123456789eE.+-_:xno~", max_size=6) | st.sampled_from(["true", "null", "<<", "2024-01-02"])
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | LOOKS_LIKE_MORE | st.text(max_size=8)


@example(["\x85", "a\u2028b", "12e45"])
@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.dictionaries(LOOKS_LIKE_MORE, inner), max_leaves=4))
def test_what_we_write_is_read_back_by_us_and_by_others(value):
    text = to_yaml(value)
    assert repr(parse_yaml(text, "the text")) == repr(yaml.safe_load(text)) == repr(value)


def nested(depth):
    spec = "length"
    for _ in range(depth - 1):
        spec = {"type": "sum", "members": [spec]}
    return spec


def test_a_spec_at_the_limits_is_read():
    Path("deep.yaml").write_text(to_yaml(nested(MAX_NESTING - 1)))
    assert rk.load("deep.yaml")(["Q"], ["A"]) == rk.load("length")(["Q"], ["A"])
    Path("wide.json").write_text(json.dumps([0] * 99_999))
    assert len(read_document(Path("wide.json"))) == 99_999
    (itself := {"type": "sum", "members": []})["members"].append(itself)
    for spec in (nested(MAX_NESTING + 1), itself):
        with pytest.raises(rk.InputError, match="nested more than 32 deep"):
            rk.load(spec)


def past_the_limits():
    """Writes specs into the working folder, and gives what each is refused for."""

    def including(*names):
        return f"type: sum\nmembers: [{', '.join(names)}]"

    def doubling(form):
        return "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {form % (n - 1, n - 1)}\n" for n in range(1, 45))

    cases = {
        "itself.yaml": (including("./itself.yaml"), "includes itself"),
        "ring.yaml": (including("ring/back.yaml"), "includes itself"),
        "linked.yaml": (including("link.yaml"), "includes itself"),
        "looping.yaml": (including("loop.yaml"), "cannot read"),
        "alias.yaml": ("&a {type: sum, members: [*a]}", "holds itself"),
        "aliases.yaml": (doubling("[*a%d, *a%d]"), "more than 100,000 values"),
        "merges.yaml": (doubling("{<<: [*a%d, *a%d]}"), "more than 100,000 values"),
        "brackets.yaml": ("[" * 500_000 + "]" * 500_000, "more than 100 levels"),
        "brackets.json": ("[" * 500_000 + "]" * 500_000, "more than 100 levels"),
        "levels.json": ("[" * 110 + "]" * 110, "more than 100 levels"),
        "0.yaml": (including("1.yaml", "1.yaml"), "more than 1,000 rewards"),
    }
    Path("ring").mkdir()
    Path("ring/back.yaml").write_text(including("../ring.yaml"))
    Path("link.yaml").symlink_to("linked.yaml")
    Path("loop.yaml").symlink_to("loop.yaml")
    for n in range(1, 14):
        Path(f"{n}.yaml").write_text(including(*[f"{n + 1}.yaml"] * 2) if n < 13 else "length")
    for name, (text, _) in cases.items():
        Path(name).write_text(text)
    with Path("huge.yaml").open("wb") as huge:
        huge.truncate(4 << 30)
    for name, members in (("ensemble", 2), ("crowd", 10**12)):
        Path(name, "members").mkdir(parents=True)
        manifest = {"format_version": 1, "kind": "ensemble", "ensemble": "models", "members": members}
        Path(name, "rewardkit.json").write_text(json.dumps(manifest))
    Path("ensemble/members/1").symlink_to("..")
    others = {"huge.yaml": "larger than 1 MiB", "ensemble": "includes itself", "crowd": "up to 1,000 members"}
    return {name: message for name, (_, message) in cases.items()} | others


REFUSALS = """
import sys, rewardkit as rk
for name in sys.argv[1:]:
    try:
        rk.load(name)
    except rk.InputError as error:
        print(error)
"""


def test_past_the_limits_a_spec_is_refused_in_little_memory():
    expected = past_the_limits()
    process = subprocess.run(
        [sys.executable, "-c", REFUSALS, *expected],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
    )
    assert not process.returncode, process.stderr
    for message, line in zip(expected.values(), process.stdout.splitlines(), strict=True):
        assert message in line


def test_a_key_cannot_repeat_beside_a_merge():
    with pytest.raises(rk.InputError, match="`y` stands twice"):
        parse_yaml("{<<: {x: 1}, y: 1, y: 2}", "the text")


def test_a_runs_record_is_read_back_as_it_was_written():
    """PyYAML writes the texts `1e-05`, `12e45` and `0o7` unquoted, and a reader of YAML 1.2 takes them for numbers."""
    values = [1e-5, 7, True, "1e-05", "12e45", "on", "no", "y", "2024-01-02", "0o7", "010", "089"]
    Path("run.yaml").write_text(yaml.safe_dump(values))
    assert repr(read_yaml(Path("run.yaml"))) == repr(values)
