"""Under each strategy, two processes keep, extend, stop and go back as one process does."""

import extended_runs
import launchers
import pytest
import tiny
import torch
from safetensors.torch import load_file

import rewardkit as rk

pytestmark = pytest.mark.slow

STRATEGIES = ("ddp", "fsdp", "zero2", "zero3")


def test_every_strategy_keeps_extends_stops_and_returns_to_the_best(models, tmp_path):
    model = models.get()
    script = [extended_runs.__file__, "reward", model, tmp_path, *STRATEGIES]
    launchers.finish(launchers.start([*launchers.torchrun(), *script]))
    alone = extended_runs.run("reward", model, tmp_path / "alone")
    assert (alone.best_step, alone.steps, len(alone.checkpoints)) == (1, 3, 3)
    for strategy in STRATEGIES:
        run = rk.Run.load(tmp_path / strategy)
        launchers.assert_same_logs(run.output, alone.output, 1e-4)
        for ours, theirs in zip(run.checkpoints, alone.checkpoints, strict=True):
            assert tiny.largest_difference(ours, theirs) < 1e-6
            assert all("/" in key for key in load_file(ours / "part-0.safetensors"))
        assert tiny.largest_difference(run.output, run.checkpoints[0]) == 0
        seen = load_file(run.output / "seen.safetensors")
        torch.testing.assert_close(seen, tiny.weights(run.checkpoints[2]), atol=0, rtol=0)
