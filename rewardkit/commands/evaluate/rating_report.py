"""The page, the Markdown and the CSV files of a measurement against ratings."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import rankdata

from rewardkit.core.storage.files import write_text
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.reports import exports, items, plots, rating_summaries
from rewardkit.reports.page import Searchable, page
from rewardkit.reports.summaries import Summary, SummaryRows

MOST_PLOTTED = 1500
MOST_LEVELS = 12
Items = DiskDataset[dict[str, Any]] | Sequence[dict[str, Any]]
#: For each attribute, a row of (index of the item, rating, score) for each response that has both.
Points = dict[str, np.ndarray]


def write(folder: Path, title: str, summary: Summary, summary_rows: SummaryRows, rows: Items) -> None:
    points = {name: np.array(list(_points(rows, name))) for name in summary["attributes"]}
    parts = {"Attribute": summary["attributes"], "Subset": summary["subsets"]}
    tables = {f"{level}s": rating_summaries.table(part, level) for level, part in parts.items() if len(part) > 1}
    protocol = {**summary["reward"], **summary.get("protocol", {}), "data": ", ".join(summary["data"])}
    settings = {name: value for name, value in protocol.items() if value is not None and name not in ("usage", "title")}
    report = page(
        title,
        summary_rows,
        warnings=summary["warnings"],
        figures=tables,
        plots={"Scores against ratings": _scatter(points)} if points else {},
        searchable=_disagreements(rows, points),
        settings=settings | {"rewardkit": summary["rewardkit"]},
    )
    write_text(folder / "report.html", report)
    exports.write_markdown(folder / "summary.md", title, summary_rows, summary["warnings"], tables)
    exports.write_csv(folder / "figures.csv", list(_figures(summary)))
    exports.write_csv(folder / "items.csv", rows)


def _points(rows: Items, name: str) -> Iterator[tuple[int, float, float]]:
    for index, item in enumerate(rows):
        if name in item["ratings"] and not item["reason"] and not item.get("seen"):
            yield index, item["ratings"][name], item["attribute_scores"][name]


def _scatter(points: Points) -> str:
    columns = min(len(points), 3)
    lines = -(-len(points) // columns)
    figure = Figure(figsize=(max(6, 3.4 * columns), 3.2 * lines), layout="constrained")
    for place, (name, values) in enumerate(points.items(), 1):
        axes = figure.add_subplot(lines, columns, place, xlabel=plots.as_label(name), ylabel="score")
        _, ratings, scores = values.T
        shown = slice(None, None, 1 + len(values) // MOST_PLOTTED)
        axes.scatter(
            _jittered(ratings, 0)[shown], _jittered(scores, 1)[shown], 10, plots.BLUE, alpha=0.35, linewidths=0
        )
        levels = np.unique(ratings)
        bins = ratings if len(levels) <= MOST_LEVELS else MOST_LEVELS * rankdata(ratings) // (len(ratings) + 1)
        means = np.array([values[bins == level].mean(0) for level in np.unique(bins)])
        axes.plot(means[:, 1], means[:, 2], "o-", color=plots.ORANGE, markersize=4, label="mean score")
    legend = "a response, moved a little where values repeat"
    figure.legend(
        [axes.collections[0], axes.lines[0]],
        [legend, "mean score"],
        frameon=False,
        loc="outside upper center",
        ncols=2,
        fontsize="small",
    )
    return plots.as_svg(figure)


def _jittered(values: np.ndarray, seed: int) -> np.ndarray:
    """On a scale of a few levels, the dots would hide each other."""
    levels = np.unique(values)
    width = 0.2 * np.diff(levels).min() if 1 < len(levels) <= MOST_LEVELS else 0
    return values + np.random.default_rng(seed).uniform(-width, width, len(values))


def _disagreements(rows: Items, points: Points) -> Searchable:
    """The responses whose rank by score is farthest from their rank by rating, and then some that have no score."""
    differences = [
        (difference, name, int(index))
        for name, values in points.items()
        for index, difference in zip(
            values[:, 0], (rankdata(values[:, 2]) - rankdata(values[:, 1])) / len(values), strict=True
        )
        if difference
    ]
    worst = sorted(differences, key=lambda entry: -abs(entry[0]))[: items.ROWS_SHOWN]
    failed = [index for index, item in enumerate(rows) if item["reason"] and not item.get("seen")]
    chosen = [
        ("ranked too high" if difference > 0 else "ranked too low", name, rows[index])
        for difference, name, index in worst
    ]
    chosen += [("failed", next(iter(rows[index]["ratings"])), rows[index]) for index in failed[: items.ROWS_SHOWN // 3]]
    has_explanations = any(items.said(item) for *_, item in chosen)
    shown = [
        {
            "Kind": kind,
            "Attribute": name,
            "Prompt": items.prompt(item),
            "Response": _response(item, name),
        }
        | ({"The reward said": items.said(item)} if has_explanations else {})
        for kind, name, item in chosen
    ]
    note = items.some_of(len(shown), len(differences) + len(failed), "the largest difference in rank first")
    return Searchable("Disagreements", note, shown, ("Kind", "Attribute"))


def _response(item: items.Item, name: str) -> str:
    score = "no score" if item["reason"] else f"scored {item['attribute_scores'][name]:.4g}"
    return f"[rated {item['ratings'][name]:.4g}; {score}] {items.response(item['response'])}"


def _figures(summary: Summary) -> Iterator[dict[str, Any]]:
    parts = [(level, name, part) for level in ("attribute", "subset") for name, part in summary[f"{level}s"].items()]
    for level, name, part in [("all", "", summary), *parts]:
        for figure in (figure for figure in part if f"{figure}_interval" in part):
            low, high = part[f"{figure}_interval"] or (None, None)
            scope = {"level": level, "name": name, "rows": part["scored"]}
            yield scope | {"figure": figure, "score": part[figure], "low": low, "high": high}
