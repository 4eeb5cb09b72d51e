"""`rewardkit data select`, `suspects` and `filter`: selecting pairs by their reward margins."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
class ScoredPair:
    """A pair with any chosen response first. `margin` is the first's reward minus the second's.

    `probability` is that of the first response winning, by the reward.
    """

    pair: Row
    margin: float
    probability: float
    scores: Sequence[Score]


def _scored_pairs(
    reward: Reward, pairs: DiskDataset[Row], drop_counts: DropCounts, distributed: processes.ProcessGroup
) -> DiskDataset[ScoredPair]:
    found = DiskDataset[ScoredPair]()
    for pair, scores in zip(pairs, processes.scores_of(reward, pairs, len(pairs), distributed), strict=True):
        first, second = scores
        if first.value is None or second.value is None:
            drop_counts.add("left out, as the reward failed", f"{pair.where}: {first.reason or second.reason}")
            continue
        if first.truncated or second.truncated:
            drop_counts.add(READ_IN_PART, pair.where)
            continue
        margin = first.value - second.value
        found.append(ScoredPair(pair, margin, win_probability(reward, margin), scores))
    if not found:
        raise ScoringError(f"the reward scored no pair: {'; '.join(drop_counts.lines())}")
    return found


def _needs_preference(row: Row) -> str | None:
    return None if row.has_preference else "two responses and their order are needed"


def _write_selection(
    config: SelectSettings | SuspectsSettings, reader: Reader, pairs: DiskDataset[Row], pick: Any
) -> Result:
    calls = CallCount(config.dry_run)
    path = rows_file(config.output, config.data, config.overwrite)
    distributed = processes.join()
    builder = reward_builder(config.reward)
    calls.add(builder, lambda reward: processes.scores_of(reward, pairs, len(pairs), distributed), distributed)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    reward = builder()
    records = list(pick(reward, lambda: _scored_pairs(reward, pairs, reader.drop_counts, distributed)))
    if distributed.is_main:
        write_rows(path, records)
    pair_count = len(pairs) + reader.drop_counts.counts[UNFINISHED]
    summary = {"pairs": pair_count, "written": len(records), "notes": reader.drop_counts.plain()}
    summary["reward"] = processes.described(reward, distributed)
    return Result(summary, summaries.listing(summary), path, lambda: records)


def select_data(data: Any, output: Any, **settings: Any) -> Result:
    """Select the `count` pairs that are most worth labelling, best first. Any labels that they have are ignored."""
    config = SelectSettings.parse({"data": data, "output": output, **settings}, "data select")
    reader = Reader(config, lambda row: None if len(row.responses) > 1 else "two responses are needed")
    rows = reader.read_to_disk(config.data)
    pairs = DiskDataset(pair for row in rows for pair in finished_pairs(row, row.every_pair(), reader.drop_counts))

    def pick(reward: Reward, weigh: Any) -> Iterator[dict[str, Any]]:
        if config.by == "disagreement" and not isinstance(reward, Ensemble):
            raise InputError(f"{reward.name} has no members to disagree. Give an ensemble, or go by uncertainty.")
        found = weigh()
        taken = Counter[int]()
        worth = [
            _disagreement(reward, scored) if config.by == "disagreement" else -abs(scored.margin) for scored in found
        ]
        for place in sorted(range(len(found)), key=lambda n: -worth[n]):
            pair = found[place].pair
            if taken.total() < config.count and taken[pair.prompt_key] < (config.per_prompt or config.count):
                taken[pair.prompt_key] += 1
                name = "disagreement" if config.by == "disagreement" else "reward_gap"
                yield own_layout.whole(pair, {name: abs(worth[place])})

    return _write_selection(config, reader, pairs, pick)


def _disagreement(reward: Any, scored: ScoredPair) -> float:
    """The standard deviation of the members' standardised margins. A member's offset on the prompt cancels out."""
    first, second = (score.parts for score in scored.scores)
    sides = ((first[name], second[name], scale[1]) for name, scale in zip(reward.labels, reward.scales, strict=True))
    margins = [
        (first_score - second_score) / std
        for first_score, second_score, std in sides
        if first_score is not None and second_score is not None
    ]
    return stdev(margins) if len(margins) > 1 else 0.0


def find_suspects(data: Any, output: Any, **settings: Any) -> Result:
    """The pairs whose label a reward finds unlikely, the least likely first. They keep their labels."""
    config = SuspectsSettings.parse({"data": data, "output": output, **settings}, "data suspects")
    reader = Reader(config, _needs_preference)
    pairs = DiskDataset(pair for row in reader.read_to_disk(config.data) for pair in row.pairs())

    def pick(reward: Reward, weigh: Any) -> Iterator[dict[str, Any]]:
        seen = seen_by(reward)
        for pair in filter(seen.holds, pairs):
            reader.drop_counts.add(
                "pairs that the reward was trained on, so it may have learnt a wrong label", pair.where
            )
        doubted = (scored for scored in weigh() if scored.pair.p_first > 0.5 and scored.probability < config.below)
        for scored in sorted(doubted, key=lambda scored: (scored.probability, scored.margin)):
            yield own_layout.whole(
                scored.pair, {"label_chance": scored.probability, "reward_gap": scored.margin, "row": scored.pair.where}
            )

    return _write_selection(config, reader, pairs, pick)


def filter_data(data: Any, output: Any, **settings: Any) -> Result:
    """Keep the pairs whose reward margin is at least `min_gap`, and below `max_gap`."""
    config = FilterSettings.parse({"data": data, "output": output, **settings}, "data filter")
    no_scores = "scores are needed, from chosen_score and rejected_score or from --reward"
    reader = Reader(
        config, lambda row: _needs_preference(row) or (None if row.scores or config.reward is not None else no_scores)
    )
    calls = CallCount(config.dry_run)
    division = Division(config)
    distributed = processes.join()
    pairs = DiskDataset(pair for row in reader.read_to_disk(config.data) for pair in row.pairs())
    builder = None if config.reward is None else reward_builder(config.reward)
    if builder:
        calls.add(builder, lambda reward: processes.scores_of(reward, pairs, len(pairs), distributed), distributed)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    if builder is None:
        margins = ((pair, pair.scores[0] - pair.scores[1]) for pair in pairs if pair.scores)
    else:
        margins = (
            (scored.pair, scored.margin) for scored in _scored_pairs(builder(), pairs, reader.drop_counts, distributed)
        )

    def is_kept(margin: float) -> bool:
        return (config.min_gap is None or margin >= config.min_gap) and (
            config.max_gap is None or margin < config.max_gap
        )

    records = ((own_layout.whole(pair, {"reward_gap": margin}), is_kept(margin)) for pair, margin in margins)
    return division.write(records, reader.drop_counts, distributed.is_main)
