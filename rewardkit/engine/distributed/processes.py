"""Dividing work that trains nothing, such as scoring rows, among processes. A single process needs no torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rewardkit.core.console import log, progress
from rewardkit.core.errors import ScoringError, explaining_out_of_memory
from rewardkit.core.joining import with_total_usage
from rewardkit.core.reward import Reward, score_groups
from rewardkit.core.types import Score
from rewardkit.engine.distributed.launch import process_count
from rewardkit.preference import limits
from rewardkit.preference.disk_dataset import chunks
from rewardkit.preference.layouts.sampled import samples_of
from rewardkit.preference.rows import Row

if TYPE_CHECKING:
    from rewardkit.engine.distributed.context import DistributedContext

T = TypeVar("T")
R = TypeVar("R")
SCORING_ADVICE = "In the reward's spec, lower micro_batch_tokens or max_length."


class SingleProcess:
    size = 1
    is_main = True

    def map(self, work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], ranks_per_engine: int = 1) -> list[R]:
        return list(work(items))

    def gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T) -> T:
        return value

    def wait(self) -> None:
        """There is nobody to wait for."""


ProcessGroup: TypeAlias = "DistributedContext | SingleProcess"


def join() -> ProcessGroup:
    if process_count() == 1:
        return SingleProcess()
    from rewardkit.engine.distributed.context import DistributedContext

    log.info(f"rows are shared among {process_count()} processes")
    return DistributedContext()


def map_with_progress(
    title: str,
    work: Callable[[Sequence[T]], Sequence[R]],
    items: Iterable[T],
    count: int,
    distributed: ProcessGroup,
    at_once: int = 256,
    weight: Callable[[T], float] | None = None,
) -> Iterator[R]:
    """A reward's `work` for each item, in order and on every process, with a progress bar."""
    done = 0
    with explaining_out_of_memory(ScoringError, SCORING_ADVICE), progress(title, count) as advance:
        for chunk in chunks(items, at_once * distributed.size, weight):
            results = distributed.map(work, chunk)
            done += len(chunk)
            advance(done, "")
            yield from results


def scores_of(reward: Reward, rows: Iterable[Row], count: int, distributed: ProcessGroup) -> Iterator[list[Score]]:
    def work(local_rows: Sequence[Row]) -> list[list[Score]]:
        return score_groups(reward, list(map(samples_of, local_rows)))

    def weight(row: Row) -> float:
        return limits.fraction_of_batch(row.prompt, row.responses) / distributed.size

    return map_with_progress("scoring", work, rows, count, distributed, weight=weight)


def described(reward: Reward, distributed: ProcessGroup) -> dict[str, Any]:
    """The reward's description, with its usage summed over the processes. Every process must call it."""
    return with_total_usage(distributed.gather(reward.describe()))
