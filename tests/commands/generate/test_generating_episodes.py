"""Episodes in `generate` and `winrate`."""

import engines
import episodes
import judge_server
import pytest
import tiny

import rewardkit as rk

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(4)]


@pytest.fixture
def generate(models, tmp_path):
    def run(name="out.jsonl", **settings):
        common = {"model": models.get(), "data": PROMPTS, "max_new_tokens": 4, "group_size": 2}
        return rk.generate(output=tmp_path / name, **common | settings)

    return run


async def briefed(row, policy):
    """Its opening is not the data's prompt."""
    first = await policy.chat([{"role": "system", "content": "Be brief"}, {"role": "user", "content": row["prompt"]}])
    return tiny.vowels(rk.Sample("", first["content"]))


def test_rows_hold_transcripts_their_endings_and_the_sum_of_both_scores(generate):
    result = generate(environment=episodes.vowels, reward=lambda sample: len(sample.response))
    for row in result.items:
        assert [[message["role"] for message in response] for response in row["responses"]] == [
            ["assistant", "user", "assistant"]
        ] * 2
        assert row["scores"] == [outcome + 3 for outcome in row["environment_scores"]]
        assert row["finished"] == [ending != "truncated" for ending in row["endings"]]
    assert result.summary["episodes"]["truncated"] + result.summary["episodes"]["finished"] == 8


def test_a_row_has_the_prompt_that_the_policy_saw(generate):
    [row, *_] = generate(environment=briefed).items
    assert (row["prompt"][0]["content"], row["data_prompt"]) == ("Be brief", PROMPTS[0]["prompt"])


def test_the_best_tool_episodes_can_be_trained_on_as_they_are(models, tmp_path):
    def add(a: int, b: int) -> int:
        return a + b

    model = models.get(template=episodes.WITH_TOOLS, max_position_embeddings=1024)
    tokenizer = tiny.tokenizer()
    routes = engines.VllmRoutes(model)

    def scripted(prompt, seed, **_):
        is_answered = "<tool_response>" in tokenizer.decode(prompt)
        ids = tokenizer.encode((str(seed % 9) if is_answered else episodes.call("add", a=1, b=2)) + "<end>")
        return ids, [0.0] * len(ids), "stop"

    routes.engine.sample = scripted
    with engines.serving(
        lambda path, *rest: (200, {"data": [{"id": "base"}]}) if "models" in path else routes(path, *rest)
    ) as url:
        settings = {"generator": "vllm-server", "base_url": url, "group_size": 3, "write": "best", "tools": [add]}
        best = rk.generate(
            model=model,
            data=PROMPTS,
            output=tmp_path / "best.jsonl",
            reward=lambda sample: int(sample.answer),
            **settings,
        )
    assert (best.summary["episodes"]["finished"], best.summary["episodes"]["tool_calls"]) == (12, 12)
    [item, *_] = rk.preview_data(best.output, model=model).items
    assert '"name": "add"' in item["text"].partition("</tools>")[0] and len(item["trained"]) == 2


def test_an_outage_is_counted_and_the_same_command_plays_only_what_failed(generate):
    is_down = [True]
    played = []

    async def flaky(row, policy):
        played.append(row["prompt"])
        if is_down and row["prompt"].startswith("1"):
            raise ConnectionError("no session")
        return await episodes.vowels(row, policy)

    first = generate(environment=flaky)
    assert (first.summary["episodes"]["failed"], first.summary["written"]) == (2, 3)
    is_down.clear()
    played.clear()
    mended = generate(environment=flaky)
    assert played == [PROMPTS[1]["prompt"]] * 2
    assert mended.items == generate("whole.jsonl", environment=episodes.vowels).items


def test_a_hosted_model_refuses_episodes(generate):
    with pytest.raises(rk.InputError, match="local, vllm or vllm-server"):
        generate(environment=episodes.vowels, generator="openai", base_url="http://127.0.0.1:1")


@pytest.mark.parametrize("environment", [episodes.vowels, briefed])
def test_winrate_compares_the_environments_scores(models, generate, environment):
    sides = {"model": models.get(), "baseline": models.get("qwen2")}
    result = rk.winrate(data=PROMPTS, environment=environment, max_new_tokens=4, **sides)
    for side, model in sides.items():
        rows = generate(f"{side}.jsonl", model=model, environment=environment, group_size=1).items
        assert [item[f"{side}_score"] for item in result.items] == [row["scores"][0] for row in rows]
    assert result.summary["wins"] == sum(item["model_score"] > item["baseline_score"] for item in result.items)


def test_winrate_shows_a_judge_what_each_side_saw(models, serve):
    openings = iter(range(100))

    async def varied(row, policy):
        await policy.chat(f"opening {next(openings)}.")

    judge = serve(judge_server.any_judge)
    sides = {"model": models.get(), "baseline": models.get("qwen2")}
    result = rk.winrate(judge.spec(mode="pairwise"), PROMPTS, environment=varied, max_new_tokens=4, **sides)
    assert (result.summary["rows"], result.summary["failed"]) == (4, 0)
    assert {prompt.count("opening ") for prompt in judge.prompts} == {2}


@pytest.mark.parametrize(("cheat", "wins"), [("raises", (0, 0, 4)), ("stalls", (0, 4, 0))])
def test_a_side_gains_nothing_by_breaking_the_environment_or_by_stalling(models, cheat, wins):
    sides = iter([cheat] * 4 + ["answers"] * 4)

    async def strict(row, policy):
        side = next(sides)
        await policy.chat("Go", max_tokens=1)
        while side == "stalls":
            await policy.chat("Go")
        return -1 if side == "answers" else int("not a number")

    both = {"model": models.get(), "baseline": models.get("qwen2")}
    summary = rk.winrate(data=PROMPTS, environment=strict, max_new_tokens=4, max_turns=2, **both).summary
    assert (summary["wins"], summary["ties"], summary["losses"]) == wins
