"""The page, the Markdown and the CSV file of a win rate."""

from collections.abc import Sequence
from pathlib import Path

from rewardkit.commands.evaluate import summaries
from rewardkit.commands.evaluate.winrate.sides import SIDES
from rewardkit.core.storage.files import write_text
from rewardkit.core.types import word_count
from rewardkit.reports import exports, items, plots
from rewardkit.reports.items import Item
from rewardkit.reports.page import Searchable, page
from rewardkit.reports.summaries import Summary

OUTCOMES = {1: "win", 0.5: "tie", 0: "loss", None: "failed"}


def write(folder: Path, summary: Summary, rows: Sequence[Item]) -> None:
    title = f"{summary['model']['name']} against {summary['baseline']['name']}"
    summary_rows = summaries.winrate(summary)
    count = min(len(rows), items.ROWS_SHOWN)
    sampled = [rows[n * len(rows) // count] for n in range(count)]
    has_explanations = any(item["reason"] or item["critique"] for item in sampled)
    shown = [
        {"Outcome": OUTCOMES[item["win"]], "Prompt": items.prompt(item, with_place=not summary["sampling"])}
        | {side.capitalize(): items.response(item[side], item.get(f"{side}_score")) for side in SIDES}
        | ({"The reward said": items.said(item)} if has_explanations else {})
        for item in sampled
    ]
    rates = {"raw": summary, "at equal length": {"baselines": {"chance": 0.5}, **summary["length_controlled"]}}
    lengths = {side: [word_count(item[side]) for item in rows] for side in SIDES}
    report = page(
        title,
        summary_rows,
        warnings=summary["warnings"],
        plots={
            "Win rate": plots.with_intervals({"model": rates}, "win rate"),
            "Lengths": plots.histogram(lengths, "words in a response", mark_zero=False),
        },
        searchable=Searchable("Responses", items.some_of(count, len(rows), "in the data's order"), shown, ("Outcome",)),
        settings={**summary["reward"], **(summary["sampling"] or {}), "rewardkit": summary["rewardkit"]},
    )
    write_text(folder / "report.html", report)
    exports.write_markdown(folder / "summary.md", title, summary_rows, summary["warnings"], {})
    exports.write_csv(folder / "items.csv", rows)
