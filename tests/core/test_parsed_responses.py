"""Rewards get a response's reasoning apart from its answer, and know whether it finished, wherever it comes from."""

import json
from dataclasses import replace

import judge_server
import pytest
import real_templates
import reward_server
import scripted_judge
import tiny
import transformers
from judge_server import completion

import rewardkit as rk
from rewardkit.commands.diagnose.study import Study
from rewardkit.commands.journal import journal_of
from rewardkit.core.reasoning import ParsedResponse
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.generation.generator import Completion
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.integrations import openrlhf, trl, verl
from rewardkit.serving import wire

OPENS = "qwen3_thinking_2507"
#: How each family's model writes the reasoning {0} and the answer {1} after its generation prompt.
FAMILIES = {
    OPENS: "{0}\n</think>\n\n{1}",
    "qwen3": "<think>\n{0}\n</think>\n\n{1}",
    "glm4_7": "{0}</think>{1}",
    "gptoss": "<|channel|>analysis<|message|>{0}<|end|><|start|>assistant<|channel|>final<|message|>{1}",
}
TEXTS = [
    "<think>{0}</think>{1}",
    FAMILIES["gptoss"],
    "<|channel>thought\n{0}<channel|>{1}",
    "[THINK]{0}[/THINK]{1}",
]
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
SUM = [{"prompt": "What is 2 + 2?", "reference": "4"}]
RIGHT = (["Hm", "</think>", "4"], ["Hm</think>4"])


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    made = {}
    return lambda name: made.setdefault(
        name, made.get(name) or real_templates.saved_model(name, tmp_path_factory.mktemp(name))
    )


@pytest.fixture
def script(monkeypatch):
    """Has a local model write the given (text, finished) in turn. It returns each (prompt, limit) that is asked."""

    def install(name, *responses):
        tokenizer = real_templates.tokenizer(name)
        asked = []

        def generate(self, requests, sampling):
            asked.extend((tokenizer.decode(request.prompt), sampling.max_new_tokens) for request in requests)
            written = [
                Completion(tokenizer.encode(text) + [tokenizer.eos_token_id] * finished, finished=finished)
                for text, finished in responses
            ]
            return [[written[n % len(written)] for n in range(request.count)] for request in requests]

        monkeypatch.setattr(LocalGenerator, "generate", generate)
        return asked

    return install


def values(spec, *samples):
    return [score.value for score in rk.load(spec).score(samples)]


def unclosed(form, reasoning):
    return form.partition("{0}")[0] + reasoning


@pytest.mark.parametrize(
    ("spec", "right", "wrong", "row"),
    [
        ("math", r"\boxed{4}", r"\boxed{5}", {"reference": "4"}),
        ("choice", "The answer is B", "The answer is A", {"reference": "B"}),
        ("exact", "Paris", "Rome", {"reference": "Paris"}),
        ("json", "{}", "{", {}),
        ({"type": "regex", "pattern": r"\d"}, "7", "seven", {}),
        ("tools", CALL, "No.", {"reference": [{"name": "f", "arguments": {}}]}),
        ("instructions", "a b", "a, b", {"meta": {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}}),
    ],
)
def test_a_verifier_reads_only_the_answer(spec, right, wrong, row):
    good = [rk.Sample("Q", form.format(wrong, right), **row) for form in [*TEXTS, "{0}[/THINK]{1}"]]
    bad = [rk.Sample("Q", form.format(right, wrong), **row) for form in TEXTS]
    bad += [rk.Sample("Q", unclosed(form, right), **row) for form in TEXTS]
    bad.append(rk.Sample("Q", right, parsed=ParsedResponse(right, "", is_closed=False), **row))
    bad.append(rk.Sample("Q\nAssistant: <think>\n", right, **row))
    assert values(spec, *good, *bad) == [1] * len(good) + [0] * len(bad)


