"""Expected calibration error and Brier score: whether a reward that is 80% confident is right 80% of the time."""

from typing import Any

import numpy as np

BINS = 10


class Calibration:
    def __init__(self) -> None:
        self._sums = np.zeros((BINS, 3))  # pairs, confidence, accuracy
        self._squared_error = 0.0
        self._is_graded = False

    def add(self, probability: float, true_probability: float) -> None:
        """The predicted and the labelled probability that one response of a pair is the better one."""
        # A reward that cannot decide is right half the time, whichever response the data lists first.
        accuracy = 0.5 if probability == 0.5 else true_probability if probability > 0.5 else 1 - true_probability
        confidence = max(probability, 1 - probability)
        self._sums[min(int((confidence - 0.5) * 2 * BINS), BINS - 1)] += (1, confidence, accuracy)
        self._squared_error += true_probability * (1 - probability) ** 2 + (1 - true_probability) * probability**2
        self._is_graded |= probability not in (0, 0.25, 0.5, 0.75, 1)

    def summary(self) -> dict[str, Any] | None:
        """`is_graded` is false for a reward that only names a winner, in one order or two."""
        if not (pairs := self._sums[:, 0].sum()):
            return None
        return {
            "error": float(abs(self._sums[:, 1] - self._sums[:, 2]).sum() / pairs),
            "brier": self._squared_error / float(pairs),
            "is_graded": self._is_graded,
            "bins": [
                {"pairs": int(count), "confidence": confidence / count, "accuracy": accuracy / count}
                for count, confidence, accuracy in self._sums.tolist()
                if count
            ],
        }
