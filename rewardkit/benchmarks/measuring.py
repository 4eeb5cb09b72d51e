"""From a reward's outputs to an evaluation's items and summary."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.best_of_n import is_curve
from rewardkit.benchmarks.calibration import Calibration
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics, Pair
from rewardkit.benchmarks.table import (
    ALL_ROWS,
    Aggregator,
    Estimate,
    Level,
    MetricTable,
    Scope,
    Statistic,
    WeightedRows,
    prompts_in,
    scopes,
)
from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.types import word_count
from rewardkit.preference.drop_counts import DropCounts

FEW_PROMPTS = 20
#: The most margins of one row that go into the report's histogram. A list of 1,024 responses has half a million.
MAX_MARGINS_PER_ROW = 2000
COUNTS = ("ties", "labelled_ties", "failed", "truncated")
Item = dict[str, Any]


def aggregator_for(benchmark: Benchmark) -> Aggregator:
    """The benchmark's `aggregate`, plus the accuracy on pairs whose better response is the shorter."""

    def aggregate(rows: WeightedRows) -> dict[str, Statistic]:
        return benchmark.aggregate(rows) | {"shorter": rows.mean("shorter", per="shorter_pairs")}

    return aggregate


class Measurement:
    """Accumulates the rows of one evaluation, and summarises them."""

    def __init__(self, benchmark: Benchmark, drop_counts: DropCounts) -> None:
        self.benchmark = benchmark
        self.drop_counts = drop_counts
        self.table = MetricTable()
        self.calibration = Calibration()
        self.has_failed = array("b")
        self.baselines: dict[str, MetricTable] = defaultdict(MetricTable)
        self.counts: Counter[str] = Counter()
        self.sizes: Counter[str] = Counter()
        self.is_judge = False
        self.margins = array("d")
        self.aggregate = aggregator_for(benchmark)

    def add(self, case: Case, answer: Answer) -> Item:
        """Count one row. Returns its line of `items.jsonl`."""
        benchmark = self.benchmark
        row = case.row
        location = (benchmark.section(case.subset), case.subset, case.prompt_key)
        has_pairs = answer.metrics is None
        raw_metrics = answer.metrics
        if raw_metrics is None:
            raw_metrics = benchmark.item_metrics(case, answer) | _accuracy_if_shorter(case, answer)
        if "credit" not in raw_metrics and row.kind != "thumb":
            raise InputError(f"{benchmark.title}.item_metrics gave no `credit`. Return one, from 0 to 1, for each row.")
        metrics = {name: float(value) for name, value in raw_metrics.items() if value is not None}
        metrics["pairs"] = float(len(case.pairs))
        self._count(location, metrics, benchmark.baselines(case), answer.reason is not None, answer.truncated)
        self.is_judge |= answer.from_a_judge
        self.counts["labelled_ties"] += sum(probability == 0.5 for *_, probability in row.comparisons())
        if answer.reason:
            self.drop_counts.add("not scored", f"{row.where}: {answer.reason}")
        margins = {pair: self._observe_pair(answer, pair, label) for pair, label in case.pairs.items() if has_pairs}
        scored_margins = [margin for margin in margins.values() if margin is not None]
        self.margins.extend(scored_margins[:: 1 + len(scored_margins) // MAX_MARGINS_PER_ROW])
        worst_pair = min(case.pairs, key=lambda pair: margins.get(pair) or 0.0, default=None)
        return {
            "id": case.id,
            "source": row.source,
            "place": row.place,
            "section": location[0],
            "subset": case.subset,
            "prompt": row.prompt,
            **_responses(case, answer, worst_pair),
            "credit": metrics.get("credit"),
            "lead": worst_pair and margins.get(worst_pair),
            "truncated": answer.truncated,
            "reason": answer.reason,
            "critique": answer.critique,
            "marks": metrics,
            "key": case.key,
            "prompt_key": f"{location[2]:016x}",
        }

    def add_item(self, item: Item, with_baselines: Item) -> None:
        """Count a row of a finished evaluation. `with_baselines` is an item of the same row that holds `baselines`."""
        location = (with_baselines["section"], with_baselines["subset"], int(with_baselines["prompt_key"], 16))
        self._count(location, item["marks"], with_baselines["baselines"], item["reason"] is not None, item["truncated"])

    def add_total(self, subset: str, score: float) -> None:
        """Count a subset of which only the score was recorded, as independent rows with that mean credit."""
        size = self.sizes[subset] = self.benchmark.expected_sizes(())[subset]
        correct = min(max(math.floor(score * size + 1e-9), 0), size - 1)
        for credit in [1.0] * correct + [score * size - correct] + [0.0] * (size - correct - 1):
            self.counts["rows"] += 1
            self.table.add({"credit": credit}, self.benchmark.section(subset), subset, self.counts["rows"])

    @property
    def metric(self) -> str:
        return self.benchmark.metric if "credit" in self.table.rows().columns else "auc"

    def has_score(self) -> bool:
        return bool(self.sizes) and "score" in self.table.values(self.aggregate)[ALL_ROWS]

    def refuse_total_failure(self) -> None:
        if self.counts["failed"] == self.sizes.total() and not self.margins:
            raise ScoringError(f"the reward failed on every row: {'; '.join(self.drop_counts.lines())}")

    def headline(self) -> dict[str, Any]:
        """The score alone, for rows that are reported separately."""
        counts = {"rows": self.sizes.total(), "failed": self.counts["failed"], "truncated": self.counts["truncated"]}
        if not self.has_score():
            return counts | {"score": None, "interval": None}
        estimate = self.table.estimates(self.aggregate)[ALL_ROWS]["score"]
        return counts | {"score": estimate.value, "interval": list(estimate.interval)}

    def summary_beside(self, seen: "Measurement") -> dict[str, Any]:
        """The summary of the unseen rows, which may be too few to have a score."""
        if self.has_score():
            return self.summary()
        empty = self._summary({ALL_ROWS: _scope_summary({}, {}, self.table.rows())})
        return empty | {"metric": seen.metric, "calibration": None, "is_judge": seen.is_judge, "totals_only": False}

    def summary(self) -> dict[str, Any]:
        all_rows = self.table.rows()
        if not self.has_score():
            raise InputError(f"{', '.join(self.sizes):.300}: nothing to measure. Give {self.benchmark.required_data}.")
        estimates = self.table.estimates(self.aggregate)
        baselines = {name: table.values(self.aggregate) for name, table in self.baselines.items()}
        parts = {
            scope: _scope_summary(
                estimates[scope], {name: by_scope[scope] for name, by_scope in baselines.items()}, rows
            )
            for scope, rows in scopes(all_rows)
        }
        overall = parts[ALL_ROWS]
        if overall["prompts"] < FEW_PROMPTS:
            log.warning(
                f"with only {overall['prompts']} distinct prompts, the interval says little about other prompts"
            )
        if "liked" in all_rows.columns and "credit" in all_rows.columns and "auc" not in overall["figures"]:
            log.warning("the binary feedback is left out: AUC needs both desirable and undesirable responses")
        return self._summary(parts) | {"without_failed": self._without_failed()}

    def _summary(self, parts: Mapping[Scope, dict[str, Any]]) -> dict[str, Any]:
        subsets = self._in_order(parts, "subsets", chain(*self.benchmark.sections.values()))
        return {
            "metric": self.metric,
            **parts[ALL_ROWS],
            "sections": self._in_order(parts, "sections", self.benchmark.sections),
            "subsets": {name: part | {"section": self.benchmark.section(name)} for name, part in subsets.items()},
            **self._completeness(),
            **{name: int(self.counts[name]) for name in COUNTS},
            "without_failed": None,
            "calibration": self.calibration.summary(),
            "is_judge": self.is_judge,
            "totals_only": not self.baselines,
        }

    def _count(
        self,
        location: tuple[str, str, int],
        metrics: Mapping[str, float],
        baselines: Mapping[str, ItemMetrics],
        has_failed: bool,
        is_truncated: bool,
    ) -> None:
        """`location` is the row's section, subset and prompt."""
        self.table.add(metrics, *location)
        for name, baseline_metrics in baselines.items():
            self.baselines[name].add(baseline_metrics | {"pairs": metrics["pairs"]}, *location)
        self.sizes[location[1]] += 1
        self.has_failed.append(has_failed)
        self.counts.update(failed=has_failed, truncated=is_truncated)

    def _without_failed(self) -> float | None:
        """The score on the rows that did not fail, which shows what failures have done to the headline."""
        if not 0 < self.counts["failed"] < len(self.has_failed):
            return None
        score = float(self.aggregate(self.table.rows().where(np.asarray(self.has_failed) == 0))["score"].values[0])
        return None if math.isnan(score) else score

    def _observe_pair(self, answer: Answer, pair: Pair, true_probability: float) -> float | None:
        """Count the pair for calibration and ties. Returns the better response's margin, in score or probability."""
        if (probability := answer.verdict(*pair).probability) is None:
            return None
        self.calibration.add(probability, true_probability)
        self.counts["ties"] += answer.credit(*pair) == 0.5
        better, worse = (answer.scores[index] for index in pair) if answer.scores else (probability, 1 - probability)
        return (better or 0.0) - (worse or 0.0)

    def _in_order(
        self, parts: Mapping[Scope, dict[str, Any]], level: Level, published: Iterable[str]
    ) -> dict[str, Any]:
        """The sections or subsets in their published order, then any others."""
        by_name = {name: part for (part_level, name), part in parts.items() if part_level == level}
        return {name: by_name[name] for name in published if name in by_name} | by_name

    def _completeness(self) -> dict[str, Any]:
        expected = self.benchmark.expected_sizes(list(self.sizes))
        missing = {name: size - self.sizes[name] for name, size in expected.items() if self.sizes[name] < size}
        foreign = [name for name in self.sizes if name not in expected] if self.benchmark.sections else []
        return {"partial": bool(missing or foreign), "missing": missing, "foreign": foreign}


def _accuracy_if_shorter(case: Case, answer: Answer) -> ItemMetrics:
    words = [word_count(response) for response in case.row.responses]
    credits = [answer.credit(better, worse) or 0.0 for better, worse in case.pairs if words[better] < words[worse]]
    return {"shorter": fmean(credits), "shorter_pairs": len(credits)} if credits else {}


def _responses(case: Case, answer: Answer, worst_pair: Pair | None) -> Item:
    responses = case.row.responses
    scores = list(answer.scores) or [None] * len(responses)
    if len(responses) == 1:
        steps = {"steps": case.row.meta["steps"]} if "steps" in case.row.meta else {}
        return {"response": responses[0], **steps, "label": case.truth, "score": scores[0]}
    verdict = answer.verdict(*worst_pair) if worst_pair and answer.verdicts else None
    judged = {"probability": verdict.probability, "orders": list(verdict.orders)} if verdict else {}
    if len(responses) > 2 or not worst_pair:
        return {"responses": list(responses), "scores": scores, "worst_pair": worst_pair and list(worst_pair), **judged}
    chosen, rejected = worst_pair
    texts = {"chosen": responses[chosen], "rejected": responses[rejected]}
    return texts | {
        "chosen_score": scores[chosen],
        "rejected_score": scores[rejected],
        "p_chosen": case.pairs[worst_pair],
        **judged,
    }


def _scope_summary(
    estimates: Mapping[str, Estimate], baselines: Mapping[str, Mapping[str, float]], rows: WeightedRows
) -> dict[str, Any]:
    figures = {
        name: {
            "score": estimate.value,
            "interval": list(estimate.interval),
            "baselines": {baseline: values[name] for baseline, values in baselines.items() if name in values},
        }
        for name, estimate in estimates.items()
    }
    counted = rows.where(~np.isnan(rows["credit" if "credit" in rows.columns else "liked"]))
    curve = {name: figures.pop(name) for name in list(figures) if is_curve(name)}
    return {
        **figures.pop("score", {"score": None, "interval": None, "baselines": {}}),
        "rows": len(rows.indices),
        "pairs": int(np.nansum(rows["pairs"])),
        "prompts": prompts_in(counted),
        "shorter_pairs": int(np.nansum(rows["shorter_pairs"])),
        "figures": figures,
        "best_of_n": _curve_points(curve),
    }


def _curve_points(curve: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    points: dict[int, dict[str, Any]] = defaultdict(dict)
    for metric, figure in curve.items():
        name, _, n = metric.partition("@")
        points[int(n)] |= {name: figure["score"], f"{name}_interval": figure["interval"]}
        if name == "reward":
            points[int(n)]["longest"] = figure["baselines"]["longer"]
    return [{"n": n, **point} for n, point in sorted(points.items())]
