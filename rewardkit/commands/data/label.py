"""`rewardkit data label`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from pydantic import Field

from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import REWARD_HELP, ConvertSettings, DryRunSettings
from rewardkit.core.comparing import in_both_orders
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Reward, refuse_comparators
from rewardkit.core.types import Score, Verdict, winner
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.rated_responses import is_rated
from rewardkit.preference.layouts.ratings import RATING
from rewardkit.preference.layouts.unfinished import READ_IN_PART, UNFINISHED, finished_pairs, without_finished_columns
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.preference.rows import NAMED_SIDES, Row
from rewardkit.preference.values.column_names import KNOWN_NAMES, plain_name
from rewardkit.reports import judge_summaries


class LabelSettings(DryRunSettings, ConvertSettings):
    reward: Any = Field(description=f"The judge. {REWARD_HELP}")
    rate: bool = Field(
        False, description="Rate each response of a pair or list alone. Data of single responses is always rated."
    )


def label_data(data: Any, output: Any, **settings: Any) -> Result:
    """Turn pairs or lists into preferences by a `reward`, or give single responses its score as their `rating`."""
    config = LabelSettings.parse({"data": data, "output": output, **settings}, "data label")
    calls = CallCount(config.dry_run)
    path = rows_file(config.output, config.data, config.overwrite)
    reader = Reader(config, needs_responses if config.rate else _needs_pairs_or_singles, reads_labels=not config.rate)
    rows = reader.read_to_disk(config.data)
    drop_counts = reader.drop_counts
    rates = config.rate or all(len(row.responses) == 1 for row in rows)
    questions = DiskDataset(question for row in rows for question in (_singles if rates else _pairs)(row, drop_counts))
    unfinished = drop_counts.counts[UNFINISHED]
    noun = "response" if rates else "pair"
    if not len(questions):
        raise InputError(f"no {noun} is left: {'; '.join(drop_counts.lines())}. Generate with more --max-new-tokens.")
    distributed = processes.join()
    builder = reward_builder(config.reward)
    ask = partial(_scores if rates else _verdicts, questions=questions, distributed=distributed)
    calls.add(builder, ask, distributed)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, drop_counts))
    reward = builder()
    as_record: Callable[..., dict[str, Any] | None] = _rated if rates else _record
    labelled = (
        as_record(row, answer, reward.name, drop_counts) for row, answer in zip(questions, ask(reward), strict=True)
    )
    if not len(records := DiskDataset(filter(None, labelled))):
        raise ScoringError(f"no {noun} got a label: {'; '.join(drop_counts.lines())}")
    if distributed.is_main:
        write_rows(path, records)
    summary = {f"{noun}s": len(questions) + unfinished, "written": len(records), "notes": drop_counts.plain()}
    summary["truncated"] = unfinished + drop_counts.counts[READ_IN_PART]
    summary["reward"] = processes.described(reward, distributed)
    if rates:
        ratings = [record[RATING] for record in records]
        summary |= {"mean": fmean(ratings), "lowest": min(ratings), "highest": max(ratings)}
    return Result(summary, judge_summaries.labelling(summary), path, lambda: read_rows(path))


def _needs_pairs_or_singles(row: Row) -> str | None:
    """HelpSteer2's rows are refused alone, so that the reader pairs them."""
    return "two responses are needed, or --rate" if is_rated(row) else needs_responses(row)


def _pairs(row: Row, drop_counts: DropCounts) -> Iterator[Row]:
    if len(row.responses) == 1:
        drop_counts.bad_row(
            f"{row.where}: two responses are needed, as other rows have. To rate each alone, add --rate."
        )
        return iter(())
    return finished_pairs(row, _pairs_of(row), drop_counts)


def _singles(row: Row, drop_counts: DropCounts) -> Iterator[Row]:
    for single in row.singles():
        if single.responses[0] in row.unfinished:
            drop_counts.add(UNFINISHED, row.where)
        else:
            yield replace(single, meta=without_finished_columns(row.meta))


def _scores(reward: Reward, questions: DiskDataset[Row], distributed: processes.ProcessGroup) -> Iterator[Score]:
    refuse_comparators(reward, "a rating")
    return (score for [score] in processes.scores_of(reward, questions, len(questions), distributed))


def _rated(row: Row, score: Score, judge: str, drop_counts: DropCounts) -> dict[str, Any] | None:
    """The row to write for a response, or None if it gets no rating. `drop_counts` then has the reason."""
    if score.value is None:
        drop_counts.add("left out, as the judge failed", f"{row.where}: {score.reason}")
        return None
    if score.truncated:
        drop_counts.add(READ_IN_PART, row.where)
        return None
    fields = {"response": row.responses[0], RATING: score.value, "label": row.desirable, "labelled_by": judge}
    fields |= {"judge_std": score.std, "judge_critique": score.critique}
    # Each part gets a column, for --ratings. One that would be read as a field of the row gets a prefix.
    for name, part in score.parts.items():
        fields[f"{RATING}_{name}" if plain_name(name) in {*KNOWN_NAMES, *fields} else name] = part
    # An older rating must not pass for a new one, whatever its spelling.
    names = set(map(plain_name, [RATING, *score.parts]))
    meta = {f"original_{name}" if plain_name(name) in names else name: value for name, value in row.meta.items()}
    return own_layout.record(replace(row, meta=meta), fields)


def _verdicts(reward: Reward, questions: DiskDataset[Row], distributed: processes.ProcessGroup) -> Iterator[Verdict]:
    def compare(shard: Sequence[Row]) -> list[Verdict]:
        return in_both_orders(reward, [(first, second) for first, second in map(Row.samples, shard)])

    return processes.map_with_progress("labelling", compare, questions, len(questions), distributed)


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
