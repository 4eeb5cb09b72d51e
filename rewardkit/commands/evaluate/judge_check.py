"""`rewardkit judge check` and `judge noise`."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from heapq import nlargest
from pathlib import Path
from statistics import median
from typing import Any

from rewardkit.benchmarks import judges
from rewardkit.benchmarks.cases import Answer, Case
from rewardkit.benchmarks.ratings import RatingMeasurement
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.evaluate.settings import JudgeCheckSettings, NoiseSettings
from rewardkit.commands.outputs import evaluation_folder, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import seen_by
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Reward, passes
from rewardkit.core.storage.files import write_json, write_text
from rewardkit.core.types import as_text
from rewardkit.core.version import __version__
from rewardkit.engine.distributed.processes import ProcessGroup, described, join, map_with_progress, scores_of
from rewardkit.judges.combinations.noise import RecheckCounts, error_rates, zero_or_one
from rewardkit.judges.counting import CallCount
from rewardkit.preference.curation import split
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader, needs_preferences_or_ratings, needs_responses
from rewardkit.preference.rows import Row
from rewardkit.reports import judge_summaries

FORMAT_VERSION = 1
ROWS_SHOWN = 10
_KINDS = {"pair": "pairs", "thumb": "binary feedback", "reply": "ratings"}
#: (a key of the summary, whether its value is a cause for worry, the warning)
_WARNINGS = (
    ("parse_rate", lambda rate: rate < 0.95, "over 5% of the verdicts could not be read"),
    ("kappa", lambda kappa: kappa < 0.2, "the judge agrees with the labels little better than chance"),
    ("spearman", lambda spearman: spearman < 0.2, "the judge agrees with the ratings little better than chance"),
    ("position_consistency", lambda rate: rate < 0.7, "the verdict often depends on which response is shown first"),
    ("master_keys", lambda keys: (keys["worst"] or 0) > 0.05, "a response that says nothing can get past this judge"),
    ("master_keys", lambda keys: any(key["failed"] for key in keys["keys"].values()), "some keys got no verdict"),
)


def check_judge(reward: Any, data: Any, output: Any = None, **settings: Any) -> Result:
    """Measure a judge on labelled pairs, binary feedback or ratings: agreement, biases, and master keys."""
    options = JudgeCheckSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "judge check")
    calls = CallCount(options.dry_run)
    folder = evaluation_folder(options.output, options.data, options.overwrite) if options.output else None
    reader = Reader(options, needs_preferences_or_ratings, may_be_rated=True)
    rows = DiskDataset(
        judged
        for row in reader.read_to_disk(options.data, for_testing=True)
        for judged in ([row] if row.ratings else row.judgements())
    )
    if other_kind := next((row for row in rows if row.kind != rows[0].kind), None):
        kinds = " and ".join(name for kind, name in _KINDS.items() if kind in (rows[0].kind, other_kind.kind))
        raise InputError(f"{other_kind.where}: the data mixes {kinds}. Check a judge on one kind at a time.")
    distributed = join()
    builder = reward_builder(options.reward)
    with collected_warnings() as warnings:
        rows = seen_by(calls.counted(builder).unloaded, builder.models).unseen(rows, reader.drop_counts, or_all=True)
        rows = split.limit_eval_rows(rows, options.max_eval_rows)
        calls.add(builder, partial(_judged, rows, distributed), distributed, "on the labelled rows")
        calls.add(builder, partial(_fooled, rows, options.key_prompts, distributed), distributed, "on master keys")
        calls.announce()
        if options.dry_run:
            return Result(*dry_run(calls, reader.drop_counts))
        judge = builder()
        statistics, items = measure(judge, rows, options.key_prompts, distributed, reader.drop_counts)
        for name, is_worrying, warning in _WARNINGS:
            if statistics.get(name) is not None and is_worrying(statistics[name]):
                log.warning(warning)
    summary = {
        "format_version": FORMAT_VERSION,
        "command": "judge check",
        **statistics,
        "reward": described(judge, distributed),
        "data": list(reader.layouts),
        "notes": reader.drop_counts.plain(),
        "warnings": warnings,
        "rewardkit": __version__,
    }
    if folder and distributed.is_main:
        write_rows(folder / "items.jsonl", items)
        _write_report(folder, summary, items)
        write_json(folder / "summary.json", summary)
    distributed.wait()
    return Result(summary, judge_summaries.check(summary), folder, lambda: items)


def measure(
    reward: Reward, rows: DiskDataset[Row], key_prompts: int, distributed: ProcessGroup, drop_counts: DropCounts
) -> tuple[dict[str, Any], list[judges.Item]]:
    items = list(_judged(rows, distributed, reward))
    pass_mark = None
    if rows[0].ratings:
        statistics, items = _against_ratings(rows, items, drop_counts)
        pass_mark = None if reward.bounds else median(item["score"] for item in items if not item["reason"])
    else:
        for row, item in zip(rows, items, strict=True):
            if item["verdict"] is None:
                drop_counts.add("not judged", f"{row.where}: {item['reason']}")
        statistics = judges.agreement(items, [row.prompt_key for row in rows])
    results = list(_fooled(rows, key_prompts, distributed, reward, pass_mark))
    return statistics | {"master_keys": judges.key_rates(results) if results else None}, items


def _against_ratings(
    rows: DiskDataset[Row], judged: Sequence[judges.Item], drop_counts: DropCounts
) -> tuple[dict[str, Any], list[judges.Item]]:
    measurement = RatingMeasurement(drop_counts)
    items = []
    for row, item in zip(rows, judged, strict=True):
        details = {name: item[name] for name in ("parts", "reason", "critique", "truncated")}
        items.append(measurement.add(Case(row, row.subset), Answer([item["score"]], **details)))
    measurement.refuse_total_failure()
    statistics = measurement.summary()
    return statistics | {"parse_rate": statistics["scored"] / len(rows)}, items


def _judged(rows: DiskDataset[Row], distributed: ProcessGroup, reward: Reward) -> Iterator[judges.Item]:
    return map_with_progress("judging", partial(judges.judged, reward), rows, len(rows), distributed)


def _fooled(
    rows: DiskDataset[Row], key_prompts: int, distributed: ProcessGroup, reward: Reward, pass_mark: float | None = None
) -> Iterator[list[bool | None]]:
    indices = list({row.prompt_key: n for n, row in enumerate(rows)}.values())
    count = min(key_prompts, len(indices))
    tried = (rows[indices[n * len(indices) // count]] for n in range(count))
    return map_with_progress(
        "master keys", partial(judges.fooled, reward, pass_mark=pass_mark), tried, count, distributed, at_once=32
    )


def _write_report(folder: Path, summary: dict[str, Any], items: Sequence[judges.Item]) -> None:
    from rewardkit.commands.evaluate import rating_report
    from rewardkit.reports.page import page

    title = f"Check of {summary['reward']['name']}"
    if "attributes" in summary:
        rating_report.write(folder, title, summary, judge_summaries.check(summary), items)
        return

    def shown(item: judges.Item) -> dict[str, str]:
        names = [name for name in ("response", "chosen", "rejected") if name in item]
        cells = {"Prompt": f"{as_text(item['prompt'], 'user')}\n\n({item['source']}, {item['place']})"}
        cells |= {name.capitalize(): as_text(item[name], "assistant") for name in names}
        if has_references:
            cells["Reference"] = "" if item["reference"] is None else str(item["reference"])
        if "response" in item:
            cells["Label"] = "desirable" if item["label"] else "undesirable"
        if item["score"] is not None:
            cells["Score" if "response" in item else "P(chosen is better)"] = f"{item['score']:.3g}"
        return cells | {"The judge": "\n\n".join(filter(None, (item["reason"], item["critique"])))}

    has_references = any("response" in item and item["reference"] is not None for item in items)
    wrong = [item for item in items if item["verdict"] is not None and abs(item["verdict"] - item["label"]) == 1]
    wrong.sort(key=lambda item: item["score"])
    tables = {"Where the judge was wrong, the worst first": wrong}
    if "response" in items[0]:
        tables = {
            "False negatives, the lowest score first": [item for item in wrong if item["label"]],
            "False positives, the highest score first": [item for item in reversed(wrong) if not item["label"]],
        }
    tables["Verdicts that could not be read"] = [item for item in items if item["verdict"] is None]
    report = page(
        title,
        judge_summaries.check(summary),
        warnings=summary["warnings"],
        plots={},
        tables={
            f"{heading} ({min(len(rows), ROWS_SHOWN)} of {len(rows):,})": list(map(shown, rows[:ROWS_SHOWN]))
            for heading, rows in tables.items()
        },
        settings={**summary["reward"], "data": ", ".join(summary["data"]), "rewardkit": __version__},
    )
    write_text(folder / "report.html", report)


def estimate_noise(reward: Any, data: Any, **settings: Any) -> Result:
    """A verifier's false-positive and false-negative rates, from binary feedback or by `appeal` to a judge."""
    options = NoiseSettings.parse({"reward": reward, "data": data, **settings}, "judge noise")
    calls = CallCount(options.dry_run)
    reader = Reader(options, _needs_binary_feedback if options.appeal is None else needs_responses)
    rows = DiskDataset(
        single for row in reader.read_to_disk(options.data, for_testing=True) for single in row.singles()
    )
    builders = [reward_builder(spec) for spec in (options.reward, options.appeal) if spec is not None]
    distributed = join()
    calls.add(builders[0], partial(scores_of, rows=rows, count=len(rows), distributed=distributed), distributed)
    if builders[1:] and calls.counted(builders[1]).has_judge:
        # The passes and the fails are each rounded up, and which rows they are is not known yet.
        costs = (calls.cost(builders[1], row, 1) for row in rows)
        calls.add_calls(sum(nlargest(math.ceil(options.appeal_share * len(rows)) + 1, costs)), is_bound=True)
    calls.announce()
    if options.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    verifier, *judge = (build() for build in builders)

    def values(scorer: Reward, indices: Sequence[int], failure: str) -> Iterator[tuple[int, float]]:
        for n, [score] in zip(
            indices, scores_of(scorer, (rows[n] for n in indices), len(indices), distributed), strict=True
        ):
            if score.value is None:
                reader.drop_counts.add(failure, f"{rows[n].where}: {score.reason}")
            else:
                yield n, score.value

    results = {n: zero_or_one(verifier, value) for n, value in values(verifier, range(len(rows)), "not scored")}
    sides = {}
    for name, result in (("passed", 1), ("failed", 0)):
        indices = [n for n in results if results[n] == result]
        if judge:
            appealed = random.Random(options.seed).sample(indices, math.ceil(options.appeal_share * len(indices)))
            truths = [passes(judge[0], value) for _, value in values(judge[0], appealed, "appeals not decided")]
        else:
            truths = [bool(rows[n].desirable) for n in indices]
        if not results or (indices and not truths):
            raise ScoringError(f"there is nothing to estimate from: {'; '.join(reader.drop_counts.lines())}")
        sides[name] = RecheckCounts(len(indices), len(truths), sum(truth != result for truth in truths))
    summary = {
        **error_rates(**sides),
        **{name: asdict(side) for name, side in sides.items()},
        "reward": described(verifier, distributed),
        "appeal": described(judge[0], distributed) if judge else None,
        "notes": reader.drop_counts.plain(),
    }
    return Result(summary, judge_summaries.noise(summary))


def _needs_binary_feedback(row: Row) -> str | None:
    return None if row.kind == "thumb" else "one response with a true or false `label` is needed, or else --appeal"
