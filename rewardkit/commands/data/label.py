"""`rewardkit data label`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rewardkit.commands.data.settings import LabelSettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.comparing import in_both_orders
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import plan
from rewardkit.core.reward import Reward
from rewardkit.core.types import Verdict, winner
from rewardkit.engine.distributed import processes
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.disk_dataset import Spool
from rewardkit.preference.drop_counts import Tally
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
    reader = Reader(chosen, lambda row: None if len(row.replies) > 1 else "two replies are needed")
    rows = reader.spool(chosen.data)
    pairs = Spool(pair for row in rows for pair in finished_pairs(row, _pairs_of(row), reader.tally))
    unfinished = reader.tally.counts[UNFINISHED]
    if not len(pairs):
        raise InputError(f"no pair is left: {'; '.join(reader.tally.lines())}. Generate with more --max-new-tokens.")
    team, planned = processes.join(), plan(chosen.reward)
    calls.add(planned, lambda reward: _verdicts(reward, pairs, team), team)
    calls.announce()
    if chosen.dry_run:
        return Result(*dry_run(calls, reader.tally))
    reward = planned()
    verdicts = _verdicts(reward, pairs, team)
    labelled = (_record(*it, reward.name, reader.tally) for it in zip(pairs, verdicts, strict=True))
    if not len(kept := Spool(filter(None, labelled))):
        raise ScoringError(f"no pair got a label: {'; '.join(reader.tally.lines())}")
    if team.is_main:
        write_rows(path, kept)
    summary = {"pairs": len(pairs) + unfinished, "written": len(kept), "notes": reader.tally.plain()}
    summary["truncated"] = unfinished + reader.tally.counts[READ_IN_PART]
    summary["reward"] = processes.described(reward, team)
    return Result(summary, judge_summaries.labelling(summary), path, lambda: [record for _, record in read_file(path)])


def _verdicts(reward: Reward, pairs: Spool[Row], team: processes.Team) -> Iterator[Verdict]:
    def compare(share: Sequence[Row]) -> list[Verdict]:
        return in_both_orders(reward, [(first, second) for first, second in map(Row.samples, share)])

    return processes.shared_out("labelling", compare, pairs, len(pairs), team)


def _pairs_of(row: Row) -> Iterable[Row]:
    return [row] if row.layout in NAMED_SIDES else row.every_pair()


def _record(pair: Row, verdict: Verdict, judge: str, tally: Tally) -> dict[str, Any] | None:
    if verdict.probability is None:
        tally.add("left out, as the judge failed", f"{pair.where}: {verdict.reason}")
    elif verdict.truncated:
        tally.add(READ_IN_PART, pair.where)
    elif len(set(verdict.orders)) > 1:
        tally.add("left out, as the two orders disagree", pair.where)
    elif (won := winner(verdict.probability)) == "tie":
        tally.add("left out as ties", pair.where)
    else:
        if pair.p_first is not None and winner(pair.p_first) != won:
            tally.add("labelled otherwise than before", pair.where)
        better, worse = pair.replies if won == "first" else pair.replies[::-1]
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
