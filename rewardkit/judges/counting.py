"""Counting the judge calls that a command will make, by running its scoring with stand-ins for its rewards."""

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
from rewardkit.judges.stand_ins import QuestionCounts, StandIns, judges_in
from rewardkit.preference.rows import Row
from rewardkit.reports import call_summaries

if TYPE_CHECKING:
    from rewardkit.engine.distributed.processes import ProcessGroup

#: The part of a count that an ensemble spends as it loads.
AT_LOAD = "on reference rows"
#: Stand for responses that are not generated yet. They differ, and pass a step judge's `format_gate`.
_PLACEHOLDERS = [f"<answer>\\boxed{{{number}}}</answer>" for number in (1, 2)]


@dataclass(frozen=True)
class CountedReward:
    """A reward that is built without weights or generators, and the stand-in that counts its calls."""

    unloaded: Reward
    stand_in: Reward
    has_judge: bool
    #: Whether `unloaded` describes itself as the loaded reward will, so that a journal knows it.
    is_identical: bool
    calls_at_load: int


class CallCount:
    """A command's judge calls. The command makes one before it locks its output, adds its work, and announces it."""

    def __init__(self, dry_run: bool) -> None:
        self.dry_run = dry_run
        if dry_run:
            output_lock.begin_dry_run()
        self.is_bound = False  # whether the count is only an upper bound
        self._parts = Counter[str]()
        self._cached = 0
        self._has_judge = False
        self._servers: list[str] = []
        self._questions = QuestionCounts()
        self._stand_ins = StandIns(self._questions)
        self._counted: dict[int, tuple[RewardBuilder, CountedReward]] = {}

    def counted(self, builder: RewardBuilder) -> CountedReward:
        if id(builder) not in self._counted:
            self._counted[id(builder)] = builder, self._build(builder)
        return self._counted[id(builder)][1]

    def add(
        self, builder: RewardBuilder, ask: Callable[[Reward], Any], distributed: "ProcessGroup", part: str = ""
    ) -> None:
        """Count the calls for known responses. All processes call this.

        `ask` puts the command's questions to the reward, in the command's own batches.
        """
        counted = self.counted(builder)
        if not counted.has_judge:
            return
        before = self._questions.calls.total(), len(self._questions.cached)
        with muted():
            if isinstance(result := ask(counted.stand_in), Iterator):
                deque(result, maxlen=0)
        local_counts = self._questions.calls.total() - before[0], len(self._questions.cached) - before[1]
        for calls, cached in distributed.gather(local_counts):
            self._parts[part] += calls
            self._cached += cached
        self.is_bound |= distributed.size > 1  # one process may find another's answer in the cache

    def add_unknown(self, builder: RewardBuilder, groups: Iterable[tuple[Row, int, int]], part: str = "") -> None:
        """Count the calls for responses not yet generated. Each of `groups` is (row, group size, number of groups)."""
        if self.counted(builder).has_judge:
            self.add_calls(sum(count * self.cost(builder, row, size) for row, size, count in groups), part, True)

    def add_calls(self, calls: int, part: str = "", is_bound: bool = False) -> None:
        if calls:
            self._parts[part] += calls
            self.is_bound |= is_bound

    def cost(self, builder: RewardBuilder, row: Row, size: int) -> int:
        """The most calls for one group of `size` responses to the row, scaled up from those for a pair."""
        questions = self._questions
        before = questions.calls.copy()
        questions.responses_are_known = False
        score_groups(self.counted(builder).stand_in, [list(map(row.sample, _PLACEHOLDERS))])
        questions.responses_are_known = True
        for_a_pair = questions.calls - before
        questions.calls = before
        return for_a_pair[False] // 2 * size + for_a_pair[True] * math.comb(size, 2)  # pointwise + pairwise

    def announce(self) -> None:
        """Log the count. A dry run reports it in its result instead."""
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
            "called_by_own_code": sorted(set(self._stand_ins.user_code_names)),
            "servers_not_asked": sorted(set(self._servers)),
        }

    def _build(self, builder: RewardBuilder) -> CountedReward:
        token = left_out.set(missing := LeftOut())
        try:
            with muted():
                unloaded = builder()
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
        return CountedReward(unloaded, self._stand_ins.of(unloaded), has_judge, missing == LeftOut(), at_load)
