"""A model is saved a layer at a time, and its files hold what `save_pretrained` would write."""

import json
import weakref

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models import weight_files
from rewardkit.engine.models.export import save_model
from rewardkit.engine.training import checkpoints

CPU = torch.device("cpu")
INDEX = "model.safetensors.index.json"
#: Tied and untied heads, transposed matrices, and each way of storing experts.
FAMILIES = ("llama", "gemma2", "gpt2", "bloom", "mixtral", "qwen2_moe", "qwen3_next", "gpt_oss", "llama4_text")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 1)


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_saved_as_transformers_does(network, auto, source, folder):
    stock = auto.from_pretrained(source, dtype=torch.float32)
    stock.save_pretrained(folder / "stock")
    Placement(CPU).place(network)
    save_model(network, folder / "ours")
    torch.testing.assert_close(stored_tensors(folder / "ours"), stored_tensors(folder / "stock"), atol=0, rtol=0)
    opened, loading = auto.from_pretrained(folder / "ours", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(opened.state_dict(), stock.state_dict(), atol=0, rtol=0)
    return folder / "ours"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_policy_in_several_shards_opens_with_its_weights(models, tmp_path, small_shards, family):
    source = models.get(family)
    saved = assert_saved_as_transformers_does(tiny.policy(source), transformers.AutoModelForCausalLM, source, tmp_path)
    index = json.loads((saved / INDEX).read_text())
    shards = sorted(saved.glob("model-*-of-*.safetensors"))
    assert len(shards) >= 4
    assert {file.name for file in saved.iterdir()} - {shard.name for shard in shards} == {
        INDEX,
        "config.json",
        "generation_config.json",
    }
    assert index["weight_map"] == {name: shard.name for shard in shards for name in load_file(shard)}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored_tensors(saved).values())


@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_towers_are_saved_under_their_stored_names(models, tmp_path, small_shards, family):
    source = models.multimodal(family)
    assert_saved_as_transformers_does(tiny.policy(source), transformers.AutoModelForImageTextToText, source, tmp_path)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_small_model_is_one_file(models, tmp_path, family):
    source = models.classifier(family)
    auto = transformers.AutoModelForSequenceClassification
    saved = assert_saved_as_transformers_does(tiny.classifier(source), auto, source, tmp_path)
    assert {file.name for file in saved.iterdir()} == {"config.json", "model.safetensors"}
    for name in ("config.json", "model.safetensors"):
        assert (saved / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_adapters_are_merged_into_the_shards(models, tmp_path, small_shards, family, four_bit):
    if four_bit:
        pytest.importorskip("bitsandbytes", reason="pip install '.[4bit]'")
    policy = tiny.policy(models.get(family))
    policy.add_lora(2, 4)
    Placement(CPU, four_bit=four_bit).place(policy)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    save_model(policy, tmp_path)
    assert (tmp_path / INDEX).exists()
    assert stored_tensors(tmp_path).keys() == tiny.weights(models.get(family)).keys()
    ids = torch.arange(5, 12)[None]
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(ids).logits, policy.model(ids).logits, atol=1e-4, rtol=1e-4)


def test_gathered_weights_are_freed_as_their_shards_are_written(models, tmp_path, small_shards):
    policy = tiny.policy(models.get(num_hidden_layers=8))
    gathered = []
    held_counts = []

    def gather(weight):
        held_counts.append(sum(reference() is not None for reference in gathered))
        copy = weight.detach().clone()
        gathered.append(weakref.ref(copy))
        return copy

    policy.full_tensor = gather
    save_model(policy, tmp_path)
    assert max(held_counts) <= len(list(policy.blocks()[0].parameters())) + 1


def test_a_checkpoint_file_is_over_its_limit_only_for_a_single_weight(models, monkeypatch):
    monkeypatch.setattr(checkpoints, "BYTES_IN_A_FILE", 50_000)
    files = checkpoints._files(tiny.policy(models.get()))
    sizes = [3 * sum(weight.nbytes for weight in weights.values()) for weights in files if len(weights) > 1]
    assert 0 < max(sizes) <= 50_000