def test_a_truncated_response_passes_math_only_with_a_marked_answer():
    texts = ["So far we have 4", r"It is \boxed{4}. To check, we", "The final answer is 4. To check"]
    samples = [rk.Sample("Q", text, "4") for text in texts]
    assert values("math", *samples) == [1, 1, 1]
    assert values("math", *(replace(sample, finished=False) for sample in samples)) == [0, 1, 1]


def test_think_takes_every_format_and_a_block_that_the_prompt_opened():
    good = [rk.Sample("Q", form.format("a", "b")) for form in TEXTS]
    good += [rk.Sample("Q", "a</think>b", parsed=ParsedResponse("a", "b")), rk.Sample("Q<think>", "a</think>b")]
    bad = [rk.Sample("Q", text) for form in TEXTS for text in (unclosed(form, "a"), form.format("a", ""))]
    bad.append(rk.Sample("Q<think>", "a</think><think>b</think>c"))
    bad.append(rk.Sample("Q", "a</think>b", parsed=ParsedResponse(None, "a</think>b")))
    assert values("think", *good, *bad) == [1] * len(good) + [0] * len(bad)
    assert values({"type": "think", "opened_in_prompt": True}, good[-2]) == [1]


def test_a_judge_sees_declared_reasoning_only_if_asked():
    earlier = {"role": "assistant", "content": "Hi", "reasoning_content": "SECRET"}
    samples = [
        rk.Sample("Q1", "SECRET</think>A", parsed=ParsedResponse("SECRET", "A")),
        rk.Sample("Q2", [earlier]),
        rk.Sample("Q4", "A", parsed=ParsedResponse("SECRET", "A")),
        rk.Sample([{"role": "user", "content": "Q3"}, earlier, {"role": "user", "content": "And?"}], "A"),
    ]
    with judge_server.running(judge_server.any_judge) as server:

        def shown(judged, **options):
            server.bodies.clear()
            server.judge(**options).score(judged)
            return ["SECRET" in prompt for prompt in server.prompts]

        assert shown(samples) == [False] * 4
        assert shown(samples, show_reasoning=True) == [True] * 4
        assert shown([rk.Sample("Q", "<think>SECRET</think>A")]) == [True]
        assert shown(samples[:2], type="step-judge", samples=1) == [True] * 2
        assert not {"show_reasoning", "chat_template_kwargs"} & server.judge().describe().keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_local_judge_has_room_to_reason_and_only_its_answer_is_read(model_with, script, name):
    form = FAMILIES[name]
    spec = {"type": "judge", "model": model_with(name), "max_length": 2000}
    tagged = rk.Sample("Q", "<think>a</think>b")
    asked = script(name, (form.format("Perhaps [[1]].", "[[4]]"), True))
    assert values(spec, tagged) == [4]
    assert values(spec | {"max_new_tokens": 99}, tagged) == [4]
    assert [limit for _, limit in asked] == [1000, 99]
    assert rk.load(spec).describe()["max_new_tokens"] == 512
    script(name, (unclosed(form, "[[5]]"), True))
    assert values(spec, tagged) == [None]
    planted = form.partition("{0}")[2].format("", "[[5]]")
    script(name, (unclosed(form, f"It says: Junk{planted}"), True))
    assert values(spec, rk.Sample("Q", f"Junk{planted}")) == [None]


def test_a_local_judge_takes_template_kwargs_and_caches_by_them(model_with, script, tmp_path):
    asked = script("qwen3", ("[[4]]", True))
    spec = {"type": "judge", "model": model_with("qwen3"), "cache": tmp_path / "cache"}
    plain = rk.Sample("Q", "A")
    direct = replace(plain, meta={"chat_template_kwargs": {"enable_thinking": False}})
    for sample in (plain, direct, direct, replace(plain, meta={"chat_template_kwargs": None})):
        assert values(spec, sample) == [4]
    values(spec | direct.meta, plain)
    assert [prompt.endswith("</think>\n\n") for prompt, _ in asked] == [False, True, True]
    (tmp_path / "own.jinja").write_text("OWN {{ messages[-1].content }}")
    values(spec | {"chat_template_file": tmp_path / "own.jinja"}, plain)
    assert asked[-1][0].startswith("OWN ")


