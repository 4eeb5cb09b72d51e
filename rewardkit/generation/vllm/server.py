"""vLLM servers on other devices."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from torch import Tensor

from rewardkit.core.errors import GenerationError, InputError
from rewardkit.core.event_loop import run
from rewardkit.generation.generator import Completion, Request, Sampling
from rewardkit.generation.hosted.endpoint import Endpoint, Refused
from rewardkit.generation.hosted.keys import key_for
from rewardkit.generation.hosted.remote import BAD_REQUEST_STATUSES, RemoteGenerator
from rewardkit.generation.settings import DecodingSettings, GeneratorSettings
from rewardkit.generation.vllm.gate import Gate
from rewardkit.generation.vllm.releases import check_installed, check_version, installed_version, release_of
from rewardkit.generation.vllm.sampling import completion, lists_kept_tokens, sampling_fields, stop_fields, with_mask
from rewardkit.generation.vllm.updates import ADAPTER, Updates, refuse_quantised_engine

_FIRST_WITH_NCCL_SENDER = (0, 28)


class ServerInfo:
    """A vLLM server's version, model and config. Asking loads no weights, so a wrong server is refused early."""

    def __init__(self, url: str, settings: GeneratorSettings, max_length: int) -> None:
        url = url.removesuffix("/v1")
        key = key_for(url, settings.api_key_env)
        self.endpoint = Endpoint(url, key, timeout=settings.request_timeout, concurrency=settings.concurrency)
        try:
            self.version: str = run(self.endpoint.get("/version"))["version"]
            check_version(self.version, self.endpoint.url)
            served = next(model for model in run(self.endpoint.get("/v1/models"))["data"] if not model.get("parent"))
        except (GenerationError, KeyError, TypeError, StopIteration) as error:
            raise InputError(f"found no vLLM server at `base_url`: {error}") from error
        self.model = served["id"]
        self._decoding = settings if isinstance(settings, DecodingSettings) else DecodingSettings.model_construct()
        if (served.get("max_model_len") or max_length) < max_length:
            raise InputError(f"the server reads {served['max_model_len']} tokens. Lower --max-length to that.")

    def check_for_training(self, temperature: float, lora_rank: int | None) -> None:
        try:
            info = run(self.endpoint.get("/server_info", params={"config_format": "json"}))
        except Refused as error:
            raise InputError("the vLLM server takes no new weights. Start it with VLLM_SERVER_DEV_MODE=1.") from error
        config = info["vllm_config"]
        missing = []
        if not lora_rank and config["model_config"].get("quantization") == "gpt_oss_mxfp4":
            refuse_quantised_engine(self.model, "mxfp4")
        is_processed = temperature != 1 or self._decoding.masks_vocabulary
        if is_processed and config["model_config"]["logprobs_mode"] != "processed_logprobs":
            missing.append("--logprobs-mode processed_logprobs")
        top_k = self._decoding.top_k
        if self._decoding.needs_sampler_masks and 0 <= config["model_config"]["max_logprobs"] < top_k:
            missing.append(f"--max-logprobs {top_k}")
        if not lora_rank and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
            missing.append("""--weight-transfer-config '{"backend": "nccl"}'""")
        if lora_rank and (config["lora_config"] or {}).get("max_lora_rank", 0) < lora_rank:
            missing.append(f"--enable-lora and a --max-lora-rank of at least {lora_rank}")
        if lora_rank and not info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            missing.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        if missing:
            raise InputError(f"the vLLM server cannot serve this run. Start it with {', '.join(missing)}.")
        if not lora_rank:
            self._check_sender()

    def _check_sender(self) -> None:
        """Full weights are sent by the installed vLLM, whose messages only a server of the same release reads."""
        if release_of(self.version) < _FIRST_WITH_NCCL_SENDER:
            raise InputError(
                f"the server is vLLM {self.version}, and sending it full weights needs 0.28 or later. "
                "Upgrade it, train with --lora-rank, or use --generator vllm."
            )
        check_installed("sending full weights to a vLLM server")
        if release_of(installed_version()) != release_of(self.version):
            raise InputError(
                f"the server is vLLM {self.version}, and the installed package, which sends it the weights, is "
                f"{installed_version()}. Install the same release on both."
            )


