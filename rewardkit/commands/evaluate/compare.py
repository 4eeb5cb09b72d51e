"""`rewardkit compare`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardkit.benchmarks import paired
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.measuring import Item
from rewardkit.benchmarks.published import BENCHMARKS, stored_name
from rewardkit.benchmarks.user_data import UserData
from rewardkit.commands.evaluate import evaluate
from rewardkit.commands.evaluate import summaries as evaluation_summaries
from rewardkit.commands.evaluate.compare_runs import compare_runs, folder_of_run
from rewardkit.commands.evaluate.settings import CompareSettings
from rewardkit.commands.outputs import evaluation_folder, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import check_version, read_json_lines, read_yaml, write_json
from rewardkit.core.version import __version__
from rewardkit.reports.summaries import Summary

FORMAT_VERSION = 1
Rows = Sequence[Mapping[str, Item]]
#: If these differ, a difference in score may come from the protocol and not from the reward.
PROTOCOL = ("input", "template", "max_length", "precision", "mode", "threshold")
SHOWN = ("score", "interval", "sections", "subsets", "figures", "best_of_n", "ties", "failed", "truncated", "reward")


def compare(evaluations: Any, output: Any = None, **settings: Any) -> Result:
    """Rank finished evaluations of the same data, or overlay the curves of training runs.

    Each is a folder, or what `evaluate`, `align` or `train_rm` returned.
    """
    options = CompareSettings.parse({"evaluations": evaluations, "output": output, **settings}, "compare")
    sources = list(options.evaluations) if isinstance(options.evaluations, list | tuple) else [options.evaluations]
    if len(sources) < 2:
        raise InputError("compare needs two or more finished evaluations, or training runs. Give their folders.")
    inputs = [source.output if isinstance(source, Result) else source for source in sources]
    runs = _training_runs(sources)
    if runs and options.benchmark is not None:
        raise InputError("`benchmark` has no effect on training runs. Remove it.")
    folder = evaluation_folder(options.output, inputs, options.overwrite) if options.output else None
    if runs:
        return compare_runs(runs, folder)
    opened = list(map(_open, sources))
    names = _names([summary["reward"]["name"] for summary, _ in opened], inputs)
    summaries = {name: summary for name, (summary, _) in zip(names, opened, strict=True)}
    first = summaries[names[0]]
    if len({summary["benchmark"] for summary in summaries.values()}) > 1:
        titles = ", ".join(f"{name} on {summary['protocol']['title']}" for name, summary in summaries.items())
        raise InputError(f"different data cannot be paired: {titles}. Compare one benchmark at a time.")
    rows = paired.aligned({name: items for name, (_, items) in zip(names, opened, strict=True)})
    benchmark = _benchmark(first["benchmark"], options.benchmark)
    seen_rows = [row for row in rows if _is_seen(row)]
    rows = [row for row in rows if not _is_seen(row)]
    unknown = {model: None for name in names for model in _unknown_models(name, summaries[name])}
    with collected_warnings() as warnings:
        _warn_of_protocols(summaries)
        for name, evaluation in summaries.items():
            if unanswered := evaluation.get("unanswered"):
                log.warning(f"{name} got no answer on {unanswered:,} rows, which count against it. Give its eval again")
        if seen_rows:
            summaries = {name: _on_unseen(benchmark, name, summaries[name], rows, seen_rows) for name in names}
            first = summaries[names[0]]
    ranking = sorted(names, key=lambda name: -(summaries[name]["score"] or 0))
    leaderboard = [
        {
            "name": name,
            **{key: summaries[name][key] for key in SHOWN},
            "seen": summaries[name]["seen"] if seen_rows else None,
        }
        for name in ranking
    ]
    items = list(paired.disagreements(rows))
    summary = {
        "format_version": FORMAT_VERSION,
        "command": "compare",
        **{key: first[key] for key in ("benchmark", "metric", "rows", "baselines", "partial", "missing", "foreign")},
        "protocol": first["protocol"],
        "seen": {"rows": len(seen_rows), "unknown": list(unknown)} if seen_rows or unknown else None,
        "leaderboard": leaderboard,
        "differences": [] if first["score"] is None else paired.differences(benchmark, rows, ranking),
        "disagreements": len(items),
        "warnings": list(dict.fromkeys(warnings)),
        "rewardkit": __version__,
    }
    if folder:
        from rewardkit.commands.evaluate import comparison_report

        write_rows(folder / "items.jsonl", items)
        comparison_report.write(folder, summary, items)
        write_json(folder / "summary.json", summary)
    return Result(summary, evaluation_summaries.comparison(summary), folder, lambda: items)


def _training_runs(sources: Sequence[Any]) -> list[Path]:
    """Their folders if all are training runs, and none if none is."""
    folders = list(map(folder_of_run, sources))
    runs = list(filter(None, folders))
    if runs and len(runs) < len(sources):
        other = sources[folders.index(None)]
        if isinstance(other, str | os.PathLike) and not Path(other).expanduser().exists():
            raise InputError(f"{other} does not exist. Check the path.")
        where = other if isinstance(other, str | os.PathLike) else getattr(other, "output", None) or "a result"
        raise InputError(
            f"{runs[0]} is a training run, and {where} is not. Give only runs, to overlay their curves, "
            "or only folders that `eval` wrote, to rank their rewards."
        )
    return runs


def _benchmark(name: str | None, choice: Any) -> Benchmark:
    """The benchmark that the summaries name. They may be a stranger's, so they can only name installed code."""
    if choice is not None:
        benchmark = BENCHMARKS.resolve(choice)
        if name != stored_name(choice, benchmark):
            raise InputError(
                f"the evaluations are of {name or 'your own data'}, and not of {benchmark.title}. "
                "Change or remove --benchmark."
            )
        return benchmark()
    if name is None:
        return UserData()
    if name not in BENCHMARKS:
        raise InputError(
            f"the evaluations are of the benchmark {name}, which is not installed. "
            "Give it as --benchmark, as you did to `eval`, or install its package."
        )
    return BENCHMARKS[name]()


