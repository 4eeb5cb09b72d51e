"""How much of a device vLLM takes, and how many sequences and tokens it runs in one batch."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from rewardkit.core.errors import InputError
from rewardkit.engine.kernels.allocator import host_memory
from rewardkit.engine.models.source import ModelSource
from rewardkit.engine.training.memory import BYTES_PER_LOGIT, GIB, ModelFootprint, Rollouts, Shape

#: Of the free memory. The rest is for a reward model's activations, and for what vLLM does not count.
MOST_OF_FREE_MEMORY = 0.85
#: Of the device: the KV cache of an engine that stays awake beside other models.
SHARED_CACHE_FRACTION = 0.1
SHARED_SEQUENCES = 256
#: Of the device: in training, this stays free for gathering weights and for the error of the estimates.
HEADROOM_FRACTION = 0.05
#: CUDA graphs, kernels' workspaces and communication buffers.
RUNTIME_BYTES = 2 * GIB
#: A recurrent layer's state has a fixed size, and vLLM does not start unless each sequence of a batch has room for one.
FEWEST_CACHED_TOKENS = 1024
MOST_SEQUENCES = 1024
#: A batch must hold one block of the cache, which with recurrent layers can pass 2,048 tokens.
FEWEST_BATCHED_TOKENS = 4096
MOST_BATCHED_TOKENS = 8192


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
            activations_per_token=value_bytes * shape.kept_by_a_layer,
            logits_per_sequence=BYTES_PER_LOGIT * shape.vocabulary,
            max_length=max_length,
        )


def size_alone(memory: DeviceMemory, fraction: float | None) -> dict[str, Any]:
    """vLLM's arguments for an engine that is the last model to load. Its own batch limits suit a whole device."""
    return {"gpu_memory_utilization": fraction or MOST_OF_FREE_MEMORY * memory.free / memory.total}


def size_shared(model: EngineFootprint, memory: DeviceMemory, fraction: float | None) -> dict[str, Any]:
    """For an engine that never sleeps, with other models still to load."""
    cache_bytes = SHARED_CACHE_FRACTION * memory.total
    room = MOST_OF_FREE_MEMORY * memory.free
    return _size(model, memory, fraction, SHARED_SEQUENCES, FEWEST_BATCHED_TOKENS, cache_bytes, room)


def size_for_training(
    model: EngineFootprint, memory: DeviceMemory, fraction: float | None, load: TrainingLoad
) -> dict[str, Any]:
    """The cache holds all of a step's rollouts at once, if the trainer leaves room for that."""
    rollouts = load.rollouts
    sequences = min(rollouts.responses, MOST_SEQUENCES)
    cache_bytes = model.cache_per_token * sequences * max(rollouts.tokens / rollouts.responses, FEWEST_CACHED_TOKENS)
    batched_tokens = min(max(rollouts.prompt_tokens, FEWEST_BATCHED_TOKENS), MOST_BATCHED_TOKENS)
    room = min(memory.free, memory.total - load.trainer_bytes) - HEADROOM_FRACTION * memory.total
    return _size(model, memory, fraction, sequences, batched_tokens, cache_bytes, room)


def _size(
    model: EngineFootprint,
    memory: DeviceMemory,
    fraction: float | None,
    sequences: int,
    batched_tokens: int,
    cache_bytes: float,
    room: float,
) -> dict[str, Any]:
    """The engine wants `sequences` and `cache_bytes`, and gets fewer of both if they do not fit in `room`."""
    fixed_bytes = model.weights + RUNTIME_BYTES + batched_tokens * model.activations_per_token
    sequence_bytes = model.logits_per_sequence + FEWEST_CACHED_TOKENS * model.cache_per_token
    if fraction is None:
        # vLLM does not start without a cache for one sequence of the greatest length.
        least = fixed_bytes + sequence_bytes + model.max_length * model.cache_per_token
        if least > memory.free:
            raise InputError(
                f"vLLM needs about {least / GIB:.1f} GiB of each device, and {memory.free / GIB:.1f} GiB are free. "
                "Raise `vllm_tensor_parallel`, lower `max_length`, or run vLLM as a server on other devices. "
                "To try anyway, set `vllm_memory_share`."
            )
        wanted = fixed_bytes + sequences * model.logits_per_sequence + cache_bytes
        fraction = max(least, min(wanted, room)) / memory.total
    fitting = math.floor(round((fraction * memory.total - fixed_bytes) / sequence_bytes, 3))
    sequences = max(1, min(sequences, fitting))
    return {
        "gpu_memory_utilization": fraction,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": batched_tokens,
    }
