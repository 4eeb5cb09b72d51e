"""vLLM's own model classes, built on a CPU from our arguments, read the weights and the adapters that we send."""

import json
from contextlib import contextmanager
from unittest.mock import MagicMock

import checkpoints
import pytest
import releases
import torch
from vllm import distributed
from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_supported_lora_modules
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader import get_model
from vllm.renderers import renderer_from_config

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models.policy import Policy
from rewardkit.generation.settings import GeneratorSettings
from rewardkit.generation.vllm import engine
from rewardkit.generation.vllm.releases import FIRST_TO_OPEN, FIRST_TO_RELOAD
from rewardkit.generation.vllm.updates import Updates

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def process_group(tmp_path_factory):
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('group')}/store", 0, "gloo")
    yield
    distributed.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    """These repack loaded weights for compiled kernels."""
    for method in (UnquantizedLinearMethod, UnquantizedFusedMoEMethod):
        monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)


@pytest.fixture
def config_for(monkeypatch):
    """The config that vLLM makes from our engine's arguments."""
    monkeypatch.setattr(engine, "LLM", lambda **arguments: EngineArgs(**arguments).create_engine_config())

    def config(path):
        model = {"model": path, "dtype": "bfloat16", "max_model_len": 64, "enforce_eager": True}
        return engine.VllmEngine(model, [1], GeneratorSettings(generator="vllm"), 1).llm

    return config


def cases(families):
    """A family that we refuse on this release must really fail on it."""
    return [
        pytest.param(family, marks=pytest.mark.xfail(is_too_old(family, FIRST_TO_OPEN), reason="refused", strict=True))
        for family in families
    ]


def is_too_old(family, first_releases):
    return family in first_releases and first_releases[family] > releases.RELEASE


@contextmanager
def running(config):
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel()
        try:
            yield config
        finally:
            distributed.destroy_model_parallel()


def policy_of(family, path):
    return Policy(checkpoints.auto_class(family).from_pretrained(path), "bf16")


@pytest.mark.parametrize("family", cases(checkpoints.MULTIMODAL))
def test_a_multimodal_checkpoint_starts_with_no_tokenizer_or_processor(config_for, tmp_path, family):
    config = config_for(checkpoints.save(family, tmp_path, seed=0))
    assert config.model_config.is_multimodal_model
    assert renderer_from_config(config).mm_processor is None


@pytest.mark.parametrize("family", cases(checkpoints.MULTIMODAL | checkpoints.TEXT_ONLY))
def test_sent_weights_load_as_their_checkpoint_does(config_for, tmp_path, family):
    trained = checkpoints.save(family, tmp_path / "trained", seed=1)
    with running(config_for(trained)) as config:
        expected = dict(get_model(vllm_config=config).named_parameters())
    with running(config_for(checkpoints.save(family, tmp_path / "start", seed=0))) as config:
        model = get_model(vllm_config=config)
        weights = Updates(policy_of(family, trained), DistributedContext()).weights()
        releases.reload_weights(config, model, weights)
    assert next(weights, None) is None
    stale = [name for name, weight in model.named_parameters() if not torch.equal(weight, expected[name])]
    assert bool(stale) == is_too_old(family, FIRST_TO_RELOAD), stale


@pytest.mark.parametrize("family", cases(["gemma3", "mistral3", "qwen3_5", "qwen3_5_moe", "gpt_oss"]))
def test_each_layer_of_an_adapter_has_its_place_in_the_engine(config_for, tmp_path, family):
    path = checkpoints.save(family, tmp_path / "model", seed=0)
    policy = policy_of(family, path)
    policy.add_lora(2, 4)
    Placement(CPU).place(policy)
    folder = Updates(policy, DistributedContext(), tmp_path / "adapter", 2).write_adapter()
    with running(config_for(path)) as config:
        model = get_model(vllm_config=config)
        config.lora_config = LoRAConfig(max_lora_rank=8, lora_dtype=torch.bfloat16)
        manager = WorkerLoRAManager(config, CPU, {})
        # The real one needs GPU kernels for experts.
        manager._adapter_manager = MagicMock(
            model=model,
            supported_lora_modules=get_supported_lora_modules(model),
            packed_modules_mapping=model.packed_modules_mapping,
            moe_ep_load_spec=None,
        )
        adapter = manager._load_adapter(LoRARequest("policy", 1, folder))
    fused = {part: name for name, parts in model.packed_modules_mapping.items() for part in parts}
    places = {
        f"{parent}.{fused.get(leaf, leaf)}" for parent, _, leaf in (name.rpartition(".") for name in adapter.loras)
    }
    assert any(place.endswith("o_proj") for place in places)
    assert places <= dict(model.named_modules()).keys()


def test_vllm_names_the_quantisation_of_published_gpt_oss_as_we_expect(tmp_path):
    path = checkpoints.save("gpt_oss", tmp_path, seed=0)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    assert EngineArgs(model=path, max_model_len=64).create_model_config().quantization == "gpt_oss_mxfp4"