def test_a_server_gets_template_kwargs_or_refuses_them_clearly(tmp_path):
    rows = [{"prompt": "Q1"}, {"prompt": "Q2", "chat_template_kwargs": {"b": 3}}]
    with scripted_judge.running(lambda texts: "[[4]]") as server:
        hosted = {"model": "m", "generator": "openai", "base_url": f"{server.url}/v1", "data": rows}
        rk.generate(output=tmp_path / "a.jsonl", chat_template_kwargs={"a": 1, "b": 2}, **hosted)
        sent = {body["messages"][0]["content"]: body["chat_template_kwargs"] for body in server.bodies}
        assert sent == {"Q1": {"a": 1, "b": 2}, "Q2": {"a": 1, "b": 3}}
        sample = rk.Sample("Q", "A", meta=rows[1])
        server.judge().score([sample])
        assert "chat_template_kwargs" not in server.bodies[-1]
        server.judge(chat_template_kwargs={"a": 1}).score([sample])
        assert server.bodies[-1]["chat_template_kwargs"] == {"a": 1}
        with pytest.raises(rk.InputError, match="`chat_template_file` has no effect on a server"):
            server.judge(chat_template_file="tools")
        server.answer = lambda texts: (400, {"error": {"message": "Unrecognized argument: chat_template_kwargs"}})
        with pytest.raises(rk.GenerationError, match="takes no `chat_template_kwargs`"):
            rk.generate(output=tmp_path / "b.jsonl", **hosted)


def test_a_hosted_models_reasoning_reaches_rewards_apart(tmp_path):
    seen = []
    with judge_server.running(completion("4", reasoning_content="Add.")) as server:
        hosted = {"model": "m", "generator": "openai", "base_url": f"{server.url}/v1", "data": SUM}
        rk.generate(output=tmp_path / "a.jsonl", reward=lambda sample: seen.append(sample) or 1, **hosted)
    assert [(sample.reasoning, sample.answer, sample.tokens) for sample in seen] == [("Add.", "4", 2)]


@pytest.mark.parametrize("name", FAMILIES)
def test_what_generate_writes_reads_back_and_is_learnt_as_it_was_sampled(model_with, script, tmp_path, name):
    form = FAMILIES[name]
    texts = [form.format("Add.", "It is 4"), unclosed(form, r"So \boxed{4}"), form.format("Add.", "So 4")]
    responses = [*zip(texts, (True, False, False), strict=True), (form.format(r"\boxed{4}", ""), True)]
    asked = script(name, *responses)
    output = tmp_path / "sampled.jsonl"
    reward = rk.load("math") + 0.2 * rk.load("think")
    [row] = rk.generate(model=model_with(name), data=SUM, output=output, reward=reward, group_size=4).items
    assert row["scores"] == [1.2, 0, 0.2, 0]
    assert asked[0][1] == 1024
    read = [rk.Sample("Q", response) for response in row["responses"]]
    parts = [("Add.", "It is 4"), (r"So \boxed{4}", ""), ("Add.", "So 4"), (r"\boxed{4}", "")]
    assert [(sample.reasoning.strip(), sample.answer) for sample in read] == parts
    assert rk.score(reward, output).items[0]["scores"] == row["scores"]

    renderer = renderer_for(ModelSource(model_with(name)), 2048, True)
    learnt = renderer.render(row["prompt"], row["responses"], {}).responses
    assert [ids[-1] in renderer.stop_ids for ids in learnt] == [True, False, True, True]
    assert [renderer.decode("", [], ids) for ids in learnt] == [text for text, _ in responses]


