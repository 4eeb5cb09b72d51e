"""How much of a device vLLM takes, and how many sequences and tokens it runs in one batch."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from rewardkit.core.errors import InputError
from rewardkit.engine.kernels.allocator import host_memory
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.training.memory.model_shape import Shape
from rewardkit.engine.training.memory.requirements import BYTES_PER_LOGIT, GIB, ModelFootprint, Rollouts

#: The most of the free memory that vLLM takes. The rest is for a reward model's activations, and what vLLM omits.
MAX_FREE_FRACTION = 0.85
#: The fraction of the device for the KV cache of an engine that stays awake beside other models.
SHARED_CACHE_FRACTION = 0.1
SHARED_SEQUENCES = 256
#: The fraction of the device that stays free in training, for gathering weights and for the error of the estimates.
HEADROOM_FRACTION = 0.05
#: CUDA graphs, kernels' workspaces and communication buffers.
RUNTIME_BYTES = 2 * GIB
#: A recurrent layer's state has a fixed size, and vLLM does not start unless each sequence of a batch has room for one.
MIN_CACHED_TOKENS = 1024
MAX_SEQUENCES = 1024
#: A batch must hold one block of the cache, which with recurrent layers can pass 2,048 tokens.
MIN_BATCHED_TOKENS = 4096
MAX_BATCHED_TOKENS = 8192


@dataclass(frozen=True)
class DeviceMemory:
    total: int
    free: int


def device_memory(device: torch.device) -> DeviceMemory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return DeviceMemory(total, free)
    return DeviceMemory(host_memory(), host_memory())


@dataclass(frozen=True)
class TrainingLoad:
    """What a training step asks of the devices that vLLM shares with the trainer."""

    rollouts: Rollouts
    #: What the trainer holds while vLLM samples. Most of it, such as the optimiser, is made after vLLM starts.
    trainer_bytes: float


@dataclass(frozen=True)
class EngineFootprint:
    """A model's bytes on each of an engine's devices."""

    weights: float
    cache_per_token: float
    activations_per_token: float
    logits_per_sequence: float
    max_length: int

    @classmethod
    def of(
        cls, source: ModelSource, precision: str, tensor_parallel: int, lora_rank: int, max_length: int
    ) -> "EngineFootprint":
        shape = Shape.of(ModelFootprint("policy", source, "CausalLM"))
        value_bytes = 2 if precision == "bf16" else 4
        # With more devices than key-value heads, vLLM repeats the heads.
        heads = getattr(source.config.get_text_config(), "num_key_value_heads", None) or tensor_parallel
        return cls(
            weights=value_bytes * (shape.total / tensor_parallel + lora_rank * shape.adapter_sides),
            cache_per_token=value_bytes * shape.layers * shape.cached_by_a_layer / min(tensor_parallel, heads),
            activations_per_token=value_bytes * shape.saved_by_a_layer,
            logits_per_sequence=BYTES_PER_LOGIT * shape.vocabulary,
            max_length=max_length,
        )


def size_alone(memory: DeviceMemory, fraction: float | None) -> dict[str, Any]:
    """vLLM's arguments for an engine that is the last model to load. Its own batch limits suit a whole device."""
    return {"gpu_memory_utilization": fraction or MAX_FREE_FRACTION * memory.free / memory.total}


def size_shared(model: EngineFootprint, memory: DeviceMemory, fraction: float | None) -> dict[str, Any]:
    """vLLM's arguments for an engine that never sleeps, with other models still to load."""
    cache_bytes = SHARED_CACHE_FRACTION * memory.total
    available_bytes = MAX_FREE_FRACTION * memory.free
    return _size(model, memory, fraction, SHARED_SEQUENCES, MIN_BATCHED_TOKENS, cache_bytes, available_bytes)


def size_for_training(
    model: EngineFootprint, memory: DeviceMemory, fraction: float | None, load: TrainingLoad
) -> dict[str, Any]:
    """vLLM's arguments in training: the cache holds all of a step's rollouts, if the trainer leaves room for that."""
    rollouts = load.rollouts
    sequences = min(rollouts.responses, MAX_SEQUENCES)
    cache_bytes = model.cache_per_token * sequences * max(rollouts.tokens / rollouts.responses, MIN_CACHED_TOKENS)
    batched_tokens = min(max(rollouts.prompt_tokens, MIN_BATCHED_TOKENS), MAX_BATCHED_TOKENS)
    available_bytes = min(memory.free, memory.total - load.trainer_bytes) - HEADROOM_FRACTION * memory.total
    return _size(model, memory, fraction, sequences, batched_tokens, cache_bytes, available_bytes)


def _size(
    model: EngineFootprint,
    memory: DeviceMemory,
    fraction: float | None,
    sequences: int,
    batched_tokens: int,
    cache_bytes: float,
    available_bytes: float,
) -> dict[str, Any]:
    """vLLM's arguments for `sequences` and `cache_bytes`, or for less of both if `available_bytes` is too little."""
    fixed_bytes = model.weights + RUNTIME_BYTES + batched_tokens * model.activations_per_token
    sequence_bytes = model.logits_per_sequence + MIN_CACHED_TOKENS * model.cache_per_token
    if fraction is None:
        # vLLM does not start without a cache for one sequence of the greatest length.
        min_bytes = fixed_bytes + sequence_bytes + model.max_length * model.cache_per_token
        if min_bytes > memory.free:
            raise InputError(
                f"vLLM needs about {min_bytes / GIB:.1f} GiB of each device, and {memory.free / GIB:.1f} GiB are free. "
                "Raise `vllm_tensor_parallel`, lower `max_length`, or run vLLM as a server on other devices. "
                "To try anyway, set `vllm_memory_share`."
            )
        wanted_bytes = fixed_bytes + sequences * model.logits_per_sequence + cache_bytes
        fraction = max(min_bytes, min(wanted_bytes, available_bytes)) / memory.total
    fitting = math.floor(round((fraction * memory.total - fixed_bytes) / sequence_bytes, 3))
    sequences = max(1, min(sequences, fitting))
    return {
        "gpu_memory_utilization": fraction,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": batched_tokens,
    }
