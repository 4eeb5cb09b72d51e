"""`rewardkit eval`."""

import os
import re
from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from typing import Any

from rewardkit.benchmarks import rewardbench_files
from rewardkit.benchmarks.base import Benchmark
from rewardkit.benchmarks.measuring import Item, Measurement
from rewardkit.benchmarks.published import BENCHMARKS, stored_name
from rewardkit.benchmarks.ratings import RatingMeasurement
from rewardkit.benchmarks.reading import BenchmarkReader
from rewardkit.benchmarks.user_data import UserData
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.evaluate import summaries
from rewardkit.commands.evaluate.policy import evaluate_policy
from rewardkit.commands.evaluate.scoring import CaseScorer, count_cases
from rewardkit.commands.evaluate.settings import EvalSettings
from rewardkit.commands.outputs import evaluation_folder, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import SeenPrompts, seen_by
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.settings import describe
from rewardkit.core.statistics import RESAMPLES
from rewardkit.core.storage.files import write_json
from rewardkit.core.version import __version__
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.curation import split
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.readers.sources import parts_of

FORMAT_VERSION = 1
AnyMeasurement = Measurement | RatingMeasurement


def evaluate(reward: Any = None, data: Any = None, output: Any = None, **settings: Any) -> Result:
    """Measure a reward, or `recorded` results, on a public `benchmark` or on your own preferences or ratings.

    With a policy as `model`, measure its accuracy against sampled tokens: greedy, by vote, best-of-n and with search.
    """
    options = EvalSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "eval")
    if options.model is not None:
        return evaluate_policy(options)
    benchmark = _benchmark(options)
    calls = CallCount(options.dry_run)
    inputs = [*parts_of(options.data), *parts_of(options.recorded)]
    folder = evaluation_folder(options.output, inputs, options.overwrite) if options.output else None
    benchmark.hints = options.hints
    drop_counts = (
        benchmark.reader.drop_counts
        if isinstance(benchmark, UserData)
        else DropCounts(skips_bad_rows=options.skip_bad_rows)
    )
    reader = BenchmarkReader(benchmark, options.subsets, drop_counts)
    client = None
    resumed = 0
    seen = SeenPrompts()
    with collected_warnings() as warnings:
        if options.recorded is not None:
            description, measurement, items = _take_recorded(options, reader)
            on_seen = _measurement(reader)
            if options.dry_run:
                return Result(*dry_run(calls, drop_counts))
        else:
            cases = split.limit_eval_rows(reader.cases(options.data), options.max_eval_rows)
            builder = reward_builder(options.reward)
            count_cases(calls, builder, cases, folder, options.overwrite, processes.join())
            calls.announce()
            if options.dry_run:
                return Result(*dry_run(calls, drop_counts))
            client = CaseScorer(builder, cases, folder, options.overwrite)
            seen = seen_by(client.reward, builder.models)
            measurement = _measurement(reader)
            on_seen = _measurement(reader)
            items = DiskDataset(_measured_items(client, benchmark, seen, measurement, on_seen))
            description = client.described()
            resumed = client.resumed
        try:
            (measurement if measurement.sizes else on_seen).refuse_total_failure()
        except ScoringError:
            if client:
                client.finish()
            raise
        if isinstance(measurement, Measurement) and isinstance(on_seen, Measurement) and on_seen.sizes:
            statistics = measurement.summary_beside(on_seen)
        else:
            statistics = measurement.summary()
    is_rated = isinstance(measurement, RatingMeasurement)
    is_selection = bool(options.subsets and not options.benchmark) or len(items) < reader.count
    summary = {
        "format_version": FORMAT_VERSION,
        "command": "eval",
        "benchmark": options.benchmark and stored_name(options.benchmark, type(benchmark)),
        **statistics,
        "partial": statistics["partial"] or is_selection,
        "binary_scores": isinstance(benchmark, UserData) and benchmark.binary_lists > 0,
        "reward": description | ({"name": options.name} if options.name else {}),
        "protocol": {
            "title": benchmark.title,
            "ties": "given their mean rank" if is_rated else benchmark.ties,
            "failures": "left out" if is_rated else benchmark.failures,
            "threshold": getattr(benchmark, "threshold", None) if client else None,
            "resamples": RESAMPLES,
            "seed": 0,
        },
        "data": list(reader.sources),
        "resumed": resumed,
        "notes": drop_counts.plain(),
        "warnings": warnings,
        "seen": on_seen.headline() | {"unknown": list(seen.unknown)} if seen.keys or seen.unknown else None,
        "unanswered": client.unanswered if client else 0,
        "rewardkit": __version__,
    }
    distributed = client.distributed if client else processes.join()
    if folder and distributed.is_main:
        _write(folder, summary, items, measurement)
    if client:
        client.finish()
    distributed.wait()
    return Result(summary, summaries.evaluation(summary), folder, lambda: list(items))


