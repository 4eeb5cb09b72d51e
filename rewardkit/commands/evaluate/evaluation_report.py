"""The page, the Markdown and the CSV files of an evaluation."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from rewardkit.commands.evaluate import summaries
from rewardkit.core.storage.files import write_text
from rewardkit.reports import exports, items, plots
from rewardkit.reports.items import Item
from rewardkit.reports.page import Searchable, page
from rewardkit.reports.summaries import Summary

MOST_PLOTTED = 40


def write(folder: Path, summary: Summary, rows: Iterable[Item], leads: Sequence[float]) -> None:
    """`rows` can be read more than once."""
    title = f"{summary['reward']['name']} on {summaries.title(summary)}"
    facts = summaries.evaluation(summary, with_parts=False)
    known = {
        **summary["reward"],
        **summary["protocol"],
        "data": ", ".join(summary["data"]),
        "rewardkit": summary["rewardkit"],
    }
    settings = {
        name: value for name, value in known.items() if value not in (None, "") and name not in ("usage", "title")
    }
    tables = {"Subsets": summaries.subsets(summary), "Best of n": summaries.best_of_n(summary)}
    report = page(
        title,
        facts,
        warnings=summary["warnings"],
        figures=tables,
        plots={} if summary["score"] is None else _plots(summary, rows, leads),
        searchable=None if summary["score"] is None else _mistakes(summary, rows),
        settings=settings,
    )
    write_text(folder / "report.html", report)
    listed = [{"Setting": name, "Value": value} for name, value in settings.items() if name != "data"]
    exports.write_markdown(folder / "summary.md", title, facts, summary["warnings"], tables | {"Protocol": listed})
    exports.write_csv(folder / "figures.csv", list(_figures(summary)))
    exports.write_csv(folder / "items.csv", rows)


def _plots(summary: Summary, rows: Iterable[Item], leads: Sequence[float]) -> dict[str, str]:
    name = summary["reward"]["name"]
    metric = summaries.METRICS[summary["metric"]]
    parts = {"all": summary} | {label: it for label, it in summaries.parts(summary) if it["score"] is not None}
    found = {}
    if 1 < len(parts) <= MOST_PLOTTED:
        found[f"{metric} by subset"] = plots.with_intervals({name: parts}, metric)
    if summary["best_of_n"]:
        found["The best-of-n curve"] = plots.best_of_n({name: summary["best_of_n"]}, summaries.CURVES)
    if leads:
        found["The better response's lead"] = plots.histogram({"": leads}, "better - worse", mark_zero=True)
    if summary["calibration"] and summary["calibration"]["is_graded"]:
        found["Calibration"] = plots.reliability(summary["calibration"]["bins"])
    thumbs = [(item["label"], item["score"]) for item in _scored_thumbs(rows)]
    if thumbs:
        sides = {f"thumbs {'up' if up else 'down'}": [it for own, it in thumbs if own == up] for up in (True, False)}
        found["Scores by thumb"] = plots.histogram(sides, "score", mark_zero=False)
    return found


def _unseen(rows: Iterable[Item]) -> Iterator[Item]:
    return (item for item in rows if not item.get("seen"))


def _scored_thumbs(rows: Iterable[Item]) -> Iterator[Item]:
    return (item for item in _unseen(rows) if "liked" in item["marks"] and item["score"] is not None)


def _mistakes(summary: Summary, rows: Iterable[Item]) -> Searchable:
    """Each subset has its share of the table, so that a large one cannot hide the others."""
    middle = median([item["score"] for item in _scored_thumbs(rows)] or [0])
    room = max(3, items.ROWS_SHOWN // len(summary["subsets"]))
    worst: dict[tuple[str, bool], list[tuple[float, float, int, Item]]] = defaultdict(list)
    total = 0
    for item in _unseen(rows):
        credit = item["credit"]
        lead = item["lead"] or 0.0
        if "liked" in item["marks"] and not item["reason"]:
            lead = (item["score"] - middle) * (1 if item["label"] else -1)
            credit = float(lead >= 0)
        if item["reason"] or (credit is not None and credit < 1):
            total += 1
            own = worst[item["subset"], bool(item["reason"])]
            keep = heapq.heappush if len(own) < (room // 3 if item["reason"] else room) else heapq.heappushpop
            keep(own, (-(credit or 0.0), -lead, -total, item))
    kept = [item for *_, item in sorted((it for own in worst.values() for it in own), reverse=True)][
        : 2 * items.ROWS_SHOWN
    ]
    has_words = any(map(items.said, kept))
    shown = [
        {"Subset": item["subset"], "Kind": _kind(item), "Prompt": items.prompt(item), **items.texts(item)}
        | ({"The reward said": items.said(item)} if has_words else {})
        for item in kept
    ]
    return Searchable("Worst mistakes", items.some_of(len(kept), total, "the worst first"), shown, ("Subset", "Kind"))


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
            for curve in (it for it in ("reward", *summaries.CURVES) if it in point):
                figures[f"{curve}@{point['n']}"] = {"score": point[curve], "interval": point.get(f"{curve}_interval")}
        for measure, figure in figures.items():
            low, high = figure["interval"] or (None, None)
            known = {"level": level, "name": name, "rows": part["rows"], "partial": summary["partial"]}
            yield known | {
                "figure": measure,
                "score": figure["score"],
                "low": low,
                "high": high,
                **figure.get("baselines", {}),
            }
