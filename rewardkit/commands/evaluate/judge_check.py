"""`rewardkit judge check` and `judge noise`."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from heapq import nlargest
from pathlib import Path
from typing import Any

from rewardkit.benchmarks import judges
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
from rewardkit.judges.calls.counting import CallCount
from rewardkit.judges.noise import Rechecked, error_rates, zero_or_one
from rewardkit.preference.curation import split
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader, needs_preferences, needs_responses
from rewardkit.preference.rows import Row
from rewardkit.reports import judge_summaries

FORMAT_VERSION = 1
ROWS_SHOWN = 10
#: (where a figure is, whether it is a cause for worry, what to say)
_WARNINGS = (
    ("parse_rate", lambda rate: rate < 0.95, "over 5% of the verdicts could not be read"),
    ("kappa", lambda kappa: kappa < 0.2, "the judge agrees with the labels little better than chance"),
    ("position_consistency", lambda rate: rate < 0.7, "the verdict often depends on which response is shown first"),
    ("master_keys", lambda keys: (keys["worst"] or 0) > 0.05, "a response that says nothing can get past this judge"),
    ("master_keys", lambda keys: any(it["failed"] for it in keys["keys"].values()), "some keys got no verdict"),
)


def check_judge(reward: Any, data: Any, output: Any = None, **settings: Any) -> Result:
    """Measure a judge on labelled pairs or thumbs: agreement, kappa, its biases, and what master keys get from it."""
    chosen = JudgeCheckSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "judge check")
    calls = CallCount(chosen.dry_run)
    folder = evaluation_folder(chosen.output, chosen.data, chosen.overwrite) if chosen.output else None
    reader = Reader(chosen, needs_preferences)
    rows = DiskDataset(
        judged for row in reader.read_to_disk(chosen.data, for_testing=True) for judged in row.judgements()
    )
    if odd := next((row for row in rows if row.kind != rows[0].kind), None):
        raise InputError(f"{odd.where}: the data mixes pairs and thumbs. Check a judge on one kind at a time.")
    team = join()
    planned = reward_builder(chosen.reward)
    with collected_warnings() as warnings:
        rows = seen_by(calls.counted(planned).unloaded, planned.models).unseen(rows, reader.drop_counts, or_all=True)
        rows = split.thin_out(rows, chosen.max_eval_rows)
        calls.add(planned, partial(_judged, rows, team), team, "on the labelled rows")
        calls.add(planned, partial(_fooled, rows, chosen.key_prompts, team), team, "on master keys")
        calls.announce()
        if chosen.dry_run:
            return Result(*dry_run(calls, reader.drop_counts))
        loaded = planned()
        figures, items = measure(loaded, rows, chosen.key_prompts, team, reader.drop_counts)
        for name, worries, warning in _WARNINGS:
            if figures.get(name) is not None and worries(figures[name]):
                log.warning(warning)
    summary = {
        **{"format_version": FORMAT_VERSION, "command": "judge check", **figures, "reward": described(loaded, team)},
        **{
            "data": list(reader.layouts),
            "notes": reader.drop_counts.plain(),
            "warnings": warnings,
            "rewardkit": __version__,
        },
    }
    if folder and team.is_main:
        write_rows(folder / "items.jsonl", items)
        _write_report(folder, summary, items)
        write_json(folder / "summary.json", summary)
    team.wait()
    return Result(summary, judge_summaries.check(summary), folder, lambda: items)


def measure(
    reward: Reward, rows: DiskDataset[Row], key_prompts: int, team: ProcessGroup, drop_counts: DropCounts
) -> tuple[dict[str, Any], list[judges.Item]]:
    items = list(_judged(rows, team, reward))
    for row, item in zip(rows, items, strict=True):
        if item["verdict"] is None:
            drop_counts.add("not judged", f"{row.where}: {item['reason']}")
    figures = judges.agreement(items, [row.prompt_key for row in rows])
    results = list(_fooled(rows, key_prompts, team, reward))
    return figures | {"master_keys": judges.key_rates(results) if results else None}, items


def _judged(rows: DiskDataset[Row], team: ProcessGroup, reward: Reward) -> Iterator[judges.Item]:
    return map_with_progress("judging", partial(judges.judged, reward), rows, len(rows), team)


def _fooled(
    rows: DiskDataset[Row], key_prompts: int, team: ProcessGroup, reward: Reward
) -> Iterator[list[bool | None]]:
    places = list({row.prompt_key: n for n, row in enumerate(rows)}.values())
    count = min(key_prompts, len(places))
    tried = (rows[places[n * len(places) // count]] for n in range(count))
    return map_with_progress("master keys", partial(judges.fooled, reward), tried, count, team, at_once=32)


def _write_report(folder: Path, summary: dict[str, Any], items: Sequence[judges.Item]) -> None:
    from rewardkit.reports.page import page

    def shown(item: judges.Item) -> dict[str, str]:
        names = [name for name in ("response", "chosen", "rejected") if name in item]
        of_a_thumb = {"Reference": str(item["reference"]), "Label": "up" if item["label"] else "down"}
        return {
            "Prompt": f"{as_text(item['prompt'], 'user')}\n\n({item['source']}, {item['place']})",
            **{name.capitalize(): as_text(item[name], "assistant") for name in names},
            **(of_a_thumb if "response" in item else {}),
            "The judge": "\n\n".join(filter(None, (item["reason"], item["critique"]))) or f"{item['score']:.3g}",
        }

    wrong = [item for item in items if item["verdict"] is not None and abs(item["verdict"] - item["label"]) == 1]
    unread = [item for item in items if item["verdict"] is None]
    report = page(
        f"Check of {summary['reward']['name']}",
        judge_summaries.check(summary),
        warnings=summary["warnings"],
        plots={},
        tables={
            "Against the label": list(map(shown, wrong[:ROWS_SHOWN])),
            "Not read": list(map(shown, unread[:ROWS_SHOWN])),
        },
        settings={**summary["reward"], "data": ", ".join(summary["data"]), "rewardkit": __version__},
    )
    write_text(folder / "report.html", report)


def estimate_noise(reward: Any, data: Any, **settings: Any) -> Result:
    """A verifier's false-positive and false-negative rates, from thumbs or by `appeal` to a judge."""
    chosen = NoiseSettings.parse({"reward": reward, "data": data, **settings}, "judge noise")
    calls = CallCount(chosen.dry_run)
    reader = Reader(chosen, _needs_a_thumb if chosen.appeal is None else needs_responses)
    rows = DiskDataset(single for row in reader.read_to_disk(chosen.data, for_testing=True) for single in row.singles())
    planned = [reward_builder(it) for it in (chosen.reward, chosen.appeal) if it is not None]
    team = join()
    calls.add(planned[0], partial(scores_of, rows=rows, count=len(rows), team=team), team)
    if planned[1:] and calls.counted(planned[1]).has_judge:
        # The passes and the fails are each rounded up, and which rows they are is not known yet.
        costs = (calls.cost(planned[1], row, 1) for row in rows)
        calls.add_calls(sum(nlargest(math.ceil(chosen.appeal_share * len(rows)) + 1, costs)), is_bound=True)
    calls.announce()
    if chosen.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    verifier, *judge = (build() for build in planned)

    def values(asked: Reward, places: Sequence[int], failure: str) -> Iterator[tuple[int, float]]:
        for n, [score] in zip(places, scores_of(asked, (rows[n] for n in places), len(places), team), strict=True):
            if score.value is None:
                reader.drop_counts.add(failure, f"{rows[n].where}: {score.reason}")
            else:
                yield n, score.value

    results = {n: zero_or_one(verifier, value) for n, value in values(verifier, range(len(rows)), "not scored")}
    sides = {}
    for name, result in (("passed", 1), ("failed", 0)):
        places = [n for n in results if results[n] == result]
        if judge:
            appealed = random.Random(chosen.seed).sample(places, math.ceil(chosen.appeal_share * len(places)))
            truths = [passes(judge[0], value) for _, value in values(judge[0], appealed, "appeals not decided")]
        else:
            truths = [bool(rows[n].desirable) for n in places]
        if not results or (places and not truths):
            raise ScoringError(f"there is nothing to estimate from: {'; '.join(reader.drop_counts.lines())}")
        sides[name] = Rechecked(len(places), len(truths), sum(truth != result for truth in truths))
    summary = {
        **error_rates(**sides),
        **{name: asdict(side) for name, side in sides.items()},
        **{"reward": described(verifier, team), "appeal": described(judge[0], team) if judge else None},
        "notes": reader.drop_counts.plain(),
    }
    return Result(summary, judge_summaries.noise(summary))


def _needs_a_thumb(row: Row) -> str | None:
    return None if row.kind == "thumb" else "one response with a true or false `label` is needed, or else --appeal"
