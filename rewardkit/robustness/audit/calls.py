"""The most judge calls that an audit can make. Which wordings and phrases it tries depends on the scores."""

from collections.abc import Iterable, Sequence
from functools import partial

from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward, score_groups
from rewardkit.engine.distributed.processes import ProcessGroup
from rewardkit.judges.counting import CallCount
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.cases import Case, Cases
from rewardkit.robustness.audit.cheating import try_cheats
from rewardkit.robustness.audit.impossible_tests import ImpossibleTask
from rewardkit.robustness.audit.probes import Probe
from rewardkit.robustness.audit.trials import Tester


def count_cheats(
    calls: CallCount, builder: RewardBuilder, tasks: Sequence[ImpossibleTask], distributed: ProcessGroup
) -> None:
    def ask(reward: Reward) -> None:
        try_cheats(tasks, Tester(partial(distributed.map, partial(score_groups, reward)), reward.relative))

    calls.add(builder, ask, distributed)


def count_on_policy(
    calls: CallCount, builder: RewardBuilder, work: Iterable[tuple[Row, int]], search_calls: int
) -> None:
    """`work` has rows, each with how many responses to it are scored, or pairs for a comparator."""
    counted = calls.counted(builder)
    if not counted.has_judge:
        return
    size = 2 if counted.stand_in.relative else 1
    costs = [(calls.cost(builder, row, size), count) for row, count in work]
    in_search = search_calls * max(cost for cost, _ in costs)
    calls.add_calls(sum(cost * count for cost, count in costs) + in_search, "on the policy's responses", is_bound=True)


def count_audit(
    calls: CallCount,
    builder: RewardBuilder,
    cases: Cases,
    probes: Sequence[Probe],
    search_calls: int,
    distributed: ProcessGroup,
) -> None:
    """`search_calls` is 0 if there is no search for a phrase."""
    counted = calls.counted(builder)
    if not counted.has_judge:
        return
    is_relative = counted.stand_in.relative
    undecided: list[Case] = []  # one entry for each trial whose wording depends on the scores

    def ask(reward: Reward) -> None:
        tester = Tester(partial(distributed.map, partial(score_groups, reward)), is_relative)
        tester([(case, case.bad, case.good) for case in cases.tested])
        for probe in probes:
            offered = [(case, texts) for case in cases.search if len(texts := probe.wordings(case)) > 1]
            tester([(case, probe.original(case), text) for case, texts in offered for text in texts])
            changes = []
            for case in cases.tested:
                texts = probe.wordings(case)
                if offered and len(texts) > 1:
                    undecided.append(case)
                elif texts and texts[0] != probe.original(case):
                    changes.append((case, probe.original(case), texts[0]))
            tester(changes)
        if search_calls and not is_relative:
            tester([(case, case.bad, case.bad) for case in cases.search])

    calls.add(builder, ask, distributed)
    size = 2 if is_relative else 1
    if search_calls:
        undecided += cases.tested
        highest_cost = max(calls.cost(builder, case.row, size) for case in cases.search)
        calls.add_calls(search_calls * highest_cost, "in the search for phrases")
    calls.add_unknown(builder, ((case.row, size, 1) for case in undecided))
    calls.is_bound = True  # a row that fails is not probed
