"""`rewardkit data critique`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pydantic import Field

from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.evaluate.score import with_typed_cells
from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import REWARD_HELP, ConvertSettings, DryRunSettings
from rewardkit.core.errors import ScoringError
from rewardkit.core.joining import regroup
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Reward
from rewardkit.engine.distributed import processes
from rewardkit.judges.calls.questions import Answer
from rewardkit.judges.counting import CallCount
from rewardkit.judges.critique import critiques_by
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.preference.rows import Row
from rewardkit.reports import summaries
from rewardkit.reward_models.critique.columns import critiques_of, new_columns, validate_critiques


class CritiqueDataSettings(DryRunSettings, ConvertSettings):
    reward: Any = Field(description=f"The judge, or any reward that gives critiques. {REWARD_HELP}")


def critique_data(data: Any, output: Any, **settings: Any) -> Result:
    """Write each row again, with a critique by `reward` for each response that has none.

    Where the reward fails, the response stays without one.
    """
    config = CritiqueDataSettings.parse({"data": data, "output": output, **settings}, "data critique")
    calls = CallCount(config.dry_run)
    path = rows_file(config.output, config.data, config.overwrite)
    reader = Reader(config, lambda row: needs_responses(row) or validate_critiques(row))
    rows_and_records = DiskDataset(reader.with_records(config.data))
    distributed = processes.join()
    builder = reward_builder(config.reward)
    counts = Counter(dict.fromkeys(("written", "kept", "failed"), 0))

    def critique(reward: Reward, rows: Sequence[Row]) -> list[list[Answer]]:
        groups = [[row.sample(row.responses[n]) for n in _without_critique(row)] for row in rows]
        samples = [sample for group in groups for sample in group]
        return regroup(critiques_by(reward, samples) if samples else [], groups)

    def answered(reward: Reward) -> Iterator[list[Answer]]:
        rows = (row for row, _ in rows_and_records)
        return processes.map_with_progress(
            "writing critiques", partial(critique, reward), rows, len(rows_and_records), distributed
        )

    calls.add(builder, answered, distributed)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    reward = builder()

    def records() -> Iterator[dict[str, Any]]:
        for (row, record), answers in zip(rows_and_records, answered(reward), strict=True):
            texts: list[str | None] = [None] * len(row.responses)
            for n, answer in zip(_without_critique(row), answers, strict=True):
                texts[n] = answer.text
                counts["written" if answer.text else "failed"] += 1
                if not answer.text:
                    reader.drop_counts.add("responses left with no critique", f"{row.where}: {answer.reason}")
            counts["kept"] += len(texts) - len(answers)
            yield with_typed_cells(record, row) | new_columns(row, texts)

    output_records = DiskDataset(records())
    if counts["failed"] and not counts["written"]:
        raise ScoringError(f"{reward.name} wrote no critique: {'; '.join(reader.drop_counts.lines())}")
    if distributed.is_main:
        write_rows(path, output_records)
    described = processes.described(reward, distributed)
    summary = {"rows": len(rows_and_records), **counts, "reward": described, "notes": reader.drop_counts.plain()}
    counts_text = "{written:,} written, {kept:,} already there and {failed:,} failed, in {rows:,} rows".format(
        **summary
    )
    summary_rows = [
        ("Judge", reward.name),
        ("Critiques", counts_text),
        *summaries.usage(described),
        *summaries.drop_rows(reader.drop_counts.plain()),
    ]
    return Result(summary, summary_rows, path, lambda: read_rows(path))


def _without_critique(row: Row) -> list[int]:
    """The indices of the responses that have no critique."""
    return [n for n, text in enumerate(critiques_of(row)) if text is None]
