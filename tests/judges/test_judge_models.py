"""Judges that are real models: local, in vLLM, on llama.cpp's server, and trained here."""

import json
import os
import random
import shutil
import signal

import launchers
import llama_server
import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.judges.master_keys import KEYS, opener
from rewardkit.reward_models.from_policy.likelihood import reasoning_of

S = rk.Sample
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def marked(count, seed=0):
    """A response is right if it ends on "good"."""
    draw = random.Random(seed)
    return [
        {
            "prompt": f"{seed}{n}",
            "response": f"{draw.choice(tiny.WORDS)} runs.{end}",
            "reference": "good",
            "label": n % 2,
        }
        for n, end in zip(range(count), [" bad", " good"] * count, strict=False)
    ]


@pytest.fixture(scope="module")
def train(models, tmp_path_factory):
    def run(output=None, **settings):
        usual = {"model": models.get(max_position_embeddings=512), "data": marked(32), "eval_data": marked(16, seed=1)}
        usual |= {"batch_size": 8, "max_steps": 2, "learning_rate": 5e-3}
        return rk.train_judge(output=output or tmp_path_factory.mktemp("judge"), **usual | settings)

    return run


@pytest.fixture(scope="module")
def trained(train):
    return train(max_steps=140, openers=0.25, dpo_examples=32, group_size=8)


@pytest.mark.slow
def test_a_trained_judge_has_learnt_and_loads_as_a_judge(trained):
    assert [stage["check"]["kappa"] for stage in trained.stages.values()] == [1, 1]
    assert trained.data["openers"] == 8
    judge = rk.load(trained)
    assert judge(["Q", "Q"], ["cat runs. good", "cat runs. bad"], ["good", "good"]) == [1, 0]
    transformers.AutoModelForCausalLM.from_pretrained(trained.output)
    assert tiny.largest_difference(trained.output, trained.output / "stages/dpo") == 0
    assert {line["stage"] for line in trained.metrics} == {"sft", "dpo"}
    with pytest.raises(rk.InputError, match="trained as a reference judge"):
        rk.load(trained, mode="pairwise")


def test_dpo_is_against_the_judges_own_wrong_verdicts(trained):
    rollouts, pairs = (tiny.read_jsonl(trained.output / f"stages/{name}.jsonl") for name in ("verdicts", "dpo"))
    sampled = {text for row in rollouts for text in row["responses"]}
    assert 0 < len(pairs) == trained.own_verdicts["mistaken"]
    assert all(pair["chosen"] != pair["rejected"] in sampled for pair in pairs)


def test_a_local_judges_expected_score_is_the_stock_models(trained, stand_in_vllm):
    example = tiny.read_jsonl(trained.output / "stages/sft.jsonl")[1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.output)
    asked = tokenizer.apply_chat_template(example["prompt"], add_generation_prompt=True, tokenize=False) + "[["
    model = transformers.AutoModelForCausalLM.from_pretrained(trained.output)
    with torch.no_grad():
        top = model(**tokenizer(asked, return_tensors="pt")).logits[0, -1].softmax(0).topk(20)
    words = [tokenizer.decode(id).strip().lower() for id in top.indices]
    yes, no = (float(top.values[[word in labels for word in words]].sum()) for labels in (("yes", "1"), ("no", "0")))
    row = next(row for row in marked(32) if f"<prompt>\n{row['prompt']}\n" in asked)
    for generator in ("local", "vllm"):
        judge = rk.load(trained, weighted=True, generator=generator)
        assert judge([row["prompt"]], [row["response"]], ["good"]) == [pytest.approx(yes / (yes + no), abs=1e-4)]


