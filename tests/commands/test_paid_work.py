"""`generate`, `winrate` and `label-steps` keep what was paid for, and never mix the scores of two rewards."""

import json
import os
import sys
import threading

import launchers
import pytest
import tiny
from hosted_services import chat, error, prompt_of, running
from step_server import finds_bad

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.generation.local.generator import LocalGenerator

CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def echo(body):
    return chat(prompt_of(body))


def reward_file(folder, value, stops_at=None):
    (folder / "reward.py").write_text(
        f"def reward(sample):\n    if sample.prompt == {stops_at!r}:\n        raise KeyboardInterrupt\n"
        f"    return {value}\n"
    )
    return f"{folder}/reward.py:reward"


@pytest.fixture
def sampled(monkeypatch):
    """The requests that local models have answered."""
    seen = []
    real = LocalGenerator.generate
    monkeypatch.setattr(LocalGenerator, "generate", lambda *given: seen.extend(given[1]) or real(*given))
    return seen


def test_a_reward_is_tried_first_and_the_mended_one_reuses_the_responses(tmp_path):
    output = tmp_path / "out.jsonl"
    with running(echo) as service:
        with pytest.raises(rk.ScoringError, match="no reference"):
            service.generate(output, 75, group_size=2, reward="math")
        assert len(service.bodies) <= 32
        result = service.generate(output, 75, group_size=2, reward=lambda sample: int(sample.response))
    assert [row["scores"] for row in result.items] == [[n, n] for n in range(75)]
    assert len(service.bodies) == 150
    assert os.listdir(tmp_path) == ["out.jsonl"]


def test_first_rows_that_cannot_be_scored_do_not_stop_the_rest(tmp_path):
    with running(echo) as service:
        result = service.generate(
            tmp_path / "out.jsonl", 60, reward=lambda sample: None if int(sample.response) < 40 else 1
        )
    assert (result.unscored, len(service.bodies)) == (40, 60)


def test_a_kill_loses_only_the_requests_under_way(tmp_path):
    started = threading.Event()

    def answer(body):
        if len(service.bodies) == 30:
            started.wait(60)
            process.kill()
        return echo(body)

    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": str(n)} for n in range(10)])
    with running(answer) as service:
        flags = ["--model=m", "--generator=openai", f"--base-url={service.url}", f"--data={data}", "--group-size=4"]
        command = ["generate", *flags, f"--output={tmp_path}/out.jsonl", "--concurrency=1", '--extra-body={"top_k": 5}']
        process = launchers.start([sys.executable, "-m", "rewardkit", *command])
        started.set()
        launchers.finish(process, -9)
        with pytest.raises(SystemExit, match="0"):
            main(command)
    assert (len(service.bodies), len({body["seed"] for body in service.bodies})) == (41, 40)
    assert {body["top_k"] for body in service.bodies} == {5}
    assert [row["responses"] for row in tiny.read_jsonl(tmp_path / "out.jsonl")] == [[str(n)] * 4 for n in range(10)]


def test_an_edited_reward_scores_every_saved_response_again(tmp_path):
    output = tmp_path / "out.jsonl"
    with running(echo) as service:
        with pytest.raises(KeyboardInterrupt):
            service.generate(output, 6, batch_size=2, reward=reward_file(tmp_path, 1, stops_at="4"))
        result = service.generate(output, 6, batch_size=2, reward=reward_file(tmp_path, 2))
    assert ([row["scores"] for row in result.items], len(service.bodies)) == ([[2]] * 6, 6)


@pytest.mark.parametrize(("age", "first_score"), [(-100, 1), (100, 2)])
def test_a_journal_of_version_1_is_scored_again_only_if_the_rewards_file_is_newer(tmp_path, age, first_score):
    output = tmp_path / "out.jsonl"
    journal = tmp_path / "out.jsonl.unfinished"
    with running(echo) as service:
        with pytest.raises(KeyboardInterrupt):
            service.generate(output, 2, reward=reward_file(tmp_path, 1, stops_at="0"))
        header = json.loads(journal.read_text().splitlines()[0]) | {"format_version": 1}
        header["settings"]["reward"] = reward = reward_file(tmp_path, 2)
        entry = [{"text": "old", "finished": True, "failure": None, "score": 1}]
        journal.write_text(f"{json.dumps(header)}\n{json.dumps([entry])}\n")
        os.utime(tmp_path / "reward.py", (0, journal.stat().st_mtime + age))
        result = service.generate(output, 2, reward=reward)
    assert [(row["responses"], row["scores"]) for row in result.items] == [(["old"], [first_score]), (["1"], [2])]


def test_the_same_command_mends_what_failed_in_an_outage(tmp_path):
    down = {"1", "2"}
    scored = []

    def reward(sample):
        scored.append(sample.response)
        if sample.response in down:
            raise ConnectionError
        return 1

    def answer(body):
        return error(503, "down") if prompt_of(body) in down - {"2"} else echo(body)

    with running(answer) as service:
        first = service.generate(tmp_path / "out.jsonl", 4, reward=reward, retries=0)
        down.clear()
        second = service.generate(tmp_path / "out.jsonl", 4, reward=reward)
    assert (first.failed, first.unscored, second.failed, second.unscored, second.written) == (1, 1, 0, 0, 4)
    assert (scored[3:], len(service.bodies), os.listdir(tmp_path)) == (["1", "2"], 5, ["out.jsonl"])


