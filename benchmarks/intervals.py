"""How often eval's 95% interval holds the true accuracy, on simulated data whose prompts repeat."""

import argparse

import numpy as np

from rewardkit.benchmarks.table import ALL_ROWS, MetricTable
from rewardkit.benchmarks.user_data import UserData
from rewardkit.core.statistics import wilson

#: (prompts, the most rows of one prompt, the true accuracy)
CASES = [(20, 8, 0.7), (40, 8, 0.7), (100, 4, 0.5), (100, 9, 0.9), (300, 6, 0.65), (200, 1, 0.8)]


def coverage(prompts: int, most_rows: int, accuracy: float, trials: int) -> dict[str, float]:
    """Each prompt has its own accuracy, from a beta distribution that makes its rows correlate at 1/3."""
    random = np.random.default_rng(0)
    aggregate = UserData().aggregate
    covered = []
    for _ in range(trials):
        table = MetricTable()
        for prompt, ease in enumerate(random.beta(2 * accuracy, 2 * (1 - accuracy), prompts)):
            for credit in random.random(random.integers(1, most_rows + 1)) < ease:
                table.add({"credit": credit, "pairs": 1}, "", "", prompt)
        estimate = table.estimates(aggregate)[ALL_ROWS]["score"]
        covered.append(
            [low <= accuracy <= high for low, high in (estimate.interval, wilson(estimate.value, estimate.trials))]
        )
    return dict(zip(("prompts", "rows"), np.mean(covered, axis=0).tolist(), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    for case in CASES:
        covered = coverage(*case, trials)
        print(case, "resampling prompts: {prompts:.1%}; taking rows as independent: {rows:.1%}".format(**covered))
