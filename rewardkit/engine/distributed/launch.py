"""What the launcher asked for, read from the environment. No torch, so that a mistake is reported at once."""

import os
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.extras import require
from rewardkit.engine.settings import RunSettings

STRATEGY_NAMES = {"ddp": "DDP", "fsdp": "FSDP2", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def process_count() -> int:
    """The world size. Unconnected copies are refused: each would do all the work, and overwrite the others."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    copies = [name for name in _TASK_COUNTS if int(_value(name) or 1) > 1]
    if copies and "WORLD_SIZE" not in os.environ:
        raise InputError(
            f"{_value(copies[0])} processes were started ({copies[0]}), but they are not connected. Start one "
            "torchrun on each node, or set WORLD_SIZE=1 if these are separate jobs."
        )
    if count > 1 and (missing := [name for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR") if name not in os.environ]):
        raise InputError(
            f"WORLD_SIZE is {count}, but without {', '.join(missing)} the processes are not connected. "
            "Launch with torchrun or accelerate launch."
        )
    return count


def processes_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def describe(strategy: str, processes: int, shard_group_size: int | None = None) -> str:
    if processes == 1:
        return "one process"
    groups = "" if shard_group_size in (None, processes) else f", sharded in groups of {shard_group_size}"
    return f"{STRATEGY_NAMES[strategy]} over {processes} processes{groups}"


def with_launchers_choices(settings: RunSettings) -> RunSettings:
    """The settings, with what they leave open filled in from an Accelerate config."""
    processes = settings.plan_processes or process_count()
    launched = _launched_strategy()
    if settings.strategy != "auto" and launched not in (None, settings.strategy):
        raise InputError(f"`strategy` is {settings.strategy}, but the launcher's config says {launched}. Keep one.")
    if settings.strategy != "auto" and processes == 1:
        raise InputError(
            f"`strategy` is {settings.strategy}, but there is only one process. {_more_processes(settings)}"
        )
    changes: dict[str, Any] = {}
    if settings.strategy == "auto" and launched and processes > 1:
        changes["strategy"] = launched
    if group_size := _shard_group_size(settings, launched, processes):
        changes |= {"strategy": "fsdp", "shard_group_size": group_size}
    if _value("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") == "cpu":
        changes["offload_optimizer"] = True
    if _value("FSDP_ACTIVATION_CHECKPOINTING"):
        changes["activation_checkpointing"] = True
    if _value("ACCELERATE_MIXED_PRECISION") == "bf16" and settings.precision == "auto":
        changes["precision"] = "bf16"
    _review_launchers_config(settings)
    resolved = settings.model_copy(update=changes)
    if resolved.strategy not in ("auto", "ddp") and not settings.can_shard_optimizer:
        raise InputError(
            f"the state of `optim` {settings.optim} cannot be sharded by {STRATEGY_NAMES[resolved.strategy]}. "
            "Use --strategy ddp, or --optim adamw."
        )
    if resolved.strategy.startswith("zero") and not settings.dry_run:
        require("deepspeed", "deepspeed", STRATEGY_NAMES[resolved.strategy])
    if settings.load_in_4bit and not settings.dry_run:
        require("bitsandbytes", "4bit", "`load_in_4bit`")
    if settings.optim == "adamw-8bit" and not settings.dry_run:
        require("bitsandbytes", "4bit", "`optim` adamw-8bit")
    return resolved


def _value(name: str) -> str:
    """An environment variable in lower case. Empty if it is unset or turned off."""
    value = os.environ.get(name, "").lower()
    return "" if value in ("none", "false", "no", "auto") else value


def _launched_strategy() -> str | None:
    if not _value("ACCELERATE_USE_DEEPSPEED"):
        return "fsdp" if _value("ACCELERATE_USE_FSDP") else None
    if _value("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        raise InputError("a deepspeed_config_file is not read. Give zero_stage in the Accelerate config instead.")
    if (stage := _value("ACCELERATE_DEEPSPEED_ZERO_STAGE") or "2") not in ("2", "3"):
        raise InputError(f"ZeRO stage {stage} is not supported. Use zero_stage 2 or 3.")
    return f"zero{stage}"


def _shard_group_size(settings: RunSettings, launched: str | None, processes: int) -> int | None:
    """The size that the settings or the launcher ask for, checked."""
    size = settings.shard_group_size
    launched_size = _launched_shard_group_size() if processes > 1 else None
    if size and launched_size and size != launched_size:
        raise InputError(f"`shard_group_size` is {size}, but the launcher's config says {launched_size}. Keep one.")
    if not (size := size or launched_size):
        return None
    if (strategy := launched or settings.strategy) not in ("auto", "fsdp"):
        raise InputError(f"shard groups need FSDP, but the strategy is {strategy}. Keep one.")
    if processes == 1:
        raise InputError(f"`shard_group_size` is {size}, but there is only one process. {_more_processes(settings)}")
    if processes % size:
        raise InputError(f"`shard_group_size` is {size}, which does not divide the {processes} processes. Change it.")
    return size


def _launched_shard_group_size() -> int | None:
    """Accelerate asks for hybrid sharding by a parallelism config, or by FSDP1's strategies (numbered 4 and 5)."""
    size, replicas = (int(_value(f"PARALLELISM_CONFIG_DP_{axis}_SIZE") or 1) for axis in ("SHARD", "REPLICATE"))
    if size * replicas > 1:
        if size * replicas != process_count():
            raise InputError(
                f"the launcher's config asks for {replicas} replicas of {size} shards, but it started "
                f"{process_count()} processes. Make them agree."
            )
        return size
    strategies = map(_value, ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"))
    return processes_on_this_node() if any(name.startswith(("hybrid", "4", "5")) for name in strategies) else None


def _more_processes(settings: RunSettings) -> str:
    return "Give --plan-processes." if settings.dry_run else "Launch with torchrun or accelerate launch."


def _review_launchers_config(settings: RunSettings) -> None:
    offloading = "Use --offload-optimizer or --offload-frozen."
    for name, allowed, cure in (
        ("ACCELERATE_MIXED_PRECISION", "bf16", "Use bf16 or 'no'."),
        ("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu", "Use cpu or none."),
        ("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "", offloading),
        ("FSDP_OFFLOAD_PARAMS", "", offloading),
        ("ACCELERATE_USE_MEGATRON_LM", "", "Use FSDP or DeepSpeed."),
        ("PARALLELISM_CONFIG_TP_SIZE", "1", "Use data parallelism alone."),
        ("PARALLELISM_CONFIG_CP_SIZE", "1", "Use data parallelism alone."),
        ("PARALLELISM_CONFIG_SP_SIZE", "1", "Use data parallelism alone."),
    ):
        if _value(name) not in ("", allowed):
            raise InputError(f"the launcher's config sets {name}={_value(name)}, which is not supported. {cure}")
    for name, effective, reason in (
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1, "--batch-size is the whole step"),
        ("ACCELERATE_GRADIENT_CLIPPING", settings.max_grad_norm, f"--max-grad-norm is {settings.max_grad_norm:g}"),
        ("FSDP_VERSION", 2, "FSDP2 is used"),
    ):
        if float(_value(name) or effective) != effective:
            log.warning(f"the launcher's {name}={_value(name)} is not used: {reason}")
