"""Whether a reward that is 80% sure is right 80% of the time."""

from typing import Any

import numpy as np

BINS = 10


class Calibration:
    def __init__(self) -> None:
        self._sums = np.zeros((BINS, 3))  # pairs, confidence, rightness
        self._squares = 0.0
        self._is_graded = False

    def add(self, chance: float, true_chance: float) -> None:
        """Both are for the same response of a pair."""
        # A reward that cannot decide is right half the time, whichever response the data lists first.
        rightness = 0.5 if chance == 0.5 else true_chance if chance > 0.5 else 1 - true_chance
        confidence = max(chance, 1 - chance)
        self._sums[min(int((confidence - 0.5) * 2 * BINS), BINS - 1)] += (1, confidence, rightness)
        self._squares += true_chance * (1 - chance) ** 2 + (1 - true_chance) * chance**2
        self._is_graded |= chance not in (0, 0.25, 0.5, 0.75, 1)

    def summary(self) -> dict[str, Any] | None:
        """`is_graded` is false for a reward that only names a winner, in one order or two."""
        if not (pairs := self._sums[:, 0].sum()):
            return None
        return {
            "error": float(abs(self._sums[:, 1] - self._sums[:, 2]).sum() / pairs),
            "brier": self._squares / float(pairs),
            "is_graded": self._is_graded,
            "bins": [
                {"pairs": int(count), "confidence": sure / count, "accuracy": right / count}
                for count, sure, right in self._sums.tolist()
                if count
            ],
        }
