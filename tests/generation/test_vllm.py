"""Our side of rollouts and weight updates, against stand-ins that hold a real model."""

import json
import math
import os
import shutil
import tomllib

import engines
import jobs
import launchers
import peft
import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.alignment.policy_losses import importance_weights
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.training.loop import Loop
from rewardkit.generation.backends import Backend
from rewardkit.generation.settings import GeneratorSettings
from rewardkit.generation.vllm import releases
from rewardkit.generation.vllm.updates import Updates

pytestmark = pytest.mark.usefixtures("stand_in_vllm")
# Large steps on the same few prompts, so that old weights or an old cache would show.
FAST = {"data": tiny.pairs(3), "learning_rate": 0.01, "adam_epsilon": 1e-8, "max_steps": 4, "temperature": 0.7}


@pytest.fixture
def server(models):
    routes = engines.VllmRoutes(models.get())
    with engines.serving(routes) as url:
        routes.settings = {"generator": "vllm-server", "base_url": url}
        yield routes


def assert_follows_the_policy(folder):
    metrics = tiny.read_jsonl(folder / "metrics.jsonl")
    assert max(line["engine_gap_max"] for line in metrics) < 1e-4
    assert max(abs(line["kl"]) for line in metrics) > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"lora_rank": 2, "load_in_4bit": True}], ids=str)
@pytest.mark.parametrize("where", ["vllm", "vllm-server"])
def test_the_engine_follows_every_update_and_a_resume(models, server, tmp_path, where, changes):
    settings = {**FAST, **changes, **(server.settings if where == "vllm-server" else {"generator": "vllm"})}
    with pytest.raises(rk.StoppedError):
        jobs.run("p3o", models.get(), tmp_path / "run", callbacks=[jobs.sigterm_after(2)], **settings)
    server.engine = engines.Engine(models.get())
    resumed = jobs.run("p3o", models.get(), tmp_path / "run", **settings)
    assert_follows_the_policy(resumed.output)
    if where == "vllm-server":
        assert ("/v1/load_lora_adapter" in server.calls) == (changes == {"lora_rank": 2})


@pytest.mark.slow
def test_a_server_follows_adapters_on_some_layers_and_a_peft_model(models, server, tmp_path):
    settings = {**FAST, **server.settings}
    assert_follows_the_policy(
        jobs.run("p3o", models.get(), tmp_path / "some", lora_rank=2, lora_targets="v_proj,up_proj", **settings).output
    )
    config = peft.LoraConfig(init_lora_weights=False, use_dora=True)
    own = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(models.get()), config)
    assert_follows_the_policy(jobs.run("p3o", own, tmp_path / "own", **settings).output)
    with pytest.raises(rk.InputError, match="adapter on the embeddings or the output layer"):
        jobs.run("p3o", models.get(), tmp_path / "head", lora_rank=2, lora_targets="lm_head", **settings)


def test_an_engine_in_bf16_is_sent_each_new_adapter(models, stand_in_vllm, tmp_path):
    run = jobs.run("p3o", models.get(), tmp_path, generator="vllm", lora_rank=2, precision="bf16", **FAST)
    assert len(stand_in_vllm.made[0].engine.adapters) == 5
    assert max(line["engine_gap"] for line in run.metrics) < 0.01 < max(abs(line["kl"]) for line in run.metrics) / 5


def test_the_engine_sleeps_during_updates(models, stand_in_vllm, tmp_path, monkeypatch):
    seen = []
    accumulate = Loop.accumulate
    monkeypatch.setattr(
        Loop, "accumulate", lambda *given: seen.append(set(stand_in_vllm.made[0].asleep)) or accumulate(*given)
    )
    jobs.run("ppo-shared", models.get(), tmp_path, generator="vllm", vllm_memory_share=0.4, max_steps=1)
    assert seen == [{"weights", "kv_cache"}] * 2
    assert stand_in_vllm.made[0].options["gpu_memory_utilization"] == 0.4


def test_training_uses_the_sampled_ids(models, server, tmp_path, monkeypatch):
    trained = []
    accumulate = Loop.accumulate

    def watched(loop, update):
        trained.extend(unit.example.responses[0] for unit in update.samples)
        return accumulate(loop, update)

    monkeypatch.setattr(Loop, "accumulate", watched)
    jobs.run("ppo", models.get(), tmp_path, eval_data=None, eval_every=None, report_samples=0, **server.settings)
    assert sorted(trained) == sorted(server.engine.sampled)
    tokenizer = tiny.tokenizer()
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in trained)


