"""As a script: every trainer on the CPU and on a second device, and FSDP2 on a pretended 64 processes.

A device or a process group belongs to a whole process, so `test_devices.py` starts this and reads what it found.
"""

import json
import sys
import traceback
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from second_device import DEVICE, counts

from rewardkit.engine.distributed import context

# Before the modules that import them by name.
current = {"device": torch.device("cpu")}
context.default_device = lambda: current["device"]
context.resolve_precision = lambda *_: "fp32"

import device_cases  # noqa: E402
import jobs  # noqa: E402
import tiny  # noqa: E402
from torch.distributed.tensor import DTensor, Shard  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

import rewardkit as rk  # noqa: E402
from rewardkit.alignment.algorithms import ALGORITHMS  # noqa: E402
from rewardkit.engine.distributed import placement  # noqa: E402
from rewardkit.engine.distributed.placement import Placement  # noqa: E402
from rewardkit.engine.kernels.efficient_layers import install_efficient_layers  # noqa: E402
from rewardkit.engine.models.networks import ForwardMode  # noqa: E402
from rewardkit.engine.training.loop import Loop  # noqa: E402
from rewardkit.generation.generator import Request, Sampling  # noqa: E402
from rewardkit.generation.local.generator import LocalGenerator  # noqa: E402

RANKS = 64


@contextmanager
def on_device():
    current["device"] = DEVICE
    counts.clear()
    try:
        yield
    finally:
        current["device"] = torch.device("cpu")


def unchecked():
    """Takes the forward mode that the start-up check finds for the usual tiny model."""

    def choose(network, **_):
        network.forward_mode = ForwardMode.SHARED
        network.efficient_layers = install_efficient_layers(network.trunk)
        return "shared-prefix forward mode"

    return patch.object(placement, "choose_forward_mode", choose)


def order(name):
    if name in jobs.JOBS:
        return {"job": name, "model": models.get()}
    if name in device_cases.OTHER_METHODS:
        is_online = "group_size" in ALGORITHMS[name].model_fields
        online = {"reward": None if name == "spin" else "tiny:vowels", "max_new_tokens": 3}
        jobs.JOBS[name] = (name, online if is_online else {"rows": scored_pairs})
        own = {"cgpo": {"constraint": "length"}, "distill": {"teacher": models.get(seed=1)}}
        return {"job": name, "model": models.get(), **own.get(name, {})}
    return {
        "encoder": {"job": "reward", "model": models.get("bert", "MaskedLM")},
        "plain-path": {"job": "p3o", "model": models.get("bloom")},
        "split": {"job": "p3o", "model": models.get(), "micro_batch_tokens": 1},
        "experts": {"job": "sft", "model": models.get("gpt_oss")},
        "multimodal": {"job": "dpo-lora", "model": models.multimodal("gemma3")},
        "critic-first": {"job": "ppo", "model": models.get(), "minibatches": 1, "update_epochs": 1},
        "length-head": {"job": "reward", "model": models.get(), "length_head": True, "noise_rate": 0.2},
        "reward-model": {"job": "p3o", "model": models.get(), "reward": models.classifier(), "offload_frozen": True},
    }[name]


def scored_pairs(count, seed=0):
    return [row | {"chosen_score": 1, "rejected_score": 0} for row in tiny.pairs(count, seed)]


def train(name):
    """Returns how far its weights end from the CPU's. Every operation on the device is slow, so runs are short."""
    is_resumed = name in device_cases.RESUMED
    settings = order(name)
    shown = {} if is_resumed or jobs.JOBS[settings["job"]][0] == "train-rm" else {"report_samples": 0}
    length = {"max_steps": 1 + (is_resumed or settings["job"].startswith("ppo")), "max_eval_rows": 2}
    run = partial(jobs.run, **settings, **shown, **length)
    expected = run(output=folder / name / "cpu")
    with on_device(), nullcontext() if is_resumed or name in device_cases.VARIANTS else unchecked():
        if is_resumed:
            with suppress(rk.StoppedError):
                run(output=folder / name / "device", callbacks=[jobs.sigterm_after(1)])
        actual = run(output=folder / name / "device")
    assert counts["syncs"]
    return tiny.largest_difference(expected.output, actual.output)


def score(name):
    run = folder / name / "cpu"
    spec = {"type": "implicit", "path": run, "reference": models.get()} if name == "dpo" else run
    texts = (["the cat", "a tree"], [" runs good", " bad\n\nyes"])
    expected = rk.load(spec)(*texts)
    with on_device():
        actual = rk.load(spec)(*texts)
    assert counts["syncs"]
    return max(abs(ours - theirs) for ours, theirs in zip(actual, expected, strict=True))


