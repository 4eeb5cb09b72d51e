"""Mixtures of experts: their load-balancing loss, their precision, and gpt-oss as it is published."""

import json
import shutil

import jobs
import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file
from stock_outputs import examples
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import rewardkit as rk
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models.experts import expert_layers
from rewardkit.engine.tokens.responses import before_each_token
from rewardkit.engine.training.load_balance import LoadBalance

CPU = torch.device("cpu")


@pytest.mark.parametrize("share_prefixes", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_loss_is_transformers_own_over_the_whole_step(models, family, share_prefixes):
    policy = tiny.policy(models.get(family))
    Placement(CPU, recompute=True).checked(policy, 64, share_prefixes=share_prefixes)
    weights = [weight for name, weight in policy.named_parameters() if "layers.0" in name]
    sequences, _ = before_each_token(examples())
    routed = [
        policy.trunk(torch.tensor([ids]), output_router_logits=True, use_cache=False).router_logits for ids in sequences
    ]
    layers = [load_balancing_loss_func((torch.cat(layer),), 4, 2) for layer in zip(*routed, strict=True)]
    expected = torch.stack(layers).mean()
    gradients = torch.autograd.grad(0.5 * expected, weights)

    balance = LoadBalance(policy, 0.5)
    policy.budget_override = 12
    assert balance.measure(examples(), DistributedContext()) == pytest.approx(expected.item(), abs=1e-5)
    for example in examples():
        policy([example])
        balance.take_loss().backward()
    torch.testing.assert_close(tuple(weight.grad for weight in weights), gradients, atol=1e-6, rtol=1e-4)


def test_balancing_evens_the_loads_however_a_step_is_packed(models, tmp_path):
    settings = {"router_aux_loss_coef": 10, "max_steps": 8, "data": tiny.pairs(5), "report_samples": 0}
    unsplit = jobs.run("dpo", models.get("qwen3_moe"), tmp_path / "whole", **settings)
    split = jobs.run("dpo", models.get("qwen3_moe"), tmp_path / "split", micro_batch_tokens=1, **settings)
    first, *_, last = (line["load_balance"] - 2 for line in unsplit.metrics)
    assert last < first / 2
    assert tiny.largest_difference(unsplit.output, split.output) < 1e-5


@pytest.mark.parametrize(("job", "is_balanced"), [("reward", True), ("sft", True), ("dpo", False), ("grpo", False)])
def test_it_is_on_by_default_only_where_there_is_no_reference(models, tmp_path, job, is_balanced):
    run = jobs.run(job, models.get("qwen3_moe"), tmp_path, max_steps=1)
    assert ("load_balance" in run.metrics[0]) == is_balanced


def test_a_dense_model_refuses_it(models, tmp_path):
    with pytest.raises(rk.InputError, match="`router_aux_loss_coef` has no effect"):
        jobs.run("sft", models.get(), tmp_path, router_aux_loss_coef=0.1)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_lora_says_that_it_leaves_the_experts_alone(models, tmp_path, family):
    run = jobs.run("dpo-lora", models.get(family), tmp_path, max_steps=1)
    assert any("LoRA does not reach this model's experts" in warning for warning in run.warnings)


def test_experts_compute_in_bf16_and_learn_in_fp32(models):
    policy = tiny.policy(models.get("qwen3_moe"), "bf16")
    seen = set()
    Placement(CPU).checked(policy, 64)
    experts = expert_layers(policy.model)[0]
    experts.act_fn.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    policy(examples()).sum().backward()
    assert seen == {torch.bfloat16}
    assert experts.gate_up_proj.grad.dtype == torch.float32


def test_gpt_oss_in_mxfp4_trains_and_is_saved_unpacked(models, tmp_path):
    folder = shutil.copytree(models.get("gpt_oss", intermediate_size=64), tmp_path / "mxfp4")
    weights = {name: weight.bfloat16() for name, weight in tiny.weights(folder).items()}
    expected = {}
    # E2M1, from the OCP Microscaling specification. A byte holds two, low half first; 32 share a power of two.
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    torch.manual_seed(0)
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:3])
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        weights[f"{name}_scales"] = (exponents + 127).byte()
        expected[name] = (values[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))

    run = jobs.run("dpo-lora", folder, tmp_path / "run", max_steps=2)
    assert run.metrics[-1]["grad_norm"] > 0
    saved = transformers.AutoModelForCausalLM.from_pretrained(run.output)
    assert not hasattr(saved.config, "quantization_config")
    assert all(torch.equal(saved.get_parameter(name), weight) for name, weight in expected.items())
    assert jobs.run("reward", folder, tmp_path / "reward", max_steps=1).metrics[0]["grad_norm"] > 0
