"""The page, the Markdown and the CSV files of an evaluation."""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardkit.commands.evaluate import summaries
from rewardkit.core.storage.files import write_text
from rewardkit.reports import exports, items, plots
from rewardkit.reports.items import Item
from rewardkit.reports.page import Searchable, page
from rewardkit.reports.summaries import Summary

MOST_PLOTTED = 40


def write(folder: Path, summary: Summary, rows: Iterable[Item], margins: Sequence[float]) -> None:
    """`rows` can be read more than once."""
    title = f"{summary['reward']['name']} on {summaries.title(summary)}"
    summary_rows = summaries.evaluation(summary, with_parts=False)
    protocol = {
        **summary["reward"],
        **summary["protocol"],
        "data": ", ".join(summary["data"]),
        "rewardkit": summary["rewardkit"],
    }
    settings = {
        name: value for name, value in protocol.items() if value not in (None, "") and name not in ("usage", "title")
    }
    shown = summaries.with_shorter(summary)
    tables = {"Subsets": summaries.subsets(shown), "Best of n": summaries.best_of_n(summary)}
    report = page(
        title,
        summary_rows,
        warnings=summary["warnings"],
        figures=tables,
        plots={} if summary["score"] is None else _plots(shown, rows, margins),
        searchable=None if summary["score"] is None else _mistakes(summary, rows),
        settings=settings,
    )
    write_text(folder / "report.html", report)
    protocol_rows = [{"Setting": name, "Value": value} for name, value in settings.items() if name != "data"]
    exports.write_markdown(
        folder / "summary.md", title, summary_rows, summary["warnings"], tables | {"Protocol": protocol_rows}
    )
    exports.write_csv(folder / "figures.csv", list(_figures(summary)))
    exports.write_csv(folder / "items.csv", rows)


def _plots(summary: Summary, rows: Iterable[Item], margins: Sequence[float]) -> dict[str, str]:
    name = summary["reward"]["name"]
    metric = summaries.metric_name(summary)
    parts = {"all": summary} | {label: part for label, part in summaries.parts(summary) if part["score"] is not None}
    drawn = {}
    if 1 < len(parts) <= MOST_PLOTTED:
        drawn[f"{metric} by subset"] = plots.with_intervals({name: parts}, metric)
    if summary["best_of_n"]:
        drawn["The best-of-n curve"] = plots.best_of_n({name: summary["best_of_n"]}, summaries.CURVES)
    if margins:
        drawn["The better response's margin"] = plots.histogram({"": margins}, "better - worse", mark_zero=True)
    if summary["calibration"] and summary["calibration"]["is_graded"]:
        drawn["Calibration"] = plots.reliability(summary["calibration"]["bins"])
    if feedback := [(item["label"], item["score"]) for item in _scored_feedback(rows)]:
        sides = {
            "desirable": [score for label, score in feedback if label],
            "undesirable": [score for label, score in feedback if not label],
        }
        drawn["Scores by label"] = plots.histogram(sides, "score", mark_zero=False)
    return drawn


def _unseen(rows: Iterable[Item]) -> Iterator[Item]:
    return (item for item in rows if not item.get("seen"))


def _scored_feedback(rows: Iterable[Item]) -> Iterator[Item]:
    return (item for item in _unseen(rows) if "liked" in item["marks"] and item["score"] is not None)


def _mistakes(summary: Summary, rows: Iterable[Item]) -> Searchable:
    """The worst mistakes. Each subset gets an equal part of the table, so that a large one cannot hide the others."""
    scores = {
        label: sorted(item["score"] for item in _scored_feedback(rows) if item["label"] == label)
        for label in (True, False)
    }
    rows_per_subset = max(3, items.ROWS_SHOWN // len(summary["subsets"]))
    heaps: dict[tuple[str, bool], list[tuple[float, float, int, Item]]] = defaultdict(list)
    total = 0
    for item in _unseen(rows):
        credit = item["credit"]
        margin = item["lead"] or 0.0
        if "liked" in item["marks"] and not item["reason"]:
            others = scores[not item["label"]]
            credit = 1 - _misranked(item, others) / max(len(others), 1)
        if item["reason"] or (credit is not None and credit < 1):
            total += 1
            heap = heaps[item["subset"], bool(item["reason"])]
            push = (
                heapq.heappush
                if len(heap) < (rows_per_subset // 3 if item["reason"] else rows_per_subset)
                else heapq.heappushpop
            )
            push(heap, (-(credit or 0.0), -margin, -total, item))
    mistakes = [item for *_, item in sorted((entry for heap in heaps.values() for entry in heap), reverse=True)][
        : 2 * items.ROWS_SHOWN
    ]
    has_explanations = any(map(items.said, mistakes))
    shown = [
        {"Subset": item["subset"], "Kind": _kind(item), "Prompt": items.prompt(item), **_texts(item, scores)}
        | ({"The reward said": items.said(item)} if has_explanations else {})
        for item in mistakes
    ]
    return Searchable(
        "Worst mistakes", items.some_of(len(mistakes), total, "the worst first"), shown, ("Subset", "Kind")
    )


def _misranked(item: Item, others: Sequence[float]) -> int:
    """How many of `others`, the opposite label's sorted scores, tie with this one or are on its wrong side."""
    return len(others) - bisect_left(others, item["score"]) if item["label"] else bisect_right(others, item["score"])


def _texts(item: Item, scores: Mapping[bool, Sequence[float]]) -> dict[str, str]:
    """Binary feedback has one response, so the other cell says why it is listed."""
    texts = items.texts(item)
    if "liked" not in item["marks"] or item["reason"]:
        return texts
    others = scores[not item["label"]]
    count = f"{_misranked(item, others):,} of the {len(others):,}"
    if item["label"]:
        return texts | {"Worse": f"({count} undesirable responses score as high, or higher)"}
    return texts | {"Better": f"({count} desirable responses score as low, or lower)"}


def _kind(item: Item) -> str:
    if item["reason"]:
        return "failed"
    if item["lead"] == 0:
        return "tie"
    return "wrong, truncated" if item["truncated"] else "wrong"


def _figures(summary: Summary) -> Iterator[dict[str, Any]]:
    parts = [(level, name, part) for level in ("section", "subset") for name, part in summary[f"{level}s"].items()]
    if summary["seen"] and summary["seen"]["rows"]:
        parts.append(("seen", "", summary["seen"] | {"figures": {}, "best_of_n": []}))
    for level, name, part in [("all", "", summary), *parts]:
        figures = {summary["metric"]: part, **part["figures"]}
        for point in part["best_of_n"]:
            for curve in (key for key in ("reward", *summaries.CURVES) if key in point):
                figures[f"{curve}@{point['n']}"] = {"score": point[curve], "interval": point.get(f"{curve}_interval")}
        for measure, figure in figures.items():
            low, high = figure["interval"] or (None, None)
            scope = {"level": level, "name": name, "rows": part["rows"], "partial": summary["partial"]}
            yield scope | {
                "figure": measure,
                "score": figure["score"],
                "low": low,
                "high": high,
                **figure.get("baselines", {}),
            }
