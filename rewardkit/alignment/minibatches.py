"""Cutting a step's training samples into minibatches, when each process holds only some of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from rewardkit.engine.distributed.context import DistributedContext, rebalanced

T = TypeVar("T")


class SampleSize(NamedTuple):
    """What every process knows of a training sample."""

    tokens: int
    denominator: float
    is_idle: bool = False
    has_gradient: bool = True


def minibatches(
    distributed: DistributedContext,
    samples: Sequence[T],
    sizes: Sequence[SampleSize],
    count: int,
    random: np.random.Generator,
) -> Iterator[tuple[list[T], float]]:
    """For each of `count` random minibatches: this process's part, evened out by tokens, and the whole's denominator.

    `samples` are this process's own, and `sizes` those of all processes.
    """
    homes = distributed.ranges(len(samples))
    held = dict(zip(homes[distributed.rank], samples, strict=True))
    for minibatch in filter(len, np.array_split(random.permutation(len(sizes)), count)):
        indices = minibatch.tolist()
        active = [index for index in indices if not sizes[index].is_idle] or indices[:1]
        at_home = [[n for n, index in enumerate(active) if index in home] for home in homes]
        parts = rebalanced([sizes[index].tokens for index in active], at_home)
        local_samples = distributed.redistribute(held, [[active[n] for n in part] for part in parts])
        yield local_samples, sum(sizes[index].denominator for index in indices)
