"""Under each strategy, two processes save in several shards what one process saves in a single file."""

import jobs
import launchers
import pytest
import tiny
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

STRATEGIES = ("ddp", "fsdp", "zero2", "zero3")


def test_every_strategy_saves_the_same_tensors_in_shards(models, tmp_path):
    cases = {
        "experts": {"job": "dpo", "model": models.get("qwen3_moe")},
        "towers": {"job": "dpo-lora", "model": models.multimodal("gemma3")},
    }
    short = {"max_steps": 1, "report_samples": 0}
    orders = [
        case | short | {"strategy": strategy, "output": tmp_path / strategy / name, "shard_bytes": 1}
        for strategy in STRATEGIES
        for name, case in cases.items()
    ]
    launchers.carry_out(launchers.torchrun(), tmp_path, orders)
    for name, case in cases.items():
        expected = tiny.weights(jobs.run(**case, **short, output=tmp_path / name).output)
        for strategy in STRATEGIES:
            shards = list((tmp_path / strategy / name).glob("model-*-of-*.safetensors"))
            assert len(shards) > 2
            saved = {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
            torch.testing.assert_close(saved, expected, atol=1e-6, rtol=0)
