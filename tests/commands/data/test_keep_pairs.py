import pytest
import scripted_judge
import tiny
from judge_server import between, by_quality

import rewardkit as rk
from rewardkit.extend import keep_pairs

ROWS = [
    {"prompt": "kept", "chosen": "long", "rejected": "s", "reference": "secret"},
    {"prompt": "wrong", "chosen": "s", "rejected": "long"},
    {"prompt": "biased", "chosen": "long", "rejected": "s"},
    {"prompt": "unreadable", "chosen": "long", "rejected": "s"},
    {"prompt": "mute", "chosen": "long", "rejected": "s"},
    {"prompt": "refused", "chosen": "long", "rejected": "s"},
]


def teacher(texts):
    if "<reply_a>" not in texts[0]:
        return "" if texts[0] == "mute" else f"note on {texts[0]}"
    return {"biased": "[[A]]", "unreadable": "hm"}.get(between("prompt", texts[0])) or by_quality(len)(texts[0])


def steps(pairs):
    pairs.generate("rubric", lambda row: row["prompt"])
    pairs.drop("it is refused", lambda row: "refused" in row["rubric"])
    rate = pairs.pass_rate([row | {"rubric": "other"} for row in pairs.rows])
    pairs.verify()
    return {"control": rate}


@pytest.fixture
def server():
    with scripted_judge.running(teacher) as running:
        yield running


def test_each_row_is_kept_or_counted_with_its_reason(server, tmp_path):
    tie = {"prompt": "tie", "response_a": "x", "response_b": "y", "winner": "tie"}
    data = [tiny.write_jsonl(tmp_path / name, rows) for name, rows in (("pairs.jsonl", ROWS), ("tie.jsonl", [tie]))]
    result = keep_pairs(data, tmp_path / "kept.jsonl", server.spec(mode="pairwise"), steps)
    [row] = result.items
    assert row["rubric"] == "note on kept"
    assert [(trace["response"], trace["verdict"]) for trace in row["traces"]] == [("[[A]]", "A"), ("[[B]]", "B")]
    assert all("note on kept" in trace["prompt"][0]["content"] for trace in row["traces"])
    assert "secret" not in str(server.bodies)
    assert result.figures == {"control": 1 / 4}
    dropped = {row["prompt"]: row["dropped"] for row in tiny.read_jsonl(tmp_path / "kept.jsonl.dropped.jsonl")}
    assert dropped == {
        "wrong": "no verdict matches the label",
        "biased": "only some verdicts match the label",
        "unreadable": "there is no verdict: the judge's answer holds no verdict",
        "mute": "there is no rubric: the judge wrote nothing",
        "refused": "it is refused",
    }
    assert [note["count"] for note in result.notes.values()] == [1] * 6
    assert result.reward["usage"]["calls"] == len(server.bodies) == 6 + 8 + 8


def test_no_answer_is_bought_twice(server, tmp_path):
    def run(steps, data=ROWS[:4], **options):
        return keep_pairs(data, tmp_path / "kept.jsonl", server.spec(mode="pairwise"), steps, **options)

    def stopped(pairs):
        steps(pairs)
        if server.bodies:
            raise KeyboardInterrupt

    assert run(steps, dry_run=True).calls == 4 + 8 + 8
    assert not server.bodies and not list(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        run(stopped)
    assert run(steps).items == run(steps).items
    assert len(server.bodies) == 4 + 8 + 8
    for change in ({"key": "new prompt"}, {"data": ROWS}):
        with pytest.raises(rk.InputError, match="other data or settings"):
            run(steps, **change)


@pytest.mark.parametrize("failing", ["wrong", "note on wrong", "other"], ids=["writing", "verifying", "control"])
def test_an_outage_stops_the_run_and_loses_no_row(server, tmp_path, failing):
    def run():
        return keep_pairs(ROWS[:2], tmp_path / "kept.jsonl", server.spec(mode="pairwise"), steps)

    def is_lost(text):
        return text == failing if failing == "wrong" else f"\n{failing}\n" in text

    server.answer = lambda texts: (503, {}) if is_lost(texts[0]) else teacher(texts)
    with pytest.raises(rk.ScoringError, match="could not be asked about"):
        run()
    lost = sum(is_lost(body["messages"][0]["content"]) for body in server.bodies)
    server.answer = teacher
    result = run()
    assert result.figures == {"control": 1 / 2}
    assert [row["dropped"] for row in tiny.read_jsonl(tmp_path / "kept.jsonl.dropped.jsonl")] == [
        "no verdict matches the label"
    ]
    assert len(server.bodies) == lost + 2 + 4 + 4


def test_keeping_nothing_is_an_error(server, tmp_path):
    with pytest.raises(rk.ScoringError, match="none of the 2 pairs was kept: 1 dropped, as"):
        keep_pairs(ROWS[1:3], tmp_path / "kept.jsonl", server.spec(mode="pairwise"), steps)
    assert not (tmp_path / "kept.jsonl").exists()


def test_a_loaded_judge_can_be_used_afterwards(server, tmp_path):
    judge = server.judge(mode="pairwise")
    keep_pairs(ROWS[:1], tmp_path / "kept.jsonl", judge, steps)
    assert judge.compare([(rk.Sample("Q", "long"), rk.Sample("Q", "s"))])[0].probability == 1


def test_the_judge_must_be_pairwise(server, tmp_path):
    with pytest.raises(rk.InputError, match="no pairwise judge"):
        keep_pairs(ROWS, tmp_path / "kept.jsonl", server.spec(), steps)
