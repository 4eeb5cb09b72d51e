"""Scoring each group as soon as it has been sampled, while others still are."""

import contextvars
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from rewardkit.core.joining import regroup
from rewardkit.core.reward import Reward
from rewardkit.core.types import Score
from rewardkit.rollouts.scoring import reads_whole_groups, score_here, score_trajectories
from rewardkit.rollouts.trajectory import Group

#: Groups that finish this close together are scored in one call, as each call may wait for a server.
GATHERING_SECONDS = 0.02


class EarlyScorer:
    """For a reward with no weights on this device. It gets one call at a time, for the oldest batch first."""

    def __init__(self, reward: Reward, has_thread: bool) -> None:
        """Without a thread of its own, it scores when the trainer's thread has nothing else to do."""
        self.reward = reward
        self.needs_whole_groups = reads_whole_groups(reward)
        self.has_thread = has_thread
        self._changed = threading.Condition()
        #: By the step that they are for: the groups that have been sampled, and how many more there will be.
        self._waiting: dict[int, list[tuple[Group, Future[list[Score]]]]] = {}
        self._unsampled: Counter[int] = Counter()
        self._step = 0
        self._is_closed = False
        if has_thread:
            context = contextvars.copy_context()  # which says where a judge keeps its answers
            threading.Thread(target=context.run, args=(self._serve,), name="rewardkit-scoring", daemon=True).start()

    def add(self, batch: Sequence[Future[Group]], step: int) -> list[Future[list[Score]]]:
        """The scores of each group of a step's batch."""
        scores: list[Future[list[Score]]] = [Future() for _ in batch]
        with self._changed:  # so that groups which are there already go in one call
            self._unsampled[step] += len(batch)
            for sampled, future in zip(batch, scores, strict=True):
                sampled.add_done_callback(partial(self._enqueue, step, future))
        return scores

    def begin_step(self, step: int) -> None:
        """A later step's batch waits until it is whole, as each call may cost a round trip to a judge."""
        with self._changed:
            self._step = step
            self._changed.notify()

    def when_idle(self) -> None:
        if not self.has_thread:
            self._score_waiting()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _enqueue(self, step: int, scores: Future[list[Score]], sampled: Future[Group]) -> None:
        with self._changed:
            self._unsampled -= Counter([step])
            if sampled.cancelled() or sampled.exception():
                scores.set_result([])  # whoever reads the group gets its error
            else:
                self._waiting.setdefault(step, []).append((sampled.result(), scores))
            self._changed.notify()

    def _ready_steps(self) -> list[int]:
        return [step for step in self._waiting if step <= self._step or not self._unsampled[step]]

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready_steps() or self._is_closed)
                self._changed.wait_for(lambda: self._is_closed, GATHERING_SECONDS)
                if self._is_closed:
                    return
            with suppress(BaseException):  # it is in the futures
                self._score_waiting()

    def _score_waiting(self) -> None:
        with self._changed:
            if not (steps := self._ready_steps()):
                return
            waiting = self._waiting.pop(min(steps))
        groups = [group for group, _ in waiting]
        try:
            scores = score_trajectories(partial(score_here, self.reward), self.reward, groups)
        except BaseException as error:
            for _, future in waiting:
                future.set_exception(error)
            if not isinstance(error, Exception):
                raise
            return
        for (_, future), own in zip(waiting, regroup(scores, [group.trajectories for group in groups]), strict=True):
            future.set_result(own)
