import pytest

from rewardkit.verifiers.workers import CallFailed, Workers


def test_waiting_costs_a_call_none_of_its_time():
    assert Workers("time:sleep", warm_up=[0]).call(0.6, timeout=0.3) is None


def test_the_cpu_limit_holds_inside_one_c_call():
    workers = Workers("builtins:pow", warm_up=[2, 2])
    with pytest.raises(CallFailed, match="timed out"):
        workers.call(9, 9**9, timeout=0.1)
    assert workers.call(2, 3, timeout=60) == 8
