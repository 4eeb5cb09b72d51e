"""Whatever is left out or done another way for speed gives the same result."""

import platform
import subprocess
import sys

import launchers
import pytest
import tiny
import torch
from scipy.stats import chisquare
from stock_outputs import assert_equals_stock, checked, examples, with_uneven_norms

import rewardkit as rk
from rewardkit.alignment.online.grpo import Grpo
from rewardkit.alignment.online.ppo import Ppo
from rewardkit.engine.kernels import attention, cpu_products, efficient_layers, logprobs
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.value_head import Critic
from rewardkit.engine.tokens.packing import Example, grow_tree
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.rollouts.sampling.reference import Reference

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(16)]


@pytest.mark.parametrize("family", efficient_layers.FAMILIES)
def test_efficient_layers_equal_the_stock_ones_in_pieces(models, monkeypatch, family):
    monkeypatch.setattr(attention, "CPU_QUERIES", 4)
    monkeypatch.setattr(logprobs, "WIDENED_AT_ONCE", 1000)
    config = {"sliding_window": None} if family == "mistral" else {}
    policy = checked(with_uneven_norms(tiny.policy(models.get(family, **config))))
    assert policy.efficient_layers
    assert_equals_stock(policy, True)


def test_efficient_layers_step_aside_for_a_model_that_differs(models):
    policy = tiny.policy(models.get())
    policy.model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output * 2)
    assert not checked(policy).efficient_layers
    assert_equals_stock(policy, True)
    assert not checked(tiny.policy(models.get(hidden_act="gelu"))).efficient_layers


def test_a_reward_models_last_layer_is_computed_only_where_it_is_read(models):
    scorer = checked(tiny.classifier(models.classifier()))
    rows = []
    for layer in scorer.model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, given, out: rows.append(out.shape[1]))
    scorer([Example([5, 6, 7, 8], [[9, 10, 11], [12, 13]])])
    assert rows == [9, 2]


@pytest.mark.parametrize("offset", [0, 8], ids=["small-scores", "scores-of-hundreds"])
def test_bf16_attention_is_as_near_the_truth_as_torchs_own(monkeypatch, offset):
    monkeypatch.setattr(attention, "CPU_QUERIES", 16)
    torch.manual_seed(0)
    tensors = [(torch.randn(1, heads, 50, 32) + shift).bfloat16() for heads, shift in ((4, 1), (2, offset * 4), (2, 0))]
    pull = torch.randn(1, 50, 4, 32)
    cpu = torch.device("cpu")

    def stock(*given):
        return torch.nn.functional.scaled_dot_product_attention(*given, is_causal=True, enable_gqa=True).transpose(1, 2)

    def results(attend, dtype):
        given = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        return [output := attend(*given), *torch.autograd.grad((output * pull).sum(), given)]

    ours = results(
        lambda *given: attention.Branches(grow_tree([list(range(50))]), cpu).attend(*given, attention.Scores()),
        torch.bfloat16,
    )
    for actual, torchs, truth in zip(ours, results(stock, torch.bfloat16), results(stock, torch.float64), strict=True):
        assert (actual - truth).norm() < 3 * (torchs - truth).norm()


