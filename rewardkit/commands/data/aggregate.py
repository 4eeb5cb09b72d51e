"""`rewardkit data aggregate`."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rewardkit.commands.data import summaries
from rewardkit.commands.data.settings import AggregateSettings
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.preference.curation import votes
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.layouts import labels, own_layout
from rewardkit.preference.layouts.columns import number, plain_name
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.rows import NAMED_SIDES, BadRow, Row

FUZZY = ("support", "opposition")


def aggregate_votes(data: Any, output: Any, **settings: Any) -> Result:
    """Join several raters' votes on each pair into a soft label, and estimate how reliable each rater is."""
    chosen = AggregateSettings.parse({"data": data, "output": output, **settings}, "data aggregate")
    path = rows_file(chosen.output, chosen.data, chosen.overwrite)
    beside = rows_file(str(path.with_name(f"{path.name.rpartition('.jsonl')[0]}.raters.jsonl")), data, chosen.overwrite)
    ballot = Ballot(chosen)
    cast = ballot.read()
    chances, reliability = votes.by_reliability(cast)
    extras: dict[str, np.ndarray] = {"votes": np.bincount(cast.pair)}
    if chosen.method == "majority":
        chances = votes.majority(cast)
    elif chosen.method == "fuzzy":
        support, opposition = votes.fuzzy(cast, reliability[cast.rater], chosen.operator)
        chances = (1 + support - opposition) / 2
        extras["hesitation"] = np.maximum(1 - support - opposition, 0)
    chances = chances.round(9)

    def records() -> Iterator[dict[str, Any]]:
        for n, (row, chance) in enumerate(zip(ballot.pairs, chances.tolist(), strict=True)):
            sides = dict(zip(("chosen", "rejected"), row.responses[:: 1 if chance >= 0.5 else -1], strict=True))
            own = {"p_chosen": max(chance, 1 - chance), **{name: it[n].item() for name, it in extras.items()}}
            is_overturned = chance < 0.5 and row.layout in NAMED_SIDES
            yield own_layout.record(row.overturned() if is_overturned else row, sides | own)

    names = list(ballot.raters)
    counts = np.bincount(cast.rater)
    agreeing = np.bincount(cast.rater, cast.kind == 1 + np.sign(chances - 0.5)[cast.pair]) / counts
    raters = [
        {"rater": name, "votes": int(counts[n]), "reliability": float(reliability[n]), "agrees": float(agreeing[n])}
        for n, name in enumerate(names)
    ]
    kappas = [{"raters": [names[i], names[j]], "kappa": k, "pairs": n} for (i, j), (k, n) in votes.kappas(cast).items()]
    summary = {
        **{"method": chosen.method, "votes": len(cast.pair), "pairs": write_rows(path, records()), "raters": raters},
        **{"ties": int((chances == 0.5).sum()), "with_one_vote": int((extras["votes"] == 1).sum())},
        **{"alpha": votes.alpha(cast), "kappas": kappas, "raters_file": str(beside)},
        "notes": ballot.reader.drop_counts.plain(),
    }
    write_rows(beside, raters)
    return Result(summary, summaries.aggregation(summary), path, lambda: [it for _, it in read_file(path)])


class Ballot:
    """Finds the votes on each pair, whichever way round a row has its responses."""

    def __init__(self, settings: AggregateSettings) -> None:
        self.settings = settings
        self.pairs = DiskDataset[Row]()
        self.raters = dict[str, int]()
        self.reader = Reader(settings, lambda row: None if len(row.responses) == 2 else "two responses are needed")

    def read(self) -> votes.Votes:
        places: dict[int, int] = {}
        cast = []
        seen = set()
        drop_counts = self.reader.drop_counts
        of_a_vote = {plain_name(it): it for it in (*self.settings.raters, self.settings.rater_column, *FUZZY)}
        for row in self.reader.rows(self.settings.data):
            row = replace(row, meta={of_a_vote.get(plain_name(name), name): it for name, it in row.meta.items()})
            try:
                own = list(self._votes_in(row))
            except BadRow as error:
                drop_counts.bad_row(f"{row.where}: {error}")
                continue
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
            key, other_way = (digest([row.prompt, row.responses[::way]]) for way in (1, -1))
            is_swapped = key not in places and other_way in places
            if own and not is_swapped and key not in places:
                places[key] = len(self.pairs)
                self.pairs.append(
                    replace(row, meta={k: v for k, v in row.meta.items() if plain_name(k) not in of_a_vote})
                )
            # Chosen and rejected do not say which was shown first, so an order that no vote has a part in stands in.
            first, second = map(digest, row.responses[:: -1 if is_swapped else 1])
            is_shown_swapped = first > second if row.layout in NAMED_SIDES else is_swapped
            for name, *sides in own:
                pair = places[other_way if is_swapped else key]
                rater = self.raters.setdefault(name, len(self.raters))
                if (pair, rater) in seen:
                    drop_counts.add("further votes of one rater on one pair, all counted", row.where)
                seen.add((pair, rater))
                cast.append((pair, rater, *sides[:: -1 if is_swapped else 1], is_shown_swapped))
            if not own:
                drop_counts.add("left out, with no vote", row.where)
        if silent := [name for name in self.settings.raters if name not in self.raters]:
            raise InputError(f"no row has a vote in `{silent[0]}`. Check --raters.")
        if not cast:
            raise InputError(
                f"there are no votes: {'; '.join(drop_counts.lines())}. Check --raters, or give a `label`."
            )
        return votes.Votes(*map(np.array, zip(*cast, strict=True)))

    def _votes_in(self, row: Row) -> Iterator[tuple[str, float, float]]:
        """Each rater, with their support for the first response and their opposition to it."""
        settings = self.settings
        has_vote = row.has_preference or any(row.meta.get(name) not in (None, "") for name in FUZZY)
        if has_vote and not settings.raters and row.meta.get(settings.rater_column) in (None, ""):
            missing = f"`{settings.rater_column}` is missing"
            raise BadRow(f"{missing}. Name who voted with --rater-column, or the columns of votes with --raters.")
        for name in settings.raters:
            if row.meta.get(name) not in (None, ""):
                yield name, *_sides(labels.side(row.meta[name], ("first", "second"), settings.labels))
        rater = unicodedata.normalize("NFC", str(row.meta.get(settings.rater_column))).strip()
        if not settings.raters and all(row.meta.get(name) not in (None, "") for name in FUZZY):
            support, opposition = (number(row.meta[name], name) for name in FUZZY)
            if min(support, opposition) < 0 or support + opposition > 1 + 1e-9:
                raise BadRow("`support` and `opposition` lie from 0 to 1, and add up to at most 1. Mend them.")
            yield rater, support, opposition
        elif not settings.raters:
            for better, _, chance in row.comparisons():
                yield rater, *_sides(1 - chance if better else chance)


def _sides(chance: float) -> tuple[float, float]:
    """A tie is all hesitation."""
    return (0.0, 0.0) if chance == 0.5 else (chance, 1 - chance)
