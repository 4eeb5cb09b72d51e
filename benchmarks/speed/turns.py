"""How a side takes its turn: it waits for a line on stdin, does one step, and writes a line about it."""

import json
import os
import re
import resource
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

NEW_TOKENS = 64
GROUP = 8
#: What a task may leave out.
DEFAULTS = {
    "new_tokens": NEW_TOKENS,
    "vllm": False,
    "estimate": False,  # whether our side also reports the memory estimate of a dry run
    "profiled_step": None,  # the step of ours to profile: 2 or later
    "checkpointing": False,  # the peer's, beside a `micro_batch`
    "liger": False,
    "compact_frozen": False,  # whether the peer holds frozen weights in the task's precision, as our side does
}


def text_length(response):
    """GRPO's reward. It costs nothing, and leaves hardly any response without an advantage."""
    return float(len(response))


class Turns:
    def __init__(self):
        self.task = SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))
        with open(self.task.data) as lines:
            self.rows = [json.loads(line) for line in lines]
        self.out = os.fdopen(os.dup(1), "w", buffering=1)
        self.done = 0
        os.dup2(2, 1)

    def begin(self):
        print("ready", file=self.out)
        if not sys.stdin.readline():
            os._exit(0)
        self.began = time.perf_counter()

    def end(self, **figures):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_reserved()
            figures["allocated"] = torch.cuda.max_memory_allocated()
        elif sys.platform == "linux":  # there, ru_maxrss starts from the parent's
            peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps({"seconds": time.perf_counter() - self.began, "peak": peak, **figures}), file=self.out)
        self.done += 1
        self.begin()

    def batch(self):
        """The rows of the step in hand."""
        return self.rows[self.done * self.task.batch : (self.done + 1) * self.task.batch]