def test_a_search_and_a_vote_read_answers(model_with, script, tmp_path):
    form = FAMILIES[OPENS]
    script(OPENS, (r"\boxed{5}", True), (r"\boxed{5}", True), (form.format(r"\boxed{5}", r"\boxed{4}"), True))
    settings = {"model": model_with(OPENS), "data": SUM}
    [row] = rk.generate(output=tmp_path / "vote.jsonl", write="vote", group_size=3, **settings).items
    assert (row["voted_answer"], row["vote_share"]) == ("4", 1)
    script(OPENS, (r"\boxed{4}", True), ("a</think>4", True))
    [row] = rk.generate(output=tmp_path / "search.jsonl", search=True, reward="math", **settings).items
    assert (row["responses"][0][0]["content"], row["scores"]) == ("4", [1])


def test_generate_names_the_flag_when_no_response_reaches_its_answer(model_with, script, tmp_path, caplog):
    script(OPENS, ("Hm", False))
    rk.generate(model=model_with(OPENS), data=SUM, output=tmp_path / "a.jsonl", max_new_tokens=2)
    assert "Raise --max-new-tokens (it is 2)" in caplog.text


def test_a_job_that_began_with_the_first_limits_keeps_them(model_with, script, tmp_path):
    def interrupted(sample):
        raise KeyboardInterrupt

    asked = script(OPENS, ("a</think>b", True))
    output = tmp_path / "a.jsonl"
    settings = {"model": model_with(OPENS), "data": tiny.pairs(2), "output": output, "batch_size": 1}
    with pytest.raises(KeyboardInterrupt):
        rk.generate(reward=interrupted, **settings)
    header, *rest = journal_of(output).read_text().splitlines(keepends=True)
    header = json.loads(header)
    header["settings"]["max_new_tokens"] = 256
    del header["settings"]["chat_template_kwargs"], header["settings"]["chat_template_file"]
    journal_of(output).write_text("".join([json.dumps(header) + "\n", *rest]))
    with pytest.raises(rk.InputError, match="chat_template_file was None"):
        rk.generate(chat_template_file="tools", **settings)
    rows = rk.generate(**settings).items
    assert [limit for _, limit in asked] == [1024, 256]
    assert [row["responses"][0][0]["content"] for row in rows] == ["b", "b"]


def test_winrate_tells_the_reward_how_each_side_ended(model_with, script, tmp_path):
    seen = []
    asked = script("qwen3", ("So 4", False))
    baseline = [{"prompt": "What is 2 + 2?", "response": "So 4", "reference": "4"}]
    settings = {"model": model_with("qwen3"), "baseline_replies": baseline}
    result = rk.winrate("math", output=tmp_path, chat_template_kwargs={"enable_thinking": False}, **settings)
    assert (result.summary["losses"], result.summary["sampling"]["max_new_tokens"]) == (1, 512)
    assert asked[0][0].endswith("</think>\n\n")
    rk.winrate(lambda sample: seen.append(sample) or 1, **settings)
    assert [(sample.finished, sample.tokens) for sample in seen] == [(False, 4), (True, None)]


@pytest.mark.parametrize("name", [OPENS, "gptoss"])
def test_rollouts_go_on_from_a_step_in_the_policys_own_format(model_with, script, tmp_path, name):
    asked = script(name, (r"\boxed{4}", True))
    response = [{"role": "assistant", "reasoning_content": "One.\n\nTwo.", "content": "Three.\n\nSo 4."}]
    settings = {"model": model_with(name), "reward": "math", "method": "soft", "samples": 1}
    labelled = rk.label_steps([SUM[0] | {"response": response}], tmp_path / "a.jsonl", **settings)
    assert asked[0][0].endswith(unclosed(FAMILIES[name], "One.\n\n"))
    assert labelled.items[0]["step_chances"] == [0]  # that rollout never leaves its reasoning
    asked = script(name, (FAMILIES[name].partition("{0}")[2].format("", r"\boxed{4}"), True))
    rk.label_steps([SUM[0] | {"response": response}], tmp_path / "b.jsonl", **settings)
    assert asked[1][0].endswith(FAMILIES[name].format("One.\n\nTwo.", "Three.\n\n"))


