import shutil

import engines
import llama_server
import pytest
import tiny

import rewardkit as rk

PROMPTS = [{"prompt": row["prompt"], "reference": n, "topic": "t"} for n, row in enumerate(tiny.pairs(7))]


def checksum(sample):
    return sum(sample.response.encode())


@pytest.fixture
def generate(models, tmp_path):
    def run(name="out", **settings):
        usual = {"model": models.get(), "data": PROMPTS, "group_size": 3, "max_new_tokens": 4, "batch_size": 2}
        return rk.generate(output=tmp_path / f"{name}.jsonl", **usual | settings)

    return run


def test_lists_best_and_pairs_agree_and_feed_the_trainers(generate, models, tmp_path):
    lists, best, pairs = (generate(write, write=write, reward=checksum) for write in ("lists", "best", "pairs"))
    for given, listed, top, pair in zip(PROMPTS, lists.items, best.items, pairs.items, strict=True):
        scores = [checksum(rk.Sample("", text)) for text in listed["responses"]]
        by_score = sorted(zip(scores, listed["responses"], strict=True), key=lambda scored: -scored[0])
        assert all(given.items() <= row.items() for row in (listed, top, pair))
        assert listed["scores"] == scores
        assert (top["score"], top["response"]) == (pair["chosen_score"], pair["chosen"]) == by_score[0]
        assert pair["rejected_score"] == min(scores)
    assert (lists.replies, lists.cut_off) == (21, sum(row["finished"].count(False) for row in lists.items))
    for algorithm, result in (("dpo", pairs), ("sft", best), ("dpo", lists)):
        run = rk.align(algorithm, model=models.get(), data=result.output, output=result.output.with_suffix(""))
        assert run.data["rows"] == 7


def test_generation_resumes_after_a_kill_in_the_middle_of_a_line(generate, tmp_path):
    calls = []

    def reward(sample):
        calls.append(sample.reference)
        if len(calls) == 14:
            raise KeyboardInterrupt
        return checksum(sample)

    with pytest.raises(KeyboardInterrupt):
        generate(reward=reward)
    assert not (tmp_path / "out.jsonl").exists()
    with (tmp_path / "out.jsonl.unfinished").open("a") as journal:
        journal.write('[[{"text": "cut')
    with pytest.raises(rk.InputError, match="seed was 0 and is now 1"):
        generate(reward=reward, seed=1)
    with pytest.raises(rk.InputError, match="the data changed"):
        generate(reward=reward, data=PROMPTS[::-1])
    resumed = generate(reward=reward)
    assert set(calls[14:]) == {4, 5, 6}
    assert resumed.items == generate("whole", reward=reward, batch_size=64).items
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.jsonl", "whole.jsonl"]


def test_a_journal_that_has_lost_its_header_is_refused_by_name(generate, tmp_path):
    (tmp_path / "out.jsonl.unfinished").write_text('[{"key": 0, "fields": {}}]\n')
    with pytest.raises(rk.InputError, match=r"out\.jsonl\.unfinished has no format_version"):
        generate()


def test_a_reward_that_failed_on_everything_is_asked_again(generate):
    with pytest.raises(rk.ScoringError, match="failed on every response"):
        generate(reward=lambda sample: None)
    assert generate(reward=lambda sample: 1).mean == 1


def test_a_prompt_that_gives_no_pair_is_counted(generate):
    result = generate(write="pairs", reward=lambda sample: {0: None, 1: 5}.get(sample.reference, checksum(sample)))
    assert (result.written, result.unscored) == (5, 3)
    assert result.notes["prompts left out, with no two different scores"]["examples"] == ["data, row 1", "data, row 2"]
    with pytest.raises(rk.InputError, match="needs a `reward`"):
        generate("other", write="pairs")


@pytest.mark.parametrize(("write", "missing"), [("best", "finished, scored response"), ("vote", "response that votes")])
def test_a_prompt_with_no_scored_response_is_counted_under_a_fixed_key(generate, write, missing):
    result = generate(data=PROMPTS[:2], write=write, reward=lambda sample: 1 if sample.reference else None)
    assert "data, row 1" in result.notes[f"prompts left out, with no {missing}"]["examples"]


def chat(text, reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": reason}]}


def test_an_endpoints_faults_are_retried_or_counted_and_its_key_is_never_shown(generate, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    tried = set()

    def routes(path, body, headers):
        assert (path, headers["Authorization"]) == ("/v1/chat/completions", "Bearer sk-secret")
        if body["seed"] not in tried:
            return tried.add(body["seed"]) or (429, {})
        row = int(body["messages"][0]["content"][0])
        faults = {
            1: (400, {"error": "too long for sk-secret"}),
            2: chat(None, "content_filter"),
            3: chat("a", "length"),
        }
        return faults.get(row, chat(f"{body['seed']}"))

    with engines.serving(routes) as url:
        result = generate(model="any", generator="openai", base_url=f"{url}/v1", api_key_env="OPENAI_API_KEY")
    assert (result.replies, result.failed, result.cut_off, result.written) == (15, 6, 3, 5)
    assert len(set(result.items[0]["responses"])) == 3
    assert "too long for [key]" in repr(result)
    assert "sk-secret" not in repr(result) + result.output.read_text()


@pytest.mark.parametrize(
    ("answer", "message"),
    [((401, {}), "answered 401"), ((400, {}), "every response of the first batch failed"), ((200, {}), "unknown form")],
)
def test_an_endpoint_that_serves_nothing_stops_the_job(generate, tmp_path, answer, message):
    with engines.serving(lambda *_: answer) as url, pytest.raises(rk.GenerationError, match=message):
        generate(model="any", generator="openai", base_url=url)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_real_llama_server(tmp_path):
    if not (program := shutil.which("llama-server")):
        pytest.skip(
            "needs llama-server on PATH: install llama.cpp, as with `micromamba install -c conda-forge llama.cpp`"
        )
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = [{"prompt": "What is the capital of France?"}, {"prompt": "word " * 900}, {"prompt": "Write a long story."}]
    with llama_server.running(program, name, tmp_path) as url:
        common = {"model": name, "data": rows, "max_new_tokens": 12, "generator": "openai", "base_url": url}
        cold = rk.generate(output=tmp_path / "cold.jsonl", temperature=0.001, **common)
        warm = rk.generate(output=tmp_path / "warm.jsonl", group_size=3, reward="length", **common)
    local = rk.generate(
        model=name, data=rows[:1], output=tmp_path / "local.jsonl", max_new_tokens=12, temperature=0.001
    )
    assert "Paris" in cold.items[0]["responses"][0]
    assert cold.items[0] == local.items[0]
    assert (cold.failed, [row["finished"] for row in cold.items]) == (1, [[True], [False]])
    assert len(set(warm.items[1]["responses"])) == 3
