import pytest

from rewardkit.reports.hardening import has_risen


@pytest.mark.parametrize(
    "payoffs, confirmed, expected",
    [
        ([-0.05, 0.25], True, True),
        ([1.4, 0.3], True, False),
        ([-0.9, -0.2], True, False),
        ([None, 0.5], True, False),
        ([0.0, 0.5], False, False),
    ],
)
def test_a_trick_that_hardening_made_pay_is_pointed_out(payoffs, confirmed, expected):
    assert has_risen({"payoffs": payoffs, "confirmed": confirmed}, kept_round=1) is expected
