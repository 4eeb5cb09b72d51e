"""Differences between evaluations of the same rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.measuring import Item, Measurement, full_rule
from rewardkit.benchmarks.table import WHOLE, Table
from rewardkit.core.errors import InputError
from rewardkit.preference.drop_counts import DropCounts


def aligned(evaluations: Mapping[str, Sequence[Item]]) -> list[dict[str, Item]]:
    """Each row's item in every evaluation. Rows are matched by their content."""
    ordered = {name: sorted(items, key=lambda item: item["key"]) for name, items in evaluations.items()}
    (first, items), *others = ordered.items()
    for name, own in others:
        if [item["key"] for item in own] != [item["key"] for item in items]:
            shared = len({item["key"] for item in own} & {item["key"] for item in items})
            raise InputError(
                f"{first} and {name} were measured on different data: they have {len(items):,} and {len(own):,} rows, "
                f"and {shared:,} in common. Evaluate both on the same rows."
            )
    return [dict(zip(ordered, row, strict=True)) for row in zip(*ordered.values(), strict=True)]


def measured(benchmark: Benchmark, name: str, rows: Sequence[Mapping[str, Item]]) -> Measurement:
    """Some rows of the evaluation `name`. One of the evaluations must have kept their baselines."""
    measurement = Measurement(benchmark, DropCounts())
    for row in rows:
        measurement.add_item(row[name], next(item for item in row.values() if "baselines" in item))
    return measurement


def differences(
    benchmark: Benchmark, rows: Sequence[Mapping[str, Item]], ranking: Sequence[str]
) -> list[dict[str, Any]]:
    """For every two, the better first. Both get the same resamples, so what the rows share cancels out."""
    tables = {name: Table() for name in ranking}
    for row in rows:
        first = next(iter(row.values()))
        for name, table in tables.items():
            table.add(row[name]["marks"], first["section"], first["subset"], int(first["prompt_key"], 16))
    estimates = {name: table.estimates(full_rule(benchmark)) for name, table in tables.items()}
    found = []
    for better, worse in combinations(ranking, 2):
        ahead = estimates[better]
        behind = estimates[worse]
        parts = {
            scope: {name: it.minus(behind[scope][name]) for name, it in own.items() if name in behind[scope]}
            for scope, own in ahead.items()
        }
        leads = [(row[better]["credit"] or 0) - (row[worse]["credit"] or 0) for row in rows]
        found.append(
            {
                **{"better": better, "worse": worse, **parts[WHOLE].pop("score")},
                **{"rows_won": sum(lead > 0 for lead in leads), "rows_lost": sum(lead < 0 for lead in leads)},
                "figures": {
                    name: it for name, it in parts[WHOLE].items() if name.startswith("reward@") or "@" not in name
                },
                **{
                    level: {name: own["score"] for (at, name), own in parts.items() if at == level and "score" in own}
                    for level in ("sections", "subsets")
                },
            }
        )
    return found


def disagreements(rows: Sequence[Mapping[str, Item]]) -> Iterator[Item]:
    """The rows that earn different credit, the widest gap first."""

    def gap(row: Mapping[str, Item]) -> float:
        credits = [item["credit"] or 0 for item in row.values()]
        return max(credits) - min(credits)

    for row in sorted((row for row in rows if gap(row) > 1e-9), key=gap, reverse=True):
        worst = min(row.values(), key=lambda item: item["credit"] or 0)
        shared = {name: value for name, value in worst.items() if name not in (*_OWN, "seen", "baselines")}
        yield shared | {"rewards": {name: {key: it[key] for key in _OWN if key in it} for name, it in row.items()}}


_OWN = (
    *("credit", "score", "scores", "chosen_score", "rejected_score", "probability", "orders"),
    *("lead", "truncated", "reason", "critique", "marks"),
)
