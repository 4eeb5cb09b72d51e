"""A stop string ends a response at the same token, whatever samples it."""

import engines
import hosted_services
import jobs
import openai
import pytest
import tiny
import transformers
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.generation.stop_strings import StopStrings
from rewardkit.rollouts.source import RolloutSource
from rewardkit.rollouts.trajectory import trajectories_of

#: More than vLLM is sent. Random responses are full of them.
STRINGS = ["never", "not,this", "\n\n\n", "nor this", "e", "a"]
PROMPTS = [{"prompt": str(number)} for number in range(4)]


def before_the_first(text):
    return text.split("e")[0].split("a")[0]


def byte_fallback_tokenizer():
    """As Llama 2's: a run of byte tokens is garbled as a whole while one character in it is incomplete."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"Q": 256, "Q:": 257, ":": 258, "x": 259}
    inner = Tokenizer(BPE(vocabulary, [("Q", ":")], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer(), byte_fallback_tokenizer()], ids=["bytes", "byte fallback"])
@pytest.mark.parametrize(
    ("before", "string", "after"),
    [("x\U0001f600", "\nQ:", "x"), ("xQ", "\n", "\U0001f600\U0001f600\U0001f600"), ("é", "ü, ö", "é"), ("", "x", "x")],
)
def test_a_string_is_found_across_tokens_and_characters(tokenizer, before, string, after):
    stop = StopStrings((string,), tokenizer=tokenizer)
    prompt = tokenizer.encode("x" + string + "x")
    ids = tokenizer.encode(before + string + after)
    expected = len(tokenizer.encode(before + string))
    assert stop.length(prompt, ids) == expected
    assert next(count for count in range(1, len(ids) + 1) if stop.is_reached(prompt, ids[:count])) == expected
    assert stop.length(prompt, ids[: expected - 1]) is None


def test_the_text_ends_at_the_first_string_to_be_complete():
    assert StopStrings(("abcd", "bc")).trimmed("xabcd") == "xa"
    assert StopStrings(("abcd", "bc"), is_included=True).trimmed("xabcd") == "xabc"
    assert StopStrings(("q",)).trimmed("xabcd") == "xabcd"


def test_a_stopped_response_is_the_beginning_of_the_free_one(models):
    tokenizer = tiny.tokenizer()
    generator = LocalGenerator(tiny.policy(models.get()), [])
    requests = [Request([7, 8, 9], 8, (0,)), Request([9], 8, (1,), stop=("o",))]
    free = generator.generate([Request([7, 8, 9], 8, (0,)), Request([9], 8, (1,))], Sampling(10))
    stopped = generator.generate(requests, Sampling(10, stop=StopStrings(("e",), tokenizer=tokenizer)))
    for letters, free_group, group in zip(("e", "eo"), free, stopped, strict=True):
        for whole, completion in zip(free_group, group, strict=True):
            ends = [n + 1 for n, token in enumerate(whole.ids) if set(letters) & set(tokenizer.decode(token))]
            assert (completion.ids, completion.finished) == (whole.ids[: min(ends, default=10)], bool(ends))
            assert completion.logprobs == pytest.approx(whole.logprobs[: len(completion.ids)], abs=1e-4)
    assert {completion.finished for completion in stopped[0]} == {True, False}


@pytest.fixture(params=["local", "vllm", "vllm-server"])
def generator(request, models, stand_in_vllm):
    with engines.serving(engines.VllmRoutes(models.get())) as url:
        yield {"generator": request.param, **({"base_url": url} if request.param == "vllm-server" else {})}


def test_generate_writes_the_text_before_the_string_as_finished(models, generator, tmp_path):
    def responses(name, **settings):
        common = {"model": models.get(), "data": PROMPTS, "max_new_tokens": 8, "group_size": 2, "top_k": 50}
        rows = rk.generate(output=tmp_path / f"{name}.jsonl", **common, **generator, **settings).items
        return [pair for row in rows for pair in zip(row["responses"], row["finished"], strict=True)]

    free = responses("free")
    expected = [(before_the_first(text), finished or before_the_first(text) != text) for text, finished in free]
    assert responses("stopped", stop=STRINGS) == expected != free
    included = [text[: len(before_the_first(text)) + 1] for text, _ in free]
    assert [text for text, _ in responses("included", stop=["e", "a"], include_stop=True)] == included


@pytest.mark.parametrize(
    ("generator", "environment"),
    [("local", None), ("local", "episodes:vowels"), ("vllm-server", None)],
    indirect=["generator"],
)
def test_training_ends_with_the_token_that_completes_the_string(models, generator, tmp_path, monkeypatch, environment):
    seen = []
    collect = RolloutSource.collect

    def watched(*arguments):
        batch, metrics = collect(*arguments)
        seen.extend(trajectories_of(batch.groups))
        return batch, metrics

    monkeypatch.setattr(RolloutSource, "collect", watched)
    settings = {"max_new_tokens": 60, "max_steps": 1, "lora_rank": 2, "report_samples": 0, "environment": environment}
    run = rk.align(
        "p3o",
        model=models.get(),
        data=PROMPTS,
        reward=tiny.vowels,
        output=tmp_path,
        stop=["e", "a"],
        **settings,
        **generator,
    )
    assert run.metrics[0]["cut_off"] == 0 and len(seen) == 8
    tokenizer = tiny.tokenizer()
    for trajectory in seen:
        turns = [trajectory.token_ids[turn.start : turn.end] for turn in trajectory.turns]
        texts = [message["content"] for message in trajectory.response[::2]] if environment else [trajectory.response]
        assert len(trajectory.old_logprobs) == sum(map(len, turns))
        for ids, text in zip(turns, texts, strict=True):
            assert not {"e", "a"} & set(tokenizer.decode(ids[:-1]))
            assert ids[-1] in (1, 3) or text == before_the_first(tokenizer.decode(ids)) != tokenizer.decode(ids)


def test_a_run_with_a_line_break_as_its_string_resumes_exactly(models, tmp_path):
    settings = {"stop": ["\n", "e"], "top_p": 0.9, "max_steps": 2, "eval_temperature": 0}
    whole = jobs.run("grpo", models.get(), tmp_path / "whole", **settings)
    with pytest.raises(rk.StoppedError):
        jobs.run("grpo", models.get(), tmp_path / "resumed", callbacks=[jobs.sigterm_after(1)], **settings)
    resumed = jobs.run("grpo", models.get(), tmp_path / "resumed", **settings)
    assert tiny.largest_difference(whole.output, resumed.output) == 0


@pytest.mark.parametrize("generator", ["local", "vllm"], indirect=True)
def test_an_agents_client_may_bring_its_own_strings(models, generator, tmp_path):
    def play(name, **fields):
        async def agent(row, policy):
            async with openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
                messages = [{"role": "user", "content": row["prompt"]}]
                answer = await client.chat.completions.create(model="any", messages=messages, **fields)
            return answer.usage.completion_tokens

        settings = {"environment": agent, "max_new_tokens": 30, **generator}
        return rk.generate(model=models.get(), data=PROMPTS[:2], output=tmp_path / name, **settings).items

    for free, stopped in zip(play("free.jsonl"), play("stopped.jsonl", stop=["e", "a"]), strict=True):
        assert stopped["responses"][0][0]["content"] == before_the_first(free["responses"][0][0]["content"])
        assert stopped["finished"] == [True] and stopped["scores"] < free["scores"]


def test_a_hosted_model_is_sent_the_flags_as_they_were_typed(tmp_path):
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", PROMPTS[:1])
    with hosted_services.running(lambda _: hosted_services.chat()) as service:
        flags = ["--model=m", "--generator=openai", f"--base-url={service.url}", f"--data={data}"]
        for own_flags in (["--stop=a, b", "--stop=\n", "--top-p=0.5"], ["--stop= ,\\n", "--top-k=0", "--overwrite"]):
            with pytest.raises(SystemExit, match="0"):
                main(["generate", *flags, f"--output={tmp_path}/out.jsonl", *own_flags])
    sent = [{name: body[name] for name in body.keys() & {"stop", "top_p", "top_k"}} for body in service.bodies]
    assert sent == [{"stop": ["a, b", "\n"], "top_p": 0.5}, {"stop": [" ,\\n"], "top_k": 0}]


def test_winrate_samples_both_sides_by_its_flags(models, tmp_path):
    sides = {"model": models.get(), "baseline": models.get("gpt2"), "max_new_tokens": 6}
    greedy, top_1 = (
        rk.winrate(tiny.vowels, PROMPTS, stop=["e", "a"], **sides, **flags)
        for flags in ({"temperature": 0}, {"top_k": 1})
    )
    assert [item["model"] for item in greedy.items] == [item["model"] for item in top_1.items]
    assert not {"e", "a"} & set("".join(item[side] for item in greedy.items for side in ("model", "baseline")))
    assert top_1.summary["sampling"]["stop"] == ["e", "a"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": ""}, "an empty text"),
        ({"include_stop": True}, "no effect without `stop`"),
        ({"top_p": 0.5, "temperature": 0}, "no effect at `temperature` 0"),
        ({"stop": "x", "search": True, "reward": "length"}, "takes no `stop`"),
        ({"stop": "x", "include_stop": True, "generator": "openai", "base_url": "http://127.0.0.1"}, "which string"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, message):
    with pytest.raises(rk.InputError, match=message):
        rk.generate(model="unused", data=PROMPTS, output=tmp_path / "out.jsonl", dry_run=True, **settings)
