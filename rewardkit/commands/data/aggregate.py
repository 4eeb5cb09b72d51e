"""`rewardkit data aggregate`."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import ConvertSettings
from rewardkit.core.errors import InputError
from rewardkit.core.settings import Names
from rewardkit.core.storage.files import digest
from rewardkit.preference.curation import votes
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.columns import number
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import NAMED_SIDES, BadRow, Row
from rewardkit.preference.values import labels
from rewardkit.preference.values.column_names import plain_name
from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows

FUZZY_COLUMNS = ("support", "opposition")
RATERS_SHOWN = 8


class AggregateSettings(ConvertSettings):
    method: Literal["majority", "reliability", "fuzzy"] = Field(
        "reliability",
        description="How votes become a label: by their fraction, weighted by each rater's estimated reliability, "
        "or from fuzzy support and opposition.",
    )
    rater_column: str = Field(
        "rater", description="For data with a row for each vote: the column that names the rater."
    )
    raters: Names = Field(
        [], description="For data with a row for each pair: the columns of votes, with commas between them."
    )
    operator: Literal["mean", "product"] = Field(
        "mean", description="With --method fuzzy, how the raters' support and opposition are combined."
    )

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.method != "fuzzy":
            self.refuse_unused(["operator"], "unless `method` is fuzzy")
        if self.raters:
            self.refuse_unused(["rater_column"], "beside `raters`")
        return self


def aggregate_votes(data: Any, output: Any, **settings: Any) -> Result:
    """Join several raters' votes on each pair into a soft label, and estimate how reliable each rater is."""
    config = AggregateSettings.parse({"data": data, "output": output, **settings}, "data aggregate")
    path = rows_file(config.output, config.data, config.overwrite)
    raters_path = rows_file(
        str(path.with_name(f"{path.name.rpartition('.jsonl')[0]}.raters.jsonl")), data, config.overwrite
    )
    vote_reader = VoteReader(config)
    all_votes = vote_reader.read()
    probabilities, reliability = votes.by_reliability(all_votes)
    extras: dict[str, np.ndarray] = {"votes": np.bincount(all_votes.pair)}
    if config.method == "majority":
        probabilities = votes.majority(all_votes)
    elif config.method == "fuzzy":
        support, opposition = votes.fuzzy(all_votes, reliability[all_votes.rater], config.operator)
        probabilities = (1 + support - opposition) / 2
        extras["hesitation"] = np.maximum(1 - support - opposition, 0)
    probabilities = probabilities.round(9)

    def records() -> Iterator[dict[str, Any]]:
        for n, (row, probability) in enumerate(zip(vote_reader.pairs, probabilities.tolist(), strict=True)):
            sides = dict(zip(("chosen", "rejected"), row.responses[:: 1 if probability >= 0.5 else -1], strict=True))
            columns = {
                "p_chosen": max(probability, 1 - probability),
                **{name: values[n].item() for name, values in extras.items()},
            }
            is_overturned = probability < 0.5 and row.layout in NAMED_SIDES
            yield own_layout.record(row.overturned() if is_overturned else row, sides | columns)

    names = list(vote_reader.raters)
    counts = np.bincount(all_votes.rater)
    agreeing = np.bincount(all_votes.rater, all_votes.kind == 1 + np.sign(probabilities - 0.5)[all_votes.pair]) / counts
    raters = [
        {"rater": name, "votes": int(counts[n]), "reliability": float(reliability[n]), "agrees": float(agreeing[n])}
        for n, name in enumerate(names)
    ]
    kappas = [
        {"raters": [names[i], names[j]], "kappa": kappa, "pairs": count}
        for (i, j), (kappa, count) in votes.kappas(all_votes).items()
    ]
    summary = {
        "method": config.method,
        "votes": len(all_votes.pair),
        "pairs": write_rows(path, records()),
        "raters": raters,
        "ties": int((probabilities == 0.5).sum()),
        "with_one_vote": int((extras["votes"] == 1).sum()),
        "alpha": votes.alpha(all_votes),
        "kappas": kappas,
        "raters_file": str(raters_path),
        "notes": vote_reader.reader.drop_counts.plain(),
    }
    write_rows(raters_path, raters)
    return Result(summary, _summary_rows(summary), path, lambda: read_rows(path))


