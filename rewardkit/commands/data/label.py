"""`rewardkit data label`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import Field

from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import REWARD_HELP, ConvertSettings, DryRunSettings
from rewardkit.core.comparing import in_both_orders
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Reward
from rewardkit.core.types import Verdict, winner
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.unfinished import READ_IN_PART, UNFINISHED, finished_pairs
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import NAMED_SIDES, Row
from rewardkit.reports import judge_summaries


class LabelSettings(DryRunSettings, ConvertSettings):
    reward: Any = Field(description=f"The judge. {REWARD_HELP}")


def label_data(data: Any, output: Any, **settings: Any) -> Result:
    """Turn pairs or lists into preferences by a `reward`. Ties, truncated pairs and split verdicts are left out."""
    config = LabelSettings.parse({"data": data, "output": output, **settings}, "data label")
    calls = CallCount(config.dry_run)
    path = rows_file(config.output, config.data, config.overwrite)
    reader = Reader(config, lambda row: None if len(row.responses) > 1 else "two responses are needed")
    rows = reader.read_to_disk(config.data)
    pairs = DiskDataset(pair for row in rows for pair in finished_pairs(row, _pairs_of(row), reader.drop_counts))
    unfinished = reader.drop_counts.counts[UNFINISHED]
    if not len(pairs):
        raise InputError(
            f"no pair is left: {'; '.join(reader.drop_counts.lines())}. Generate with more --max-new-tokens."
        )
    distributed = processes.join()
    builder = reward_builder(config.reward)
    calls.add(builder, lambda reward: _verdicts(reward, pairs, distributed), distributed)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    reward = builder()
    verdicts = _verdicts(reward, pairs, distributed)
    labelled = (
        _record(pair, verdict, reward.name, reader.drop_counts) for pair, verdict in zip(pairs, verdicts, strict=True)
    )
    if not len(records := DiskDataset(filter(None, labelled))):
        raise ScoringError(f"no pair got a label: {'; '.join(reader.drop_counts.lines())}")
    if distributed.is_main:
        write_rows(path, records)
    summary = {"pairs": len(pairs) + unfinished, "written": len(records), "notes": reader.drop_counts.plain()}
    summary["truncated"] = unfinished + reader.drop_counts.counts[READ_IN_PART]
    summary["reward"] = processes.described(reward, distributed)
    return Result(summary, judge_summaries.labelling(summary), path, lambda: read_rows(path))


def _verdicts(reward: Reward, pairs: DiskDataset[Row], distributed: processes.ProcessGroup) -> Iterator[Verdict]:
    def compare(shard: Sequence[Row]) -> list[Verdict]:
        return in_both_orders(reward, [(first, second) for first, second in map(Row.samples, shard)])

    return processes.map_with_progress("labelling", compare, pairs, len(pairs), distributed)


def _pairs_of(row: Row) -> Iterable[Row]:
    return [row] if row.layout in NAMED_SIDES else row.every_pair()


def _record(pair: Row, verdict: Verdict, judge: str, drop_counts: DropCounts) -> dict[str, Any] | None:
    """The row to write for a pair, or None if it gets no label. `drop_counts` then has the reason."""
    if verdict.probability is None:
        drop_counts.add("left out, as the judge failed", f"{pair.where}: {verdict.reason}")
    elif verdict.truncated:
        drop_counts.add(READ_IN_PART, pair.where)
    elif len(set(verdict.orders)) > 1:
        drop_counts.add("left out, as the two orders disagree", pair.where)
    elif (winning_side := winner(verdict.probability)) == "tie":
        drop_counts.add("left out as ties", pair.where)
    else:
        if pair.p_first is not None and winner(pair.p_first) != winning_side:
            drop_counts.add("labelled otherwise than before", pair.where)
        better, worse = pair.responses if winning_side == "first" else pair.responses[::-1]
        fields = {
            "chosen": better,
            "rejected": worse,
            "labelled_by": judge,
            "judge_confidence": max(verdict.probability, 1 - verdict.probability),
            # The critique calls the responses A and B, so record which one was chosen.
            "judge_critique": verdict.critique,
            "chosen_was": verdict.critique and ("A" if winning_side == "first" else "B"),
        }
        is_overturned = winning_side == "second" and pair.has_preference
        return own_layout.record(pair.overturned() if is_overturned else pair, fields)
    return None
