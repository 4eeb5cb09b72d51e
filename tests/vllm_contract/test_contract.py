"""Every call that we make into vLLM, against the real package. `make test-vllm` runs this, with no GPU.

Arguments, requests, answers, routes and the weight sender are vLLM's own. Only what needs a device is replaced:
the workers, by a model that `engines.Engine` holds, and NCCL, by a queue.
"""

import inspect
import queue
import threading
import time
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import engines
import fastapi
import jobs
import launchers
import pytest
import releases
import reward_server
import tiny
import torch
import transformers
import uvicorn
import vllm
from releases import ModelCard, ModelList, UsageInfo
from vllm.config import DeviceConfig, LoRAConfig, VllmConfig, WeightTransferConfig
from vllm.distributed.weight_transfer import nccl_engine
from vllm.engine.arg_utils import EngineArgs
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.openai.completion import protocol, serving
from vllm.entrypoints.pooling.classify import protocol as classification
from vllm.inputs import TokensPrompt
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.engine import core_client
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher
from vllm.v1.worker.gpu_worker import Worker

import rewardkit as rk
from rewardkit.generation.settings import GeneratorSettings
from rewardkit.generation.vllm import engine as vllm_engine

RUN = {"data": tiny.pairs(3), "learning_rate": 0.01, "adam_epsilon": 1e-8, "max_steps": 3, "temperature": 0.7}
FIELDS = ("max_tokens", "temperature", "seed", "stop_token_ids", "top_k", "top_p", "repetition_penalty", "logprobs")
DECODING = {"top_k": 10, "top_p": 0.8, "stop": ["e", "a", "i", "o", "u"], "max_staleness": 1}


def sample(engine, prompt, adapter, params):
    assert params.logprobs in (0, params.top_k)
    fields = {name: getattr(params, name) for name in FIELDS}
    ids, logprobs, reason = engine.sample(prompt, adapter, stop=params.stop, **fields)
    tables = [
        {id: Logprob(value) for id, value in {sampled: logprob, **others}.items()}
        for sampled, logprob, others in zip(ids, logprobs, engine.top_logprobs, strict=True)
    ]
    return ids, tables, reason


def assert_follows_the_policy(run, rounding=1e-4):
    assert max(line["engine_gap"] for line in run.metrics) < rounding < abs(run.metrics[-1]["kl"])


@pytest.fixture
def llm(models, monkeypatch):
    engine = engines.Engine(models.get())
    llm_class = create_autospec(vllm.LLM)

    def generate(prompts, sampling_params, *, lora_request, **_):
        number = lora_request and lora_request.lora_int_id
        if number and number not in engine.adapters:
            engine.load_adapter(number, lora_request.lora_path)
        for prompt, params in zip(prompts, sampling_params, strict=True):
            assert prompt.keys() <= TokensPrompt.__annotations__.keys()
            ids, tables, reason = sample(engine, prompt["prompt_token_ids"], number, params)
            yield RequestOutput(
                "0", None, None, None, [CompletionOutput(0, "", ids, 0, tables, finish_reason=reason)], True
            )

    def call_the_worker(method, kwargs):
        assert hasattr(Worker, method)
        call = inspect.signature(getattr(releases.Reloader, method)).bind(None, **kwargs)
        engine.load_weights(call.arguments["weights_iterator"])

    llm_class.return_value.generate.side_effect = generate
    llm_class.return_value.collective_rpc.side_effect = call_the_worker
    llm_class.return_value.reset_prefix_cache.side_effect = lambda: engine.cache.clear() or True
    monkeypatch.setattr(vllm_engine, "LLM", llm_class)
    return llm_class