class VoteReader:
    """Collects the votes on each pair, whichever way round a row has its responses."""

    def __init__(self, settings: AggregateSettings) -> None:
        self.settings = settings
        self.pairs = DiskDataset[Row]()
        self.raters = dict[str, int]()
        self.reader = Reader(settings, lambda row: None if len(row.responses) == 2 else "two responses are needed")

    def read(self) -> votes.Votes:
        pair_indices: dict[int, int] = {}
        all_votes = []
        seen = set()
        drop_counts = self.reader.drop_counts
        vote_columns = {
            plain_name(name): name for name in (*self.settings.raters, self.settings.rater_column, *FUZZY_COLUMNS)
        }
        for row in self.reader.rows(self.settings.data):
            row = replace(
                row, meta={vote_columns.get(plain_name(name), name): value for name, value in row.meta.items()}
            )
            try:
                row_votes = list(self._votes_in(row))
            except BadRow as error:
                drop_counts.bad_row(f"{row.where}: {error}")
                continue
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
            key, swapped_key = (digest([row.prompt, row.responses[::step]]) for step in (1, -1))
            is_swapped = key not in pair_indices and swapped_key in pair_indices
            if row_votes and not is_swapped and key not in pair_indices:
                pair_indices[key] = len(self.pairs)
                meta = {name: value for name, value in row.meta.items() if plain_name(name) not in vote_columns}
                self.pairs.append(replace(row, meta=meta))
            # Chosen and rejected hide which was shown first, so the order of their digests stands in for that.
            first, second = map(digest, row.responses[:: -1 if is_swapped else 1])
            is_shown_swapped = first > second if row.layout in NAMED_SIDES else is_swapped
            for name, *sides in row_votes:
                pair = pair_indices[swapped_key if is_swapped else key]
                rater = self.raters.setdefault(name, len(self.raters))
                if (pair, rater) in seen:
                    drop_counts.add("further votes of one rater on one pair, all counted", row.where)
                seen.add((pair, rater))
                all_votes.append((pair, rater, *sides[:: -1 if is_swapped else 1], is_shown_swapped))
            if not row_votes:
                drop_counts.add("left out, with no vote", row.where)
        if absent := [name for name in self.settings.raters if name not in self.raters]:
            raise InputError(f"no row has a vote in `{absent[0]}`. Check --raters.")
        if not all_votes:
            raise InputError(
                f"there are no votes: {'; '.join(drop_counts.lines())}. Check --raters, or give a `label`."
            )
        return votes.Votes(*map(np.array, zip(*all_votes, strict=True)))

    def _votes_in(self, row: Row) -> Iterator[tuple[str, float, float]]:
        """Each rater, with their support for the first response and their opposition to it."""
        settings = self.settings
        has_vote = row.has_preference or any(row.meta.get(name) not in (None, "") for name in FUZZY_COLUMNS)
        if has_vote and not settings.raters and row.meta.get(settings.rater_column) in (None, ""):
            missing = f"`{settings.rater_column}` is missing"
            raise BadRow(f"{missing}. Name who voted with --rater-column, or the columns of votes with --raters.")
        for name in settings.raters:
            if row.meta.get(name) not in (None, ""):
                yield name, *_support_and_opposition(labels.side(row.meta[name], ("first", "second"), settings.labels))
        rater = unicodedata.normalize("NFC", str(row.meta.get(settings.rater_column))).strip()
        if not settings.raters and all(row.meta.get(name) not in (None, "") for name in FUZZY_COLUMNS):
            support, opposition = (number(row.meta[name], name) for name in FUZZY_COLUMNS)
            if min(support, opposition) < 0 or support + opposition > 1 + 1e-9:
                raise BadRow("`support` and `opposition` lie from 0 to 1, and add up to at most 1. Mend them.")
            yield rater, support, opposition
        elif not settings.raters:
            for better, _, probability in row.comparisons():
                yield rater, *_support_and_opposition(1 - probability if better else probability)


def _support_and_opposition(probability: float) -> tuple[float, float]:
    """For a probability p that the first response is better, (p, 1 - p). A tie is (0, 0): all hesitation."""
    return (0.0, 0.0) if probability == 0.5 else (probability, 1 - probability)


def _summary_rows(summary: Summary) -> SummaryRows:
    raters = sorted(summary["raters"], key=lambda rater: rater["reliability"])
    pairs = "{pairs:,} by {method}; {ties:,} are ties, and {with_one_vote:,} have a single vote".format(**summary)
    alpha = "not measured" if summary["alpha"] is None else f"Krippendorff's alpha {summary['alpha']:.3f}"
    summary_rows = [
        ("Votes", f"{summary['votes']:,}, by {len(raters):,} raters"),
        ("Pairs", pairs),
        ("Agreement", alpha),
    ]
    for agreement in summary["kappas"]:
        names = " and ".join(agreement["raters"])
        summary_rows.append((f"  {names}", "Cohen's kappa {kappa:.2f} on {pairs:,} pairs".format(**agreement)))
    summary_rows.append(("Reliability", f"the lowest first; {summary['raters_file']} has all"))
    template = "{reliability:.2f}, from {votes:,} votes, of which {agrees:.0%} agree with the result"
    return (
        summary_rows
        + [(f"  {rater['rater']}", template.format(**rater)) for rater in raters[:RATERS_SHOWN]]
        + drop_rows(summary["notes"])
    )