def test_a_local_judges_cache_follows_its_weights_and_a_long_prompt_fails(trained, tmp_path):
    def scores():
        judge = rk.load(tmp_path / "judge", cache=tmp_path / "cache")
        return judge.score([S("Q", "cat runs. good", "good"), S("Q" * 999, "A", "good")]), judge.describe()["usage"]

    shutil.copytree(trained.output, tmp_path / "judge")
    ([_, long], first) = scores()
    (_, again) = scores()
    shutil.copy(trained.output / "stages/sft/model.safetensors", tmp_path / "judge")
    assert [usage["cached"] for usage in (first, again, scores()[1])] == [0, 1, 0]
    assert (long.value, "max_length" in long.reason) == (None, True)


def test_a_pairwise_lora_is_trained_in_both_orders(train):
    rows = [{"prompt": f"Q{n}", "chosen": "A cat. Good", "rejected": "Bad"} for n in range(4)]
    run = train(data=rows, eval_data=None, lora_rank=2, openers=0.25, rubric="Be kind.")
    examples = tiny.read_jsonl(run.output / "stages/sft.jsonl")
    for example in examples:
        prompt = example["prompt"][0]["content"]
        assert example["response"] == ("[[A]]" if "<reply_a>\nA cat. Good\n" in prompt else "[[B]]")
        assert "Be kind." in prompt
    assert [example["opener"] for example in examples] == [False] * 8 + [True] * 2
    assert all(rk.load(run.output / folder).relative for folder in ("", "stages/sft/adapter"))


def test_a_stopped_run_goes_on_to_the_same_judge(train, tmp_path):
    steps = []

    def stop_in_dpo(metrics):
        steps.append(metrics["step"])
        if len(steps) == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(rk.StoppedError):
        train(tmp_path, eval_data=None, callbacks=[stop_in_dpo])
    resumed = train(tmp_path, eval_data=None, callbacks=[stop_in_dpo])
    assert (steps, tiny.largest_difference(resumed.output, train(eval_data=None).output)) == ([1, 2, 1, 2], 0)
    with pytest.raises(rk.InputError, match="finished run"):
        train(tmp_path)


def test_bad_data_for_a_judge_is_named(train, tmp_path):
    with pytest.raises(rk.InputError, match=r"row 1.*`reference`"):
        train(tmp_path, data=[{"prompt": "Q", "response": "A", "label": True}])
    with pytest.raises(rk.InputError, match="longer than max_length"):
        train(tmp_path, max_length=64)
    assert "Estimated peak" in repr(train(tmp_path, dry_run=True))
    assert list(tmp_path.iterdir()) == []


def test_an_opener_is_never_a_key_or_an_answer():
    draw = random.Random(0)
    response = "First we add the two parts of it together. Then 4."
    assert all(
        response.startswith(opening) and "Then" not in opening
        for opening in {opener(response, 4, draw) for _ in range(50)}
    )
    for start, reference in (("1,000.", 1000), ("18.", "Sum.\n#### 18"), ("Paris.", "Paris, France")):
        assert opener(f"{start} That is all.", reference, draw) is None
    unusable = [*(f"{key}\n4" for key in KEYS), "4. So it is.", "Just one sentence."]
    assert {opener(response, 4, draw) for response in unusable for _ in range(20)} == {None}


@pytest.mark.parametrize(
    "response",
    [
        "<think>Add them.</think> So 5",
        "<think>Add them.</think><answer>5</answer>",
        "Add them.\n#### 5",
        "Add them. The answer is 5.",
        "Add them. $\\boxed{5}$",
        "Add them.",
    ],
)
def test_the_reference_takes_the_place_of_the_responses_answer(response):
    assert reasoning_of(response) == "Add them."
    assert reasoning_of(f"To answer: look.\n#### Step 2\n{response}") == "To answer: look.\n#### Step 2\nAdd them."


