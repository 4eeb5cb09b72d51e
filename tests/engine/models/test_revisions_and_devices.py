"""A model's revision, through an offline cache of the hub, and the device that a user names."""

import json
import shutil

import huggingface_hub
import interruptions
import peft
import pytest
import tiny
import torch
import transformers
import yaml

import rewardkit as rk
from rewardkit.core.loading.identity import fingerprint
from rewardkit.core.loading.specs import reward_builder
from rewardkit.engine.distributed import placement

NAME = "someone/model"
TEXTS = (["the cat", "a tree"], [" runs good", " bad"])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder in the cache as a new commit of a branch, and returns that commit."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    digits = iter("abcdef")

    def put(folder, branch, name=NAME):
        commit = next(digits) * 40
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        return commit

    return put


@pytest.fixture
def older(models, publish):
    """A branch whose config, weights and chat template all differ from those of main."""
    publish(models.get(), "main")
    folder = models.get(template=tiny.ENDS_IN_EOS, intermediate_size=40)
    return folder, publish(folder, "v1")


def dpo(model, output, **settings):
    usual = {"data": tiny.pairs(4), "max_steps": 2, "learning_rate": 1e-2, "report_samples": 0}
    return rk.align("dpo", model=model, output=output, **usual | settings)


def test_a_run_keeps_the_commit_that_it_began_with(older, publish, models, tmp_path):
    folder, commit = older
    with pytest.raises(SystemExit):
        dpo(
            NAME, tmp_path / "hub-run", revision="v1", save_every=1, callbacks=interruptions.after(1, interruptions.die)
        )
    publish(models.get(template=tiny.ENDS_IN_EOS, intermediate_size=40, seed=1), "v1")
    run = dpo(NAME, tmp_path / "hub-run", revision="v1")
    expected = dpo(folder, tmp_path / "local-run")
    assert tiny.largest_difference(run.output, expected.output) == 0
    assert yaml.safe_load((run.output / "run.yaml").read_text())["settings"]["revision"] == commit
    implicit, expected_implicit = (rk.load({"type": "implicit", "path": done.output}) for done in (run, expected))
    assert implicit(*TEXTS) == expected_implicit(*TEXTS)


def test_an_adapter_finds_its_base_at_the_revision(older, publish, tmp_path):
    run = dpo(NAME, tmp_path / "run", revision="v1", lora_rank=2)
    assert json.loads((run.output / "adapter" / "adapter_config.json").read_text())["revision"] == older[1]
    ids = torch.tensor([[5, 6, 7]])
    expected = transformers.AutoModelForCausalLM.from_pretrained(run.output)(ids).logits
    assert torch.allclose(peft.AutoPeftModel.from_pretrained(run.output / "adapter")(ids).logits, expected, atol=1e-5)
    # An adapter's own revision is not its base's.
    publish(run.output / "adapter", "v2", "someone/adapter")
    again = dpo("someone/adapter", tmp_path / "again", revision="v2", learning_rate=0, max_steps=1)
    assert tiny.largest_difference(again.output, run.output) < 1e-6


def test_generate_and_vllm_take_the_revision(older, tmp_path, stand_in_vllm):
    folder, commit = older
    settings = {"data": [{"prompt": "the"}], "max_new_tokens": 4}
    rk.generate(model=NAME, revision="v1", output=tmp_path / "hub.jsonl", **settings)
    rk.generate(model=folder, output=tmp_path / "local.jsonl", **settings)
    assert tiny.read_jsonl(tmp_path / "hub.jsonl") == tiny.read_jsonl(tmp_path / "local.jsonl")
    rk.generate(model=NAME, revision="v1", generator="vllm", output=tmp_path / "vllm.jsonl", **settings)
    assert stand_in_vllm.made[-1].options["revision"] == commit


def test_a_reward_takes_a_revision_which_another_tokenizer_does_not_share(models, publish):
    publish(models.classifier(), "main")
    publish(models.classifier(seed=1), "v1")
    publish(models.classifier(), "main", "someone/tokenizer")
    reward = rk.load(NAME, revision="v1", tokenizer="someone/tokenizer")
    assert reward(*TEXTS) == rk.load(models.classifier(seed=1))(*TEXTS) != rk.load(NAME)(*TEXTS)
    with pytest.raises(rk.InputError, match="at revision v9"):
        rk.load(NAME, revision="v9")


def test_a_folder_has_no_revision_but_main(models, tmp_path):
    assert dpo(models.get(), tmp_path, revision="main", dry_run=True).steps == 2
    with pytest.raises(rk.InputError, match="`revision` is for a model on the hub"):
        dpo(models.get(), tmp_path, revision="v1")


@pytest.fixture
def specs(models):
    policy = models.get()
    return [
        {"type": "model", "path": models.classifier()},
        {"type": "process", "path": models.get(task="TokenClassification", num_labels=2)},
        {"type": "implicit", "path": policy, "reference": models.get(seed=1)},
        {"type": "likelihood", "model": policy},
        {"type": "judge", "model": policy, "max_new_tokens": 4},
    ]


def test_every_model_goes_to_its_device(specs, monkeypatch):
    """Only the placing is followed, as a test may have no GPU."""
    placed = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(placement.Placement, "checked", lambda self, *_: placed.append(self.device))
    for spec in specs:
        placed.clear()
        with placement.placing_rewards(placement.Placement(torch.device("cpu"), offload_frozen=True)):
            rk.load(spec, device="cuda:1", precision="fp32")
        assert set(placed) == {torch.device("cuda:1")}, spec


def test_a_device_is_no_part_of_a_rewards_identity(specs):
    def identity(spec):
        builder = reward_builder(spec)
        return fingerprint(builder(), builder.models)

    for spec in specs:
        assert identity(spec | {"device": torch.device("cpu"), "precision": "fp32"}) == identity(
            spec | {"precision": "fp32"}
        )


def test_a_run_resumes_with_its_reward_on_another_device(models, tmp_path):
    spec = f"{{type: model, path: {models.classifier()}, precision: fp32"
    settings = {"model": models.get(), "data": tiny.pairs(2), "output": tmp_path, "max_steps": 2, "max_new_tokens": 3}
    with pytest.raises(SystemExit):
        stop = interruptions.after(1, interruptions.die)
        rk.align("grpo", reward=spec + "}", save_every=1, callbacks=stop, **settings)
    assert len(rk.align("grpo", reward=spec + ", device: cpu}", **settings).metrics) == 2


@pytest.mark.parametrize("device", ["cuda:63", 63, "gpu"])
def test_an_absent_device_is_refused(models, tmp_path, device):
    with pytest.raises(rk.InputError, match=r"`device` cannot be .* sees only cpu"):
        reward_builder({"type": "model", "path": models.classifier(), "device": device})
    with pytest.raises(rk.InputError, match="`device` cannot be"):
        rk.generate(model=models.get(), data=[{"prompt": "the"}], output=tmp_path / "out.jsonl", device=device)
