"""Which rollouts of a log go into a report."""

import json
import tracemalloc
from collections import Counter
from itertools import pairwise

import pytest

from rewardkit.reports.rollouts.embedding import embedded, embedded_size
from rewardkit.reports.rollouts.sample import MAX_BYTES, MAX_GROUP_BYTES, MAX_ROLLOUTS, sample_rollouts


def line(step=1, split="train", **fields):
    return {"step": step, "split": split, "prompt": "question", "response": "answer", "reward": 1.0, **fields}


def long_run(steps, groups, group_size, response):
    for step in range(steps + 1):
        for split in ["train"] * (step > 0) + ["held-out"] * (step % 50 == 0):
            for group in range(groups):
                yield from [line(step, split, group=group, response=response)] * group_size


@pytest.fixture
def log(tmp_path):
    def write(lines):
        path = tmp_path / "rollouts.jsonl"
        with path.open("w") as stream:
            stream.writelines(json.dumps(line) + "\n" for line in lines)
        return path

    return write


def sizes(sample):
    return [len(group["rollouts"]) for group in sample.groups]


def test_a_run_without_rollouts_has_no_sample(log, tmp_path):
    assert sample_rollouts(tmp_path / "absent.jsonl", {}) is None
    assert sample_rollouts(log([]), {}) is None


def test_a_short_run_is_shown_whole_and_in_order(log):
    sample = sample_rollouts(log(long_run(2, 2, 3, "answer")), {})
    places = [(group["step"], group["index"]) for group in sample.groups]
    assert places == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]
    assert sample.note.startswith("Showing all 18 rollouts")


@pytest.mark.parametrize("length", [10, 12_000])
def test_a_long_run_gives_whole_groups_from_its_start_to_its_end(log, length):
    sample = sample_rollouts(log(long_run(150, 2, 16, "x" * length)), {})
    steps = sorted({group["step"] for group in sample.groups if group["split"] == "train"})
    assert (steps[0], steps[-1]) == (1, 150)
    assert max(later - earlier for earlier, later in pairwise(steps)) < 20
    assert {group["step"] for group in sample.groups if group["split"] == "held-out"} == {0, 50, 100, 150}
    assert set(sizes(sample)) == {16}
    assert sum(sizes(sample)) <= MAX_ROLLOUTS
    assert sum(map(embedded_size, sample.groups)) <= MAX_BYTES
    assert f"Showing {sum(sizes(sample)):,} of 4,928 rollouts" in sample.note


def test_memory_does_not_grow_with_a_step_or_a_group(log):
    path = log([line(response="x" * 500_000)] * 60)
    tracemalloc.start()
    sample = sample_rollouts(path, {})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sizes(sample) == [60]
    assert peak < path.stat().st_size / 5


def test_groups_are_told_apart_by_index_or_in_older_lines_by_prompt(log):
    older_lines = [line(1, prompt=prompt) for prompt in "aabbb"] + [line(1, "held-out", prompt="b")]
    newer_lines = [line(2, group=group) for group in (0, 0, 1, 1)]
    assert sizes(sample_rollouts(log(older_lines + newer_lines), {})) == [2, 3, 1, 2, 2]


def test_groups_with_exact_tokens_are_preferred(log):
    lines = [line(group=group) for group in range(MAX_ROLLOUTS)]
    sample = sample_rollouts(log([*lines, line(group=MAX_ROLLOUTS, sequences=[["question", "answer"]])]), {})
    assert Counter("sequences" in group["rollouts"][0] for group in sample.groups) == {True: 1, False: MAX_ROLLOUTS - 1}


def test_a_group_of_very_long_episodes_is_shortened_and_kept_whole(log):
    messages = [{"role": role, "content": "x" * 1000} for role in ("assistant", "tool") * 300]
    sample = sample_rollouts(log([line(response=messages)] * 8), {})
    kept = sample.groups[0]["rollouts"][0]["messages"]
    assert sizes(sample) == [8]
    assert embedded_size(sample.groups) <= MAX_GROUP_BYTES
    assert sum(message.get("omitted_items", 1) for message in kept) == 600


def test_damaged_lines_and_another_order_of_keys_do_no_harm(log):
    path = log([line(reward=float("nan")), dict(reversed(line().items()))])
    path.write_bytes(b"\xff\n[]\n" + path.read_bytes() + b'{"step": 2, "split": "train", "pro')
    sample = sample_rollouts(path, {})
    assert sample.total == 2
    assert [rollout["reward"] for rollout in sample.groups[0]["rollouts"]] == [None, 1.0]


def test_embedded_text_cannot_end_its_script_and_comes_back_unchanged():
    text = "</script><!-- \ud800 \\\udfff é"
    assert b"<" not in embedded(text)
    assert json.loads(embedded(text).decode()) == text


@pytest.mark.parametrize(
    ("fields", "settings", "explanation"),
    [
        ({"reward": 0.0}, {}, None),
        ({"split": "held-out"}, {}, "it is held out"),
        ({"reward": None}, {}, "it has no reward"),
        ({"reward": None, "ending": "failed"}, {}, "the episode failed, so it has no reward"),
        ({"reward": None, "response_fault": True}, {}, None),
        (
            {"reward": None, "response_fault": True},
            {"response_faults": "skip"},
            "it made its own scoring fail, and response_faults is skip",
        ),
        ({"finished": False}, {}, None),
        ({"finished": True}, {"mask_truncated": True}, None),
        ({"finished": False}, {"mask_truncated": True}, "it did not finish, and mask_truncated is set"),
    ],
)
def test_a_rollout_that_was_left_out_of_training_says_why(log, fields, settings, explanation):
    sample = sample_rollouts(log([line(**fields)]), settings)
    assert sample.groups[0]["rollouts"][0].get("untrained_because") == explanation


def test_a_response_fault_is_trained_on_only_beside_a_scored_rollout(log):
    fault = {"reward": None, "response_fault": True}
    sample = sample_rollouts(log([line(group=0, **fault), line(group=0), *[line(group=1, **fault)] * 2]), {})
    explanations = [group["rollouts"][0].get("untrained_because") for group in sample.groups]
    assert explanations == [None, "nothing in its group has a reward"]
