"""Marks as arrays, so that a benchmark's rule is written once and gives its figures and their intervals."""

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
WHOLE: Scope = (None, "")


class Figure(NamedTuple):
    #: One for each weighting of the rows; NaN where no row has the mark.
    values: np.ndarray
    #: The right-or-wrong trials behind a share. 0 for any other number.
    trials: float


@dataclass(frozen=True)
class Rows:
    """Some rows of a table, under several weightings at once."""

    columns: Mapping[str, np.ndarray]
    names: Mapping[Level, list[str]]
    places: np.ndarray
    weights: np.ndarray  # (weightings, places)

    def __getitem__(self, mark: str) -> np.ndarray:
        return self.columns[mark][self.places] if mark in self.columns else np.full(len(self.places), np.nan)

    def where(self, chosen: np.ndarray) -> "Rows":
        return replace(self, places=self.places[chosen], weights=self.weights[:, chosen])

    def by(self, level: Level) -> Iterator[tuple[str, "Rows"]]:
        order = np.argsort(codes := self[level], kind="stable")
        present, starts = np.unique(codes[order], return_index=True)
        for code, own in zip(present, np.split(order, starts[1:]), strict=False):
            yield self.names[level][int(code)], self.where(own)

    def mean(self, mark: str | np.ndarray, per: str | None = None, is_share: bool = True) -> Figure:
        """`per` names the mark that says how many trials each row stands for."""
        values = self[mark] if isinstance(mark, str) else mark
        trials = np.where(np.isnan(values), 0.0, 1.0 if per is None else np.nan_to_num(self[per]))
        with np.errstate(invalid="ignore"):
            means = self.weights @ (np.nan_to_num(values) * trials) / (self.weights @ trials)
        return Figure(means, trials.sum() if is_share else 0)


Rule = Callable[[Rows], Mapping[str, Figure]]


def average(figures: Iterable[Figure], weights: Iterable[float] | None = None) -> Figure:
    """Over the figures that are there: a resample, like a partial set, may lack a subset."""
    figures = list(figures)
    values = np.array([figure.values for figure in figures])
    counted = ~np.isnan(values) * np.array([1.0] * len(figures) if weights is None else list(weights))[:, None]
    with np.errstate(invalid="ignore"):
        means = (np.nan_to_num(values) * counted).sum(0) / counted.sum(0)
    return Figure(means, sum(figure.trials for figure in figures))


class Table:
    def __init__(self) -> None:
        self._marks: dict[str, array[float]] = {}
        self._codes: dict[Level, dict[str, int]] = {"sections": {}, "subsets": {}}
        self._prompts = array("Q")

    def add(self, marks: Mapping[str, float | None], section: str, subset: str, prompt: int) -> None:
        values = {**marks, "sections": self._code("sections", section), "subsets": self._code("subsets", subset)}
        for name in values:
            if name not in self._marks:
                self._marks[name] = array("d", [math.nan]) * len(self._prompts)
        for name, column in self._marks.items():
            column.append(math.nan if (value := values.get(name)) is None else value)
        self._prompts.append(prompt)

    def _code(self, level: Level, name: str) -> int:
        return self._codes[level].setdefault(name, len(self._codes[level]))

    def rows(self, weights: np.ndarray | None = None) -> Rows:
        columns = {name: np.asarray(column) for name, column in {**self._marks, "prompts": self._prompts}.items()}
        names = {level: list(codes) for level, codes in self._codes.items()}
        count = len(self._prompts)
        return Rows(columns, names, np.arange(count), np.ones((1, count)) if weights is None else weights)

    def figures(self, rule: Rule) -> dict[Scope, dict[str, float]]:
        return {
            scope: {name: value for name, it in rule(rows).items() if not math.isnan(value := float(it.values[0]))}
            for scope, rows in scopes(self.rows())
        }

    def estimates(self, rule: Rule) -> dict[Scope, dict[str, "Estimate"]]:
        """Tables of the same prompts get the same resamples, so their estimates can be subtracted."""
        draws: dict[tuple[Scope, str], list[np.ndarray]] = {}
        for weights in resamples(self._prompts):
            for scope, rows in scopes(self.rows(weights)):
                for name, figure in rule(rows).items():
                    draws.setdefault((scope, name), []).append(figure.values)
        estimates = {}
        for scope, rows in scopes(self.rows()):
            prompts = prompts_in(rows)
            estimates[scope] = {
                name: Estimate(float(it.values[0]), np.concatenate(draws[scope, name]), it.trials, prompts)
                for name, it in rule(rows).items()
                if not math.isnan(it.values[0])
            }
        return estimates


def scopes(rows: Rows) -> Iterator[tuple[Scope, Rows]]:
    yield WHOLE, rows
    for level, names in rows.names.items():
        yield from (((level, name), own) for name, own in rows.by(level)) if any(names) else ()


def prompts_in(rows: Rows) -> int:
    return len(np.unique(rows["prompts"]))


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: np.ndarray
    trials: float
    prompts: int

    @property
    def interval(self) -> Interval:
        """A share's is never narrower than Wilson's: a bootstrap collapses when every prompt gives the same."""
        low, high = percentiles(self.draws, self.prompts)
        if not self.trials:
            return low, high
        trials = min(self.trials, self.prompts) if math.isclose(low, high) else self.trials
        return hull((low, high), wilson(min(max(self.value, 0), 1), round(trials)))

    def minus(self, other: "Estimate") -> dict[str, Any]:
        """The paired difference. It allows for one more row that differs, so that a handful proves nothing."""
        lead = self.value - other.value
        draws = self.draws - other.draws
        trials = min(self.trials, self.prompts) if np.nanstd(draws) < 1e-12 else self.trials
        half = Z_95 * math.hypot(np.nanstd(draws), 1 / trials if trials else 0)
        low, high = hull(percentiles(draws, self.prompts), (lead - half, lead + half))
        return {"difference": lead, "interval": [low, high], "is_clear": self.prompts > 1 and not low <= 0 <= high}
