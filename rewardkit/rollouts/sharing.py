"""Sharing the work on a step's rollouts among processes.

Each group has a home process, which alone keeps its tokens. A process with more than its part of some costly work hands
the surplus on, and gets the results back. So what it receives is bounded by its own work, however many others there
are.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from rewardkit.core.joining import regroup
from rewardkit.engine.distributed.context import DistributedContext, even_ranges
from rewardkit.preference.disk_dataset import chunks

T = TypeVar("T")
R = TypeVar("R")


def map_groups(
    distributed: DistributedContext,
    work: Callable[[Sequence[list[T]]], Sequence[Sequence[R]]],
    groups: Sequence[Sequence[T]],
    size_of: Callable[[list[T]], int],
    can_split: bool = True,
) -> list[list[R]]:
    """`work(groups)`, which has a result for each member. Groups are split if they are too few to go round."""
    members = sum(distributed.gather(sum(map(len, groups))))
    # About two pieces for each process leave room to even out their sizes. A lone process splits nothing.
    longest = max(1, members // (2 * distributed.size - 1) if can_split else members)
    pieces = [piece for group in groups for piece in chunks(group, longest)]
    results = distributed.map_local(work, pieces, map(size_of, pieces))
    return regroup(list(chain.from_iterable(results)), groups)


def map_over_step(
    distributed: DistributedContext, work: Callable[[list[T]], Sequence[R]], items: Sequence[T]
) -> list[R]:
    """For small items, such as rewards: `work` sees those of all processes, and each keeps the results of its own."""
    everything = distributed.concatenate(items)
    results = work(everything) if everything else []
    return [results[index] for index in distributed.ranges(len(items))[distributed.rank]]


def one_after_another(distributed: DistributedContext, firsts: Sequence[T], seconds: Sequence[T]) -> list[T]:
    """This process's part of all the `firsts` and then all the `seconds`, so their order is that of a lone process."""
    first_homes = distributed.ranges(len(firsts))
    second_homes = distributed.ranges(len(seconds))
    offset = first_homes[-1].stop
    held = dict(zip(first_homes[distributed.rank], firsts, strict=True))
    held |= {offset + index: item for index, item in zip(second_homes[distributed.rank], seconds, strict=True)}
    return distributed.redistribute(held, even_ranges(offset + second_homes[-1].stop, distributed.size))