def _benchmark(settings: EvalSettings) -> Benchmark:
    if settings.benchmark is None:
        return UserData(settings)
    benchmark = BENCHMARKS.resolve(settings.benchmark)
    if settings.data is None and settings.recorded is None and not benchmark.hub:
        raise InputError(f"eval needs `data`: {benchmark.title} has no hub id.")
    return benchmark(**settings.model_dump(include={"threshold"}, exclude_none=True))


def _measurement(reader: BenchmarkReader) -> AnyMeasurement:
    """An empty measurement, of the kind that suits the rows that have been read."""
    if isinstance(reader.benchmark, UserData) and reader.benchmark.is_rated:
        return RatingMeasurement(reader.drop_counts)
    return Measurement(reader.benchmark, reader.drop_counts)


def _measured_items(
    client: CaseScorer, benchmark: Benchmark, seen: SeenPrompts, on_unseen: AnyMeasurement, on_seen: AnyMeasurement
) -> Iterator[Item]:
    is_any_seen = bool(seen.keys) and any(seen.holds(case.row) for case in client.cases)
    for case, answer in client.answers(benchmark):
        is_seen = is_any_seen and seen.holds(case.row)
        item = (on_seen if is_seen else on_unseen).add(case, answer)
        if is_any_seen:
            item["seen"] = is_seen
        if is_any_seen and not case.row.ratings:
            # With these, `compare` can measure again on the rows that no reward has seen.
            item["baselines"] = benchmark.baselines(case)
        yield item


def _take_recorded(
    settings: EvalSettings, reader: BenchmarkReader
) -> tuple[dict[str, Any], AnyMeasurement, DiskDataset[Item]]:
    """Measure recorded results. Returns the description of the reward, as far as it is known, and what was found."""
    benchmark = reader.benchmark
    first = parts_of(settings.recorded)[0]
    name = describe(first) if isinstance(first, str | os.PathLike) else "recorded results"
    totals = None
    if benchmark.has_totals and os.path.isfile(name := os.path.expanduser(name)):
        totals = rewardbench_files.subset_scores(Path(name), list(benchmark.expected_sizes(())), benchmark.hints)
    if not totals:
        recorded = reader.with_recorded(settings.data, settings.recorded)
        measurement = _measurement(reader)
        items = DiskDataset(starmap(measurement.add, split.limit_eval_rows(recorded, settings.max_eval_rows)))
        model = re.search(r"judge_model=(.+)\.jsonl|evaluators/(.+)/", name)
        return {"name": model[1] or model[2] if model else Path(name).name, "recorded": True}, measurement, items
    if settings.data is not None or settings.subsets or settings.max_eval_rows or len(parts_of(settings.recorded)) > 1:
        raise InputError(f"{name} holds only each subset's score, and no rows. Give it alone, with no choice of rows.")
    log.warning("only each subset's score was recorded, so rows are taken as independent, and nothing else is known")
    reader.sources[name] = None
    measurement = Measurement(benchmark, reader.drop_counts)
    for subset, score in totals[1].items():
        measurement.add_total(subset, score)
    return {"name": totals[0], "recorded": True}, measurement, DiskDataset()


def _write(folder: Path, summary: dict[str, Any], items: DiskDataset[Item], measurement: AnyMeasurement) -> None:
    from rewardkit.commands.evaluate import evaluation_report, rating_report

    write_rows(folder / "items.jsonl", items)
    if isinstance(measurement, RatingMeasurement):
        title = f"{summary['reward']['name']} on {summaries.title(summary)}"
        rating_report.write(folder, title, summary, summaries.evaluation(summary), items)
    else:
        evaluation_report.write(folder, summary, items, measurement.margins)
        write_json(folder / "rewardbench.json", rewardbench_files.results(summary))
    write_json(folder / "summary.json", summary)
