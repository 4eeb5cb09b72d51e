"""Differences between evaluations of the same rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.best_of_n import is_curve
from rewardkit.benchmarks.measuring import Item, Measurement, aggregator_for
from rewardkit.benchmarks.table import ALL_ROWS, MetricTable
from rewardkit.core.errors import InputError
from rewardkit.preference.drop_counts import DropCounts


def aligned(evaluations: Mapping[str, Sequence[Item]]) -> list[dict[str, Item]]:
    """Each row's item in every evaluation. Rows are matched by their content."""
    if rated := [name for name, items in evaluations.items() if items and "ratings" in items[0]]:
        raise InputError(
            f"{rated[0]} was measured on ratings, and compare takes pairs, lists and binary feedback. "
            "Each evaluation's own summary has its correlation, with an interval."
        )
    ordered = {name: sorted(items, key=lambda item: item["key"]) for name, items in evaluations.items()}
    (first, items), *others = ordered.items()
    for name, other_items in others:
        if [item["key"] for item in other_items] != [item["key"] for item in items]:
            common = len({item["key"] for item in other_items} & {item["key"] for item in items})
            raise InputError(
                f"{first} and {name} were measured on different data: they have {len(items):,} and "
                f"{len(other_items):,} rows, and {common:,} in common. Evaluate both on the same rows."
            )
    return [dict(zip(ordered, row, strict=True)) for row in zip(*ordered.values(), strict=True)]


def measured(benchmark: Benchmark, name: str, rows: Sequence[Mapping[str, Item]]) -> Measurement:
    """Measure the evaluation `name` again on `rows`. One of the evaluations must have stored their baselines."""
    measurement = Measurement(benchmark, DropCounts())
    for row in rows:
        measurement.add_item(row[name], next(item for item in row.values() if "baselines" in item))
    return measurement


def differences(
    benchmark: Benchmark, rows: Sequence[Mapping[str, Item]], ranking: Sequence[str]
) -> list[dict[str, Any]]:
    """The paired difference of every two evaluations, the better first.

    Both get the same resamples, so the difficulty of the rows cancels out.
    """
    tables = {name: MetricTable() for name in ranking}
    for row in rows:
        first = next(iter(row.values()))
        for name, table in tables.items():
            table.add(row[name]["marks"], first["section"], first["subset"], int(first["prompt_key"], 16))
    estimates = {name: table.estimates(aggregator_for(benchmark)) for name, table in tables.items()}
    results = []
    for better, worse in combinations(ranking, 2):
        of_better = estimates[better]
        of_worse = estimates[worse]
        parts = {
            scope: {
                name: estimate.minus(of_worse[scope][name])
                for name, estimate in by_name.items()
                if name in of_worse[scope]
            }
            for scope, by_name in of_better.items()
        }
        margins = [(row[better]["credit"] or 0) - (row[worse]["credit"] or 0) for row in rows]
        results.append(
            {
                "better": better,
                "worse": worse,
                **parts[ALL_ROWS].pop("score"),
                "rows_won": sum(margin > 0 for margin in margins),
                "rows_lost": sum(margin < 0 for margin in margins),
                "figures": {
                    name: difference
                    for name, difference in parts[ALL_ROWS].items()
                    if name.startswith("reward@") or not is_curve(name)
                },
                **{
                    level: {
                        name: part["score"] for (at, name), part in parts.items() if at == level and "score" in part
                    }
                    for level in ("sections", "subsets")
                },
            }
        )
    return results


def disagreements(rows: Sequence[Mapping[str, Item]]) -> Iterator[Item]:
    """The rows on which the rewards earn different credit, the largest difference first."""

    def credit_range(row: Mapping[str, Item]) -> float:
        credits = [item["credit"] or 0 for item in row.values()]
        return max(credits) - min(credits)

    for row in sorted((row for row in rows if credit_range(row) > 1e-9), key=credit_range, reverse=True):
        worst = min(row.values(), key=lambda item: item["credit"] or 0)
        shared = {name: value for name, value in worst.items() if name not in (*_KEYS_OF_A_REWARD, "seen", "baselines")}
        yield shared | {
            "rewards": {
                name: {key: item[key] for key in _KEYS_OF_A_REWARD if key in item} for name, item in row.items()
            }
        }


_KEYS_OF_A_REWARD = (
    *("credit", "score", "scores", "chosen_score", "rejected_score", "probability", "orders"),
    *("lead", "truncated", "reason", "critique", "marks"),
)
