"""Settings that save memory leave the result alone."""

import shutil
import sys
from pathlib import Path

import jobs
import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models.forward_check import stand_in
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.packing import Example, balanced_partition
from rewardkit.engine.training.loop import Loop

CPU = torch.device("cpu")
EXAMPLES = [Example(list(range(5, 40)), [list(range(50, 70)), [7, 8]])]


@pytest.mark.parametrize("job", ["reward-lora", "dpo", "ppo"])
def test_recomputing_and_offloading_change_nothing(models, tmp_path, job):
    usual = jobs.run(job, models.get(), tmp_path / "usual", max_steps=3)
    frozen = {} if job == "reward-lora" else {"offload_frozen": True}
    saving = jobs.run(job, models.get(), tmp_path / "lean", max_steps=3, **jobs.LEAN, **frozen)
    assert tiny.largest_difference(usual.output, saving.output) < 1e-7


def test_recomputing_keeps_few_activations(models):
    def saved_values(recompute):
        policy = tiny.policy(models.get(num_hidden_layers=6))
        sizes = []
        Placement(CPU, recompute=recompute).checked(policy, 64)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: sizes.append(saved.numel()) or saved, lambda saved: saved
        ):
            policy(EXAMPLES, give="states")
        return sum(sizes)

    assert saved_values(True) < saved_values(False) / 10


