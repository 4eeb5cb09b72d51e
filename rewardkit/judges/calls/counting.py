"""The number of calls that a command will make, found by doing its asking with stand-ins for its rewards."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rewardkit.core.console import log, muted
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.loading.unloaded import LeftOut, left_out
from rewardkit.core.reward import Reward, score_groups
from rewardkit.core.storage import output_lock
from rewardkit.engine.distributed.launch import process_count
from rewardkit.judges.stand_ins import Questions, StandIns, judges_in
from rewardkit.preference.rows import Row
from rewardkit.reports import call_summaries

if TYPE_CHECKING:
    from rewardkit.engine.distributed.processes import ProcessGroup

#: The part of a count that an ensemble spends as it loads.
AT_LOAD = "on reference rows"
#: Responses that are not written yet. They differ, and pass a step judge's `format_gate`.
_PLACEHOLDERS = [f"<answer>\\boxed{{{number}}}</answer>" for number in (1, 2)]


@dataclass(frozen=True)
class Counted:
    """A planned reward, built without weights or generators."""

    unloaded: Reward
    stand_in: Reward
    has_judge: bool
    #: Whether `unloaded` describes itself as the loaded reward will, so that a journal knows it.
    is_identical: bool
    calls_at_load: int


class CallCount:
    """A command makes one before it claims its output, adds its work, and announces the sum."""

    def __init__(self, dry_run: bool) -> None:
        self.dry_run = dry_run
        if dry_run:
            output_lock.begin_dry_run()
        self.is_bound = False
        self._parts = Counter[str]()
        self._cached = 0
        self._has_judge = False
        self._servers: list[str] = []
        self._questions = Questions()
        self._stand_ins = StandIns(self._questions)
        self._counted: dict[int, tuple[RewardBuilder, Counted]] = {}

    def counted(self, planned: RewardBuilder) -> Counted:
        if id(planned) not in self._counted:
            self._counted[id(planned)] = planned, self._build(planned)
        return self._counted[id(planned)][1]

    def add(self, planned: RewardBuilder, ask: Callable[[Reward], Any], team: "ProcessGroup", part: str = "") -> None:
        """For known responses. `ask` puts the command's questions to the reward, in the command's own batches.

        All processes call it.
        """
        counted = self.counted(planned)
        if not counted.has_judge:
            return
        before = self._questions.calls.total(), len(self._questions.cached)
        with muted():
            if isinstance(asked := ask(counted.stand_in), Iterator):
                deque(asked, maxlen=0)
        own = self._questions.calls.total() - before[0], len(self._questions.cached) - before[1]
        for calls, cached in team.gather(own):
            self._parts[part] += calls
            self._cached += cached
        self.is_bound |= team.size > 1  # one process may find another's answer in the cache

    def add_unknown(self, planned: RewardBuilder, groups: Iterable[tuple[Row, int, int]], part: str = "") -> None:
        """For responses that are not known: each entry is a row, the size of a group, and how many such groups."""
        if self.counted(planned).has_judge:
            self.add_calls(sum(count * self.cost(planned, row, size) for row, size, count in groups), part, True)

    def add_calls(self, calls: int, part: str = "", is_bound: bool = False) -> None:
        if calls:
            self._parts[part] += calls
            self.is_bound |= is_bound

    def cost(self, planned: RewardBuilder, row: Row, size: int) -> int:
        """The most calls for one group of responses to the row. A pair is enough to tell, whatever the size."""
        questions = self._questions
        before = questions.calls.copy()
        questions.are_known = False
        score_groups(self.counted(planned).stand_in, [list(map(row.sample, _PLACEHOLDERS))])
        questions.are_known = True
        for_a_pair = questions.calls - before
        questions.calls = before
        return for_a_pair[False] // 2 * size + for_a_pair[True] * math.comb(size, 2)

    def announce(self) -> None:
        """A dry run has the number in its result instead."""
        if not self.dry_run and (self._has_judge or self._parts.total()):
            for label, text in call_summaries.calls(self.summary()):
                log.info(f"{label}: {text}")

    def summary(self) -> dict[str, Any]:
        return {
            "calls": self._parts.total(),
            "at_most": self.is_bound or self._stand_ins.has_cascade,
            "cached": self._cached,
            "calls_by_part": {part: calls for part, calls in self._parts.items() if part},
            "has_judge": self._has_judge,
            "called_by_own_code": sorted(set(self._stand_ins.users_code)),
            "servers_not_asked": sorted(set(self._servers)),
        }

    def _build(self, planned: RewardBuilder) -> Counted:
        token = left_out.set(missing := LeftOut())
        try:
            with muted():
                unloaded = planned()
        finally:
            left_out.reset(token)
        before = self._questions.calls.total()
        for reward, groups in missing.scoring:
            with muted():
                score_groups(self._stand_ins.of(reward), groups)
        at_load = self._questions.calls.total() - before
        if at_load:
            self.add_calls(at_load * process_count(), AT_LOAD, process_count() > 1)
        has_judge = bool(judges_in(unloaded))
        self._has_judge |= has_judge
        self._servers += missing.servers
        return Counted(unloaded, self._stand_ins.of(unloaded), has_judge, missing == LeftOut(), at_load)
