"""`rewardkit compare` on training runs, finished or not."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rewardkit.commands.outputs import write_rows
from rewardkit.commands.results import Result, Run
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import MANIFEST, check_version, read_log, read_yaml, to_json, write_json, write_text
from rewardkit.core.version import __version__
from rewardkit.engine.artifacts import run_folder
from rewardkit.engine.artifacts.run_files import RECORD
from rewardkit.reports import exports, metrics
from rewardkit.reports.metrics import Lines
from rewardkit.reports.summaries import Summary, SummaryRows, estimate

FORMAT_VERSION = 1
#: A training figure is a mean over this many of the last steps, as one step's is noisy.
LAST_STEPS = 10
#: These differ between runs, and say nothing about them.
IGNORED_SETTINGS = {"output", "overwrite"}
ABSENT = "-"
Table = list[dict[str, str]]


@dataclass(frozen=True)
class _LoggedRun:
    record: dict[str, Any]
    metrics: Lines
    evaluations: Lines
    #: Empty until the run has finished.
    summary: dict[str, Any]


def folder_of_run(source: Any) -> Path | None:
    """None for anything but a training run."""
    if not isinstance(source, str | os.PathLike):
        return None
    folder = Path(source).expanduser()
    if isinstance(source, Run) and not (folder / RECORD).is_file():
        raise InputError(f"{folder} holds no run. A dry run has nothing to compare.")
    return folder if (folder / RECORD).is_file() else None


def compare_runs(folders: Sequence[Path], output: Path | None) -> Result:
    runs = dict(zip(_names(folders), map(_open, folders), strict=True))
    entries = [_entry(name, folder, runs[name]) for name, folder in zip(runs, folders, strict=True)]
    with collected_warnings() as warnings:
        if len({run.record.get("data_fingerprint") for run in runs.values()}) > 1:
            log.warning("the runs differ in their training or held-out rows, so a difference may come from the data")
        if len({entry["command"] for entry in entries}) > 1:
            log.warning("the runs use different methods, and the loss of one says nothing about that of another")
    summary = {
        "format_version": FORMAT_VERSION,
        "command": "compare",
        "runs": entries,
        "settings": _differing_settings(runs),
        "warnings": warnings,
        "rewardkit": __version__,
    }
    tables = _tables(summary)
    if output:
        write_rows(output / "items.jsonl", entries)
        _write_report(output, summary, tables, runs)
        write_json(output / "summary.json", summary)
    curves = str(output / "report.html") if output else "give --output for a page that overlays them"
    return Result(summary, [*_as_rows(tables), ("Curves", curves)], output, lambda: entries)


def _names(folders: Sequence[Path]) -> list[str]:
    """Each folder's path below the one that they all lie in."""
    paths = [folder.resolve() for folder in folders]
    if repeated := next((folder for folder, path in zip(folders, paths, strict=True) if paths.count(path) > 1), None):
        raise InputError(f"{repeated} is given twice. Give each run once.")
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _open(folder: Path) -> _LoggedRun:
    record = read_yaml(folder / RECORD)
    check_version(record, run_folder.FORMAT_VERSION, folder / RECORD)
    if not record.keys() >= {"command", "settings", "versions"}:
        raise InputError(f"{folder / RECORD} is truncated. Copy it again.")
    if record["command"] == "study":
        raise InputError(f"{folder} is a study, which has no curves of its own. Give training runs.")
    steps = read_log(folder / "metrics.jsonl")
    summary = read_yaml(folder / "summary.json") if (folder / MANIFEST).exists() else {}
    # A run that is being extended keeps the summary of its earlier end.
    is_extended = "stages" not in summary and steps and steps[-1]["step"] > summary.get("steps", 0)
    return _LoggedRun(record, steps, read_log(folder / "evaluations.jsonl"), {} if is_extended else summary)


def _entry(name: str, folder: Path, run: _LoggedRun) -> dict[str, Any]:
    latest = run.metrics[-LAST_STEPS:]
    means = {
        key: fmean(line[key] for line in latest if line.get(key) is not None) for key in metrics.logged_keys(latest)
    }
    return {
        "name": name,
        "folder": str(folder),
        "command": run.record["command"],
        "finished": bool(run.summary),
        "step": run.metrics[-1]["step"] if run.metrics else 0,
        "steps": run.record.get("steps"),
        "held_out": run.summary.get("after") or (run.evaluations[-1] if run.evaluations else {}),
        "training": means,
    }


