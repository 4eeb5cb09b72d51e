"""Choosing sharding, activation checkpointing and the size of a micro-batch, so that a run fits its devices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.launch import processes_on_this_node
from rewardkit.engine.kernels.allocator import host_memory
from rewardkit.engine.settings import RunSettings, TrainSettings
from rewardkit.engine.training.memory.estimate import Estimate, RunFootprint
from rewardkit.engine.training.memory.requirements import GIB

#: What is left for the estimate's own error, where there is a choice.
HEADROOM = 0.1
#: For a plan made without a GPU: a card of 80 GB.
USUAL_CARD = 79 * GIB
#: Tokens in a micro-batch: sizes that keep a device busy, best first, and then smaller ones.
CPU_BUDGETS = ((1024,), (512, 256))
GPU_BUDGETS = ((16384, 8192, 4096), (2048, 1024, 512))
#: For a plan of more GPUs than were launched.
USUAL_NODE_SIZE = 8
SUGGESTED_RANK = 16
MOST_PROCESSES = 512


@dataclass(frozen=True)
class MemoryPlan:
    #: Values for the settings that were left open.
    choices: dict[str, Any]
    #: A pair or group with more tokens than this is split.
    token_limit: int
    #: `Estimate.summary`, for those choices.
    memory: dict[str, Any]

    @property
    def peak(self) -> int:
        return self.memory["peak_bytes"]


def device_memory(settings: TrainSettings, device: torch.device) -> float:
    """The bytes that one process may use."""
    if settings.device_memory:
        return settings.device_memory * GIB
    if device.type == "cpu":
        return host_memory() / processes_on_this_node()
    if not torch.cuda.is_available():
        return USUAL_CARD
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
    return min(allowed, free + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)


def node_size(settings: RunSettings, distributed: DistributedContext, device: torch.device) -> int:
    """The processes on each node, or 1 if the nodes differ. Every process must call it."""
    if settings.plan_processes not in (None, distributed.size):
        return 1 if device.type == "cpu" else USUAL_NODE_SIZE
    sizes = set(distributed.gather(processes_on_this_node()))
    return sizes.pop() if len(sizes) == 1 else 1


def choose(footprint: RunFootprint, settings: TrainSettings, processes: int, memory: float) -> MemoryPlan:
    """The quickest plan that fits. If none does, the smallest."""
    plans = []
    for choices, splits in _candidates(footprint, settings, processes):
        candidate = settings.model_copy(update=choices)
        budget = choices["micro_batch_tokens"]
        limit = budget if splits else max(budget, footprint.largest_sample)
        plans.append(MemoryPlan(choices, limit, Estimate(footprint, candidate, processes, limit).summary()))
        if plans[-1].peak <= (1 - HEADROOM) * memory:
            return plans[-1]
    saving = settings.optional_sampling()
    if saving and settings.model_fields_set.isdisjoint(saving.changes):
        # Under sharding, sampling needs a full copy of the model on each device.
        plan = choose(footprint, settings.model_copy(update=saving.changes), processes, memory)
        plans.append(replace(plan, choices=plan.choices | saving.changes))
    return min(plans, key=lambda plan: plan.peak)


def _shardings(settings: TrainSettings, processes: int, node_size: int) -> list[dict[str, Any]]:
    """Quickest first. Within a node, gathering weights never waits for the network."""
    if settings.strategy != "auto":
        return [{"strategy": settings.strategy}]
    shardings: list[dict[str, Any]] = [{"strategy": "ddp"}]
    if not settings.can_shard_optimizer:
        return shardings
    if 1 < node_size < processes and processes % node_size == 0:
        shardings.append({"strategy": "fsdp", "shard_group_size": node_size})
    if processes > 1:
        shardings.append({"strategy": "fsdp"})
    return shardings


def _candidates(
    footprint: RunFootprint, settings: TrainSettings, processes: int
) -> Iterator[tuple[dict[str, Any], bool]]:
    """Choices, quickest first, each with whether a pair or group that exceeds a micro-batch is split."""
    shardings = _shardings(settings, processes, footprint.node_size)
    is_decided = settings.activation_checkpointing or "activation_checkpointing" in settings.model_fields_set
    checkpointing = [settings.activation_checkpointing] if is_decided else [False, True]
    full, small = CPU_BUDGETS if footprint.device == "cpu" else GPU_BUDGETS
    tiers: list[tuple[list[bool], tuple[int, ...], bool]]
    if settings.micro_batch_tokens:
        tiers = [(checkpointing, (settings.micro_batch_tokens,), True)]
    else:
        # Recomputing and splitting each cost one more forward pass, but recomputing saves far more.
        tiers = [
            (checkpointing, full, False),
            (checkpointing[-1:], small, False),
            (checkpointing[-1:], full + small, True),
        ]
    for checkpointing_options, budgets, splits in tiers:
        for is_checkpointed, sharding, budget in product(checkpointing_options, shardings, budgets):
            yield sharding | {"activation_checkpointing": is_checkpointed, "micro_batch_tokens": budget}, splits


def cures(footprint: RunFootprint, settings: TrainSettings, processes: int, memory: float) -> list[str]:
    """Flags with which the estimate says that a run would fit."""

    def fits(changes: dict[str, Any], processes: int = processes) -> bool:
        changed = settings.model_copy(update=changes)
        return choose(footprint, changed, processes, memory).peak <= (1 - HEADROOM) * memory

    savings = _exact_savings(footprint, settings, processes)
    flags = [flag for flag, changes in savings.items() if fits(changes)]
    combined: dict[str, Any] = {}
    for count, changes in enumerate([] if flags else savings.values(), 1):
        combined |= changes
        if fits(combined):
            flags = [" ".join(list(savings)[:count])]
            break
    flags += [flag for flag, changes in _adapter_savings(settings).items() if fits(changes)][:1]
    counts = (processes << doublings for doublings in range(1, 10) if processes << doublings <= MOST_PROCESSES)
    fully_sharded = {"strategy": "fsdp", "shard_group_size": None}
    can_shard = footprint.device != "cpu" and settings.can_shard_optimizer
    if can_shard and (enough := next((count for count in counts if fits(fully_sharded, count)), None)):
        flag = f"--shard-group-size {enough}" if settings.shard_group_size else "--strategy fsdp"
        flags.append(f"{flag} on {enough} devices")
    return flags


def _exact_savings(footprint: RunFootprint, settings: TrainSettings, processes: int) -> dict[str, dict[str, Any]]:
    """The flags that save memory and leave the result as it is, each with the settings that it changes."""
    savings: dict[str, dict[str, Any]] = {}
    if processes > 1 and settings.strategy in ("ddp", "zero2") and settings.can_shard_optimizer:
        savings["--strategy fsdp"] = {"strategy": "fsdp"}
    if settings.shard_group_size not in (None, processes):
        savings[f"--shard-group-size {processes}"] = {"shard_group_size": processes}
    if not settings.activation_checkpointing and "activation_checkpointing" in settings.model_fields_set:
        savings["--activation-checkpointing"] = {"activation_checkpointing": True}
    smallest = (CPU_BUDGETS if footprint.device == "cpu" else GPU_BUDGETS)[-1][-1]
    if (settings.micro_batch_tokens or 0) > smallest:
        savings[f"--micro-batch-tokens {smallest}"] = {"micro_batch_tokens": smallest}
    has_gpu = footprint.device != "cpu"
    has_frozen = not all(model.trained for model in footprint.requirements.models)
    for saving in settings.memory_savings():
        if (has_gpu or not saving.needs_gpu) and (has_frozen or not saving.needs_frozen_model):
            savings[saving.flag] = saving.changes
    if has_gpu and not settings.offload_optimizer:
        savings["--offload-optimizer"] = {"offload_optimizer": True}
    return savings


def _adapter_savings(settings: TrainSettings) -> dict[str, dict[str, Any]]:
    """LoRA, and then 4 bits, which need LoRA. Both change the result."""
    lora = {} if settings.lora_rank else {"lora_rank": SUGGESTED_RANK}
    flag = f"--lora-rank {SUGGESTED_RANK}" if lora else ""
    savings: dict[str, dict[str, Any]] = {flag: lora} if lora else {}
    if not settings.load_in_4bit:
        savings[f"{flag} --load-in-4bit".strip()] = lora | {"load_in_4bit": True}
    return savings