def test_reasoning_and_tool_calls_are_kept_and_reasoning_is_not_the_answer(tmp_path):
    answers = [
        chat("No.", reasoning="It is 42."),
        chat([{"type": "thinking", "thinking": [{"text": "It is 42."}]}, {"type": "text", "text": "No."}]),
        chat(None, "tool_calls", tool_calls=[CALL]),
        chat("42"),
    ]
    reasoned = [{"role": "assistant", "content": "No.", "reasoning_content": "It is 42."}]
    called = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
    with running(lambda body: answers[(len(service.bodies) - 1) % 4]) as service:
        common = {"group_size": 4, "concurrency": 1, "temperature": 0}
        result = service.generate(tmp_path / "a.jsonl", 1, reward=lambda sample: "42" in sample.response_text, **common)
        thought = service.generate(tmp_path / "b.jsonl", 1, reward="think", **common)
    assert result.items[0]["responses"] == [reasoned, reasoned, called, "42"]
    assert (result.items[0]["scores"], result.items[0]["finished"]) == ([0, 0, 0, 1], [True] * 4)
    assert thought.items[0]["scores"] == [1, 1, 0, 0]
    assert service.bodies[0]["temperature"] == 0
    assert rk.score("think", result.output).items[0]["scores"] == [1, 1, 0, 0]


def test_a_truncated_response_is_neither_best_nor_in_a_pair(tmp_path):
    answers = [chat("9", "length"), chat("5"), chat("3"), chat("1", "length")]

    def answer(body):
        return answers[(len(service.bodies) - 1) % 4] if prompt_of(body) == "0" else answers[0]

    with running(answer) as service:
        common = {"group_size": 4, "concurrency": 1, "reward": lambda sample: int(sample.response)}
        best, pairs = (service.generate(tmp_path / f"{how}.jsonl", 2, write=how, **common) for how in ("best", "pairs"))
    assert [row["response"] for row in best.items] == ["5"]
    assert [(row["chosen"], row["rejected"]) for row in pairs.items] == [("5", "3")]
    assert pairs.notes["truncated responses passed over (raise --max-new-tokens)"]["count"] == 6


def test_winrate_tries_its_reward_before_sampling_everything(models, tmp_path, sampled):
    prompts = [{"prompt": f"Q{n}"} for n in range(70)]
    with pytest.raises(rk.ScoringError, match="no reference"):
        rk.winrate("math", prompts, tmp_path, model=models.get(), baseline=models.get(), max_new_tokens=2)
    assert len(sampled) <= 32


def test_winrate_keeps_its_responses_when_the_reward_is_edited(models, tmp_path, sampled):
    prompts = [{"prompt": f"Q{n}"} for n in range(70)]
    baseline = [row | {"response": "fixed"} for row in prompts]
    common = {"output": tmp_path / "out", "model": models.get(), "baseline_replies": baseline, "max_new_tokens": 2}
    with pytest.raises(KeyboardInterrupt):
        rk.winrate(reward_file(tmp_path, "sample.response == 'fixed'", stops_at="Q65"), **common)
    sampled.clear()
    assert rk.winrate(reward_file(tmp_path, "sample.response != 'fixed'"), **common).wins == 70
    assert not sampled


def test_label_steps_verifies_its_saved_rollouts_again_with_an_edited_reward(models, tmp_path, sampled):
    rows = [{"prompt": f"Q{n}", "response": "a\n\nb"} for n in range(4)]
    common = {"model": models.get(), "method": "soft", "samples": 2, "max_new_tokens": 2, "batch_size": 2}
    with pytest.raises(KeyboardInterrupt):
        rk.label_steps(rows, tmp_path / "out.jsonl", reward=reward_file(tmp_path, 0, stops_at="Q2"), **common)
    result = rk.label_steps(rows, tmp_path / "out.jsonl", reward=reward_file(tmp_path, 1), **common)
    assert [row["label"] for row in result.items] == [True] * 4
    assert len(sampled) == 4


def test_label_steps_asks_again_only_for_what_failed_in_an_outage(serve, tmp_path):
    down = ["Q1"]
    server = serve(lambda prompt: (503, {}) if any(word in prompt for word in down) else finds_bad(prompt))
    rows = [{"prompt": f"Q{n}", "response": "a\n\nbad"} for n in range(3)]
    spec = server.spec(type="step-judge", samples=1, retries=0)
    assert rk.label_steps(rows, tmp_path / "out.jsonl", reward=spec).written == 2
    down.clear()
    assert rk.label_steps(rows, tmp_path / "out.jsonl", reward=spec).written == 3
    assert (len(server.bodies), os.listdir(tmp_path)) == (4, ["out.jsonl"])
