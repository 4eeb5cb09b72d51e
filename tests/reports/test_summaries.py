import pytest

from rewardkit.reports.hardening import has_risen
from rewardkit.reports.summaries import held_out_figures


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


def test_held_out_responses_with_no_score_are_counted():
    rows = dict(held_out_figures({"reward": 0.5, "failed": 0}, {"reward": 0.9, "failed": 3}, "Held-out"))
    assert rows["Held-out unscored"].startswith("0 -> 3 responses")
    assert "Held-out unscored" not in dict(held_out_figures({}, {"reward": 0.9, "failed": 0}, "Held-out"))