def _differing_settings(runs: Mapping[str, _LoggedRun]) -> dict[str, dict[str, Any]]:
    """By setting, the value of each run that has it. To lack a setting is the same as to leave it off."""
    settings = {name: run.record["settings"] | run.record["versions"] for name, run in runs.items()}
    keys = {key: None for own in settings.values() for key in own if key not in IGNORED_SETTINGS}
    values = {key: {name: own[key] for name, own in settings.items() if key in own} for key in keys}

    def differs(by_run: dict[str, Any]) -> bool:
        first, *others = by_run.values()
        return any(other != first for other in others) or (len(by_run) < len(runs) and bool(first))

    return {key: by_run for key, by_run in values.items() if differs(by_run)}


def _tables(summary: Summary) -> dict[str, Table]:
    """Each has a column for each run."""
    entries = summary["runs"]
    names = [entry["name"] for entry in entries]

    def table(rows: Mapping[str, Sequence[str]]) -> Table:
        return [{"": label, **dict(zip(names, cells, strict=True))} for label, cells in rows.items()]

    def figures(split: str, keys: Sequence[str]) -> Table:
        lines = [entry[split] for entry in entries]
        return table({key: [estimate(line, key) if key in line else ABSENT for line in lines] for key in keys})

    held_out = [entry["held_out"] for entry in entries]
    held_out_keys = ["step"] * any("step" in line for line in held_out) + metrics.logged_keys(held_out)
    training_keys = metrics.plotted_keys([entry["training"] for entry in entries])
    settings = {
        key: [_setting(by_run[name]) if name in by_run else ABSENT for name in names]
        for key, by_run in summary["settings"].items()
    }
    return {
        "Runs": table({"command": [entry["command"] for entry in entries], "steps": list(map(_steps, entries))}),
        "Held-out": figures("held_out", held_out_keys),
        f"Training, over the last {LAST_STEPS} steps": figures("training", training_keys),
        "Settings that differ": table(settings),
    }


def _steps(entry: Summary) -> str:
    planned = f" of {entry['steps']:,}" if entry["steps"] and entry["steps"] != entry["step"] else ""
    return f"{entry['step']:,}{planned}" + ", unfinished" * (not entry["finished"])


def _setting(value: Any) -> str:
    text = "none" if value is None else value if isinstance(value, str) else to_json(value)
    return text if len(text) <= 300 else f"{text[:300]}..."


def _as_rows(tables: Mapping[str, Table]) -> SummaryRows:
    """For a terminal. One long cell does not widen its column."""
    names = list(tables["Runs"][0])[1:]
    cells = [row for table in tables.values() for row in table]
    widths = [max(len(name), *(len(row[name]) for row in cells if len(row[name]) <= 40)) for name in names]

    def aligned(texts: Sequence[str]) -> str:
        return " | ".join(text.ljust(width) for text, width in zip(texts, widths, strict=True)).rstrip()

    rows = []
    for heading, table in tables.items():
        rows += [(heading, aligned(names))] * bool(table)
        rows += [(f"  {row['']}", aligned([row[name] for name in names])) for row in table]
    return rows


def _write_report(folder: Path, summary: Summary, tables: Mapping[str, Table], runs: Mapping[str, _LoggedRun]) -> None:
    from rewardkit.reports import plots
    from rewardkit.reports.page import page

    title = f"{len(runs)} runs compared"
    summary_rows = [(entry["name"], "{command}, in {folder}".format(**entry)) for entry in summary["runs"]]
    evaluations = {name: run.evaluations for name, run in runs.items()}
    steps = {name: run.metrics for name, run in runs.items()}
    curves = {
        heading: plots.overlaid_curves(logs, are_evaluations=logs is evaluations)
        for heading, logs in (("Held-out curves", evaluations), ("Training curves", steps))
        if any(logs.values())
    }
    keys = metrics.logged_keys(*evaluations.values()) + metrics.plotted_keys(*steps.values())
    report = page(
        title,
        summary_rows,
        warnings=summary["warnings"],
        figures=tables,
        plots=curves,
        plots_first=True,
        meanings=metrics.glossary(keys),
        settings={},
    )
    write_text(folder / "report.html", report)
    exports.write_markdown(folder / "summary.md", title, summary_rows, summary["warnings"], tables)
    figures = [
        {"run": entry["name"], "split": split, "metric": key, "value": entry[split][key]}
        | dict(zip(("low", "high"), entry[split].get(f"{key}_interval") or (None, None), strict=True))
        for entry in summary["runs"]
        for split in ("held_out", "training")
        for key in metrics.logged_keys([entry[split]])
    ]
    exports.write_csv(folder / "figures.csv", figures)