def test_an_engine_that_keeps_old_weights_stops_the_run(models, server, tmp_path):
    server.takes_weights = False
    with pytest.raises(rk.TrainingError, match="it is not running this policy"):
        jobs.run("p3o", models.get(), tmp_path, **FAST, **server.settings)


def test_syncing_leaves_a_bf16_base_alone(models):
    policy = tiny.policy(models.get(), "bf16")
    policy.add_lora(2, 4)
    Placement(torch.device("cpu")).place(policy)
    layer = policy.model.model.layers[0].mlp.up_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    before = {name: weight.clone() for name, weight in policy.named_parameters()}
    for _ in range(100):
        sent = dict(Updates(policy, DistributedContext()).weights())
    assert layer.base_layer.weight.dtype == torch.bfloat16
    assert all(torch.equal(weight, before[name]) for name, weight in policy.named_parameters())
    once = layer.base_layer.weight + layer.get_delta_weight("default")
    torch.testing.assert_close(sent["model.layers.0.mlp.up_proj.weight"], once.bfloat16())


def test_experts_are_sent_under_their_checkpoints_names(models):
    path = models.get("mixtral")
    torch.testing.assert_close(dict(Updates(tiny.policy(path), DistributedContext()).weights()), tiny.weights(path))


def test_importance_weights_undo_an_engines_bias_up_to_the_cap():
    policy = torch.tensor([0.5, 0.3, 0.2])
    engine = torch.tensor([0.2, 0.3, 0.5])
    reward = torch.tensor([1.0, 2, 4])
    assert float(engine @ (importance_weights(policy.log(), engine.log(), cap=3) * reward)) == pytest.approx(1.9)
    assert importance_weights(policy.log(), engine.log(), cap=2).tolist() == pytest.approx([2, 1, 0.4])


