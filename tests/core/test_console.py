from rewardkit.core.console import WarnOnce, collected_warnings, muted


def test_each_holder_gives_a_warning_once():
    first, second = WarnOnce(), WarnOnce()
    with collected_warnings() as warnings:
        for warn_once in (first, first, second):
            warn_once("slow")
        first("3 rows are long", key="long")
        first("4 rows are long", key="long")
    assert warnings == ["slow", "slow", "3 rows are long"]


def test_a_muted_trial_pass_does_not_use_up_a_warning():
    warn_once = WarnOnce()
    with collected_warnings() as warnings:
        with muted():
            warn_once("slow")
        assert not warnings
        warn_once("slow")
    assert warnings == ["slow"]