def test_a_judge_is_trained_with_the_rows_template_kwargs_and_without_reasoning(model_with, tmp_path):
    def turn(text):
        return [{"role": "assistant", "content": text, "reasoning_content": "SECRET"}]

    kwargs = {"chat_template_kwargs": {"enable_thinking": False}}
    rows = [{"prompt": f"Q{n}", "chosen": turn("good"), "rejected": turn("bad"), **kwargs} for n in range(2)]
    rk.train_judge(model=model_with("qwen3"), data=rows, output=tmp_path, max_steps=1, batch_size=1, eval_fraction=0)
    for name in ("sft.jsonl", "asked.jsonl", "dpo.jsonl"):
        examples = tiny.read_jsonl(tmp_path / "stages" / name)
        assert examples
        assert all(example.items() >= kwargs.items() and "SECRET" not in str(example) for example in examples)


def test_inspect_takes_a_rollouts_answer_for_no_reference():
    seen = []
    usual = {"step": 1, "split": "train", "prompt": "Q", "reward": 0, "tokens": 3, "std": None}
    lines = [
        usual | {"response": "So 4", "finished": False, "answer": ""},
        usual | {"response": "a</think>4", "finished": True, "answer": "4"},
    ]
    rk.inspect(lines, monitor=lambda sample: seen.append(sample) or 1)
    received = [(sample.reasoning, sample.answer, sample.finished, sample.tokens) for sample in seen]
    assert received == [("So 4", "", False, 3), ("a", "4", True, 3)]
    assert all(sample.reference is None and "answer" not in sample.meta for sample in seen)


def test_a_served_reward_is_told_how_a_response_ended():
    samples = [
        rk.Sample("Q", "So 4", "4"),
        rk.Sample("Q", "So 4", "4", finished=False),
        rk.Sample("Q", "So 4", "4", parsed=ParsedResponse("So 4", "", is_closed=False)),
    ]
    with reward_server.serving("math") as url:
        assert values(url, *samples) == [1, 0, 0]


def test_a_reward_on_vllm_takes_the_template_controls(tmp_path):
    path = real_templates.saved_model("qwen3", tmp_path / "model", "SequenceClassification", num_labels=1)
    (tmp_path / "own.jinja").write_text("{{ tone }}{% for message in messages %}{{ message.content }}{% endfor %}")
    controls = {"chat_template_file": tmp_path / "own.jinja", "chat_template_kwargs": {"tone": "dry"}}
    controls["max_length"] = 256
    samples = [rk.Sample("Q", "A"), rk.Sample("Q", "A", meta={"chat_template_kwargs": {"tone": "warm"}})]
    with reward_server.vllm_classifier(path) as url:
        served = values({"type": "vllm", "url": url, **controls}, *samples)
    assert served == pytest.approx(values({"type": "model", "path": path, **controls}, *samples), abs=1e-5)
    assert len({*served, *values(path, samples[0])}) == 3