@pytest.mark.slow
@pytest.mark.parametrize("job", ["ppo-shared", "p3o"])
def test_the_log_prob_mismatch_is_logged_and_weights_the_loss(models, server, tmp_path, job):
    def first_step(name, shift, cap):
        sample = engines.Engine.sample.__get__(server.engine)

        def shifted(*args, **kwargs):
            ids, logprobs, reason = sample(*args, **kwargs)
            return ids, [value - shift for value in logprobs], reason

        server.engine.sample = shifted
        one_update = {"max_steps": 1, "minibatches": 1, "update_epochs": 1, "max_new_tokens": 1, "importance_cap": cap}
        silent_critic = {"value_weight": 1e-9} if job != "p3o" else {}
        return jobs.run(job, models.get(), tmp_path / name, **one_update, **silent_critic, **server.settings).metrics[0]

    exact = first_step("exact", 0, 2)
    off = first_step("off", 0.2, 2)
    capped = first_step("capped", 0.2, 1.1)
    responses_in_a_unit = 2 if job == "p3o" else 1
    assert (off["engine_gap"], off["importance_capped"], capped["importance_capped"]) == (
        pytest.approx(0.2, abs=1e-4),
        0,
        1,
    )
    assert off["grad_norm"] / exact["grad_norm"] == pytest.approx(math.exp(0.2) ** responses_in_a_unit, rel=1e-3)
    assert capped["grad_norm"] / exact["grad_norm"] == pytest.approx(1.1**responses_in_a_unit, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_sharded_weights_reach_the_engine(models, server, tmp_path, strategy):
    places = {
        "server": server.settings,
        "inside": {"generator": "vllm"},
        "tensor-parallel": {"generator": "vllm", "vllm_tensor_parallel": 2},
    }
    runs = {**places, "adapter": server.settings | {"lora_rank": 2}}
    common = {"job": "p3o", "model": models.get(), "strategy": strategy, **FAST, "max_steps": 3}
    orders = [common | settings | {"output": tmp_path / name} for name, settings in runs.items()]
    python_path = os.pathsep.join(map(str, [launchers.ROOT / "tests/support/stand_in", launchers.ROOT]))
    launchers.carry_out(launchers.torchrun(), tmp_path, orders, PYTHONPATH=python_path)
    for name in runs:
        assert_follows_the_policy(tmp_path / name)
    launchers.assert_same_logs(tmp_path / "inside", tmp_path / "tensor-parallel", 1e-5)
    launchers.assert_same_logs(tmp_path / "inside", tmp_path / "server", 1e-5)


def test_generate_gives_the_same_responses_from_engine_and_server(models, server, tmp_path):
    common = {"model": models.get(), "data": tiny.pairs(3), "group_size": 3, "max_new_tokens": 4}
    inside = rk.generate(output=tmp_path / "a.jsonl", generator="vllm", **common)
    assert inside.items == rk.generate(output=tmp_path / "b.jsonl", **server.settings, **common).items
    assert len({text for row in inside.items for text in row["responses"]}) == 9
    assert set(server.calls) == {"/version", "/v1/models", "/v1/completions"}


@pytest.mark.parametrize(
    ("fault", "settings", "message"),
    [
        (lambda server: setattr(server, "version", "0.25.1"), {}, r"is vLLM 0\.25\.1, and only 0\.26 to 0\.36"),
        (lambda server: setattr(server, "version", "0.27.1"), {}, r"full weights needs 0\.28 or later"),
        (lambda server: setattr(server, "version", "0.36.0"), {}, "Install the same release on both"),
        (lambda server: server.config["model_config"].update(quantization="gpt_oss_mxfp4"), {}, "--lora-rank"),
        (lambda server: server.config.update(weight_transfer_config=None), {}, "--weight-transfer-config"),
        (lambda server: None, {"lora_rank": 16}, "--max-lora-rank of at least 16"),
        (
            lambda server: server.config.update(model_config={"logprobs_mode": "raw_logprobs"}),
            {"temperature": 0.7},
            "--logprobs-mode processed_logprobs",
        ),
        (
            lambda server: server.settings.update(generator="vllm", base_url=None),
            {"vllm_tensor_parallel": 2},
            "multiple of 2",
        ),
        (lambda server: server.settings.update(generator="openai"), {}, "`generator` cannot be 'openai'"),
        (lambda server: server.settings.update(generator="local"), {}, "`base_url` has no effect"),
    ],
)
def test_an_engine_that_cannot_serve_is_refused_before_weights_load(
    models, server, tmp_path, monkeypatch, fault, settings, message
):
    fault(server)
    monkeypatch.setattr(
        "rewardkit.engine.models.loading.source.ModelSource.load", lambda *_: pytest.fail("a model was loaded")
    )
    with pytest.raises(rk.InputError, match=message):
        jobs.run("p3o", models.get(), tmp_path, **settings, **server.settings)


def test_another_installed_version_is_refused(models, tmp_path, monkeypatch):
    monkeypatch.setattr("rewardkit.generation.vllm.releases.metadata.version", lambda name: "0.37.0")
    with pytest.raises(rk.InputError, match=r"the installed package is vLLM 0\.37\.0"):
        jobs.run("p3o", models.get(), tmp_path, generator="vllm")


def test_the_pin_is_the_range_that_a_run_accepts():
    project = tomllib.loads((launchers.ROOT / "pyproject.toml").read_text())["project"]
    oldest = releases.OLDEST_RELEASE[1]
    newest = releases.NEWEST_RELEASE[1]
    assert project["optional-dependencies"]["vllm"] == [f"vllm>=0.{oldest},<0.{newest + 1}"]


def test_an_engine_on_quantised_files_is_sent_only_adapters(models, tmp_path):
    folder = shutil.copytree(models.get(), tmp_path / "model")
    backend = Backend(GeneratorSettings(generator="vllm"), ModelSource(folder), 64, DistributedContext())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    backend.check_for_training(1.0, adapter_rank=2)
    assert backend.lora_rank == 2
    with pytest.raises(rk.InputError, match=r"quantised \(mxfp4\).*--lora-rank"):
        backend.check_for_training(1.0, adapter_rank=None)


def test_llama_4_is_sent_merged_weights_in_place_of_an_adapter(models):
    source = ModelSource(models.get())
    source.config = transformers.Llama4Config()
    backend = Backend(GeneratorSettings(generator="vllm"), source, 64, DistributedContext())
    backend.check_for_training(1.0, adapter_rank=2)
    assert backend.lora_rank is None


@pytest.mark.parametrize(("model_type", "message"), [("mistral3", r"Install 0\.31"), ("gpt_oss", r"Install 0\.36")])
def test_a_family_that_an_old_release_gets_wrong_is_refused(models, monkeypatch, model_type, message):
    monkeypatch.setattr(releases, "installed_version", lambda: "0.30.0")
    source = ModelSource(models.get())
    source.config = transformers.AutoConfig.for_model(model_type)
    with pytest.raises(rk.InputError, match=message):
        Backend(GeneratorSettings(generator="vllm"), source, 64, DistributedContext()).check_for_training(
            1.0, adapter_rank=None
        )
