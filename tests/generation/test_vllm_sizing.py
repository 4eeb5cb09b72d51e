"""vLLM's fraction of a device, for models in their real shapes, and the commands that ask for it."""

import jobs
import pytest
import tiny
import transformers

import rewardkit as rk
from rewardkit.core.loading.identity import fingerprint
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.training.memory.estimate import Estimate
from rewardkit.engine.training.memory.requirements import GIB, Rollouts
from rewardkit.generation.vllm import sizing
from rewardkit.generation.vllm.sizing import DeviceMemory, EngineFootprint, TrainingLoad, size_for_training

CARD = 80 * GIB
QWEN_14B = {
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
}
# Published: 14.77 billion weights. A token caches a key and a value of 8 x 128 in each of 48 layers.
WEIGHT_BYTES = 2 * 14.77e9
TOKEN_BYTES = 2 * 2 * 8 * 128 * 48


@pytest.fixture(scope="module")
def source(models):
    source = ModelSource(models.get("qwen2"))
    source.config = transformers.Qwen2Config(**QWEN_14B)
    return source


@pytest.fixture(scope="module")
def model(source):
    return EngineFootprint.of(source, "bf16", tensor_parallel=1, lora_rank=0, max_length=4096)


def load_of(sequences, trainer_gib):
    return TrainingLoad(Rollouts(sequences, sequences * 2048, sequences // 8 * 512), trainer_gib * GIB)


def test_the_footprint_is_the_published_one_and_is_split_among_devices(source, model):
    assert (model.weights, model.cache_per_token) == pytest.approx((WEIGHT_BYTES, TOKEN_BYTES), rel=1e-3)
    split = EngineFootprint.of(source, "bf16", tensor_parallel=16, lora_rank=0, max_length=4096)
    assert (split.weights, split.cache_per_token) == pytest.approx((WEIGHT_BYTES / 16, TOKEN_BYTES / 8), rel=1e-3)


def test_a_14b_model_gets_its_weights_and_its_rollouts_and_little_more(model):
    size = size_for_training(model, DeviceMemory(CARD, 70 * GIB), None, load_of(32, trainer_gib=20))
    spare = size["gpu_memory_utilization"] * CARD - WEIGHT_BYTES - 32 * 2048 * TOKEN_BYTES
    assert 2 * GIB < spare < 4 * GIB
    assert (size["max_num_seqs"], size["max_num_batched_tokens"]) == (32, 4096)


def test_the_cache_gives_way_to_what_the_trainer_has_yet_to_allocate(model):
    size = size_for_training(model, DeviceMemory(CARD, 70 * GIB), None, load_of(512, trainer_gib=36))
    assert size["gpu_memory_utilization"] * CARD == pytest.approx((80 - 36 - 4) * GIB)
    assert 16 < size["max_num_seqs"] < (40 * GIB - WEIGHT_BYTES) / (1024 * TOKEN_BYTES)
    assert size["max_num_batched_tokens"] == 8192


def test_an_estimate_alone_never_leaves_too_little_to_start(model):
    size = size_for_training(model, DeviceMemory(CARD, 70 * GIB), None, load_of(32, trainer_gib=75))
    assert size["gpu_memory_utilization"] * CARD > WEIGHT_BYTES + 4096 * TOKEN_BYTES + 2 * GIB


def test_an_engine_with_no_room_is_refused_unless_a_fraction_is_given(model):
    memory = DeviceMemory(CARD, 25 * GIB)
    with pytest.raises(rk.InputError, match=r"needs about 3\d\.\d GiB .* 25\.0 GiB are free.*vllm_tensor_parallel"):
        size_for_training(model, memory, None, load_of(32, trainer_gib=55))
    assert size_for_training(model, memory, 0.3, load_of(32, trainer_gib=55))["gpu_memory_utilization"] == 0.3


@pytest.fixture
def fractions(stand_in_vllm, monkeypatch):
    """The memory fractions of the engines started so far, on an empty card."""
    monkeypatch.setattr(sizing, "device_memory", lambda _: DeviceMemory(CARD, CARD))
    return lambda: [llm.options["gpu_memory_utilization"] for llm in stand_in_vllm.made]


def judge_on(models, **changes):
    return {"type": "judge", "model": models.get(), "generator": "vllm", "max_new_tokens": 2, **changes}


def test_a_lone_engine_gets_most_of_the_card(models, fractions, tmp_path):
    common = {"model": models.get(), "data": tiny.pairs(1), "max_new_tokens": 1, "generator": "vllm"}
    rk.generate(output=tmp_path / "a.jsonl", **common)
    rk.generate(output=tmp_path / "b.jsonl", vllm_memory_share=0.5, **common)
    rk.load(judge_on(models))
    assert fractions() == pytest.approx([0.85, 0.5, 0.85])


class Started(Exception):
    pass


@pytest.mark.parametrize("beside", ["a judge", "a sampler", "a trainer"])
def test_a_judge_leaves_room_for_models_that_load_after_it(models, fractions, tmp_path, monkeypatch, beside):
    def stop(*_):
        raise Started

    monkeypatch.setattr("rewardkit.generation.from_text.FromText", stop)
    judge = judge_on(models)
    with pytest.raises(Started):
        if beside == "a judge":
            rk.load({"type": "panel", "members": [judge, judge | {"seed": 1}]})
        elif beside == "a sampler":
            rk.generate(
                model=models.get(), data=tiny.pairs(1), output=tmp_path / "a.jsonl", reward=judge, max_new_tokens=1
            )
        else:
            jobs.run("p3o", models.get(), tmp_path, reward=judge)
    assert fractions() == [pytest.approx(0.125, abs=0.005)]


def test_a_run_is_sized_from_its_rollouts_and_resumes_from_the_old_default(models, stand_in_vllm, fractions, tmp_path):
    settings = {"generator": "vllm", "max_steps": 2, "group_size": 3, "eval_data": None, "eval_every": None}
    with pytest.raises(rk.StoppedError):
        jobs.run("p3o", models.get(), tmp_path, vllm_memory_share=0.3, callbacks=[jobs.sigterm_after(1)], **settings)
    resumed = jobs.run("p3o", models.get(), tmp_path, **settings)
    assert [line["step"] for line in resumed.metrics] == [1, 2]
    assert fractions() == [0.3, pytest.approx(2 / 80, abs=0.002)]
    assert [llm.options["max_num_seqs"] for llm in stand_in_vllm.made] == [15, 15]


def test_a_run_counts_the_trainers_memory_between_updates(models, stand_in_vllm, tmp_path, monkeypatch):
    def stop(model, memory, fraction, load):
        raise Started(load.trainer_bytes)

    summary = {"held": {"weights": 4, "gradients": 4, "optimiser": 8}, "sampling": {"less gradients": -4, "cache": 9}}
    monkeypatch.setattr(Estimate, "summary", lambda _: summary | {"peak_bytes": 21})
    monkeypatch.setattr(sizing, "size_for_training", stop)
    with pytest.raises(Started, match=r"^12$"):
        jobs.run("p3o", models.get(), tmp_path, generator="vllm")


def test_a_judge_that_names_the_old_default_keeps_its_fingerprint(models, fractions):
    named = rk.load(judge_on(models, vllm_memory_share=0.3))
    assert fingerprint(named, ()) == fingerprint(rk.load(judge_on(models)), ())
    assert fractions()[0] == 0.3