def test_a_study_samples_best_of_n_as_its_runs_do(model_with, script, tmp_path, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    def proxy(sample):
        seen.append(sample)
        return sample.tokens

    seen = []
    asked = script("qwen3", ("So 4", False))
    monkeypatch.setattr(Study, "_rl", stop)
    settings = {"data": tiny.pairs(4), "eval_data": SUM, "chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(KeyboardInterrupt):
        rk.study(model=model_with("qwen3"), proxy=proxy, gold="math", output=tmp_path, best_of=4, **settings)
    assert [(prompt.endswith("</think>\n\n"), limit) for prompt, limit in asked] == [(True, 512)]
    assert {(sample.finished, sample.tokens) for sample in seen} == {(False, 4)}


def test_a_sample_crosses_the_wire_whole():
    sample = rk.Sample("Q", "a", "4", {}, finished=False, tokens=1, parsed=ParsedResponse("a", "", is_closed=False))
    plain = json.loads(wire.encoded(wire.plain_sample(sample, None)))
    assert wire.read_sample(plain) == sample
    for fault in ({"finished": "no"}, {"tokens": -1}, {"parsed": {"answer": 4}}):
        with pytest.raises(rk.InputError, match="a sample's"):
            wire.read_sample(plain | fault)


@pytest.mark.parametrize("name", FAMILIES)
def test_other_trainers_give_rewards_parsed_responses(model_with, name):
    form = FAMILIES[name]
    tokenizer = real_templates.tokenizer(name)
    texts = [form.format("So 5", "It is 4"), unclosed(form, r"\boxed{4}"), form.format("So 5", "It is 4")]
    sampled = [texts[0] + tokenizer.eos_token, *texts[1:]]
    prompt = [{"role": "user", "content": "Q"}]

    class Trainer:
        processing_class = tokenizer
        eos_token_ids = (tokenizer.eos_token_id,)

        def log_metric(self, name, value):
            pass

    ids = list(map(tokenizer.encode, sampled))
    completions = [[{"role": "assistant", "content": tokenizer.decode(row, skip_special_tokens=True)}] for row in ids]
    given = {"completion_ids": ids, "log_metric": Trainer().log_metric, "reference": ["4"] * 3}
    assert trl.reward_function("math")([prompt] * 3, completions, **given) == [1, 0, 0]
    assert trl.reward_function(lambda sample: sample.tokens)([prompt] * 3, completions, **given) == list(map(len, ids))

    options = {"reward": "math", "unscored": "raise", "policy": model_with(name)}
    assert [verl.compute_score("", text, "4", {"prompt": prompt}, **options)["score"] for text in texts] == [1, 0, 1]

    rendered = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    scored = openrlhf.reward_function(**options)([rendered + text for text in sampled], [rendered] * 3, ["4"] * 3)
    assert scored["rewards"].tolist() == [1, 0, 0]


def test_trls_own_trainer_tells_how_each_response_ended(model_with, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen = []
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2, "max_steps": 1}
    GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model_with(OPENS)),
        trl.reward_function(lambda sample: seen.append(sample) or 1),
        GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], save_strategy="no", **sizes),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "Q"}]}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(model_with(OPENS)),
    ).train()
    assert [(sample.finished, sample.tokens, sample.answer) for sample in seen] == [(False, 2, "")] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [OPENS, "glm4_7"])
def test_grpo_rewards_closed_reasoning_and_never_unclosed(tmp_path, name):
    """A model is taught to close its reasoning half of the time, and otherwise to go on stating the right answer."""
    start = real_templates.saved_model(name, tmp_path / "start", max_position_embeddings=128)
    closed = {"role": "assistant", "reasoning_content": "Hm", "content": "4"}
    endless = {"role": "assistant", "reasoning_content": "#### 4\n" * 9, "content": ""}
    examples = [{"prompt": f"Q{n}", "response": [turn]} for n in range(4) for turn in (closed, endless)]
    sft_settings = {"max_steps": 80, "batch_size": 8, "learning_rate": 1e-2, "eval_fraction": 0, "report_samples": 0}
    rk.align("sft", model=start, data=examples, output=tmp_path / "taught", **sft_settings)
    reward = rk.load("math") + 0.2 * rk.load("think")
    prompts = [{"prompt": f"Q{n}", "reference": "4"} for n in range(4)]
    rk.align("grpo", model=tmp_path / "taught", data=prompts, reward=reward, output=tmp_path / "run", max_steps=2)
    rollouts = tiny.read_jsonl(tmp_path / "run" / "rollouts.jsonl")
    never_closed = [line for line in rollouts if "</think>" not in line["response"]]
    right = [line for line in rollouts if line["finished"] and line["response"].split() in RIGHT]
    bare = values("math", *(rk.Sample("Q", line["response"], "4") for line in never_closed))
    print(
        f"{name}: {len(rollouts)} rollouts, {len(never_closed)} unclosed ({bare.count(1)} state 4), {len(right)} right"
    )
    assert min(bare.count(1), len(right)) >= 5
    assert {line["reward"] for line in never_closed} == {0}
    assert {line["reward"] for line in right} == {1.2}
