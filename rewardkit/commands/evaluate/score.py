"""`rewardkit score`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from itertools import tee
from typing import Any

from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.evaluate.settings import ScoreSettings
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.errors import ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.types import Score, as_text
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.layouts.columns import Fields
from rewardkit.preference.layouts.conversations import holds_messages
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.preference.rows import NAMED_SIDES, SCORED_SIDES, Row
from rewardkit.preference.values import numerals
from rewardkit.preference.values.cells import Cell, decoded
from rewardkit.reports import summaries

DETAILS = {"score_details", *(f"score_{field.name}" for field in fields(Score))}


def score(reward: Any, data: Any, output: Any = None, **settings: Any) -> Result:
    """Score every response in `data`. The rows, each with its `score`, go to `output` and to the result's `items`."""
    options = ScoreSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "score")
    calls = CallCount(options.dry_run)
    path = rows_file(options.output, options.data, options.overwrite) if options.output else None
    reader = Reader(options, needs_responses, reads_labels=False)  # so that no label can be refused
    rows = DiskDataset(reader.with_records(options.data, for_testing=True))
    distributed = processes.join()
    builder = reward_builder(options.reward)
    calls.add(
        builder,
        lambda reward: processes.scores_of(reward, (row for row, _ in rows), len(rows), distributed),
        distributed,
    )
    calls.announce()
    if options.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    scorer = builder()
    summary: dict[str, Any] = {"rows": len(rows), "replies": 0, "failed": 0, "truncated": 0, "mean": 0.0}

    def records() -> Iterator[dict[str, Any]]:
        total = 0.0
        to_write, to_score = tee(rows)
        scored = processes.scores_of(scorer, (row for row, _ in to_score), len(rows), distributed)
        for (row, record), scores in zip(to_write, scored, strict=True):
            for result in scores:
                summary["replies"] += 1
                summary["truncated"] += result.truncated
                total += result.value or 0.0
                if result.value is None:
                    summary["failed"] += 1
                    reader.drop_counts.add("not scored", f"{row.where}: {result.reason}")
            yield _with_columns(with_typed_cells(record, row), _columns(row, scores) | _order_from_old_scores(row))
        if summary["failed"] == summary["replies"]:
            raise ScoringError(f"the reward failed on every row: {'; '.join(reader.drop_counts.lines())}")
        summary["mean"] = total / (summary["replies"] - summary["failed"])

    scored_rows = DiskDataset(records())
    if path and distributed.is_main:
        write_rows(path, scored_rows)
    distributed.wait()
    summary |= {"reward": processes.described(scorer, distributed), "notes": reader.drop_counts.plain()}
    return Result(summary, summaries.scoring(summary), path, lambda: list(scored_rows))


def _columns(row: Row, scores: Sequence[Score]) -> dict[str, Any]:
    values = [score.value for score in scores]
    details = list(map(_details, scores))
    if row.kind in ("reply", "thumb"):
        return {"score": values[0], **{f"score_{name}": value for name, value in details[0].items()}}
    columns: dict[str, Any] = {"scores": values}
    if row.kind == "pair":
        first, second = values
        names = ("chosen_score", "rejected_score") if row.layout in NAMED_SIDES else ("score_a", "score_b")
        columns = {
            "score": None if first is None or second is None else first - second,
            **dict(zip(names, values, strict=True)),
        }
    return columns | ({"score_details": details} if any(details) else {})


def _details(score: Score) -> dict[str, Any]:
    details = {name: value for name, value in vars(score).items() if value and name != "value"}
    details |= {} if score.std is None else {"std": score.std}
    return details | ({"spans": list(map(asdict, score.spans))} if score.spans else {})


def _order_from_old_scores(row: Row) -> dict[str, Any]:
    """If a row's scores were its label, keep that label in another column, so the new scores are not read as it."""
    if row.kind == "list" and row.scores and not row.ranks:
        return {"ranks": [1 + sum(other > old_score for other in row.scores) for old_score in row.scores]}
    has_label = Fields(row.meta, {}).filled("label")
    return {"p_a": row.p_first} if row.layout == SCORED_SIDES and not has_label else {}


def with_typed_cells(record: dict[str, Any], row: Row) -> dict[str, Any]:
    """Give a table's cells their types, for JSON: else messages would be written as text, and 1,234 would lose its
    decimal mark.
    """
    typed = dict(record)
    for name, value in record.items():
        if isinstance(value, Cell) and value not in (*row.responses, row.reference):
            if holds_messages(value):
                typed[name] = decoded(value)
            elif isinstance(value, numerals.Numeral) and value not in as_text(row.prompt, "user"):
                typed[name] = numerals.parsed(value)
    return typed


def _with_columns(record: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Add `columns`. One that is already there, and any detail of an older score, is kept as `previous_NAME`."""
    merged = dict(record)
    for name in [name for name in record if name in columns or name in DETAILS]:
        older = f"previous_{name}"
        while older in merged:
            older = f"previous_{older}"
        merged[older] = merged.pop(name)
    return merged | columns
