"""From rows to the samples that a mixture is trained on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial
from statistics import fmean, pstdev
from typing import Any, Self

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.tokens.examples import encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import Renderer
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Ratings, Row
from rewardkit.reward_models.held_out import encoded_alone
from rewardkit.reward_models.mixture.backbone import RouterRenderer, response_texts
from rewardkit.reward_models.mixture.columns import ratings_of, text_in
from rewardkit.reward_models.mixture.heads import Inputs
from rewardkit.reward_models.mixture.settings import MixtureSettings


@dataclass(frozen=True)
class Layout:
    """What `rewardkit.json` says of a mixture."""

    heads: list[str]
    #: The mean and standard deviation of each rated head's ratings. The head predicts the standardised rating.
    attributes: dict[str, list[float]]
    context_column: str | None = None
    user_column: str | None = None
    users: list[str] = field(default_factory=list)

    @classmethod
    def stored(cls, manifest: dict[str, Any]) -> Self:
        return cls(**{item.name: manifest[item.name] for item in fields(cls)})

    def user_numbers(self) -> dict[str | None, int]:
        return {user: number for number, user in enumerate([None, *self.users])}


@dataclass(frozen=True)
class Item:
    """A pair with its better response first, or a response with binary feedback or with ratings."""

    example: Example  # only its size is used, to form micro-batches
    inputs: Inputs
    row: Row
    ratings: Ratings  # standardised
    number: int

    @property
    def probability(self) -> float:
        """That the first response beats the second, or with binary feedback a reward of zero."""
        return float(bool(self.row.desirable)) if self.row.p_first is None else self.row.p_first


def lay_out(rows: DiskDataset[Row], settings: MixtureSettings, earlier: Layout | None) -> Layout:
    """Stage 2 keeps the heads, the users and the columns of the `earlier` model."""
    layout = earlier or Layout(settings.head_names, {name: _mean_and_std(rows, name) for name in settings.attributes})
    for role in ("context", "user"):
        column = getattr(settings, setting := f"{role}_column")
        is_there = any(text_in(row.meta, column or role) for row in rows)
        if column and not is_there:
            raise InputError(f"{rows[0].source}: no row has anything in a column `{column}`. Check `{setting}`.")
        layout = replace(layout, **{setting: column}) if column else layout
        is_overlooked = is_there and not getattr(layout, setting)
        if earlier and is_overlooked and role not in (settings.context_column, settings.user_column):
            log.warning(f"the column `{role}` is not read. If it should be, add --{role}-column {role}.")
    users = filter(None, (text_in(row.meta, layout.user_column) for row in rows))
    return replace(layout, users=list(dict.fromkeys([*layout.users, *users])))


def _mean_and_std(rows: DiskDataset[Row], attribute: str) -> list[float]:
    values = [ratings[attribute] for row in rows for ratings in ratings_of(row, [attribute]) if ratings]
    if len(set(values)) < 2:
        fault = f"every rating of `{attribute}` is {values[0]:g}" if values else f"no row rates `{attribute}`"
        raise InputError(f"{rows[0].source}: {fault}, which teaches nothing. Check `attributes`.")
    return [fmean(values), pstdev(values)]


def encode_items(
    layout: Layout,
    rated: list[str],
    renderer: Renderer,
    rows: Iterable[Row],
    drop_counts: DropCounts,
    for_testing: bool = False,
) -> Iterator[Item]:
    """Each row's pairs or binary feedback, and then each response that has a rating of a `rated` attribute."""
    router = RouterRenderer(renderer)
    users = layout.user_numbers()
    encode = partial(encode_rows, renderer=renderer, drop_counts=drop_counts, for_testing=for_testing)
    count = 0
    for row in rows:
        samples: list[tuple[Row, Ratings]] = [(judged, {}) for judged in row.judgements()]
        samples += [rated_row for rated_row in zip(row.singles(), ratings_of(row, rated), strict=True) if rated_row[1]]
        encoded_rows = [(encoded, ratings) for selected, ratings in samples for encoded in encode([selected])]
        if not encoded_rows:
            continue
        context = text_in(row.meta, layout.context_column)
        user = text_in(row.meta, layout.user_column)
        prompt, context_text, is_truncated = router.encode(row.prompt, context, row.meta)
        notes = {
            "with a prompt or context truncated for the router": is_truncated,
            f"with no `{layout.context_column}`": layout.context_column and not context,
            f"with no `{layout.user_column}` known to the router": layout.user_column and not users.get(user),
        }
        for note in filter(notes.get, notes):
            drop_counts.add(note, row.where)
        for encoded, ratings in encoded_rows:
            # The router's pass costs as much as one more, empty, response.
            sized_example = replace(encoded.example, responses=[*encoded.example.responses, []])
            scales = layout.attributes
            standard = {name: (rating - scales[name][0]) / scales[name][1] for name, rating in ratings.items()}
            alone = encoded_alone(encoded, renderer) if for_testing else []
            texts = tuple(text for example in alone or [encoded.example] for text in response_texts(example))
            inputs = Inputs(texts, prompt, context_text, users.get(user, 0))
            yield Item(sized_example, inputs, encoded.row, standard, count)
            count += 1
