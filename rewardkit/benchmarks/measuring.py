"""From a reward's answers to an evaluation's items and summary."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.calibration import Calibration
from rewardkit.benchmarks.cases import Answer, Case, ItemMetrics, Pair
from rewardkit.benchmarks.table import WHOLE, Estimate, Figure, Level, Rows, Rule, Scope, Table, prompts_in, scopes
from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.types import word_count
from rewardkit.preference.drop_counts import DropCounts

FEW_PROMPTS = 20
#: Of one row, for the report's histogram. A list of 1,024 responses has half a million.
MOST_LEADS = 2000
COUNTS = ("ties", "labelled_ties", "failed", "truncated")
Item = dict[str, Any]


def full_rule(benchmark: Benchmark) -> Rule:
    def rule(rows: Rows) -> dict[str, Figure]:
        return benchmark.rule(rows) | {"shorter": rows.mean("shorter", per="shorter_pairs")}

    return rule


class Measurement:
    def __init__(self, benchmark: Benchmark, drop_counts: DropCounts) -> None:
        self.benchmark = benchmark
        self.drop_counts = drop_counts
        self.table = Table()
        self.calibration = Calibration()
        self.has_failed = array("b")
        self.baselines: dict[str, Table] = defaultdict(Table)
        self.counts: Counter[str] = Counter()
        self.sizes: Counter[str] = Counter()
        self.is_judge = False
        self.leads = array("d")
        self.rule = full_rule(benchmark)

    def add(self, case: Case, answer: Answer) -> Item:
        benchmark = self.benchmark
        row = case.row
        place = (benchmark.section(case.subset), case.subset, case.prompt_key)
        has_pairs = answer.marks is None
        own = benchmark.marks(case, answer) | _shorter(case, answer) if answer.marks is None else answer.marks
        marks = {name: float(mark) for name, mark in (own | {"pairs": len(case.pairs)}).items() if mark is not None}
        self._count(place, marks, benchmark.baselines(case), answer.reason is not None, answer.truncated)
        self.is_judge |= answer.from_a_judge
        self.counts["labelled_ties"] += sum(chance == 0.5 for *_, chance in row.comparisons())
        if answer.reason:
            self.drop_counts.add("not scored", f"{row.where}: {answer.reason}")
        leads = {pair: self._note(answer, pair, chance) for pair, chance in case.pairs.items() if has_pairs}
        known = [lead for lead in leads.values() if lead is not None]
        self.leads.extend(known[:: 1 + len(known) // MOST_LEADS])
        worst = min(case.pairs, key=lambda pair: leads.get(pair) or 0.0, default=None)
        return {
            **{"id": case.id, "source": row.source, "place": row.place, "section": place[0], "subset": case.subset},
            **{"prompt": row.prompt, **_responses(case, answer, worst), "credit": marks.get("credit")},
            **{"lead": worst and leads.get(worst), "truncated": answer.truncated, "reason": answer.reason},
            **{"critique": answer.critique, "marks": marks, "key": case.key, "prompt_key": f"{place[2]:016x}"},
        }

    def add_item(self, item: Item, shared: Item) -> None:
        """A row of a finished evaluation. `shared` is an item of the same row that holds its `baselines`."""
        place = (shared["section"], shared["subset"], int(shared["prompt_key"], 16))
        self._count(place, item["marks"], shared["baselines"], item["reason"] is not None, item["truncated"])

    def add_total(self, subset: str, score: float) -> None:
        """Rows that stand in for a subset of which only the score was kept."""
        size = self.sizes[subset] = self.benchmark.sizes(())[subset]
        right = min(max(math.floor(score * size + 1e-9), 0), size - 1)
        for credit in [1.0] * right + [score * size - right] + [0.0] * (size - right - 1):
            self.counts["rows"] += 1
            self.table.add({"credit": credit}, self.benchmark.section(subset), subset, self.counts["rows"])

    @property
    def metric(self) -> str:
        return self.benchmark.metric if "credit" in self.table.rows().columns else "auc"

    def has_score(self) -> bool:
        return bool(self.sizes) and "score" in self.table.figures(self.rule)[WHOLE]

    def refuse_total_failure(self) -> None:
        if self.counts["failed"] == self.sizes.total() and not self.leads:
            raise ScoringError(f"the reward failed on every row: {'; '.join(self.drop_counts.lines())}")

    def headline(self) -> dict[str, Any]:
        """The score alone, for rows that are shown apart."""
        counts = {"rows": self.sizes.total(), "failed": self.counts["failed"], "truncated": self.counts["truncated"]}
        if not self.has_score():
            return counts | {"score": None, "interval": None}
        estimate = self.table.estimates(self.rule)[WHOLE]["score"]
        return counts | {"score": estimate.value, "interval": list(estimate.interval)}

    def summary_beside(self, seen: "Measurement") -> dict[str, Any]:
        """For the unseen rows, which may be too few to have a score."""
        if self.has_score():
            return self.summary()
        empty = self._summary({WHOLE: _part({}, {}, self.table.rows())})
        return empty | {"metric": seen.metric, "calibration": None, "is_judge": seen.is_judge, "totals_only": False}

    def summary(self) -> dict[str, Any]:
        everything = self.table.rows()
        if not self.has_score():
            raise InputError(f"{', '.join(self.sizes):.300}: nothing to measure. Give {self.benchmark.needs}.")
        estimates = self.table.estimates(self.rule)
        baselines = {name: table.figures(self.rule) for name, table in self.baselines.items()}
        parts = {
            scope: _part(estimates[scope], {name: own[scope] for name, own in baselines.items()}, rows)
            for scope, rows in scopes(everything)
        }
        whole = parts[WHOLE]
        if whole["prompts"] < FEW_PROMPTS:
            log.warning(f"with only {whole['prompts']} distinct prompts, the interval says little about other prompts")
        if "liked" in everything.columns and "credit" in everything.columns and "auc" not in whole["figures"]:
            log.warning("the thumbs rows are left out: AUC needs thumbs both up and down")
        return self._summary(parts) | {"without_failed": self._without_failed()}

    def _summary(self, parts: Mapping[Scope, dict[str, Any]]) -> dict[str, Any]:
        subsets = self._in_order(parts, "subsets", chain(*self.benchmark.layout.values()))
        return {
            "metric": self.metric,
            **parts[WHOLE],
            "sections": self._in_order(parts, "sections", self.benchmark.layout),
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
        place: tuple[str, str, int],
        marks: Mapping[str, float],
        baselines: Mapping[str, ItemMetrics],
        has_failed: bool,
        is_truncated: bool,
    ) -> None:
        """`place` is the row's section, subset and prompt."""
        self.table.add(marks, *place)
        for name, guessed in baselines.items():
            self.baselines[name].add(guessed | {"pairs": marks["pairs"]}, *place)
        self.sizes[place[1]] += 1
        self.has_failed.append(has_failed)
        self.counts.update(failed=has_failed, truncated=is_truncated)

    def _without_failed(self) -> float | None:
        """The score on the rows that did not fail, which shows what failures have done to the headline."""
        if not 0 < self.counts["failed"] < len(self.has_failed):
            return None
        score = float(self.rule(self.table.rows().where(np.asarray(self.has_failed) == 0))["score"].values[0])
        return None if math.isnan(score) else score

    def _note(self, answer: Answer, pair: Pair, true_chance: float) -> float | None:
        """Returns the better response's lead: in score, or else in chance."""
        if (chance := answer.verdict(*pair).probability) is None:
            return None
        self.calibration.add(chance, true_chance)
        self.counts["ties"] += answer.credit(*pair) == 0.5
        better, worse = (answer.scores[place] for place in pair) if answer.scores else (chance, 1 - chance)
        return (better or 0.0) - (worse or 0.0)

    def _in_order(
        self, parts: Mapping[Scope, dict[str, Any]], level: Level, published: Iterable[str]
    ) -> dict[str, Any]:
        found = {name: part for (own, name), part in parts.items() if own == level}
        return {name: found[name] for name in published if name in found} | found

    def _completeness(self) -> dict[str, Any]:
        expected = self.benchmark.sizes(list(self.sizes))
        missing = {name: size - self.sizes[name] for name, size in expected.items() if self.sizes[name] < size}
        foreign = [name for name in self.sizes if name not in expected] if self.benchmark.layout else []
        return {"partial": bool(missing or foreign), "missing": missing, "foreign": foreign}


