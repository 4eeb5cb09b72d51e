"""What needs a second GPU, or vLLM."""

import sys
import time
import urllib.request
from contextlib import suppress
from importlib.util import find_spec

import jobs
import launchers
import pytest
import tiny
import torch
from short_runs import prompts

pytestmark = pytest.mark.importance(4)
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: pip install '.[vllm]'")
WEIGHTS = {"whole": ["--learning-rate=1e-3"], "lora": ["--learning-rate=1e-2", "--lora-rank=8"]}


def need_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip("needs a GPU" if count == 1 else f"needs {count} GPUs")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_two_processes_end_with_the_weights_of_one(device, models, tmp_path, record_property, strategy):
    if device.type == "cuda":
        need_gpus(2)
    if strategy.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed: pip install '.[deepspeed]'")
    names = ("reward", "dpo-lora", "rpo-lean", "ppo")
    common = {"model": models.get(head_dim=32), "precision": "fp32"}
    orders = [{"job": name, "output": tmp_path / name, "strategy": strategy, **common} for name in names]
    _, messages = launchers.carry_out(launchers.torchrun(), tmp_path, orders, gpu=True)
    alone = {name: jobs.run(name, output=tmp_path / f"{name}-alone", **common).output for name in names}
    difference = max(tiny.largest_difference(tmp_path / name, alone[name]) for name in names)
    record_property("largest difference", f"{difference:.1e}")
    assert launchers.strategy_of(tmp_path / "reward").endswith("over 2 processes")
    assert difference < 1e-4
    assert "not fused" not in messages


@pytest.fixture
def align_with_vllm(qwen, tmp_path, record_property):
    def align(launcher, *flags):
        model = qwen("tiny")
        data = tiny.write_jsonl(tmp_path / "prompts.jsonl", prompts(model, 64, 100))
        settings = [f"--model={model.policy}", f"--data={data}", f"--output={tmp_path}/run", "--max-steps=6"]
        settings += [f"--reward={tiny.__file__}:vowels", "--max-new-tokens=32"]
        command = [*launcher, "-m", "rewardkit", "align", "p3o", *settings, *flags]
        _, messages = launchers.finish(launchers.start(command, gpu=True))
        metrics = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")
        record_property("log-prob mismatch", ", ".join(f"{line['engine_gap']:.3f}" for line in metrics))
        # Old weights would make the mismatch grow as the policy moves.
        assert metrics[-1]["kl"] > 0.5
        assert metrics[-1]["engine_gap"] < 2 * metrics[0]["engine_gap"] + 0.01
        assert "not fused" not in messages

    return align


@needs_vllm
@pytest.mark.parametrize("weights", WEIGHTS)
def test_vllm_inside_the_process(align_with_vllm, weights):
    need_gpus(1)
    align_with_vllm([sys.executable], "--generator=vllm", *WEIGHTS[weights])


@needs_vllm
def test_vllm_beside_fsdp(align_with_vllm):
    need_gpus(2)
    align_with_vllm(launchers.torchrun(), "--generator=vllm", "--strategy=fsdp", *WEIGHTS["whole"])


@needs_vllm
@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_vllm_server(align_with_vllm, qwen, tmp_path, weights):
    need_gpus(2)
    port = launchers.free_port()
    url = f"http://127.0.0.1:{port}"
    takes = ["--enable-lora"] if weights == "lora" else ["--weight-transfer-config", '{"backend": "nccl"}']
    serve = ["vllm", "serve", qwen("tiny").policy, "--host=127.0.0.1", f"--port={port}", "--gpu-memory-utilization=0.3"]
    modes = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with (tmp_path / "server.log").open("w") as log:
        server = launchers.start([*serve, *takes], gpu=True, log=log, CUDA_VISIBLE_DEVICES="1", **modes)
    try:
        for _ in range(600):
            assert server.poll() is None, (tmp_path / "server.log").read_text()[-4000:]
            with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                break
            time.sleep(1)
        align_with_vllm([sys.executable], "--generator=vllm-server", f"--base-url={url}", *WEIGHTS[weights])
    finally:
        server.terminate()
