"""Ways to see what the device did."""

import gc
import logging
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

GIB = 1 << 30


def skip_the_rest_on_a_cpu(device):
    if device.type != "cuda":
        pytest.skip("rehearsed up to the checks that need CUDA")


def assert_packed(path, device):
    assert path.startswith("shared-prefix forward mode"), path
    assert device.type != "cuda" or "with fused attention" in path, path


def relative_error(actual, expected):
    return float((actual.detach().float() - expected.detach().float()).norm() / expected.detach().float().norm())


class Fallbacks(logging.Handler):
    """Collects the warnings of the engine and the samplers. Other warnings are about data and rewards."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        packages = (module.split(".")[1] for module in modules if module.startswith("rewardkit."))
        if next((package for package in packages if package != "core"), None) in ("engine", "generation"):
            self.messages.append(record.getMessage())

    def take(self, words):
        """The messages that hold `words`. They no longer fail the test."""
        taken = [message for message in self.messages if words in message]
        self.messages = [message for message in self.messages if words not in message]
        return taken


def peak_memory(device, work):
    """The most bytes that `work()` had allocated at once. A CPU keeps no such count."""
    if device.type != "cuda":
        work()
        return None
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def limit_memory(device, size):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))


@contextmanager
def counting_syncs_and_replays(device):
    """Yields a counter of host syncs and of CUDA graph replays, which is complete after the block."""
    counts = Counter()

    def counted(method, name):
        def call(*arguments):
            counts[name] += 1
            return method(*arguments)

        return call

    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(torch.cuda.CUDAGraph, "replay", counted(torch.cuda.CUDAGraph.replay, "replays"))
        # The debug mode does not see a wait for an event.
        patch.setattr(torch.cuda.Event, "synchronize", counted(torch.cuda.Event.synchronize, "syncs"))
        set_mode("warn")
        try:
            yield counts
        finally:
            set_mode("default")
    counts["syncs"] += sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)


@contextmanager
def noting_pass_sizes():
    """Yields a list that gets the number of tokens in each forward pass that keeps a graph for its gradient."""
    sizes = []
    forward = torch.nn.Embedding.forward

    def noted(embedding, ids):
        if torch.is_grad_enabled():
            sizes.append(ids.numel())
        return forward(embedding, ids)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.Embedding, "forward", noted)
        yield sizes


def operator_profiler():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
