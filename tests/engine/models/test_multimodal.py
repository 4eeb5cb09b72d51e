"""Text training on checkpoints that also read images."""

import json
from pathlib import Path

import jobs
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from stock_outputs import examples, one_at_a_time

import rewardkit as rk
from rewardkit.engine.distributed.placement import Placement

MULTIMODAL_CLASS = transformers.AutoModelForImageTextToText


@pytest.fixture(params=tiny.MULTIMODAL)
def checkpoint(request, models):
    return Path(models.multimodal(request.param))


def test_the_language_model_is_packed_where_it_has_no_recurrent_layers(checkpoint):
    policy = tiny.policy(str(checkpoint))
    description = Placement(torch.device("cpu")).checked(policy, 64)
    assert description == (
        "padded forward mode, because the model has linear_attention layers"
        if "qwen" in checkpoint.name
        else "shared-prefix forward mode"
    )
    assert len(policy.blocks()) == 2
    stock = MULTIMODAL_CLASS.from_pretrained(checkpoint)
    ours = policy(examples())
    expected = one_at_a_time(stock, True)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    (ours.sum() + expected.sum()).backward()
    for name, weight in policy.model.named_parameters():
        torch.testing.assert_close(weight.grad, stock.get_parameter(name).grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("job", ["dpo-lora", "p3o"])
def test_a_policy_is_saved_with_its_towers_as_they_were(checkpoint, tmp_path, job):
    run = jobs.run(job, checkpoint, tmp_path, max_steps=2)
    before, after = (MULTIMODAL_CLASS.from_pretrained(folder).state_dict() for folder in (checkpoint, run.output))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)
    assert (run.output / "preprocessor_config.json").exists()
    if job == "dpo-lora":
        merged, adapted = (tiny.policy(str(folder))(examples()) for folder in (run.output, run.output / "adapter"))
        torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)


def test_a_reward_model_starts_from_the_language_model_and_opens_in_transformers(checkpoint, tmp_path):
    run = jobs.run("reward", checkpoint, tmp_path, max_steps=1, learning_rate=0)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(run.output)
    embeddings = MULTIMODAL_CLASS.from_pretrained(checkpoint).get_input_embeddings().weight
    assert torch.equal(stock.get_input_embeddings().weight, embeddings)
    messages = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "cat"}]
    ids = transformers.AutoTokenizer.from_pretrained(run.output).apply_chat_template(messages, return_tensors="pt")
    assert rk.load(run)(["red"], ["cat"]) == pytest.approx([stock(**ids).logits.item()], abs=1e-4)


def test_a_checkpoint_of_the_first_release_resumes(checkpoint, tmp_path):
    """It had no checksums, and held either the language model under its own names, or the towers too."""
    with pytest.raises(rk.StoppedError):
        jobs.run("sft", checkpoint, tmp_path / "old", max_steps=2, callbacks=[jobs.sigterm_after(1)])
    [part] = (tmp_path / "old/checkpoints").glob("*/*.safetensors")
    tensors = load_file(part) | {"network.model.model.vision_tower.weight": torch.zeros(2)}
    renamed = "." if "qwen" in checkpoint.name else ".language_model."
    save_file({name.replace(".language_model.", renamed): tensor for name, tensor in tensors.items()}, part)
    state = json.loads(part.with_name("state.json").read_text())
    tiny.write_jsonl(
        part.with_name("state.json"), [{name: value for name, value in state.items() if "checksum" not in name}]
    )
    resumed, unbroken = (jobs.run("sft", checkpoint, tmp_path / name, max_steps=2) for name in ("old", "whole"))
    assert tiny.largest_difference(resumed.output, unbroken.output) == 0
