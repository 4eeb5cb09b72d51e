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
    facts = summaries.comparison(summary, with_tables=False)
    tables = {
        "Leaderboard": summaries.leaderboard(summary),
        "Paired differences": summaries.differences(summary),
        "Differences in detail, in points": _in_detail(summary) if summary["differences"] else [],
    }
    shown = [_disagreement(item) for item in rows[: items.ROWS_SHOWN]]
    note = items.some_of(len(shown), len(rows), "the widest gap first")
    report = page(
        title,
        facts,
        warnings=summary["warnings"],
        figures=tables,
        plots=_plots(summary) if summary["differences"] else {},
        searchable=Searchable("Where they disagree", note, shown, ("Subset", "Best")),
        settings={it["name"]: to_json(it["reward"]) for it in summary["leaderboard"]},
    )
    write_text(folder / "report.html", report)
    exports.write_markdown(folder / "summary.md", title, facts, summary["warnings"], tables)
    scores = [(it["name"], None, it["score"], *it["interval"]) for it in summary["leaderboard"] if it["interval"]]
    scores += [(it["better"], it["worse"], it["difference"], *it["interval"]) for it in summary["differences"]]
    columns = ("reward", "over", "score", "low", "high")
    exports.write_csv(folder / "figures.csv", [dict(zip(columns, line, strict=True)) for line in scores])
    exports.write_csv(folder / "items.csv", rows)


def _in_detail(summary: Summary) -> list[dict[str, str]]:
    """The leader against each of the others."""
    leads = [it for it in summary["differences"] if it["better"] == summary["leaderboard"][0]["name"]]
    names = [(at, name) for at in ("sections", "subsets") if len(leads[0][at]) > 1 for name in leads[0][at]]
    names = [(at, name) for at, name in names if at == "sections" or name not in leads[0]["sections"]]
    names += [("figures", name) for name in leads[0]["figures"] if name != "reward@1"]
    return [
        {f"{leads[0]['better']}, on": summaries.figure_name(name) if at == "figures" else name}
        | {f"over {it['worse']}": summaries.points(it[at][name]) if name in it[at] else "none" for it in leads}
        for at, name in names
    ]


def _plots(summary: Summary) -> dict[str, str]:
    entries = summary["leaderboard"]
    metric = summaries.METRICS[summary["metric"]]
    series = {
        it["name"]: {"all": it | {"baselines": summary["baselines"]}}
        | {name: part for name, part in summaries.parts(it) if part["score"] is not None}
        for it in entries
    }
    shared = [name for name in series[entries[0]["name"]] if all(name in own for own in series.values())]
    plotted = {reward: {name: own[name] for name in shared[:MOST_PLOTTED]} for reward, own in series.items()}
    found = {metric: plots.with_intervals(plotted, metric)}
    if entries[0]["best_of_n"]:
        found["The best-of-n curve"] = plots.best_of_n(
            {it["name"]: it["best_of_n"] for it in entries}, summaries.CURVES
        )
    return found


def _disagreement(item: Item) -> dict[str, str]:
    credits = {name: own["credit"] or 0 for name, own in item["rewards"].items()}
    best = ", ".join(name for name, credit in credits.items() if credit == max(credits.values()))
    earned = "\n".join(
        f"{name}: {'failed' if item['rewards'][name]['reason'] else f'{it:.2g}'}" for name, it in credits.items()
    )
    return {"Subset": item["subset"], "Best": best, "Prompt": items.prompt(item), **items.texts(item), "Credit": earned}