def test_bf16_gradients_point_where_fp32_ones_do(models):
    def gradient(precision):
        policy = checked(tiny.policy(models.get(), precision))
        return torch.cat(
            [grad.flatten() for grad in torch.autograd.grad(policy(examples()).sum(), policy.parameters())]
        )

    assert 0 < (gradient("bf16") - gradient("fp32")).norm() / gradient("fp32").norm() < 0.03


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_through_onednn_equal_the_stock_ones(models, monkeypatch):
    monkeypatch.setattr(cpu_products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(cpu_products, "FEWEST_WEIGHTS", 1)
    stock, ours = (checked(with_uneven_norms(tiny.policy(models.get("qwen2")))) for _ in range(2))
    cpu_products.install_products(ours)
    results = [
        (output := model(examples()), torch.autograd.grad(output.sum(), model.parameters())) for model in (ours, stock)
    ]
    assert "forward" in vars(ours.model.lm_head)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_second_tokens_follow_the_models_distribution(models, monkeypatch, precision):
    monkeypatch.setattr("rewardkit.generation.local.generator.MIN_TOKENS_TO_ARRANGE", 1)
    policy = checked(tiny.policy(models.get(), precision))
    [group] = LocalGenerator(policy, []).generate([Request([7, 8], 20_000, (0,))], Sampling(2, temperature=0.5))
    every = torch.tensor([[7, 8, first] for first in range(policy.model.config.vocab_size)])
    probabilities = (policy.model(every).logits.detach().double() / 0.5).softmax(-1)
    expected = probabilities[0, 1] @ probabilities[:, 2] * len(group)
    counts = torch.bincount(torch.tensor([one.ids[1] for one in group]), minlength=len(expected))
    assert chisquare(counts.numpy(), expected.numpy()).pvalue > 0.01
    assert chisquare(counts.numpy()).pvalue < 1e-9


@pytest.fixture
def align(models, tmp_path):
    def run(algorithm, name="run", **settings):
        usual = {"model": models.get(), "data": PROMPTS, "reward": tiny.vowels, "max_new_tokens": 4, "batch_size": 4}
        usual |= {"max_steps": 3, "learning_rate": 1e-3, "minibatches": 1, "group_size": 4, "report_samples": 0}
        return rk.align(algorithm, output=tmp_path / name, **usual | settings)

    return run


@pytest.fixture
def passes(monkeypatch):
    """For each pass of a policy over sampled responses: whether it has a gradient, and how many responses it reads."""
    seen = []
    forward = Policy.forward

    def counted(policy, examples, *arguments, **options):
        if arguments or "temperature" in options:
            seen.append((torch.is_grad_enabled(), sum(len(example.responses) for example in examples)))
        return forward(policy, examples, *arguments, **options)

    monkeypatch.setattr(Policy, "forward", counted)
    return seen


def test_a_single_update_in_bf16_needs_no_pass_for_old_log_probs(align, passes):
    run = align("ppo", precision="bf16", critic="policy")
    # Before each update comes one pass: the untrained policy's, and then the reference's.
    assert passes == [(False, 16), (True, 16)] * 3
    assert [line["ratio"] for line in run.metrics] == [1, 1, 1]
    assert run.metrics[0]["kl"] == 0


@pytest.mark.parametrize("warmup", [0, 1])
def test_in_a_single_update_the_critic_reads_each_response_once(align, monkeypatch, warmup):
    read = []
    forward = Critic.forward
    monkeypatch.setattr(Critic, "forward", lambda critic, batch: read.append(len(batch)) or forward(critic, batch))
    settings = {"critic": "policy", "critic_warmup": warmup, "adam_epsilon": 1e-3, "micro_batch_tokens": 40}
    once = align("ppo", **settings)
    assert sum(read) == 3 * 16
    monkeypatch.setattr(Ppo, "critic_goes_first", property(lambda _: False, lambda *_: None), raising=False)
    twice = align("ppo", "twice", **settings)
    assert tiny.largest_difference(once.output, twice.output) < 1e-6
    launchers.assert_same_logs(once.output, twice.output, 1e-5)


def test_with_no_kl_penalty_the_reference_reads_one_response_of_each_group(align, monkeypatch):
    read = []
    call = Reference.__call__
    monkeypatch.setattr(
        Reference, "__call__", lambda self, batch, **rest: read.extend(batch) or call(self, batch, **rest)
    )
    run = align("grpo", beta=0)
    assert [len(example.responses) for example in read] == [1] * 8
    last = [line["kl"] for line in tiny.read_jsonl(run.output / "rollouts.jsonl") if line["step"] == 3]
    assert [value is not None for value in last] == [True, False, False, False] * 4
    assert run.metrics[-1]["kl"] == pytest.approx(sum(last[::4]) / 4)
    assert run.metrics[-1]["kl"] != 0


def test_responses_with_no_advantage_are_counted_but_not_computed(align, passes, monkeypatch):
    def some_prompts(sample):
        return tiny.vowels(sample) * (len(sample.prompt) % 2)

    settings = {"beta": 0, "reward": some_prompts, "adam_epsilon": 1e-3}
    quick = align("grpo", **settings)
    assert 0 < sum(responses for has_gradient, responses in passes if has_gradient) < 40
    monkeypatch.setattr(Grpo, "is_idle", lambda *_: False)
    unskipped = align("grpo", "whole", **settings)
    assert tiny.largest_difference(quick.output, unskipped.output) < 1e-6
    assert [line["grad_norm"] for line in quick.metrics] == pytest.approx(
        [line["grad_norm"] for line in unskipped.metrics], 1e-4
    )


FREEING = """
import os, torch
from rewardkit.engine.kernels.allocator import keep_freed_memory
from rewardkit.engine.kernels.logprobs import CPU_LOGITS_AT_ONCE

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

keep_freed_memory()
for size in (16 << 20, 2 * CPU_LOGITS_AT_ONCE - (1 << 20)):
    before = resident()
    torch.ones(size, dtype=torch.uint8)
    print(round((resident() - before) / size))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_activations_are_kept_but_a_chunk_of_logits_is_given_back():
    assert subprocess.check_output([sys.executable, "-c", FREEING], text=True).split() == ["1", "0"]
