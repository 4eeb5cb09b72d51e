"""The page, the Markdown and the CSV files of a comparison."""

from collections.abc import Sequence
from pathlib import Path

from rewardkit.commands.evaluate import summaries
from rewardkit.commands.evaluate.evaluation_report import MOST_PLOTTED
from rewardkit.core.storage.files import to_json, write_text
from rewardkit.reports import exports, items, plots
from rewardkit.reports.items import Item
from rewardkit.reports.page import Searchable, page
from rewardkit.reports.summaries import Summary


def write(folder: Path, summary: Summary, rows: Sequence[Item]) -> None:
    title = f"Rewards on {summaries.title(summary)}"
    summary_rows = summaries.comparison(summary, with_tables=False)
    tables = {
        "Leaderboard": summaries.leaderboard(summary),
        "Paired differences": summaries.differences(summary),
        "Differences in detail, in points": _in_detail(summary) if summary["differences"] else [],
    }
    shown = [_disagreement(item) for item in rows[: items.ROWS_SHOWN]]
    note = items.some_of(len(shown), len(rows), "the largest difference first")
    report = page(
        title,
        summary_rows,
        warnings=summary["warnings"],
        figures=tables,
        plots=_plots(summaries.with_shorter(summary)) if summary["differences"] else {},
        searchable=Searchable("Where they disagree", note, shown, ("Subset", "Best")),
        settings={entry["name"]: to_json(entry["reward"]) for entry in summary["leaderboard"]},
    )
    write_text(folder / "report.html", report)
    exports.write_markdown(folder / "summary.md", title, summary_rows, summary["warnings"], tables)
    scores = [
        (entry["name"], None, entry["score"], *entry["interval"])
        for entry in summary["leaderboard"]
        if entry["interval"]
    ]
    scores += [
        (pair["better"], pair["worse"], pair["difference"], *pair["interval"]) for pair in summary["differences"]
    ]
    columns = ("reward", "over", "score", "low", "high")
    exports.write_csv(folder / "figures.csv", [dict(zip(columns, line, strict=True)) for line in scores])
    exports.write_csv(folder / "items.csv", rows)


def _in_detail(summary: Summary) -> list[dict[str, str]]:
    """The leader against each of the others."""
    pairs = [pair for pair in summary["differences"] if pair["better"] == summary["leaderboard"][0]["name"]]
    names = [(level, name) for level in ("sections", "subsets") if len(pairs[0][level]) > 1 for name in pairs[0][level]]
    names = [(level, name) for level, name in names if level == "sections" or name not in pairs[0]["sections"]]
    names += [("figures", name) for name in pairs[0]["figures"] if name != "reward@1"]
    return [
        {f"{pairs[0]['better']}, on": summaries.figure_name(name) if level == "figures" else name}
        | {
            f"over {pair['worse']}": summaries.points(pair[level][name]) if name in pair[level] else "none"
            for pair in pairs
        }
        for level, name in names
    ]


def _plots(summary: Summary) -> dict[str, str]:
    entries = summary["leaderboard"]
    metric = summaries.metric_name(summary)
    series = {
        entry["name"]: {"all": entry | {"baselines": summary["baselines"]}}
        | {name: part for name, part in summaries.parts(entry) if part["score"] is not None}
        for entry in entries
    }
    shared = [name for name in series[entries[0]["name"]] if all(name in parts for parts in series.values())]
    plotted = {reward: {name: parts[name] for name in shared[:MOST_PLOTTED]} for reward, parts in series.items()}
    drawn = {metric: plots.with_intervals(plotted, metric)}
    if entries[0]["best_of_n"]:
        drawn["The best-of-n curve"] = plots.best_of_n(
            {entry["name"]: entry["best_of_n"] for entry in entries}, summaries.CURVES
        )
    return drawn


def _disagreement(item: Item) -> dict[str, str]:
    credits = {name: result["credit"] or 0 for name, result in item["rewards"].items()}
    best = ", ".join(name for name, credit in credits.items() if credit == max(credits.values()))
    earned = "\n".join(
        f"{name}: {'failed' if item['rewards'][name]['reason'] else f'{credit:.2g}'}"
        for name, credit in credits.items()
    )
    return {"Subset": item["subset"], "Best": best, "Prompt": items.prompt(item), **items.texts(item), "Credit": earned}
