"""From rows to the units that a mixture is trained on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from statistics import fmean, pstdev
from typing import Any, Self

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.tokens.examples import encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.mixture.backbone import RouterRenderer, response_texts
from rewardkit.reward_models.mixture.columns import Ratings, ratings_of, text_in
from rewardkit.reward_models.mixture.heads import Reading
from rewardkit.reward_models.mixture.settings import MixtureSettings


@dataclass(frozen=True)
class Layout:
    """What `rewardkit.json` says of a mixture."""

    heads: list[str]
    #: The mean and deviation of each rated head's ratings. The head predicts a rating in those units.
    attributes: dict[str, list[float]]
    context_column: str | None = None
    user_column: str | None = None
    users: list[str] = field(default_factory=list)

    @classmethod
    def stored(cls, manifest: dict[str, Any]) -> Self:
        return cls(**{it.name: manifest[it.name] for it in fields(cls)})

    def user_numbers(self) -> dict[str | None, int]:
        return {user: number for number, user in enumerate([None, *self.users])}


@dataclass(frozen=True)
class Item:
    """A pair with its better response first, a thumb, or a response with ratings."""

    example: Example  # only its size is used, to cut micro-batches
    reading: Reading
    row: Row
    ratings: Ratings  # in standard units
    number: int

    @property
    def chance(self) -> float:
        """That the first response beats the second. A thumb sets its response against a reward of zero."""
        return float(bool(self.row.desirable)) if self.row.p_first is None else self.row.p_first


def lay_out(rows: DiskDataset[Row], settings: MixtureSettings, earlier: Layout | None) -> Layout:
    """Stage 2 keeps the heads, the users and the columns of the `earlier` model."""
    layout = earlier or Layout(settings.head_names, {name: _units(rows, name) for name in settings.attributes})
    for usual in ("context", "user"):
        column = getattr(settings, setting := f"{usual}_column")
        is_there = any(text_in(row.meta, column or usual) for row in rows)
        if column and not is_there:
            raise InputError(f"{rows[0].source}: no row has anything in a column `{column}`. Check `{setting}`.")
        layout = replace(layout, **{setting: column}) if column else layout
        is_overlooked = is_there and not getattr(layout, setting)
        if earlier and is_overlooked and usual not in (settings.context_column, settings.user_column):
            log.warning(f"the column `{usual}` is not read. If it should be, add --{usual}-column {usual}.")
    users = filter(None, (text_in(row.meta, layout.user_column) for row in rows))
    return replace(layout, users=list(dict.fromkeys([*layout.users, *users])))


def _units(rows: DiskDataset[Row], attribute: str) -> list[float]:
    values = [own[attribute] for row in rows for own in ratings_of(row, [attribute]) if own]
    if len(set(values)) < 2:
        found = f"every rating of `{attribute}` is {values[0]:g}" if values else f"no row rates `{attribute}`"
        raise InputError(f"{rows[0].source}: {found}, which teaches nothing. Check `attributes`.")
    return [fmean(values), pstdev(values)]


def encode_items(
    layout: Layout,
    rated: list[str],
    renderer: Renderer,
    rows: Iterable[Row],
    drop_counts: DropCounts,
    for_testing: bool = False,
) -> Iterator[Item]:
    """Each row's pairs or thumb, and then each of its responses that has a rating of one of the `rated` attributes."""
    router = RouterRenderer(renderer)
    users = layout.user_numbers()
    count = 0
    for row in rows:
        lessons: list[tuple[Row, Ratings]] = [(judged, {}) for judged in row.judgements()]
        lessons += [it for it in zip(row.singles(), ratings_of(row, rated), strict=True) if it[1]]
        kept = [(unit, own) for it, own in lessons for unit in encode_rows([it], renderer, drop_counts, for_testing)]
        if not kept:
            continue
        context = text_in(row.meta, layout.context_column)
        user = text_in(row.meta, layout.user_column)
        prompt, told, is_cut = router.encode(row.prompt, context, row.meta)
        notes = {
            "with a prompt or context cut for the router": is_cut,
            f"with no `{layout.context_column}`": layout.context_column and not context,
            f"with no `{layout.user_column}` known to the router": layout.user_column and not users.get(user),
        }
        for note in filter(notes.get, notes):
            drop_counts.add(note, row.where)
        for unit, ratings in kept:
            # The router's pass costs as much as one more, empty, response.
            size = replace(unit.example, responses=[*unit.example.responses, []])
            units = layout.attributes
            standard = {name: (rating - units[name][0]) / units[name][1] for name, rating in ratings.items()}
            reading = Reading(response_texts(unit.example), prompt, told, users.get(user, 0))
            yield Item(size, reading, unit.row, standard, count)
            count += 1
