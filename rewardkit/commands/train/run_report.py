"""A run's report while it trains, and its report, model card and summary when it has finished."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.commands.outputs import write_rows
from rewardkit.core.console import WarnOnce
from rewardkit.core.storage.files import read_json_lines, write_json, write_text
from rewardkit.engine.artifacts.run_folder import SUMMARY_VERSION, RunFolder
from rewardkit.reports import monitor_summaries, summaries
from rewardkit.reports.metrics import Lines, glossary, logged_keys, with_readings
from rewardkit.reports.rollouts.sample import RolloutLog, sample_rollouts
from rewardkit.reports.summaries import SummaryRows

#: A refresh is skipped while refreshes have taken more than these seconds plus this fraction of the run's time.
FREE_SECONDS = 30
TIME_FRACTION = 0.02
#: Each step that the rollout viewer draws from is parsed whole, so a refresh takes few.
STEPS_IN_VIEWER = 4


class ProgressReport:
    """report.html of a run that has not finished. It writes nothing else, so the run still counts as unfinished."""

    def __init__(self, folder: RunFolder, overview: Mapping[str, Any], warnings: Sequence[str] = ()) -> None:
        """Make it after the logs are rewound to the checkpoint. `warnings` may grow."""
        self.folder = folder
        self.overview = overview
        self.warnings = warnings
        self._rollouts = RolloutLog(folder.path / "rollouts.jsonl")
        self._start_time = time.perf_counter()
        self._seconds_spent = 0.0
        self._warn_once = WarnOnce()

    def refresh(self, step: int) -> None:
        """Any process may call it. The last step is left to the final report."""
        began = time.perf_counter()
        is_affordable = self._seconds_spent <= FREE_SECONDS + TIME_FRACTION * (began - self._start_time)
        if not self.folder.writes or not is_affordable or step == self.overview["steps"]:
            return
        try:
            write_text(self.folder.path / "report.html", self._page(step))
        except Exception as error:  # a page is never worth a run
            warning = f"report.html could not be refreshed at step {step}, and training goes on: {error}"
            self._warn_once(warning, key="refresh")
        self._seconds_spent += time.perf_counter() - began

    def _page(self, step: int) -> str:
        from rewardkit.reports import plots
        from rewardkit.reports.page import page

        folder = self.folder
        metrics = read_json_lines(folder.path / "metrics.jsonl")
        evaluations = read_json_lines(folder.path / "evaluations.jsonl")
        alarms = read_json_lines(folder.path / "alarms.jsonl")
        summary = {
            **self.overview,
            "step": step,
            "time": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
            "before": evaluations[0] if len(evaluations) > 1 and evaluations[0]["step"] == 0 else {},
            "after": evaluations[-1] if evaluations else {},
            "alarms": alarms,
        }
        alarm_rows = [(monitor_summaries.heading(alarm), alarm["evidence"]) for alarm in alarms]
        return page(
            f"{_title(folder)} (in progress)",
            summaries.progress(summary) + alarm_rows,
            warnings=self.warnings,
            plots={"Curves": plots.training_curves(metrics, evaluations, alarms)} if metrics else {},
            meanings=glossary(logged_keys(metrics, evaluations)),
            tables=monitor_summaries.samples(summary),
            rollouts=self._rollouts.sample(folder.record["settings"], STEPS_IN_VIEWER),
            settings=folder.record["settings"] | folder.record["versions"],
        )


def _title(folder: RunFolder) -> str:
    return f"{folder.command}: {folder.path.resolve().name}"


def write_report(
    folder: RunFolder,
    summary: dict[str, Any],
    summary_rows: SummaryRows,
    kind: str,
    stages: Mapping[str, str] | None = None,
    tables: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
) -> None:
    """`stages` name the runs inside the folder, if it is made of several. Their metrics are joined into one log."""
    from rewardkit.reports import plots
    from rewardkit.reports.model_card import model_card
    from rewardkit.reports.page import page

    summary["format_version"] = SUMMARY_VERSION
    logs = {
        name: [read_json_lines(folder.path / subfolder / file) for file in ("metrics.jsonl", "evaluations.jsonl")]
        for name, subfolder in (stages or {"Curves": ""}).items()
    }
    if stages:
        lines = ({**line, "stage": name} for name, (metrics, _) in logs.items() for line in metrics)
        write_rows(folder.path / "metrics.jsonl", (line | {"step": step} for step, line in enumerate(lines, 1)))
    readings = summary.get("readings", [])
    curves = {}
    drawn: list[Lines] = []
    for name, (metrics, evaluations) in logs.items():
        shown = (with_readings(metrics, readings, "train"), with_readings(evaluations, readings, "held-out"))
        curves[name] = plots.training_curves(*shown, summary.get("alarms", []), readings)
        drawn += shown
    title = _title(folder)
    report = page(
        title,
        summary_rows,
        warnings=summary["warnings"],
        plots=curves,
        meanings=glossary(logged_keys(*drawn)),
        tables=tables,
        rollouts=sample_rollouts(folder.path / "rollouts.jsonl", folder.record["settings"]),
        settings=folder.record["settings"] | folder.record["versions"],
    )
    write_text(folder.path / "report.html", report)
    write_text(folder.path / "README.md", model_card(title, summary["model"], kind, summary_rows))
    write_json(folder.path / "summary.json", summary)
