"""A finished run's report, model card and summary."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.commands.outputs import write_rows
from rewardkit.core.storage.files import read_json_lines, write_json, write_text
from rewardkit.engine.artifacts.run_folder import SUMMARY_VERSION, RunFolder
from rewardkit.reports.summaries import SummaryRows


def write_report(
    folder: RunFolder,
    summary: dict[str, Any],
    summary_rows: SummaryRows,
    kind: str,
    stages: Mapping[str, str] | None = None,
    tables: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
) -> None:
    """`stages` name the runs inside the folder, if it is made of several. Their metrics are joined into one log."""
    from rewardkit.reports import monitor_plots, plots
    from rewardkit.reports.model_card import model_card
    from rewardkit.reports.page import page
    from rewardkit.reports.rollout_sample import sample_rollouts

    summary["format_version"] = SUMMARY_VERSION
    logs = {
        name: [read_json_lines(folder.path / subfolder / log) for log in ("metrics.jsonl", "evaluations.jsonl")]
        for name, subfolder in (stages or {"Curves": ""}).items()
    }
    if stages:
        lines = ({**line, "stage": name} for name, (metrics, _) in logs.items() for line in metrics)
        write_rows(folder.path / "metrics.jsonl", (line | {"step": step} for step, line in enumerate(lines, 1)))
    curves = {name: plots.training_curves(*stage_logs) for name, stage_logs in logs.items()}
    title = f"{folder.command}: {folder.path.resolve().name}"
    report = page(
        title,
        summary_rows,
        warnings=summary["warnings"],
        plots=curves | (monitor_plots.plots(summary) if "readings" in summary else {}),
        tables=tables,
        rollouts=sample_rollouts(folder.path / "rollouts.jsonl", folder.record["settings"]),
        settings=folder.record["settings"] | folder.record["versions"],
    )
    write_text(folder.path / "report.html", report)
    write_text(folder.path / "README.md", model_card(title, summary["model"], kind, summary_rows))
    write_json(folder.path / "summary.json", summary)
