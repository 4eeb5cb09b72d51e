"""What a gap between two scores is worth. Apart from `statistics`, so that reading a file needs no numpy."""

import math


def credit(gap: float) -> float:
    """For a pair whose better response leads by `gap`. A tie earns half, as a coin would."""
    return 0.5 if gap == 0 else float(gap > 0)


def sigmoid(gap: float) -> float:
    return (1 + math.tanh(gap / 2)) / 2
