"""Starting the generator that the settings name, for a model whose tokenizer is in this process."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.placement import placement_for_rewards
from rewardkit.engine.kernels.allocator import free_device
from rewardkit.engine.models.adapters.layers import adapted_embeddings
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.generation.generator import Generator
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.generation.settings import GeneratorSettings
from rewardkit.generation.vllm import releases, sizing
from rewardkit.generation.vllm.sharing import device_is_shared
from rewardkit.generation.vllm.sizing import DeviceMemory, EngineFootprint, TrainingLoad
from rewardkit.generation.vllm.updates import Updates, refuse_quantised_engine, reserved_lora_rank


class Backend:
    """A generator that has passed every check that needs no weights. `open` starts it."""

    def __init__(
        self, settings: GeneratorSettings, source: ModelSource, max_length: int, distributed: DistributedContext
    ) -> None:
        self.settings = settings
        self.source = source
        self.max_length = max_length
        self.distributed = distributed
        self.lora_rank: int | None = None
        if source.device and settings.generator != "local":
            raise InputError("`device` has no effect on vLLM. Remove it, and choose GPUs with CUDA_VISIBLE_DEVICES.")
        if settings.generator == "vllm-server":
            from rewardkit.generation.vllm.server import ServerInfo

            self.servers = [ServerInfo(url, settings, max_length) for url in settings.base_urls]
            if len(models := {server.model for server in self.servers}) > 1:
                raise InputError(f"the servers hold different models: {', '.join(sorted(models))}. Serve one on all.")
        elif settings.generator == "vllm":
            releases.check_installed("`generator` vllm")
            releases.check_opens(source.config.model_type, releases.installed_version())
            if not source.stored_name:
                raise InputError("vLLM opens a model by name. Save this one, and give its folder as `model`.")
            if distributed.size > 1:
                self._check_tensor_parallel()

    def check_for_training(self, temperature: float, adapter_rank: int | None) -> None:
        """Check that the generator can follow a policy in training.

        With an `adapter_rank`, vLLM keeps the base model and is sent adapters. Otherwise it is sent the full weights.
        """
        # vLLM reorders the rows of Llama 4's query and key weights as it loads them, but not those of an adapter.
        takes_adapters = self.source.is_stored and self.source.config.get_text_config().model_type != "llama4_text"
        self.lora_rank = adapter_rank if takes_adapters else None
        if self.settings.generator == "vllm-server":
            for server in self.servers:
                server.check_for_training(temperature, self.lora_rank)
                if not self.lora_rank:
                    releases.check_reloads(self.source.config.model_type, server.version)
        elif self.settings.generator == "vllm":
            self._check_tensor_parallel()
            if self.lora_rank:
                reserved_lora_rank(self.lora_rank)
            else:
                self._check_not_quantised()
                releases.check_reloads(self.source.config.model_type, releases.installed_version())

    def open(
        self,
        stop_ids: list[int],
        precision: str,
        policy: Policy | None,
        run: Path | None = None,
        load: TrainingLoad | None = None,
    ) -> Generator:
        """Start the generator.

        Given a `run` folder, it follows `policy` as that learns. vLLM in this process is sized for `load`.
        """
        if self.settings.generator == "local":
            assert policy is not None
            return LocalGenerator(policy, stop_ids)
        updates = None
        if run and policy:
            if adapted_embeddings(policy.model):
                raise InputError(
                    "vLLM cannot be sent an adapter on the embeddings or the output layer. Leave these out of "
                    "`lora_targets`, or use --generator local."
                )
            adapter_folder = run / "checkpoints" / "adapter" if self.lora_rank else None
            updates = Updates(policy, self.distributed, adapter_folder, self.lora_rank or 0)
        if self.settings.generator == "vllm-server":
            from rewardkit.generation.vllm.server import VllmServers

            return VllmServers(self.servers, stop_ids, updates)
        if updates:
            # New weights are handed over as tensors, so the engine must live in this process.
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        elif not self.source.is_stored:
            raise InputError(f"{self.source.name} is an adapter. Give vLLM the run's folder, which has it merged in.")
        from rewardkit.generation.vllm.engine import VllmEngine

        arguments = {
            "model": self.source.stored_name,
            "dtype": "bfloat16" if precision == "bf16" else "float32",
            "max_model_len": self.max_length,
            "trust_remote_code": self.source.trust_remote_code,
            **self._engine_size(precision, load),
        }
        if self.source.is_pinned:
            arguments |= dict.fromkeys(("revision", "tokenizer_revision", "code_revision"), self.source.revision)
        log.info(f"vLLM takes {arguments['gpu_memory_utilization']:.0%} of each device's memory")
        return VllmEngine(arguments, stop_ids, self.settings, self.distributed.size, updates)

    def _engine_size(self, precision: str, load: TrainingLoad | None) -> dict[str, Any]:
        """vLLM's arguments for its fraction of the device's memory and its batch limits."""
        free_device()
        memory = sizing.device_memory(self.distributed.device)
        fraction = self.settings.vllm_memory_share
        is_shared = device_is_shared() or placement_for_rewards() is not None
        if load is None and not is_shared:
            return sizing.size_alone(memory, fraction)
        adapter_rank = reserved_lora_rank(self.lora_rank) if self.lora_rank else 0
        tensor_parallel = self.settings.vllm_tensor_parallel
        footprint = EngineFootprint.of(self.source, precision, tensor_parallel, adapter_rank, self.max_length)
        # Processes that share an engine must schedule the same batches, and all must stop if one has no room.
        devices = self.distributed.gather(memory)
        memory = DeviceMemory(min(device.total for device in devices), min(device.free for device in devices))
        if load is None:
            return sizing.size_shared(footprint, memory, fraction)
        return sizing.size_for_training(footprint, memory, fraction, load)

    def _check_not_quantised(self) -> None:
        """vLLM lays its weights out as the stored config says, whatever the trainer makes of them."""
        stored_config, _ = PreTrainedConfig.get_config_dict(self.source.stored_name, revision=self.source.revision)
        if quantization := stored_config.get("quantization_config"):
            refuse_quantised_engine(self.source.name, quantization.get("quant_method"))

    def _check_tensor_parallel(self) -> None:
        if self.distributed.size % (size := self.settings.vllm_tensor_parallel):
            raise InputError(f"`vllm_tensor_parallel` is {size}, so launch a multiple of {size} processes.")