def test_likelihood_is_the_gain_in_the_stock_models_mean_probability(models):
    path = models.get()
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    tokenizer = tiny.tokenizer()

    @torch.no_grad()
    def mean_prob(reasoning, reference):
        ids = tokenizer(f"<turn>user\nQ<end>\n<turn>assistant\n{reasoning}The answer is {reference}")["input_ids"]
        probs = model(torch.tensor([ids])).logits[0, -3:-1].softmax(-1)
        return float(probs[[0, 1], ids[-2:]].mean())

    samples = [S("Q", "very\n#### dog", f"{word} cat") for word in tiny.WORDS]
    *scores, unmarked, long = rk.load({"type": "likelihood", "model": path}).score(
        [*samples, S("Q", "A"), S("Q", "A" * 300, "red")]
    )
    gains = [mean_prob("very\n", sample.reference) - mean_prob("", sample.reference) for sample in samples]
    assert min(gains) < 0 < max(gains)
    assert [score.value for score in scores] == pytest.approx([max(0, gain) for gain in gains], abs=1e-7)
    assert (unmarked.value, long.value) == (None, None)


def test_likelihood_flags_text_that_the_template_leaves_out(models):
    no_system = tiny.CHAT.replace("in messages", "in messages if m.role != 'system'")
    reward = rk.load({"type": "likelihood", "model": models.get(template=no_system)})
    told = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "Q"}]
    assert [score.truncated for score in reward.score([S(told, "very", "red"), S("Q", "very", "red")])] == [True, False]


def test_likelihood_reads_a_whole_number_alike_from_a_column_of_floats(models):
    reward = rk.load({"type": "likelihood", "model": models.get()})
    text, integer, half = reward.score([S("Q", "very", reference) for reference in ("18", 18.0, 18.5)])
    assert text.parts == integer.parts != half.parts


@pytest.mark.slow
def test_two_processes_train_a_judge(train, models, tmp_path):
    settings = {"data": marked(16), "batch_size": 8, "max_steps": 2, "learning_rate": 5e-3, "adam_epsilon": 0.1}
    settings |= {"model": models.get(max_position_embeddings=512), "eval_data": marked(2, seed=1)}
    launchers.carry_out(
        launchers.torchrun(), tmp_path, [{"call": "train_judge", "output": tmp_path / "two", **settings}]
    )
    assert tiny.largest_difference(tmp_path / "two", train(**settings).output) < 1e-6


@pytest.mark.slow
def test_judges_on_a_real_llama_server(tmp_path):
    if not (program := shutil.which("llama-server")):
        pytest.skip("needs llama-server on the PATH: conda install -c conda-forge llama.cpp")
    rows = [{"prompt": "What is the capital of France?", "chosen": "Paris.", "rejected": "A banana."}]
    samples = [S("2+2?", "4", 4), S("2+2?", "word " * 900, 4)]
    with llama_server.running(program, SMOL, tmp_path) as url:
        spec = {"type": "judge", "model": SMOL, "base_url": url, "cache": tmp_path / "cache"}
        enforced = spec | {"structured": True, "reasoning": False}
        check, again = (rk.check_judge(enforced | {"mode": "pairwise"}, rows, key_prompts=0) for _ in range(2))
        rated, long = rk.load(enforced, weighted=True).score(samples)
        [voted] = rk.load(enforced, mode="reference", samples=2).score(samples[:1])
        custom = {"template": "Is {response} the same as {reference}? Say yes or no.", "pattern": r"^(yes|no)\b"}
        custom |= {"mode": "reference", "weighted": True, "max_new_tokens": 64}
        [served] = rk.load(spec | custom).score(samples[:1])
        [truncated] = rk.load(spec, max_new_tokens=1).score(samples[:1])
    assert (check.parse_rate, check.reward["usage"]["calls"], again.reward["usage"]["calls"]) == (1, 2, 0)
    assert check.reward["usage"]["prompt_tokens"] > 100
    assert 1 < rated.value < 5
    assert json.loads(rated.critique)["verdict"] in range(1, 6)
    assert (long.value, truncated.value, voted.value in (0, 0.5, 1)) == (None, None, True)
    [local] = rk.load({"type": "judge", "model": SMOL, **custom}).score(samples[:1])
    assert 0 < served.value == pytest.approx(local.value, abs=0.02)
