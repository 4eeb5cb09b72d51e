"""vLLM inside the process. In training it shares the devices, and sleeps during updates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from rewardkit.core.errors import GenerationError
from rewardkit.core.joining import regroup
from rewardkit.engine.kernels.allocator import free_device
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.generation.settings import DecodingSettings, GeneratorSettings
from rewardkit.generation.vllm.sampling import completion, lists_kept_tokens, sampling_fields, stop_fields, with_mask
from rewardkit.generation.vllm.updates import ADAPTER, Updates, reserved_lora_rank


@contextmanager
def _keeping_stock_configs() -> Iterator[None]:
    """Undo vLLM's replacement of transformers' config classes, as a later model could not be built from vLLM's."""
    registered = CONFIG_MAPPING._extra_content
    before = set(registered)
    try:
        yield
    finally:
        for model_type in (registered.keys() - before) & CONFIG_MAPPING_NAMES.keys():
            del registered[model_type]


class VllmEngine(Generator):
    def __init__(
        self,
        arguments: dict[str, Any],
        stop_ids: Sequence[int],
        settings: GeneratorSettings,
        processes: int,
        updates: Updates | None = None,
    ) -> None:
        """`arguments` are those of vLLM's that describe the model and the engine's size."""
        self.stop_ids = stop_ids
        self.updates = updates
        self.ranks_per_engine = settings.vllm_tensor_parallel if processes > 1 else 1
        self._shares_process_group = processes > 1
        self._adapter: LoRARequest | None = None
        self._version: int | None = None
        # Without a tokenizer it samples on past a stop string, and the rest is thrown away.
        self._has_tokenizer = isinstance(settings, DecodingSettings) and settings.stops_at_text
        options: dict[str, Any] = {
            "tensor_parallel_size": settings.vllm_tensor_parallel,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs" if updates else "raw_logprobs",
            "skip_tokenizer_init": not self._has_tokenizer,
            # Otherwise a multimodal checkpoint loads its vision tower and its processor, which needs a tokenizer.
            "language_model_only": True,
        }
        if isinstance(settings, DecodingSettings) and settings.needs_sampler_masks:
            options["max_logprobs"] = settings.top_k
        if processes > 1:
            options["distributed_executor_backend"] = "external_launcher"
        if updates:
            options["enable_sleep_mode"] = True
            if updates.adapter_folder:
                options |= {"enable_lora": True, "max_lora_rank": reserved_lora_rank(updates.lora_rank)}
        with _keeping_stock_configs():
            self.llm = LLM(**arguments, **options)
        self._sleep()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        jobs = [(request.prompt, request.limited(sampling), seed) for request in requests for seed in request.seeds()]
        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _, _ in jobs],
            [self._parameters(own_sampling, seed) for _, own_sampling, seed in jobs],
            use_tqdm=False,
            lora_request=self._adapter,
        )
        responses = []
        for (prompt, own_sampling, _), output in zip(jobs, outputs, strict=True):
            [response] = output.outputs
            tables = response.logprobs
            logprobs = [table[id].logprob for id, table in zip(response.token_ids, tables, strict=False)]
            sampled = completion(
                prompt, response.token_ids, logprobs, response.finish_reason, self.stop_ids, own_sampling.stop
            )
            if sampling.alternatives:
                top_logprobs = [[(id, entry.logprob) for id, entry in table.items()] for table in tables]
                sampled = replace(sampled, alternatives=top_logprobs)
            if lists_kept_tokens(own_sampling):
                sampled = with_mask(sampled, ({id: entry.logprob for id, entry in table.items()} for table in tables))
            responses.append(sampled)
        return regroup(responses, [range(request.count) for request in requests])

    def _parameters(self, sampling: Sampling, seed: int) -> SamplingParams:
        stops = stop_fields(sampling) if self._has_tokenizer else {}
        return SamplingParams(**sampling_fields(sampling, self.stop_ids, seed), **stops, detokenize=bool(stops))

    @contextmanager
    def awake(self) -> Iterator[None]:
        if updates := self.updates:
            free_device()
            # The cache wakes last, so that it and the gathered weights never need room together.
            self.llm.wake_up(tags=["weights"])
            if not updates.adapter_folder:
                weights = updates.weights()
                self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
                if next(weights, None):
                    raise GenerationError("vLLM did not take all of the policy's weights")
            elif self._version != updates.policy.version:
                # vLLM caches an adapter by its number, so each version has its own.
                self._version = updates.policy.version
                self._adapter = LoRARequest(ADAPTER, self._version + 1, updates.write_adapter())
            free_device()
            self.llm.wake_up()
            if not self.llm.reset_prefix_cache():
                raise GenerationError("vLLM could not clear its prefix cache, which holds the old weights' states")
        yield
        self._sleep()

    def close(self) -> None:
        if self._shares_process_group:
            # Freeing the engine would also destroy the process group, which is ours and still needed.
            client = self.llm.llm_engine.engine_core
            if hasattr(client, "_finalizer"):  # since vLLM 0.31
                client._finalizer.detach()
            client.engine_core.model_executor.shutdown()
        del self.llm
        free_device()

    def _sleep(self) -> None:
        """Free the device. Level 2 discards the weights, and level 1 moves them to the host, as a LoRA base needs."""
        if self.updates:
            self.llm.sleep(level=1 if self.updates.adapter_folder else 2)
