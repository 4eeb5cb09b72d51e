"""Item metrics as arrays, so that one aggregation gives both a statistic and its bootstrap interval."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rewardkit.core.statistics import Z_95, Interval, hull, percentiles, resamples, wilson

Level = Literal["sections", "subsets"]
#: All rows are (None, "").
Scope = tuple[Level | None, str]
ALL_ROWS: Scope = (None, "")


class Statistic(NamedTuple):
    """A number that is computed from rows, such as an accuracy, under each weighting of the rows."""

    #: One for each weighting of the rows; NaN where no row has the metric.
    values: np.ndarray
    #: For a fraction, the number of right-or-wrong trials behind it. 0 for any other number.
    trials: float


@dataclass(frozen=True)
class WeightedRows:
    """The item metrics of some rows, under several weightings at once: the bootstrap resamples, or all ones.

    `rows["credit"]` is an array with a value for each row, and NaN where a row has none.
    """

    columns: Mapping[str, np.ndarray]
    names: Mapping[Level, list[str]]
    indices: np.ndarray
    weights: np.ndarray  # (weightings, indices)

    def __getitem__(self, metric: str) -> np.ndarray:
        return self.columns[metric][self.indices] if metric in self.columns else np.full(len(self.indices), np.nan)

    def where(self, selection: np.ndarray) -> "WeightedRows":
        return replace(self, indices=self.indices[selection], weights=self.weights[:, selection])

    def by(self, level: Level) -> Iterator[tuple[str, "WeightedRows"]]:
        """The rows of each of the "sections" or "subsets", with its name."""
        order = np.argsort(codes := self[level], kind="stable")
        present, starts = np.unique(codes[order], return_index=True)
        for code, selection in zip(present, np.split(order, starts[1:]), strict=False):
            yield self.names[level][int(code)], self.where(selection)

    def mean(self, metric: str | np.ndarray, per: str | None = None, is_fraction: bool = True) -> Statistic:
        """The mean of a metric over the rows that have it. `per` names a metric by which each row is weighted."""
        values = self[metric] if isinstance(metric, str) else metric
        trials = np.where(np.isnan(values), 0.0, 1.0 if per is None else np.nan_to_num(self[per]))
        with np.errstate(invalid="ignore"):
            means = self.weights @ (np.nan_to_num(values) * trials) / (self.weights @ trials)
        return Statistic(means, trials.sum() if is_fraction else 0)


Aggregator = Callable[[WeightedRows], Mapping[str, Statistic]]


def average(statistics: Iterable[Statistic], weights: Iterable[float] | None = None) -> Statistic:
    """The weighted mean of the statistics that are not NaN: a resample, like a partial set, may lack a subset."""
    statistics = list(statistics)
    values = np.array([statistic.values for statistic in statistics])
    counted = ~np.isnan(values) * np.array([1.0] * len(statistics) if weights is None else list(weights))[:, None]
    with np.errstate(invalid="ignore"):
        means = (np.nan_to_num(values) * counted).sum(0) / counted.sum(0)
    return Statistic(means, sum(statistic.trials for statistic in statistics))


class MetricTable:
    def __init__(self) -> None:
        self._metrics: dict[str, array[float]] = {}
        self._codes: dict[Level, dict[str, int]] = {"sections": {}, "subsets": {}}
        self._prompts = array("Q")

    def add(self, metrics: Mapping[str, float | None], section: str, subset: str, prompt: int) -> None:
        values = {**metrics, "sections": self._code("sections", section), "subsets": self._code("subsets", subset)}
        for name in values:
            if name not in self._metrics:
                self._metrics[name] = array("d", [math.nan]) * len(self._prompts)
        for name, column in self._metrics.items():
            column.append(math.nan if (value := values.get(name)) is None else value)
        self._prompts.append(prompt)

    def _code(self, level: Level, name: str) -> int:
        return self._codes[level].setdefault(name, len(self._codes[level]))

    def rows(self, weights: np.ndarray | None = None) -> WeightedRows:
        columns = {name: np.asarray(column) for name, column in {**self._metrics, "prompts": self._prompts}.items()}
        names = {level: list(codes) for level, codes in self._codes.items()}
        count = len(self._prompts)
        return WeightedRows(columns, names, np.arange(count), np.ones((1, count)) if weights is None else weights)

    def values(self, aggregate: Aggregator) -> dict[Scope, dict[str, float]]:
        return {
            scope: {
                name: value
                for name, statistic in aggregate(rows).items()
                if not math.isnan(value := float(statistic.values[0]))
            }
            for scope, rows in scopes(self.rows())
        }

    def estimates(self, aggregate: Aggregator) -> dict[Scope, dict[str, "Estimate"]]:
        """Tables of the same prompts get the same resamples, so their estimates can be subtracted."""
        draws: dict[tuple[Scope, str], list[np.ndarray]] = {}
        for weights in resamples(self._prompts):
            for scope, rows in scopes(self.rows(weights)):
                for name, statistic in aggregate(rows).items():
                    draws.setdefault((scope, name), []).append(statistic.values)
        estimates = {}
        for scope, rows in scopes(self.rows()):
            prompts = prompts_in(rows)
            estimates[scope] = {
                name: Estimate(
                    float(statistic.values[0]), np.concatenate(draws[scope, name]), statistic.trials, prompts
                )
                for name, statistic in aggregate(rows).items()
                if not math.isnan(statistic.values[0])
            }
        return estimates


def scopes(rows: WeightedRows) -> Iterator[tuple[Scope, WeightedRows]]:
    yield ALL_ROWS, rows
    for level, names in rows.names.items():
        yield from (((level, name), part) for name, part in rows.by(level)) if any(names) else ()


def prompts_in(rows: WeightedRows) -> int:
    return len(np.unique(rows["prompts"]))


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: np.ndarray
    trials: float
    prompts: int

    @property
    def interval(self) -> Interval:
        """The bootstrap interval. A fraction's is widened to Wilson's, as a bootstrap collapses if all rows agree."""
        low, high = percentiles(self.draws, self.prompts)
        if not self.trials:
            return low, high
        trials = min(self.trials, self.prompts) if math.isclose(low, high) else self.trials
        return hull((low, high), wilson(min(max(self.value, 0), 1), round(trials)))

    def minus(self, other: "Estimate") -> dict[str, Any]:
        """The paired difference. Its error allows for one more differing row, so that a handful proves nothing."""
        difference = self.value - other.value
        draws = self.draws - other.draws
        trials = min(self.trials, self.prompts) if np.nanstd(draws) < 1e-12 else self.trials
        half_width = Z_95 * math.hypot(np.nanstd(draws), 1 / trials if trials else 0)
        low, high = hull(percentiles(draws, self.prompts), (difference - half_width, difference + half_width))
        return {
            "difference": difference,
            "interval": [low, high],
            "is_clear": self.prompts > 1 and not low <= 0 <= high,
        }