def assert_valid_arguments(llm, logprobs="processed_logprobs"):
    arguments = EngineArgs(**llm.call_args.kwargs)
    assert arguments.create_model_config().logprobs_mode == logprobs
    assert LoRAConfig(max_lora_rank=arguments.max_lora_rank)
    return arguments


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_engine_in_this_process_gets_valid_arguments_and_follows_the_policy(
    models, llm, tmp_path, monkeypatch, lora_rank
):
    monkeypatch.setattr(type(vllm.platforms.current_platform), "is_sleep_mode_available", lambda *_: True)
    run = jobs.run("p3o", models.get(), tmp_path, generator="vllm", lora_rank=lora_rank, precision="bf16", **RUN)
    assert_follows_the_policy(run, rounding=0.01)
    arguments = assert_valid_arguments(llm)
    assert arguments.enable_lora == bool(lora_rank)
    config = arguments.create_engine_config()
    assert config.cache_config.gpu_memory_utilization == llm.call_args.kwargs["gpu_memory_utilization"]
    assert config.scheduler_config.max_num_seqs == llm.call_args.kwargs["max_num_seqs"] < 100
    # Only with chunks may a batch have fewer tokens than the longest prompt.
    assert config.scheduler_config.enable_chunked_prefill


def test_the_engine_in_this_process_filters_stops_and_lists_what_it_kept(models, llm, tmp_path, monkeypatch):
    monkeypatch.setattr(type(vllm.platforms.current_platform), "is_sleep_mode_available", lambda *_: True)
    run = jobs.run("p3o", models.get(), tmp_path, generator="vllm", eval_temperature=0, **RUN, **DECODING)
    assert_follows_the_policy(run)
    assert run.metrics[0]["stale_gap"] < 1e-4
    config = assert_valid_arguments(llm).create_model_config()
    assert (config.max_logprobs, config.skip_tokenizer_init) == (10, False)


def test_an_engine_shared_by_processes_gets_a_valid_executor(models, llm):
    vllm_engine.VllmEngine({"model": models.get()}, [1], GeneratorSettings(generator="vllm", vllm_tensor_parallel=2), 4)
    assert (
        assert_valid_arguments(llm, "raw_logprobs").distributed_executor_backend
        in vllm.config.parallel.DistributedExecutorBackend.__args__
    )


def test_closing_a_shared_engine_spares_our_process_group(models, llm, monkeypatch):
    core = create_autospec(core_client.EngineCore, instance=True)
    core.model_executor = create_autospec(ExecutorWithExternalLauncher, instance=True)
    monkeypatch.setattr(core_client, "EngineCore", lambda *args, **kwargs: core)
    engine = vllm_engine.VllmEngine({"model": models.get()}, [1], GeneratorSettings(generator="vllm"), 2)
    engine.llm = SimpleNamespace(
        llm_engine=SimpleNamespace(engine_core=core_client.InprocClient(MagicMock(), None, False))
    )
    engine.close()
    assert (core.shutdown.call_count, core.model_executor.shutdown.call_count) == (0, 1)


