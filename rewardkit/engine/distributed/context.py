"""The device, and the other processes of a run."""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object

from rewardkit.core.errors import REWARD_ERRORS, InputError
from rewardkit.engine.distributed.launch import process_count
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.settings import Precision

T = TypeVar("T")
R = TypeVar("R")
# The others wait this long for one process, which may be writing a 70B model.
PATIENCE = timedelta(hours=2)


def default_device() -> torch.device:
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    is_old_gpu = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "fp32" if device.type == "cpu" or is_old_gpu else "bf16"


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        # A gloo thread may still be freeing its last tensors. That needs the GIL, and aborts a process that is
        # already shutting down. The threads cannot be joined while a model refers to their group.
        time.sleep(1)


class DistributedContext:
    """Every process holds the same data and makes the same calls; each computes its own share."""

    def __init__(self) -> None:
        self.device = default_device()
        self.size = process_count()
        self.rank = 0
        if self.size > 1:
            # With this on, transformers would give real weights to each node's first process only.
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
            if not dist.is_initialized():
                atexit.register(_leave)
            state = PartialState(cpu=self.device.type == "cpu", timeout=PATIENCE)
            if state.num_processes != self.size:
                raise InputError(f"{self.size} processes were started, but they are not connected. Use torchrun.")
            self.rank = state.process_index
        self.is_main = self.rank == 0
        self._sharded: list[ShardedModule] = []
        self._working_apart = False

    def gather(self, value: T) -> list[T]:
        """Each process's value, in rank order."""
        return gather_object([value]) if self.size > 1 else [value]

    def map(self, work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], team: int = 1) -> list[R]:
        """`work(items)`, shared out among teams of processes. Every process gets every result once, in order."""
        teams = self.size // team
        own = self.rank // team
        share = items[len(items) * own // teams : len(items) * (own + 1) // teams]
        results: list[R] | Exception
        with self.apart():
            try:
                results = list(work(share)) if share else []
            except REWARD_ERRORS as error:
                results = error  # all processes must stop together, to save a checkpoint
        joined: list[R] = []
        for theirs in self.gather(results)[::team]:
            if isinstance(theirs, Exception):
                raise theirs
            joined += theirs
        return joined

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Every process enters this. Inside, each may make its own passes, with no gradient, through sharded models."""
        self._working_apart = bool(self._sharded)
        try:
            yield
            while self._working_apart and self._next_pass(None) is not None:
                pass
        finally:
            self._working_apart = False

    def wait(self) -> None:
        self.gather(None)

    def register_sharded(self, part: ShardedModule) -> None:
        """From now on, a pass through `part` needs every process."""
        self._sharded.append(part)

    def release_sharded(self) -> None:
        """Let go of every sharded part, so that its memory can be freed."""
        self._sharded.clear()

    def await_turn(self, part: ShardedModule) -> None:
        """While `apart`, processes need different passes. Each joins the others' with an idle pass until its own."""
        while self._working_apart and self._next_pass(part) is not part:
            pass

    def _next_pass(self, wanted: ShardedModule | None) -> ShardedModule | None:
        choices: list[ShardedModule | None] = [*self._sharded, None]
        vote = torch.tensor(choices.index(wanted), device=self.device)
        dist.all_reduce(vote, dist.ReduceOp.MIN)
        if (chosen := choices[int(vote)]) is not None and chosen is not wanted:
            self._working_apart = False
            with torch.no_grad():
                chosen.idle_pass()
            self._working_apart = True
        return chosen

    def check_shared(self, folder: Path) -> None:
        """Every process writes part of a checkpoint, and reads all of it."""
        if self.size == 1:
            return
        token = folder / self.gather(f".{uuid.uuid4().hex}.partial")[0]
        if self.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            token.touch()
        self.wait()
        seen = self.gather(token.exists())
        token.unlink(missing_ok=True)
        if not all(seen):
            raise InputError(f"process {seen.index(False)} cannot see {folder}. Put it on a disk that all nodes share.")
