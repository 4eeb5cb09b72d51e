"""`rewardkit data select`, `suspects` and `filter`: selecting pairs by their reward margins."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import stdev
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.commands.data.split import FilterOutput, KeepSettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import seen_by
from rewardkit.commands.settings import REWARD_HELP, ConvertSettings, DryRunSettings
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Reward, win_probability
from rewardkit.core.types import Score
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.unfinished import READ_IN_PART, UNFINISHED, finished_pairs
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.reports.summaries import drop_rows, usage
from rewardkit.robustness.ensembles.ensemble import Ensemble


class SelectSettings(DryRunSettings, ConvertSettings):
    reward: Any = Field(description=REWARD_HELP)
    count: int = Field(ge=1, description="The number of pairs to select.")
    by: Literal["uncertainty", "disagreement"] = Field(
        "uncertainty",
        description="Select the pairs with the smallest reward margins (uncertainty), or those on whose margins an "
        "ensemble's members differ most (disagreement).",
    )
    per_prompt: int | None = Field(None, ge=1, description="Select at most this many pairs of one prompt.")


class SuspectsSettings(DryRunSettings, ConvertSettings):
    reward: Any = Field(description=f"A reward that was not trained on these rows. {REWARD_HELP}")
    below: float = Field(
        0.25, gt=0, le=0.5, description="List a pair if the reward gives its label a probability below this."
    )


class FilterSettings(DryRunSettings, KeepSettings):
    reward: Any = Field(
        None, description=f"The reward that scores the pairs, in place of the rows' own scores. {REWARD_HELP}"
    )
    min_gap: float | None = Field(
        None, description="Keep pairs whose margin (chosen score - rejected score) is at least this."
    )
    max_gap: float | None = Field(
        None, description="Keep pairs whose margin (chosen score - rejected score) is below this."
    )

    @model_validator(mode="after")
    def _keeps_something(self) -> Self:
        if self.min_gap is None and self.max_gap is None:
            raise ValueError("data filter needs `min_gap` or `max_gap`.")
        if self.min_gap is not None and self.max_gap is not None and self.min_gap >= self.max_gap:
            raise ValueError("`min_gap` must lie below `max_gap`.")
        return self

    def keeps(self, margin: float) -> bool:
        return (self.min_gap is None or margin >= self.min_gap) and (self.max_gap is None or margin < self.max_gap)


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
) -> Iterator[ScoredPair]:
    is_any_scored = False
    for pair, scores in zip(pairs, processes.scores_of(reward, pairs, len(pairs), distributed), strict=True):
        first, second = scores
        if first.value is None or second.value is None:
            drop_counts.add("left out, as the reward failed", f"{pair.where}: {first.reason or second.reason}")
            continue
        if first.truncated or second.truncated:
            drop_counts.add(READ_IN_PART, pair.where)
            continue
        margin = first.value - second.value
        is_any_scored = True
        yield ScoredPair(pair, margin, win_probability(reward, margin), scores)
    if not is_any_scored:
        raise ScoringError(f"the reward scored no pair: {'; '.join(drop_counts.lines())}")


def _needs_preference(row: Row) -> str | None:
    return None if row.has_preference else "two responses and their order are needed"


def _write_selection(
    settings: SelectSettings | SuspectsSettings,
    reader: Reader,
    pairs: DiskDataset[Row],
    pick: Callable[[Reward, Iterator[ScoredPair]], Iterator[dict[str, Any]]],
) -> Result:
    """Write the records that `pick` makes of the pairs, which are scored only as it reads them."""
    calls = CallCount(settings.dry_run)
    path = rows_file(settings.output, settings.data, settings.overwrite)
    distributed = processes.join()
    builder = reward_builder(settings.reward)
    calls.add(builder, lambda reward: processes.scores_of(reward, pairs, len(pairs), distributed), distributed)
    calls.announce()
    if settings.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    reward = builder()
    records = list(pick(reward, _scored_pairs(reward, pairs, reader.drop_counts, distributed)))
    if distributed.is_main:
        write_rows(path, records)
    pair_count = len(pairs) + reader.drop_counts.counts[UNFINISHED]
    summary: dict[str, Any] = {"pairs": pair_count, "written": len(records), "notes": reader.drop_counts.plain()}
    summary["reward"] = processes.described(reward, distributed)
    summary_rows = [("Reward", summary["reward"]["name"]), ("Listed", f"{len(records):,} of {pair_count:,} pairs")]
    return Result(summary, summary_rows + usage(summary["reward"]) + drop_rows(summary["notes"]), path, lambda: records)


def select_data(data: Any, output: Any, **settings: Any) -> Result:
    """Select the `count` pairs that are most worth labelling, best first. Any labels that they have are ignored."""
    config = SelectSettings.parse({"data": data, "output": output, **settings}, "data select")
    reader = Reader(config, lambda row: None if len(row.responses) > 1 else "two responses are needed")
    rows = reader.read_to_disk(config.data)
    pairs = DiskDataset(pair for row in rows for pair in finished_pairs(row, row.every_pair(), reader.drop_counts))

    def pick(reward: Reward, scored_pairs: Iterator[ScoredPair]) -> Iterator[dict[str, Any]]:
        if config.by == "disagreement" and not isinstance(reward, Ensemble):
            raise InputError(f"{reward.name} has no members to disagree. Give an ensemble, or go by uncertainty.")
        candidates = DiskDataset(scored_pairs)
        if config.by == "disagreement":
            column = "disagreement"
            priorities = [_disagreement(reward, scored) for scored in candidates]
        else:
            column = "reward_gap"
            priorities = [-abs(scored.margin) for scored in candidates]
        taken = Counter[int]()
        for index in sorted(range(len(candidates)), key=lambda index: -priorities[index]):
            pair = candidates[index].pair
            if taken.total() < config.count and taken[pair.prompt_key] < (config.per_prompt or config.count):
                taken[pair.prompt_key] += 1
                yield own_layout.single_record(pair, {column: abs(priorities[index])})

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

    def pick(reward: Reward, scored_pairs: Iterator[ScoredPair]) -> Iterator[dict[str, Any]]:
        for pair in filter(seen_by(reward).holds, pairs):
            reader.drop_counts.add(
                "pairs that the reward was trained on, so it may have learnt a wrong label", pair.where
            )
        labelled = (scored for scored in scored_pairs if (scored.pair.p_first or 0) > 0.5)
        suspects = (scored for scored in labelled if scored.probability < config.below)
        for scored in sorted(suspects, key=lambda scored: (scored.probability, scored.margin)):
            columns = {"label_chance": scored.probability, "reward_gap": scored.margin, "row": scored.pair.where}
            yield own_layout.single_record(scored.pair, columns)

    return _write_selection(config, reader, pairs, pick)


def filter_data(data: Any, output: Any, **settings: Any) -> Result:
    """Keep the pairs whose reward margin is at least `min_gap`, and below `max_gap`."""
    config = FilterSettings.parse({"data": data, "output": output, **settings}, "data filter")
    no_scores = "scores are needed, from chosen_score and rejected_score or from --reward"
    reader = Reader(
        config, lambda row: _needs_preference(row) or (None if row.scores or config.reward is not None else no_scores)
    )
    calls = CallCount(config.dry_run)
    files = FilterOutput(config)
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
        scored_pairs = _scored_pairs(builder(), pairs, reader.drop_counts, distributed)
        margins = ((scored.pair, scored.margin) for scored in scored_pairs)
    records = (
        (own_layout.single_record(pair, {"reward_gap": margin}), config.keeps(margin)) for pair, margin in margins
    )
    return files.write(records, reader.drop_counts, distributed.is_main)
