"""Functions of the margin between two scores. Apart from `statistics`, so that reading a file needs no numpy."""

import math


def credit(margin: float) -> float:
    """A pair's accuracy when its better response leads by `margin`: 1 if positive, 0 if negative, 0.5 for a tie."""
    return 0.5 if margin == 0 else float(margin > 0)


def sigmoid(margin: float) -> float:
    return (1 + math.tanh(margin / 2)) / 2
