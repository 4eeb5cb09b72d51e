"""Memory: its estimate, its growth with length, and what a run does when there is too little."""

import math
import random
from itertools import pairwise

import pytest
import tiny
import torch
import yaml
from families import placed_policy
from observing import GIB, assert_packed, limit_memory, noting_pass_sizes, peak_memory, skip_the_rest_on_a_cpu
from short_runs import characters, pairs, prompts, train, train_without_saving

from rewardkit.engine.tokens.packing import Example

#: With a large epsilon, an update is proportional to its gradient, so that a wrong one shows in the weights.
LINEAR_UPDATE = {"learning_rate": 0.02, "adam_epsilon": 0.1, "max_grad_norm": 0, "precision": "fp32"}


def estimate_case(level, kind, shape, **settings):
    name = "-".join([kind, shape, *settings])
    return pytest.param(kind, shape, settings, marks=pytest.mark.importance(level), id=name)


@pytest.mark.parametrize(
    ("kind", "shape", "settings"),
    [
        estimate_case(1, "dpo", "1.5b"),
        estimate_case(2, "grpo", "1.5b"),
        estimate_case(2, "rm", "1.5b"),
        estimate_case(4, "dpo", "7b", lora_rank=16),
        estimate_case(4, "dpo", "1.5b", activation_checkpointing=True),
        estimate_case(6, "dpo", "1.5b", offload_optimizer=True, offload_frozen=True),
        estimate_case(6, "dpo", "7b", lora_rank=16, load_in_4bit=True),
    ],
)
def test_the_estimate_is_within_15_percent(device, qwen, scaled, tmp_path, record_property, kind, shape, settings):
    if settings.get("load_in_4bit"):
        pytest.importorskip("bitsandbytes", reason="needs bitsandbytes: pip install '.[4bit]'")
    model = qwen(shape)
    if kind == "grpo":
        sampling = {"reward": characters, "max_new_tokens": scaled(512)}
        workload = {"data": prompts(model, 4, scaled(256)), "batch_size": 2, **sampling}
    else:
        workload = {"data": pairs(model, 16, scaled(256), scaled(1024)), "batch_size": 8}
    settings = {"output": tmp_path, "max_steps": 2, "precision": "bf16", **workload, **settings}
    estimate = train(kind, model, dry_run=True, **settings).memory
    # torch's count leaves out the CUDA context.
    expected = estimate["peak_bytes"] - estimate["held"]["runtime"]
    steps = []
    peak = peak_memory(device, lambda: steps.extend(train_without_saving(kind, model, **settings)))
    assert [0 < metrics["grad_norm"] < math.inf for metrics in steps] == [True, True]
    skip_the_rest_on_a_cpu(device)
    record_property("estimate, peak", f"{expected / GIB:.2f}, {peak / GIB:.2f} GiB")
    assert expected == pytest.approx(peak, rel=0.15)


@pytest.mark.importance(2)
def test_memory_is_linear_in_the_packed_length(device, qwen, scaled, record_property):
    model = qwen("tiny")
    policy = placed_policy(model.policy, "bf16", device)
    generator = random.Random(0)

    def peak_at(length):
        responses = [generator.choices(range(model.vocabulary_size), k=scaled(length)) for _ in range(16)]
        group = Example([5] * 100, responses)
        return peak_memory(device, lambda: policy([group]).sum().backward())

    # The first round compiles, which takes memory of its own.
    for _ in range(2):
        peaks = [peak_at(length) for length in (1024, 2048, 4096)]
    skip_the_rest_on_a_cpu(device)
    record_property("GiB at 16 x 1k, 2k, 4k", ", ".join(f"{peak / GIB:.2f}" for peak in peaks))
    assert all(longer < 2.2 * shorter for shorter, longer in pairwise(peaks))


def assert_same_update(model, first, second):
    """Of two runs from `model`."""
    start = tiny.policy(model.policy).model.state_dict()
    update = max(float((weight - start[name]).abs().max()) for name, weight in tiny.weights(first.output).items())
    assert tiny.largest_difference(first.output, second.output) < 0.01 * update
    for ours, theirs in zip(first.metrics, second.metrics, strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)


@pytest.mark.importance(2)
@pytest.mark.parametrize("kind", ["dpo", "p3o"])
def test_a_group_that_is_split_has_the_same_gradient(device, qwen, tmp_path, kind):
    model = qwen("tiny")
    workloads = {
        "dpo": {"data": pairs(model, 1, 64, 300)},
        "p3o": {"data": prompts(model, 1, 64), "reward": characters, "group_size": 8, "max_new_tokens": 128},
    }
    settings = {"max_steps": 1, "batch_size": 1, **LINEAR_UPDATE, **workloads[kind]}
    runs = []
    largest_passes = []
    for tokens in (4096, 420):
        with noting_pass_sizes() as sizes:
            runs.append(train(kind, model, output=tmp_path / str(tokens), micro_batch_tokens=tokens, **settings))
        largest_passes.append(max(sizes))
    assert largest_passes[1] < largest_passes[0]
    assert_packed(runs[1].paths["policy"], device)
    assert_same_update(model, *runs)


@pytest.mark.importance(2)
def test_running_out_of_memory_halves_the_micro_batch(device, qwen, scaled, tmp_path, monkeypatch, fallbacks):
    model = qwen("tiny")
    # Each step has the same rows, all in one micro-batch.
    settings = {"data": pairs(model, 64, scaled(64), scaled(1024)), "batch_size": 64, "max_steps": 3, **LINEAR_UPDATE}
    settings |= {"micro_batch_tokens": 1 << 18}

    def run_out_once(*_):
        """A CPU has no limit to set."""
        monkeypatch.undo()
        raise torch.OutOfMemoryError("out of memory")

    def limit_the_last_step(metrics):
        """Only now, so that the run cannot plan for it. Step 1 compiles, and step 2 shows what a step needs."""
        if device.type == "cuda" and metrics["step"] == 1:
            torch.cuda.reset_peak_memory_stats()
        elif device.type == "cuda" and metrics["step"] == 2:
            limit_memory(device, 0.8 * torch.cuda.max_memory_allocated())
        elif metrics["step"] == 2:
            monkeypatch.setattr(torch.nn.Embedding, "forward", run_out_once)

    free = train("dpo", model, output=tmp_path / "free", **settings)
    limited = train("dpo", model, output=tmp_path / "limited", callbacks=[limit_the_last_step], **settings)
    assert_same_update(model, free, limited)
    assert fallbacks.take("out of memory")


@pytest.mark.importance(2)
def test_the_automatic_strategy_fits_a_job_that_needs_checkpointing(device, qwen, scaled, tmp_path, record_property):
    """Weights, gradients and AdamW take 23 GiB, and the activations of one response would take more than 20."""
    model = qwen("1.5b")
    limit_memory(device, 40 * GIB)
    workload = {"data": pairs(model, 4, scaled(256), scaled(16384)), "batch_size": 2, "max_length": 20000}
    steps = train_without_saving("rm", model, 2, output=tmp_path, precision="bf16", device_memory=40, **workload)
    assert [math.isfinite(metrics["loss"]) for metrics in steps] == [True, True]
    resolved = yaml.safe_load((tmp_path / "run.yaml").read_text())["settings"]
    record_property("micro-batch", resolved["micro_batch_tokens"])
    assert resolved["activation_checkpointing"] == (device.type == "cuda")