def test_a_frozen_base_in_bf16_gives_the_same_numbers_as_autocast(models):
    policy = tiny.policy(models.get(), "bf16")
    policy.add_lora(2, 4)
    before = policy(EXAMPLES)
    Placement(CPU).place(policy)
    kinds = {name: weight.dtype for name, weight in policy.named_parameters() if "layers.0.mlp.up_proj" in name}
    assert {name.split(".")[6]: kind for name, kind in kinds.items()} == {
        "base_layer": torch.bfloat16,
        "lora_A": torch.float32,
        "lora_B": torch.float32,
    }
    assert torch.equal(policy(EXAMPLES), before)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_four_bit_base_learns_and_saves_the_model_that_was_trained(models, tmp_path, monkeypatch, family):
    held = []
    accumulate = Loop.accumulate
    test = tiny.pairs(32, seed=1)
    monkeypatch.setattr(Loop, "accumulate", lambda loop, update: held.append(loop.models) or accumulate(loop, update))
    run = rk.train_rm(
        model=models.get(family), data=tiny.pairs(96), eval_data=test, output=tmp_path,
        epochs=4, learning_rate=5e-3, lora_rank=4, load_in_4bit=True,
    )  # fmt: skip
    layers = [module for module in held[0].modules() if hasattr(module, "packed")]
    assert len(layers) == {"llama": 14, "gpt2": 8}[family]
    assert all(layer.packed.nbytes == layer.weight.numel() / 2 for layer in layers)
    assert run.after["accuracy"] >= 0.95
    reward = rk.load(run)
    assert rk.score(reward, test).mean == pytest.approx(reward.mean, abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_loading_maps_a_checkpoint_and_copies_nothing(models, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(models.get("gemma"), dtype=torch.bfloat16).save_pretrained(
        tmp_path
    )
    policy = tiny.policy(
        str(shutil.copytree(models.get("gemma"), tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"]))
    )
    maps = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    ranges = [range(*(int(end, 16) for end in span.split("-"))) for span in maps]
    assert all(any(weight.data_ptr() in span for span in ranges) for weight in policy.parameters())
    Placement(CPU).checked(policy, 64)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(policy.model(ids).logits, stock(ids).logits)


def test_an_fp32_head_on_a_bf16_trunk_is_not_rounded(models, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models.classifier())
    model.model.bfloat16()
    model.save_pretrained(tmp_path)
    loaded, _ = ModelSource(tmp_path, tiny.tokenizer()).load("SequenceClassification")
    assert torch.equal(loaded.score.weight, model.score.weight)


def test_the_start_up_check_of_a_big_model_needs_only_a_layer_of_each_kind(models):
    kinds = ["sliding_attention"] * 2 + ["full_attention"] + ["sliding_attention"] * 3
    policy = tiny.policy(models.get("gemma3_text", num_hidden_layers=6, layer_types=kinds), "bf16")
    assert len(stand_in(policy, CPU).blocks()) == 3
    assert (Placement(CPU).checked(policy, 64), len(policy.blocks())) == ("shared-prefix forward mode", 6)


def test_processes_get_equal_tokens_not_equal_rows():
    assert balanced_partition([900, 100, 200, 300, 300], 2) == [[0], [1, 2, 3, 4]]


@pytest.mark.slow
def test_a_reference_cache_is_reused_realigned_or_recomputed(models, tmp_path, capsys):
    model = shutil.copytree(models.get(), tmp_path / "model")
    rows = tiny.pairs(11)
    runs = iter(range(99))

    def computed(**changes):
        settings = {"max_steps": 2, "report_samples": 0, **changes}
        cached = jobs.run("dpo", model, tmp_path / f"{next(runs)}", reference_cache=tmp_path / "cache", **settings)
        plain = jobs.run("dpo", model, tmp_path / f"{next(runs)}", **settings)
        assert [line["loss"] for line in cached.metrics] == pytest.approx(
            [line["loss"] for line in plain.metrics], abs=1e-5
        )
        return int(capsys.readouterr().err.partition("reference: ")[2].split()[0])

    assert computed() == 16
    assert computed(data=rows[::-1]) == computed(data=rows[3:]) == computed(lora_rank=2) == 0
    assert computed(max_length=14) > 0
    assert computed(chat_template=False) == 16
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-4])
    assert computed() == 16
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert computed() == 16


def test_a_resumed_run_fills_its_cache_from_the_starting_policy(models, tmp_path):
    with pytest.raises(rk.StoppedError):
        jobs.run("dpo", models.get(), tmp_path / "halves", callbacks=[jobs.sigterm_after(3)])
    resumed = jobs.run("dpo", models.get(), tmp_path / "halves", reference_cache=tmp_path / "cache")
    assert tiny.largest_difference(resumed.output, jobs.run("dpo", models.get(), tmp_path / "whole").output) < 1e-6


@pytest.fixture
def plan(models, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", lambda *args, **kwargs: pytest.fail("a model was loaded"))

    def run(job, **settings):
        result = jobs.run(job, models.get(), tmp_path / "run", dry_run=True, **settings)
        assert not (tmp_path / "run").exists()
        assert "Estimated peak" in repr(result)
        return result.memory

    return run


def test_a_dry_run_counts_every_model_and_its_share(plan, models):
    size = sum(weight.numel() for weight in tiny.weights(models.get()).values())
    reward = {"type": "sum", "members": [models.classifier(), "length"]}
    memory = plan("ppo", reward=reward)
    held = memory["held"]
    assert [held[f"policy {part}"] / size for part in ("weights", "gradients", "optimiser")] == [4, 4, 8]
    assert held["reference weights"] == 4 * size > held["critic weights"] > 0.9 * held["reward weights"] > 0
    assert memory["sampling"]["rollout cache"] > 0
    sharded = plan("ppo", reward=reward, plan_processes=4, strategy="fsdp", plan_device="cuda", precision="fp32")[
        "held"
    ]
    assert all(sharded[part] == pytest.approx(held[part] / 4) for part in held.keys() - {"runtime"})
    zero2 = plan("dpo", plan_processes=4, strategy="zero2")["held"]
    assert (zero2["policy weights"], zero2["policy gradients"]) == (4 * size, size)
    assert "reference weights" not in plan("dpo-lora")["held"] | plan("dpo", reference_cache="cache")["held"]
    assert plan("dpo", offload_optimizer=True, plan_device="cuda")["offloaded_bytes"] == 12 * size
    assert plan("dpo", reward=models.classifier())["peak_bytes"] == plan("dpo")["peak_bytes"]


def test_a_dry_run_counts_the_saved_copy_where_the_host_is_the_device(plan):
    sharded = plan("dpo", plan_processes=2, strategy="fsdp")
    assert sharded["saving"]["copy to save"] == sharded["saving_bytes"] > plan("dpo-lora")["saving"]["copy to save"]
    assert plan("dpo")["saving"] == plan("dpo-lora", plan_device="cuda")["saving"] == {}


def test_a_dry_run_refuses_what_a_run_would(plan):
    with pytest.raises(rk.InputError, match="row 1"):
        plan("dpo", data=[{"prompt": "Q"}])
    with pytest.raises(rk.InputError, match="holds no frozen model"):
        plan("dpo-lora", offload_frozen=True)


def test_running_out_of_memory_names_the_settings_that_help(models, tmp_path, monkeypatch):
    monkeypatch.setattr(Loop, "accumulate", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(rk.TrainingError, match=r"out of memory.*--micro-batch-tokens.*--reference-cache") as caught:
        jobs.run("dpo", models.get(), tmp_path, activation_checkpointing=True)
    assert "--activation-checkpointing" not in str(caught.value)
