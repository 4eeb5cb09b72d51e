"""The losses of reward models, against numbers worked by hand."""

import pytest
from torch import tensor

from rewardkit.preference.rows import Row
from rewardkit.reward_models.losses import class_weights, row_loss


@pytest.mark.parametrize(
    ("probability", "margin", "center", "expected"),
    [(1, 0, 0, 0.126928), (1, 1.5, 0, 0.474077), (0.5, 0, 0, 1.126928), (0.75, 0, 0, 0.626928), (1, 0, 0.1, 1.726928)],
)
def test_bradley_terry(probability, margin, center, expected):
    row = Row("pair", "plain pairs", "Q", ("a", "b"), p_first=probability, margin=margin)
    assert float(row_loss(row, tensor([3.0, 1.0]), {}, center)) == pytest.approx(expected, abs=1e-6)


def test_class_weights():
    assert class_weights(desirable=8, undesirable=2) == {True: 0.625, False: 2.5}