class VllmServers(RemoteGenerator):
    """Servers of one model, which share the requests. Their weights change only between responses."""

    def __init__(self, infos: Sequence[ServerInfo], stop_ids: Sequence[int], updates: Updates | None = None) -> None:
        self.infos = infos
        self.servers = len(infos)
        self.endpoint = infos[0].endpoint
        self.stop_ids = stop_ids
        self.updates = updates
        self._routes = count()
        # Requests queue here and not behind the gate, so that an update waits only for those that have been sent.
        self._slots = [asyncio.Semaphore(info.endpoint.concurrency) for info in infos]
        self._gate = Gate()
        self._served_policy_version = 0
        self._version: int | None = None
        self._transfers: list[Any] = []

    async def _sample(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        server = (next(self._routes) if request.route is None else request.route) % self.servers
        async with self._slots[server], self._gate.passing():
            sampled = await self._complete(self.infos[server], request, seed, sampling)
            return replace(sampled, policy_version=self._served_policy_version)

    async def _complete(self, info: ServerInfo, request: Request, seed: int, sampling: Sampling) -> Completion:
        model = ADAPTER if self.updates and self.updates.adapter_folder else info.model
        body = {"model": model, "prompt": request.prompt, "return_token_ids": True}
        body |= sampling_fields(sampling, self.stop_ids, seed) | stop_fields(sampling)
        if lists_kept_tokens(sampling):
            body["return_tokens_as_token_ids"] = True
        try:
            answer = await info.endpoint.post("/v1/completions", body)
            [choice] = answer["choices"]
            logprobs = choice["logprobs"]["token_logprobs"]
            sampled = completion(
                request.prompt, choice["token_ids"], logprobs, choice["finish_reason"], self.stop_ids, sampling.stop
            )
            if not lists_kept_tokens(sampling):
                return sampled
            return with_mask(sampled, map(_by_id, choice["logprobs"]["top_logprobs"]))
        except Refused as error:
            if error.status not in BAD_REQUEST_STATUSES:
                raise
            return Completion(failure=str(error), content_fault=True)
        except (KeyError, TypeError) as error:
            raise GenerationError(
                f"{info.endpoint.url} answered in an unknown form ({error!r}). Check base_url."
            ) from error

    @contextmanager
    def awake(self) -> Iterator[None]:
        # The first use sends weights too: a server may hold another run's.
        if self.updates and self._version != self.updates.policy.version:
            run(self._gate.close())
            self.updates.distributed.wait()  # for the responses of other processes too
            self._update(self.updates)
            self._version = self.updates.policy.version
        self._served_policy_version = self.policy_version
        run(self._gate.open())
        yield

    def close(self) -> None:
        for transfer in self._transfers:
            transfer.shutdown()
        for info in self.infos:
            info.endpoint.close()

    def _update(self, updates: Updates) -> None:
        adapter = updates.write_adapter() if updates.adapter_folder else None
        if updates.distributed.is_main:
            for server in range(self.servers):
                self._send(server, updates, adapter)
        elif not adapter:
            # Join each gather of the main process. Its first update makes one more, to list the shapes.
            for _ in range(self.servers * (2 if self._version is None else 1)):
                for _ in updates.weights():
                    pass
        updates.distributed.wait()

    def _send(self, server: int, updates: Updates, adapter: str | None) -> None:
        endpoint = self.infos[server].endpoint
        if adapter:
            body = {"lora_name": ADAPTER, "lora_path": adapter, "load_inplace": True}
            run(endpoint.post("/v1/load_lora_adapter", body))
        else:
            if server == len(self._transfers):
                self._transfers.append(_open_transfer(endpoint, updates))
            run(endpoint.post("/pause"))
            self._transfers[server].send_weights()
        if not run(endpoint.post("/reset_prefix_cache"))["success"]:
            raise GenerationError("the vLLM server could not clear its prefix cache. Give this run its own server.")
        run(endpoint.post("/resume"))


def _by_id(logprobs: dict[str, float]) -> dict[int, float]:
    return {int(token.removeprefix("token_id:")): logprob for token, logprob in logprobs.items()}


def _open_transfer(endpoint: Endpoint, updates: Updates) -> Any:
    """vLLM's own sender, which broadcasts over NCCL from this process to the server's workers."""
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    address, port = _rendezvous_address(endpoint.url)
    init_info = NCCLTrainerInitInfo(address, port, 1 + run(endpoint.get("/get_world_size"))["world_size"], rank=0)
    return WeightTransferTrainerFactory.trainer_init(
        init_info, client=_TransferClient(endpoint), source=_weight_source(updates)
    )


def _weight_source(updates: Updates) -> Any:
    """The policy as a vLLM `WeightSource`.

    vLLM 0.33 changed that interface, and checks each subclass as it is defined, so only one of the two may be.
    """
    from vllm.distributed.weight_transfer import ParamMeta, WeightSource

    parameters = [ParamMeta(name, weight.dtype, tuple(weight.shape)) for name, weight in updates.weights()]
    if hasattr(WeightSource, "iter_full"):

        class Source(WeightSource):
            @cached_property
            def metadata(self) -> list[Any]:
                return parameters

            def iter_full(self) -> Iterator[tuple[str, Tensor]]:
                return updates.weights()

        return Source()

    class IterableSource(WeightSource):
        def metadata(self) -> list[Any]:
            return parameters

        def __iter__(self) -> Iterator[tuple[str, Tensor]]:
            return updates.weights()

    return IterableSource()


def _rendezvous_address(url: str) -> tuple[str, int]:
    """A free port, on the interface through which this machine reaches the server."""
    server = urlsplit(url)
    port = server.port or (443 if server.scheme == "https" else 80)
    with (
        socket.create_connection((server.hostname or "", port), 30) as connection,
        socket.socket(connection.family) as listener,
    ):
        listener.bind((connection.getsockname()[0], 0))
        return listener.getsockname()[:2]


class _TransferClient:
    """The sender's calls to the server. Each is half of a broadcast, so none may be sent twice."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        run(self.endpoint.post("/init_weight_transfer_engine", {"init_info": init_info}, max_retries=0))

    def start_weight_update(self) -> None:
        run(self.endpoint.post("/start_weight_update", max_retries=0))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        run(self.endpoint.post("/update_weights", {"update_info": update_info}, max_retries=0))

    def finish_weight_update(self) -> None:
        run(self.endpoint.post("/finish_weight_update", max_retries=0))
