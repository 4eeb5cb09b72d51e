"""How work is evened out over many processes."""

import random

from hypothesis import given
from hypothesis import strategies as st

from rewardkit.engine.distributed.context import even_ranges, rebalanced


def test_64_processes_are_all_busy_with_16_groups_of_8():
    lengths = [random.Random(index).randint(200, 600) for index in range(128)]
    homes = [range(8 * groups.start, 8 * groups.stop) for groups in even_ranges(16, 64)]
    totals = [sum(lengths[index] for index in part) for part in rebalanced(lengths, homes)]
    assert min(totals) > 0
    assert max(totals) < 1.3 * sum(lengths) / 64


def test_work_that_is_even_already_stays_at_home():
    assert rebalanced([3, 1, 2, 2], [range(2), range(2, 4)]) == [[0, 1], [2, 3]]


@given(st.lists(st.integers(1, 100), max_size=40), st.integers(1, 9), st.integers(1, 9))
def test_each_item_is_worked_on_once_and_no_process_is_over_by_more_than_one(sizes, holders, processes):
    homes = even_ranges(len(sizes), holders) + [range(0)] * processes
    parts = rebalanced(sizes, homes)
    assert sorted(index for part in parts for index in part) == list(range(len(sizes)))
    assert max(sum(sizes[index] for index in part) for part in parts) <= sum(sizes) / len(homes) + max(sizes, default=0)