def _shorter(case: Case, answer: Answer) -> ItemMetrics:
    words = [word_count(response) for response in case.row.responses]
    credits = [answer.credit(better, worse) or 0.0 for better, worse in case.pairs if words[better] < words[worse]]
    return {"shorter": fmean(credits), "shorter_pairs": len(credits)} if credits else {}


def _responses(case: Case, answer: Answer, worst: Pair | None) -> Item:
    responses = case.row.responses
    scores = list(answer.scores) or [None] * len(responses)
    if len(responses) == 1:
        steps = {"steps": case.row.meta["steps"]} if "steps" in case.row.meta else {}
        return {"response": responses[0], **steps, "label": case.truth, "score": scores[0]}
    verdict = answer.verdict(*worst) if worst and answer.verdicts else None
    judged = {"probability": verdict.probability, "orders": list(verdict.orders)} if verdict else {}
    if len(responses) > 2 or not worst:
        return {"responses": list(responses), "scores": scores, "worst_pair": worst and list(worst), **judged}
    chosen, rejected = worst
    texts = {"chosen": responses[chosen], "rejected": responses[rejected]}
    return texts | {
        "chosen_score": scores[chosen],
        "rejected_score": scores[rejected],
        "p_chosen": case.pairs[worst],
        **judged,
    }


def _part(
    estimates: Mapping[str, Estimate], baselines: Mapping[str, Mapping[str, float]], rows: Rows
) -> dict[str, Any]:
    figures = {
        name: {
            "score": estimate.value,
            "interval": list(estimate.interval),
            "baselines": {baseline: own[name] for baseline, own in baselines.items() if name in own},
        }
        for name, estimate in estimates.items()
    }
    counted = rows.where(~np.isnan(rows["credit" if "credit" in rows.columns else "liked"]))
    curve = {name: figures.pop(name) for name in list(figures) if "@" in name}
    return {
        **figures.pop("score", {"score": None, "interval": None, "baselines": {}}),
        **{"rows": len(rows.places), "pairs": int(np.nansum(rows["pairs"])), "prompts": prompts_in(counted)},
        **{"shorter_pairs": int(np.nansum(rows["shorter_pairs"])), "figures": figures, "best_of_n": _by_n(curve)},
    }


def _by_n(curve: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    points: dict[int, dict[str, Any]] = defaultdict(dict)
    for mark, figure in curve.items():
        name, _, n = mark.partition("@")
        points[int(n)] |= {name: figure["score"], f"{name}_interval": figure["interval"]}
        if name == "reward":
            points[int(n)]["longest"] = figure["baselines"]["longer"]
    return [{"n": n, **point} for n, point in sorted(points.items())]
