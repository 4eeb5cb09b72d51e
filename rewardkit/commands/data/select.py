"""`rewardkit data select`, `suspects` and `filter`: picking pairs by what a reward makes of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import stdev
from typing import Any

from rewardkit.commands.data import summaries
from rewardkit.commands.data.settings import FilterSettings, SelectSettings, SuspectsSettings
from rewardkit.commands.data.split import Division
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import seen_by
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Reward, win_probability
from rewardkit.core.types import Score
from rewardkit.engine.distributed import processes
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.unfinished import READ_IN_PART, UNFINISHED, finished_pairs
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.robustness.ensembles.ensemble import Ensemble


@dataclass(frozen=True)
class Weighed:
    """A pair, with any better response first, and by how much the reward finds that one better."""

    pair: Row
    gap: float
    chance: float
    scores: Sequence[Score]


def _weighed(
    reward: Reward, pairs: DiskDataset[Row], drop_counts: DropCounts, team: processes.ProcessGroup
) -> DiskDataset[Weighed]:
    found = DiskDataset[Weighed]()
    for pair, scores in zip(pairs, processes.scores_of(reward, pairs, len(pairs), team), strict=True):
        first, second = scores
        if first.value is None or second.value is None:
            drop_counts.add("left out, as the reward failed", f"{pair.where}: {first.reason or second.reason}")
            continue
        if first.truncated or second.truncated:
            drop_counts.add(READ_IN_PART, pair.where)
            continue
        gap = first.value - second.value
        found.append(Weighed(pair, gap, win_probability(reward, gap), scores))
    if not found:
        raise ScoringError(f"the reward scored no pair: {'; '.join(drop_counts.lines())}")
    return found


def _labelled(row: Row) -> str | None:
    return None if row.has_preference else "two responses and their order are needed"


def _listed(chosen: SelectSettings | SuspectsSettings, reader: Reader, pairs: DiskDataset[Row], pick: Any) -> Result:
    calls = CallCount(chosen.dry_run)
    path = rows_file(chosen.output, chosen.data, chosen.overwrite)
    team = processes.join()
    planned = reward_builder(chosen.reward)
    calls.add(planned, partial(processes.scores_of, rows=pairs, count=len(pairs), team=team), team)
    calls.announce()
    if chosen.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    reward = planned()
    records = list(pick(reward, lambda: _weighed(reward, pairs, reader.drop_counts, team)))
    if team.is_main:
        write_rows(path, records)
    pair_count = len(pairs) + reader.drop_counts.counts[UNFINISHED]
    summary = {"pairs": pair_count, "written": len(records), "notes": reader.drop_counts.plain()}
    summary["reward"] = processes.described(reward, team)
    return Result(summary, summaries.listing(summary), path, lambda: records)


def select_data(data: Any, output: Any, **settings: Any) -> Result:
    """The `count` pairs that are most worth a label, the worthiest first. Labels that rows have play no part."""
    chosen = SelectSettings.parse({"data": data, "output": output, **settings}, "data select")
    reader = Reader(chosen, lambda row: None if len(row.responses) > 1 else "two responses are needed")
    rows = reader.read_to_disk(chosen.data)
    pairs = DiskDataset(pair for row in rows for pair in finished_pairs(row, row.every_pair(), reader.drop_counts))

    def pick(reward: Reward, weigh: Any) -> Iterator[dict[str, Any]]:
        if chosen.by == "disagreement" and not isinstance(reward, Ensemble):
            raise InputError(f"{reward.name} has no members to disagree. Give an ensemble, or go by uncertainty.")
        found = weigh()
        taken = Counter[int]()
        worth = [_disagreement(reward, it) if chosen.by == "disagreement" else -abs(it.gap) for it in found]
        for place in sorted(range(len(found)), key=lambda n: -worth[n]):
            pair = found[place].pair
            if taken.total() < chosen.count and taken[pair.prompt_key] < (chosen.per_prompt or chosen.count):
                taken[pair.prompt_key] += 1
                name = "disagreement" if chosen.by == "disagreement" else "reward_gap"
                yield own_layout.whole(pair, {name: abs(worth[place])})

    return _listed(chosen, reader, pairs, pick)


def _disagreement(reward: Any, weighed: Weighed) -> float:
    """The deviation of the members' gaps, which their levels on the prompt do not enter."""
    first, second = (score.parts for score in weighed.scores)
    sides = ((first[name], second[name], scale[1]) for name, scale in zip(reward.labels, reward.scales, strict=True))
    gaps = [(one - other) / deviation for one, other, deviation in sides if one is not None and other is not None]
    return stdev(gaps) if len(gaps) > 1 else 0.0


def find_suspects(data: Any, output: Any, **settings: Any) -> Result:
    """The pairs whose label a reward finds unlikely, the least likely first. They keep their labels."""
    chosen = SuspectsSettings.parse({"data": data, "output": output, **settings}, "data suspects")
    reader = Reader(chosen, _labelled)
    pairs = DiskDataset(pair for row in reader.read_to_disk(chosen.data) for pair in row.pairs())

    def pick(reward: Reward, weigh: Any) -> Iterator[dict[str, Any]]:
        seen = seen_by(reward)
        for pair in filter(seen.holds, pairs):
            reader.drop_counts.add(
                "pairs that the reward was trained on, so it may have learnt a wrong label", pair.where
            )
        doubted = (it for it in weigh() if it.pair.p_first > 0.5 and it.chance < chosen.below)
        for it in sorted(doubted, key=lambda it: (it.chance, it.gap)):
            yield own_layout.whole(it.pair, {"label_chance": it.chance, "reward_gap": it.gap, "row": it.pair.where})

    return _listed(chosen, reader, pairs, pick)


def filter_data(data: Any, output: Any, **settings: Any) -> Result:
    """Keep the pairs whose chosen response leads by at least `min_gap`, and by less than `max_gap`."""
    chosen = FilterSettings.parse({"data": data, "output": output, **settings}, "data filter")
    lacks = "scores are needed, from chosen_score and rejected_score or from --reward"
    reader = Reader(chosen, lambda row: _labelled(row) or (None if row.scores or chosen.reward is not None else lacks))
    calls = CallCount(chosen.dry_run)
    division = Division(chosen)
    team = processes.join()
    pairs = DiskDataset(pair for row in reader.read_to_disk(chosen.data) for pair in row.pairs())
    planned = None if chosen.reward is None else reward_builder(chosen.reward)
    if planned:
        calls.add(planned, partial(processes.scores_of, rows=pairs, count=len(pairs), team=team), team)
    calls.announce()
    if chosen.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    if planned is None:
        gaps = ((pair, pair.scores[0] - pair.scores[1]) for pair in pairs if pair.scores)
    else:
        gaps = ((it.pair, it.gap) for it in _weighed(planned(), pairs, reader.drop_counts, team))

    def is_kept(gap: float) -> bool:
        return (chosen.min_gap is None or gap >= chosen.min_gap) and (chosen.max_gap is None or gap < chosen.max_gap)

    judged = ((own_layout.whole(pair, {"reward_gap": gap}), is_kept(gap)) for pair, gap in gaps)
    return division.write(judged, reader.drop_counts, team.is_main)