def _is_seen(row: Mapping[str, Item]) -> bool:
    return any(item.get("seen") for item in row.values())


def _unknown_models(name: str, summary: Summary) -> list[str]:
    if "seen" in summary:
        return summary["seen"]["unknown"] if summary["seen"] else []
    return [name] if _contains_a_model(summary["reward"]) else []  # written before evaluations checked for seen rows


def _contains_a_model(described: Mapping[str, Any]) -> bool:
    is_local_judge = described.get("generator") in ("local", "vllm")
    return "revision" in described or is_local_judge or any(map(_contains_a_model, described.get("members", ())))


def _on_unseen(benchmark: Benchmark, name: str, summary: Summary, unseen: Rows, seen: Rows) -> Summary:
    """An evaluation's summary, measured again on the rows that none of the compared rewards was trained on."""
    on_unseen = paired.measured(benchmark, name, unseen)
    on_seen = paired.measured(benchmark, name, seen)
    statistics = on_unseen.summary_beside(on_seen)
    # An item keeps only its worst pair, so the ties within a list cannot be counted again.
    items = [row[name] for row in unseen]
    ties = sum(item["lead"] == 0 for item in items) if all(item["marks"]["pairs"] <= 1 for item in items) else None
    partial = summary["partial"] or statistics["partial"]
    return {**summary, **statistics, "ties": ties, "partial": partial, "seen": on_seen.headline()}


def _open(source: Any) -> tuple[Summary, list[Item]]:
    if isinstance(source, Result):
        where = "a result"
        summary = source.summary
        items = source.items
    elif isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        folder = folder.parent if folder.name == "summary.json" else folder
        where = str(folder)
        if not (folder / "summary.json").is_file():
            raise InputError(
                f"{where} holds no finished evaluation, and no training run. Give a folder that `eval` wrote."
            )
        summary = read_yaml(folder / "summary.json")
        check_version(summary, evaluate.FORMAT_VERSION, folder / "summary.json")
        try:
            items = read_json_lines(folder / "items.jsonl")
        except ValueError as error:
            raise InputError(f"{folder / 'items.jsonl'} is damaged. Copy it again, or evaluate again.") from error
    else:
        raise InputError(f"{source!r:.60} is neither a folder nor what `evaluate` returned.")
    if summary.get("command") != "eval":
        raise InputError(f"{where} was not written by `eval`. Give an evaluation.")
    row_count = summary["rows"] + (summary["seen"]["rows"] if summary.get("seen") else 0)
    if len(items) != row_count:
        raise InputError(
            f"{where} has results for {len(items):,} of its {row_count:,} rows, so it cannot be paired. "
            "Evaluate again, with the reward or with the scores of each row."
        )
    return summary, items


def _names(names: list[str], folders: list[Any]) -> list[str]:
    """Each reward's name, with its folder or a number added if another reward has the same one."""
    names = [
        name if names.count(name) == 1 or not folder else f"{name} ({folder})"
        for name, folder in zip(names, folders, strict=True)
    ]
    return [name if names.count(name) == 1 else f"{name} #{n}" for n, name in enumerate(names, 1)]


def _warn_of_protocols(summaries: Mapping[str, Summary]) -> None:
    for key in PROTOCOL:
        values = {
            name: value
            for name, summary in summaries.items()
            if (value := (summary["protocol"] | summary["reward"]).get(key))
        }
        if len(set(map(str, values.values()))) > 1:
            log.warning(f"`{key}` differs: " + "; ".join(f"{value} for {name}" for name, value in values.items()))
