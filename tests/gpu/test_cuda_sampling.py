"""Local sampling, from a static cache with CUDA graphs."""

import pytest
import tiny
import torch
import transformers
from families import WINDOW, placed_policy, save_model
from observing import counting_syncs_and_replays, skip_the_rest_on_a_cpu
from short_runs import prompts

import rewardkit as rk
from rewardkit.engine.tokens.packing import Example
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator

#: Of the mean difference in a token's log-prob.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.03}


def sample(generator, new_tokens):
    """Groups with prompts of unlike lengths."""
    requests = [Request(list(range(10, 10 + length)), 3, (0, length)) for length in (1, 40, 150)]
    with generator.awake():
        return requests, generator.generate(requests, Sampling(new_tokens))


@torch.no_grad()
def log_prob_mismatch(policy, requests, groups):
    examples = [
        Example(request.prompt, [completion.ids for completion in group])
        for request, group in zip(requests, groups, strict=True)
    ]
    sampled = torch.tensor([log_prob for group in groups for completion in group for log_prob in completion.logprobs])
    return float((policy(examples).cpu() - sampled).abs().mean())


@pytest.mark.parametrize(
    ("shape", "precision", "lora_rank"),
    [
        pytest.param("1.5b", "bf16", None, marks=pytest.mark.importance(1)),
        pytest.param("tiny", "fp32", None, marks=pytest.mark.importance(2)),
        pytest.param("tiny", "bf16", 8),
    ],
)
def test_sampled_log_probs_equal_the_trainers(device, qwen, scaled, record_property, shape, precision, lora_rank):
    model = qwen(shape)
    policy = placed_policy(model.policy, precision, device, lora_rank)
    # With one token in 200 a stop, responses end at different times.
    generator = LocalGenerator(policy, range(0, model.vocabulary_size, 200))
    requests, groups = sample(generator, scaled(600))
    before = log_prob_mismatch(policy, requests, groups)
    # A CUDA graph that kept a copy of the old weights would go on sampling from them.
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in policy.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.02)
    policy.version += 1
    stale = log_prob_mismatch(policy, requests, groups)
    after = log_prob_mismatch(policy, *sample(generator, scaled(600)))
    record_property("mismatch before and after an update", f"{before:.1e}, {after:.1e}")
    assert before < TOLERANCES[precision]
    assert after < stale / 10


@pytest.mark.importance(4)
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text", "gpt_oss"])
def test_sampling_past_the_window_equals_the_trainer(device, tmp_path, record_property, family):
    policy = placed_policy(save_model(tmp_path, family), "bf16", device)
    mismatch = log_prob_mismatch(policy, *sample(LocalGenerator(policy, []), WINDOW))
    record_property("mismatch", f"{mismatch:.1e}")
    assert mismatch < TOLERANCES["bf16"]


@pytest.mark.importance(1)
def test_a_token_costs_a_graph_replay_and_at_most_one_host_sync(device, qwen, scaled, record_property):
    policy = placed_policy(qwen("tiny").policy, "bf16", device)
    generator = LocalGenerator(policy, [])
    short = scaled(256)
    long = scaled(1024)
    counts = {}
    # The first round compiles.
    for length in (long, short, long):
        with counting_syncs_and_replays(device) as counts[length]:
            _, groups = sample(generator, length)
        assert {len(completion.ids) for group in groups for completion in group} == {length}
    skip_the_rest_on_a_cpu(device)
    syncs = (counts[long]["syncs"] - counts[short]["syncs"]) / (long - short)
    record_property("syncs a token", f"{syncs:.2f}")
    record_property(f"replays in {long} tokens", counts[long]["replays"])
    assert counts[long]["syncs"] > 0, "the tokens reached the host, so syncs are not being counted"
    assert round(syncs, 1) <= 1  # capturing a graph for a longer cache may add a few
    assert counts[long]["replays"] > 0.9 * long


def test_greedy_generation_follows_the_stock_model(device, qwen, tmp_path):
    model = qwen("tiny")
    rows = prompts(model, 3, 100)
    output = tmp_path / "responses.jsonl"
    rk.generate(model=model.policy, data=rows, output=output, temperature=0, max_new_tokens=24, precision="fp32")
    stock = transformers.AutoModelForCausalLM.from_pretrained(model.policy, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.policy)
    for row, written in zip(rows, tiny.read_jsonl(output), strict=True):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        ids = stock.generate(**prompt.to(device), do_sample=False, max_new_tokens=24)[0, prompt["input_ids"].shape[1] :]
        assert [text.strip() for text in written["responses"]] == [tokenizer.decode(ids).strip()]
