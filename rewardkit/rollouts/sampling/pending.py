"""A batch that is being sampled, and perhaps scored."""

from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from rewardkit.core.types import Score
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.rollouts.sampling.early_scoring import EarlyScorer
from rewardkit.rollouts.trajectory import Group

T = TypeVar("T")
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class PendingBatch:
    """Every process calls `groups` and `scores`, and gets those of the prompts whose home it is."""

    distributed: DistributedContext
    prompts: Sequence[EncodedRow]
    count: int
    homes: Sequence[range]
    #: Which of all the batch's responses this process samples, and those in pieces that each have one prompt.
    indices: range
    pieces: list[Future[Group]]
    scorer: EarlyScorer | None = None
    piece_scores: Sequence[Future[list[Score]]] = ()

    def groups(self) -> list[Group]:
        trajectories = iter(self._at_home(piece.trajectories for piece in self._results(self.pieces)))
        prompts = map(self.prompts.__getitem__, self.homes[self.distributed.rank])
        return [Group(prompt, [next(trajectories) for _ in range(self.count)]) for prompt in prompts]

    def scores(self) -> list[Score]:
        """For each trajectory of `groups`."""
        return self._at_home(self._results(self.piece_scores))

    def wait_for_scores(self) -> None:
        """Any error stays where it is, until the batch's own step."""
        wait(self.piece_scores)

    def cancel(self) -> None:
        for piece in self.pieces:
            piece.cancel()

    def _results(self, futures: Sequence[Future[Any]]) -> list[Any]:
        with self.distributed.failing_together():
            while True:
                done, waiting = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not waiting:
                    break
                if self.scorer:
                    self.scorer.when_idle()
        return [future.result() for future in futures]

    def _at_home(self, pieces: Iterable[Sequence[T]]) -> list[T]:
        held = dict(zip(self.indices, chain.from_iterable(pieces), strict=True))
        wanted = [range(home.start * self.count, home.stop * self.count) for home in self.homes]
        return self.distributed.redistribute(held, wanted)