def syncs_in_a_step(name):
    """In the second step's one micro-batch, for two sizes of batch, and without those of sampled tokens."""
    step = Loop.step
    generate = LocalGenerator.generate
    sync_counts = []

    def counted(loop, *arguments):
        counts.clear()
        metrics = step(loop, *arguments)
        sync_counts.append(counts["syncs"])
        return metrics

    def uncounted(*arguments, **options):
        before = counts["syncs"]
        completions = generate(*arguments, **options)
        counts["syncs"] = before
        return completions

    Loop.step = counted
    LocalGenerator.generate = uncounted
    try:
        for size in (2, 6):
            settings = {"data": tiny.pairs(32), "batch_size": size, "max_steps": 2, "micro_batch_tokens": 10_000}
            once = {"minibatches": 1, "update_epochs": 1} if "reward" in jobs.JOBS[name][1] else {}
            unevaluated = {"eval_data": None, "eval_every": None}
            with on_device(), unchecked():
                jobs.run(name, models.get(), folder / f"syncs-{name}-{size}", **settings, **once, **unevaluated)
    finally:
        Loop.step = step
        LocalGenerator.generate = generate
    return sync_counts[1::2]


def syncs_for_a_token(family):
    """Rows finish all the time, and the cache grows."""
    policy = tiny.policy(models.get(family))
    Placement(DEVICE).checked(policy, 256)
    sync_counts = {}
    for tokens in (10, 30):
        counts.clear()
        requests = [Request([5] * 240, 4, (0,)), Request([6, 7], 12, (1,))]
        groups = LocalGenerator(policy, range(40, 50)).generate(requests, Sampling(tokens, alternatives=2))
        lengths = {len(completion.ids) for group in groups for completion in group}
        assert max(lengths) == tokens and len(lengths) > 2
        sync_counts[tokens] = counts["syncs"]
    return (sync_counts[30] - sync_counts[10]) / 20


def on_many_ranks(rank):
    """The collectives move nothing, so only shapes and the order of calls mean anything."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=int(rank), world_size=RANKS)
    try:
        return sharded_step(int(rank))
    finally:
        torch.distributed.destroy_process_group()


def sharded_step(rank):
    from rewardkit.engine.distributed.strategies import open_strategy
    from rewardkit.engine.settings import TrainSettings
    from rewardkit.engine.tokens.packing import Example
    from rewardkit.engine.training.algorithm import Algorithm, Loss
    from rewardkit.engine.training.gradients import Accumulator

    class Likelihood(Algorithm):
        def compute_loss(self, samples):
            return Loss(-self.network(samples).sum())

    distributed = context.DistributedContext()
    distributed.size = RANKS
    distributed.rank = rank
    distributed.gather = lambda value: [value] * RANKS
    strategy = open_strategy("fsdp", distributed, "fp32")
    policy = tiny.policy(models.get())
    Placement(distributed.device, strategy, recompute=True).checked(policy, 64)
    strategy.start([(policy, 1e-3)], TrainSettings(model="", data="", output="run"))
    examples = [Example([5, 6, n], [[7, 8]]) for n in range(2 * RANKS)]
    Accumulator(policy, strategy)(Likelihood(policy, distributed).update_on(examples))
    rows = {
        name: [len(weight), len(weight.to_local()), len(weight.grad.to_local())]
        for name, weight in policy.named_parameters()
    }
    strategy.step(1.0)
    return rows


def gather_an_offloaded_shard(_):
    from torch.distributed.device_mesh import DeviceMesh

    from rewardkit.engine.distributed.strategies.fsdp import Fsdp

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    from_local = DTensor.from_local
    seen = []
    try:
        weight = from_local(torch.ones(2, 3), DeviceMesh("cpu", [0, 1]), [Shard(0)])
        DTensor.from_local = lambda shard, *rest, **layout: seen.append(shard.device.type) or weight
        Fsdp(SimpleNamespace(device=DEVICE, size=2), "fp32").full_frozen_tensor(weight)
    finally:
        DTensor.from_local = from_local
        torch.distributed.destroy_process_group()
    return seen


if __name__ == "__main__":
    tiny.economise()
    folder = Path(sys.argv[1])
    models = tiny.Models(folder)
    results = {}
    for check, cases in device_cases.CHECKS.items():
        for case in cases:
            try:
                results[f"{check}/{case}"] = {"value": globals()[check](case)}
            except Exception:
                results[f"{check}/{case}"] = {"error": traceback.format_exc()}
    (folder / "results.json").write_text(json.dumps(results))
