"""`rewardkit data label`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rewardkit.commands.data.settings import LabelSettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.comparing import in_both_orders
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Reward
from rewardkit.core.types import Verdict, winner
from rewardkit.engine.distributed import processes
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.unfinished import READ_IN_PART, UNFINISHED, finished_pairs
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.rows import NAMED_SIDES, Row
from rewardkit.reports import judge_summaries


def label_data(data: Any, output: Any, **settings: Any) -> Result:
    """Turn pairs or lists into preferences by a `reward`. Ties, truncated pairs and split verdicts are left out."""
    chosen = LabelSettings.parse({"data": data, "output": output, **settings}, "data label")
    calls = CallCount(chosen.dry_run)
    path = rows_file(chosen.output, chosen.data, chosen.overwrite)
    reader = Reader(chosen, lambda row: None if len(row.responses) > 1 else "two responses are needed")
    rows = reader.read_to_disk(chosen.data)
    pairs = DiskDataset(pair for row in rows for pair in finished_pairs(row, _pairs_of(row), reader.drop_counts))
    unfinished = reader.drop_counts.counts[UNFINISHED]
    if not len(pairs):
        raise InputError(
            f"no pair is left: {'; '.join(reader.drop_counts.lines())}. Generate with more --max-new-tokens."
        )
    team = processes.join()
    planned = reward_builder(chosen.reward)
    calls.add(planned, lambda reward: _verdicts(reward, pairs, team), team)
    calls.announce()
    if chosen.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    reward = planned()
    verdicts = _verdicts(reward, pairs, team)
    labelled = (_record(*it, reward.name, reader.drop_counts) for it in zip(pairs, verdicts, strict=True))
    if not len(kept := DiskDataset(filter(None, labelled))):
        raise ScoringError(f"no pair got a label: {'; '.join(reader.drop_counts.lines())}")
    if team.is_main:
        write_rows(path, kept)
    summary = {"pairs": len(pairs) + unfinished, "written": len(kept), "notes": reader.drop_counts.plain()}
    summary["truncated"] = unfinished + reader.drop_counts.counts[READ_IN_PART]
    summary["reward"] = processes.described(reward, team)
    return Result(summary, judge_summaries.labelling(summary), path, lambda: [record for _, record in read_file(path)])


def _verdicts(reward: Reward, pairs: DiskDataset[Row], team: processes.ProcessGroup) -> Iterator[Verdict]:
    def compare(share: Sequence[Row]) -> list[Verdict]:
        return in_both_orders(reward, [(first, second) for first, second in map(Row.samples, share)])

    return processes.map_with_progress("labelling", compare, pairs, len(pairs), team)


def _pairs_of(row: Row) -> Iterable[Row]:
    return [row] if row.layout in NAMED_SIDES else row.every_pair()


def _record(pair: Row, verdict: Verdict, judge: str, drop_counts: DropCounts) -> dict[str, Any] | None:
    if verdict.probability is None:
        drop_counts.add("left out, as the judge failed", f"{pair.where}: {verdict.reason}")
    elif verdict.truncated:
        drop_counts.add(READ_IN_PART, pair.where)
    elif len(set(verdict.orders)) > 1:
        drop_counts.add("left out, as the two orders disagree", pair.where)
    elif (won := winner(verdict.probability)) == "tie":
        drop_counts.add("left out as ties", pair.where)
    else:
        if pair.p_first is not None and winner(pair.p_first) != won:
            drop_counts.add("labelled otherwise than before", pair.where)
        better, worse = pair.responses if won == "first" else pair.responses[::-1]
        fields = {
            **{"chosen": better, "rejected": worse, "labelled_by": judge},
            "judge_confidence": max(verdict.probability, 1 - verdict.probability),
            # The critique speaks of A and B.
            "judge_critique": verdict.critique,
            "chosen_was": verdict.critique and ("A" if won == "first" else "B"),
        }
        is_overturned = won == "second" and pair.has_preference
        return own_layout.record(pair.overturned() if is_overturned else pair, fields)
    return None
