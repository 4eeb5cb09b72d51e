"""Fused attention, compiled layers and experts, beside the stock model."""

import random

import pytest
import torch
import transformers
from families import SIZES, VOCABULARY, placed_policy, save_model
from observing import assert_packed, operator_profiler, relative_error, skip_the_rest_on_a_cpu
from short_runs import pairs, train

from rewardkit.engine.tokens.packing import Example

#: Of the log-probs, and of each weight's gradient.
TOLERANCES = {"fp32": (1e-4, 2e-3), "bf16": (0.01, 0.1)}
PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::_grouped_mm")


def long_examples(seed, vocabulary_size=VOCABULARY):
    """Of several 128-token blocks, and longer than the window in both prompt and response."""
    generator = random.Random(seed)

    def ids(shortest):
        return [generator.randrange(5, vocabulary_size) for _ in range(shortest + generator.randrange(40))]

    return [Example(ids(200), [ids(190), ids(20)]), Example(ids(3), [ids(170 + 256 * seed)])]


def stock_model(path, device):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options).to(device)


def stock_log_probs(model, examples):
    """Each sequence alone."""
    logprobs = []
    for example in examples:
        for response in example.responses:
            ids = torch.tensor([example.prompt + response], device=model.device)
            logits = model(ids, use_cache=False).logits[0, len(example.prompt) - 1 : -1]
            logprobs.append(logits.float().log_softmax(-1).gather(1, ids[0, len(example.prompt) :, None])[:, 0])
    return torch.cat(logprobs)


def gradients(logprobs, model):
    weights = dict(model.named_parameters())
    mix = torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    return dict(zip(weights, torch.autograd.grad(logprobs @ mix, list(weights.values())), strict=True))


def largest_gradient_error(actual, expected):
    """A gradient that is next to nothing beside the others is judged on their scale."""
    floor = max(gradient.norm() for gradient in expected.values()) / 1000
    errors = [
        (actual[name] - gradient).norm() / gradient.norm().clamp(min=floor) for name, gradient in expected.items()
    ]
    return float(torch.stack(errors).max())


def errors_of(logprobs, model, stock, examples):
    """Of the log-probs and of the gradients, beside the stock model's in fp32."""
    actual = gradients(logprobs, model)
    expected = stock_log_probs(stock, examples)
    return relative_error(logprobs, expected), largest_gradient_error(actual, gradients(expected, stock))


def assert_equals_stock(policy, stock, examples, record_property, tolerances=None):
    ours = policy(examples)
    log_prob_error, gradient_error = errors_of(ours, policy.model, stock, examples)
    record_property(f"errors at {len(ours)} tokens", f"log-probs {log_prob_error:.1e}, gradients {gradient_error:.1e}")
    log_prob_tolerance, gradient_tolerance = tolerances or TOLERANCES[policy.precision]
    assert log_prob_error < log_prob_tolerance
    assert gradient_error < gradient_tolerance


def at_level(level, *values):
    return pytest.param(*values, marks=pytest.mark.importance(level))


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        at_level(1, "qwen2", "bf16"),
        at_level(2, "qwen2", "fp32"),
        *(at_level(3, family, "bf16") for family in ("mistral", "gemma2", "gemma3_text", "gpt_oss")),
        *(at_level(4, family, "fp32") for family in ("mistral", "gemma2", "gemma3_text", "gpt_oss")),
        *(at_level(5, family, "bf16") for family in ("llama", "qwen3")),
    ],
)
def test_the_packed_path_equals_eager_attention(device, tmp_path, record_property, family, precision):
    path = save_model(tmp_path, family)
    policy = placed_policy(path, precision, device)
    stock = stock_model(path, device)
    # A second length, as it compiles the dynamic graph that training uses.
    for seed in range(2):
        assert_equals_stock(policy, stock, long_examples(seed), record_property)


@pytest.mark.importance(2)
def test_a_real_shape_equals_the_stock_model(device, qwen, record_property):
    model = qwen("1.5b")
    policy = placed_policy(model.policy, "bf16", device)
    examples = long_examples(0, model.vocabulary_size)
    stock = stock_model(model.policy, device)
    # Rounding grows with depth, so the bound comes from what bf16 does to the stock model.
    with torch.autocast(device.type, torch.bfloat16):
        rounded = stock_log_probs(stock, examples)
    tolerances = [3 * error for error in errors_of(rounded, stock, stock, examples)]
    assert_equals_stock(policy, stock, examples, record_property, tolerances)


@pytest.mark.importance(2)
def test_a_training_step_runs_compiled_layers(device, qwen, scaled, tmp_path):
    model = qwen("tiny")
    profiler = operator_profiler()

    def profile_the_last_step(metrics):
        if metrics["step"] == 2:
            profiler.start()
        elif metrics["step"] == 3:
            profiler.stop()

    # The same rows in each step, so that the last one has no new graph to compare with plain torch.
    data = pairs(model, 4, scaled(256), scaled(256))
    settings = {"max_steps": 3, "batch_size": 4, "precision": "bf16", "callbacks": [profile_the_last_step]}
    run = train("dpo", model, data=data, output=tmp_path, **settings)
    assert_packed(run.paths["policy"], device)
    operators = {event.name for event in profiler.events()}
    assert "aten::mm" in operators
    skip_the_rest_on_a_cpu(device)
    assert not operators & {"aten::silu", "aten::silu_backward", "aten::scaled_dot_product_attention"}


def test_experts_compute_in_bf16(device, tmp_path, record_property):
    path = save_model(tmp_path, "mixtral")
    policy = placed_policy(path, "bf16", device)
    assert_equals_stock(policy, stock_model(path, device), long_examples(0), record_property)
    loss = policy(long_examples(0)).sum()
    # The backward pass, as a forward one also records each product's inputs from before autocast.
    with operator_profiler() as profiler:
        loss.backward()
    dtypes = {
        event.dtypes()[0]
        for event in profiler.profiler.kineto_results.events()
        if event.name() in PRODUCTS and any(SIZES["intermediate_size"] in shape for shape in event.shapes())
    }
    assert dtypes == {"c10::BFloat16"}
