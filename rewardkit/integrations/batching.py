"""Gathering many callers' samples into batches. The reward is only ever called from one thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

from rewardkit.core.comparing import in_both_orders
from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import BudgetError, ScoringError
from rewardkit.core.joining import regroup
from rewardkit.core.loading.functions import failed_score
from rewardkit.core.reward import Reward, checked_scores, score_groups
from rewardkit.core.types import Score, Verdict

Kind = Literal["samples", "groups", "pairs"]
BATCH_SIZE = 256
#: Callers that were just answered come back at once, so the next batch waits for this fraction of the last one's time.
LINGER_FRACTION = 0.05
MAX_LINGER_SECONDS = 0.05


def rows_in(kind: Kind, items: Sequence[Any]) -> int:
    """The number of responses in these samples, groups or pairs."""
    return len(items) if kind == "samples" else sum(map(len, items))


def failed(kind: Kind, item: Any, reason: str | None, response_fault: bool = False) -> Any:
    """The answer for a sample, group or pair that could not be scored."""
    if kind == "pairs":
        return Verdict(None, reason, response_fault=response_fault)
    failure = Score(None, reason, response_fault=response_fault)
    return failure if kind == "samples" else [failure] * len(item)


@dataclass
class _Job:
    kind: Kind
    items: Sequence[Any]
    rows: int
    future: Future[list[Any]] = field(default_factory=Future)


class Batcher:
    def __init__(
        self, reward: Reward, size: int = BATCH_SIZE, observe: Callable[[int, float], Any] | None = None
    ) -> None:
        """`observe` is told the rows and the seconds of each batch."""
        self.reward = reward
        self.size = size
        self.observe = observe
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._warn_once = WarnOnce()
        self._is_working = False
        self._last_seconds = 0.0

    def submit(self, kind: Kind, items: Sequence[Any]) -> Future[list[Any]]:
        """A score for each sample, a list of them for each group, or a verdict for each pair."""
        job = _Job(kind, items, rows_in(kind, items))
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
            if not self._is_working:
                self._is_working = True
                threading.Thread(target=self._work, daemon=True).start()
        job.future.add_done_callback(self._forget_if_cancelled)
        return job.future

    def _forget_if_cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():
            with self._changed:
                self._jobs = deque(job for job in self._jobs if job.future is not future)

    def _work(self) -> None:
        while (jobs := self._take()) is not None:
            if jobs:
                self._run(jobs)

    def _take(self) -> list[_Job] | None:
        """The jobs of the next batch. None, after 5 idle seconds, ends the thread so that the reward can be freed."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._jobs, timeout=5):
                self._is_working = False
                return None
            linger = min(LINGER_FRACTION * self._last_seconds, MAX_LINGER_SECONDS)
            self._changed.wait_for(lambda: sum(job.rows for job in self._jobs) >= self.size, timeout=linger)
            taken = list[_Job]()
            remaining = deque[_Job]()
            rows = 0
            for job in self._jobs:
                fits = not taken or (job.kind == taken[0].kind and rows + job.rows <= self.size)
                (taken if fits else remaining).append(job)
                rows += job.rows * fits
            self._jobs = remaining
        return [job for job in taken if job.future.set_running_or_notify_cancel()]

    def _run(self, jobs: list[_Job]) -> None:
        start = time.perf_counter()
        try:
            answers = self._answers(jobs[0].kind, [item for job in jobs for item in job.items])
        except BaseException as error:
            for job in jobs:
                if isinstance(error, ScoringError) and len(jobs) > 1:
                    self._run([job])  # it stops only the callers whose rows cause it
                else:
                    job.future.set_exception(error)
            return
        self._last_seconds = time.perf_counter() - start
        if self.observe:
            self.observe(sum(job.rows for job in jobs), self._last_seconds)
        for job, job_answers in zip(jobs, regroup(answers, [job.items for job in jobs]), strict=True):
            job.future.set_result(job_answers)

    def _answers(self, kind: Kind, items: list[Any]) -> list[Any]:
        """An answer for each item.

        A batch that raises is halved until the item at fault stands alone. An error that is meant to stop a run is
        raised.
        """
        try:
            if kind == "samples":
                return checked_scores(self.reward, self.reward.score(items), len(items)) if items else []
            return in_both_orders(self.reward, items) if kind == "pairs" else score_groups(self.reward, items)
        except (BudgetError, ScoringError):
            raise
        except (Exception, SystemExit) as error:
            failure = failed_score(error)
            warning = f"{self.reward.name} raised {failure.reason!r}. The rows at fault are left unscored"
            self._warn_once(warning, key=type(error).__name__)
        if len(items) == 1:
            return [failed(kind, items[0], failure.reason, failure.response_fault)]
        half = len(items) // 2
        return self._answers(kind, items[:half]) + self._answers(kind, items[half:])
