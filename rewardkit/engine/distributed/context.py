"""The device, and the other processes of a run."""

import atexit
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object

from rewardkit.core.errors import REWARD_ERRORS, InputError, RewardkitError
from rewardkit.engine.distributed.launch import process_count
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.settings import Precision

T = TypeVar("T")
R = TypeVar("R")
# The others wait this long for one process, which may be writing a 70B model.
PATIENCE = timedelta(hours=2)


def default_device() -> torch.device:
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def device_of(name: str | None) -> torch.device:
    """The device that a user has named, or else this process's own."""
    default = default_device()
    if name is None or name == default.type:
        return default
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in present:
        raise InputError(f"`device` cannot be {name!r}: this process sees only {', '.join(present)}. Choose one.")
    return torch.device(name)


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


def even_ranges(count: int, parts: int) -> list[range]:
    """`range(count)` in consecutive parts of about equal length."""
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def rebalanced(sizes: Sequence[int], homes: Sequence[Iterable[int]]) -> list[list[int]]:
    """For each process, the indices that it works on: its own up to a fair total size, and then others' surplus."""
    held = [sorted(indices, key=lambda index: -sizes[index]) for indices in homes]
    fair = sum(sizes[index] for indices in held for index in indices) / len(homes)
    parts: list[list[int]] = [[] for _ in homes]
    totals = [0] * len(homes)
    surplus = []
    for rank, indices in enumerate(held):
        for index in indices:
            if parts[rank] and totals[rank] + sizes[index] > fair:
                surplus.append(index)
            else:
                parts[rank].append(index)
                totals[rank] += sizes[index]
    for index in sorted(surplus, key=lambda index: -sizes[index]):
        lightest = totals.index(min(totals))
        parts[lightest].append(index)
        totals[lightest] += sizes[index]
    return [sorted(part) for part in parts]


class DistributedContext:
    """Every process makes the same calls, in the same order."""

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

    def concatenate(self, items: Iterable[T]) -> list[T]:
        """All processes' items, in rank order. It is for small values: every process receives them all."""
        return [item for part in self.gather(list(items)) for item in part]

    def broadcast(self, value: T) -> T:
        """The main process's value."""
        return self.gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def local_range(self, count: int, ranks_per_engine: int = 1) -> range:
        """This process's part of `count` items. Processes that share an engine get the same part."""
        return even_ranges(count, self.size // ranks_per_engine)[self.rank // ranks_per_engine]

    def ranges(self, local_count: int) -> list[range]:
        """Where each process's items would stand in `concatenate`."""
        ends = accumulate(self.gather(local_count), initial=0)
        return [range(start, end) for start, end in pairwise(ends)]

    def map(self, work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], ranks_per_engine: int = 1) -> list[R]:
        """`work(items)`, for items that every process holds. Every process gets every result, in order."""
        results = self.work_apart(work, [items[index] for index in self.local_range(len(items), ranks_per_engine)])
        return self.concatenate(results if self.rank % ranks_per_engine == 0 else [])

    def map_local(
        self, work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], sizes: Iterable[int]
    ) -> list[R]:
        """`work(items)`, where each process has items of its own, and gets only their results.

        Surplus items are first handed on, so that all processes have about the same total size to work on.
        """
        homes = self.ranges(len(items))
        workers = rebalanced(self.concatenate(sizes), homes)
        dealt = self.redistribute(dict(zip(homes[self.rank], items, strict=True)), workers)
        return self.redistribute(dict(zip(workers[self.rank], self.work_apart(work, dealt), strict=True)), homes)

    def redistribute(self, held: Mapping[int, T], wanted: Sequence[Sequence[int]]) -> list[T]:
        """The items at the indices `wanted[rank]`, from whichever process holds each. No others are received."""
        outboxes = [{index: held[index] for index in indices if index in held} for indices in wanted]
        received = {index: item for inbox in self._exchange(outboxes) for index, item in inbox.items()}
        return [received[index] for index in wanted[self.rank]]

    def _exchange(self, outboxes: list[T]) -> list[T]:
        """An all-to-all of objects: `outboxes[rank]` goes to that process."""
        if self.size == 1:
            return outboxes
        payloads = [pickle.dumps(None if rank == self.rank else outbox) for rank, outbox in enumerate(outboxes)]
        sent_sizes = torch.tensor(list(map(len, payloads)), device=self.device)
        sizes = torch.empty_like(sent_sizes)
        dist.all_to_all_single(sizes, sent_sizes)
        sent = torch.frombuffer(bytearray().join(payloads), dtype=torch.uint8).to(self.device)
        received = sent.new_empty(int(sizes.sum()))
        dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes.tolist())
        inboxes = [pickle.loads(part.numpy().tobytes()) for part in received.cpu().split(sizes.tolist())]
        inboxes[self.rank] = outboxes[self.rank]
        return inboxes

    def work_apart(self, work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
        """`work(items)`. If a reward fails on one process, all of them raise, so that they can save a checkpoint."""
        results: list[R] = []
        failure = None
        with self.apart():
            try:
                results = list(work(items)) if items else []
            except REWARD_ERRORS as error:
                failure = error
        self._raise_any(failure)
        return results

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Every process enters this, and none communicates inside. An error on one is raised on all."""
        failure = None
        try:
            yield
        except RewardkitError as error:
            failure = error
        self._raise_any(failure)

    def _raise_any(self, failure: Exception | None) -> None:
        if first := next(filter(None, self.gather(failure)), None):
            raise first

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

    def register_sharded(self, module: ShardedModule) -> None:
        """From now on, a pass through `module` needs every process."""
        self._sharded.append(module)

    def release_sharded(self) -> None:
        """Let go of every sharded module, so that its memory can be freed."""
        self._sharded.clear()

    def await_turn(self, module: ShardedModule) -> None:
        """Inside `apart`, make idle passes through the modules that other processes need, until `module` is next."""
        while self._working_apart and self._next_pass(module) is not module:
            pass

    def _next_pass(self, wanted: ShardedModule | None) -> ShardedModule | None:
        """Agree on the next module, and make an idle pass through it unless it is `wanted`. None once all are done."""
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
        token = folder / self.broadcast(f".{uuid.uuid4().hex}.partial")
        if self.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            token.touch()
        self.wait()
        seen = self.gather(token.exists())
        token.unlink(missing_ok=True)
        if not all(seen):
            raise InputError(f"process {seen.index(False)} cannot see {folder}. Put it on a disk that all nodes share.")