@pytest.fixture
def server(models, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    monkeypatch.setattr("vllm.entrypoints.serve.dev.server_info.api_router._get_system_env_info_cached", dict)
    engine = engines.Engine(models.get())
    wire = queue.Queue()
    if releases.HAS_NCCL_SENDER:
        monkeypatch.setattr(nccl_engine, "open_trainer_endpoint", lambda *_: MagicMock(rank=0))
        monkeypatch.setattr(
            nccl_engine, "packed_nccl_broadcast_producer", lambda iterator, **_: wire.put(dict(iterator))
        )

    writer = object.__new__(serving.OpenAIServingCompletion)
    writer.return_tokens_as_token_ids = False
    tokenizer = tiny.tokenizer()

    async def complete(request, raw_request):
        assert not request.model_extra
        assert request.return_token_ids
        params = request.to_sampling_params(request.max_tokens, {"top_k": 5, "top_p": 0.5, "repetition_penalty": 2})
        ids, tables, reason = sample(engine, request.prompt, request.model != "base" and request.model, params)
        token_logprobs = writer._create_completion_logprobs(
            ids, tables, request.logprobs, tokenizer=tokenizer, return_as_token_id=request.return_tokens_as_token_ids
        )
        choice = protocol.CompletionResponseChoice(
            index=0, text="", logprobs=token_logprobs, finish_reason=reason, token_ids=ids
        )
        return protocol.CompletionResponse(model=request.model, choices=[choice], usage=UsageInfo())

    async def list_models():
        return ModelList(data=[ModelCard(id="base", max_model_len=256)])

    async def load_adapter(request):
        assert request.load_inplace
        engine.load_adapter(request.lora_name, request.lora_path)
        return "Success"

    def receive(request):
        info = nccl_engine.NCCLWeightTransferUpdateInfo(**request.update_info)
        weights = wire.get(timeout=60)
        assert info.names in ([], list(weights))
        engine.load_weights(weights)

    model = EngineArgs(model=models.get(), logprobs_mode="processed_logprobs").create_model_config()
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = model
    config.lora_config = LoRAConfig()
    config.weight_transfer_config = WeightTransferConfig()
    client = create_autospec(EngineClient, instance=True)
    client.vllm_config = config
    client.update_weights.side_effect = receive
    client.init_weight_transfer_engine.side_effect = lambda request: nccl_engine.NCCLWeightTransferInitInfo(
        **request.init_info
    )
    client.reset_prefix_cache.side_effect = lambda *_: engine.cache.clear() or True
    app = releases.server_app()
    app.state.engine_client = client
    app.state.vllm_config = config
    app.state.openai_serving_completion = SimpleNamespace(create_completion=complete)
    app.state.openai_serving_models = SimpleNamespace(show_available_models=list_models, load_lora_adapter=load_adapter)
    port = launchers.free_port()
    running = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_level="error", lifespan="off"))
    (thread := threading.Thread(target=running.run, daemon=True)).start()
    while thread.is_alive() and not running.started:
        time.sleep(0.05)
    yield {"generator": "vllm-server", "base_url": f"http://127.0.0.1:{port}"}
    running.should_exit = True


def test_the_server_takes_adapters(models, server, tmp_path):
    assert_follows_the_policy(jobs.run("p3o", models.get(), tmp_path, lora_rank=2, **server, **RUN))


def test_the_server_filters_stops_and_lists_what_it_kept(models, server, tmp_path):
    run = jobs.run("p3o", models.get(), tmp_path, lora_rank=2, eval_temperature=0, **server, **RUN, **DECODING)
    assert_follows_the_policy(run)
    assert run.metrics[0]["stale_gap"] < 1e-4


def test_the_server_takes_full_weights_where_vllm_has_a_sender(models, server, tmp_path):
    if releases.HAS_NCCL_SENDER:
        assert_follows_the_policy(jobs.run("p3o", models.get(), tmp_path, **server, **RUN))
    else:
        with pytest.raises(rk.InputError, match=r"full weights needs 0\.28 or later"):
            jobs.run("p3o", models.get(), tmp_path, **server, **RUN)


def test_a_reward_model_is_asked_in_vllms_own_terms(models):
    """Requests and answers pass through vLLM's classes, and an unknown field fails."""
    path = models.classifier()
    app = fastapi.FastAPI()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)

    @app.get("/v1/models")
    def cards():
        return ModelList(data=[ModelCard(id="scorer", root=path, max_model_len=256)])

    @app.post("/classify")
    def classify(request: classification.ClassificationCompletionRequest):
        assert not request.model_extra and request.add_special_tokens is False
        outputs = [model(torch.tensor([ids])).logits[0] for ids in request.input]
        outputs = [output.sigmoid() if request.to_pooling_params().use_activation else output for output in outputs]
        data = [
            classification.ClassificationData(index=n, label=None, probs=output.tolist(), num_classes=1)
            for n, output in enumerate(outputs)
        ]
        return classification.ClassificationResponse(model="scorer", data=data, usage=UsageInfo())

    with reward_server.hosting(app) as url:
        assert rk.load(url)(["Q"], [" good"]) == pytest.approx(rk.load(path)(["Q"], [" good"]), abs=1e-5)
