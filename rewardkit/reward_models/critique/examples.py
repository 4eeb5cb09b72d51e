"""The units that a critique model trains on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from rewardkit.engine.tokens.examples import encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import plain_ids
from rewardkit.engine.training.setup import Setup
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.critique import columns
from rewardkit.reward_models.critique.rendering import NO_CRITIQUE, Critique, CritiqueRenderer

ROOM_WITHOUT_REFERENCES = 128


@dataclass(frozen=True)
class TrainingExample:
    """A pair with its better response first, or a response with a thumb."""

    row: Row
    asked: Example  # up to where each critique begins
    references: list[Critique | None]
    #: Its first responses are the row's, and are scored. Any further ones only teach a critique.
    example: Example

    @property
    def is_critiqued(self) -> bool:
        return all(self.references)

    def reading(self, critiques: Sequence[Critique], renderer: CritiqueRenderer) -> "TrainingExample":
        """Scored with `critiques`, while it still learns to write the references."""
        both = list(zip(self.asked.responses, critiques, self.references, strict=True))
        scored = [(response, read, read is reference) for response, read, reference in both]
        taught = [
            (response, reference, True) for response, read, reference in both if reference and read is not reference
        ]
        return replace(self, example=renderer.followed(self.asked.prompt, scored + taught))


def lessons(
    renderer: CritiqueRenderer, rows: Iterable[Row], drop_counts: DropCounts, for_testing: bool = False
) -> Iterator[TrainingExample]:
    judged = (one for row in rows for one in columns.judgements(row))
    for unit in encode_rows(judged, renderer, drop_counts, for_testing):
        references = [renderer.critique(text) if text else None for text in unit.row.meta[columns.LISTED]]
        given = list(filter(None, references))
        if not all(critique.finished for critique in given):
            drop_counts.add("with a critique cut to max_critique_tokens", unit.row.where)
        if len(given) < len(references) and not for_testing:
            drop_counts.add("with a critique of one reply only" if given else "with no critique", unit.row.where)
        # If one side alone were scored with a critique, having one would give the label away.
        read = given if len(given) == len(references) else [NO_CRITIQUE] * len(references)
        yield TrainingExample(unit.row, unit.example, references, unit.example).reading(read, renderer)


def usual_room(setup: Setup) -> int:
    """Tokens for a critique: a quarter more than the longest reference, as the model's own may run longer."""

    def lengths(rows: Iterable[Row], _: DropCounts) -> Iterator[int]:
        texts = (text for row in rows for text in columns.critiques_of(row) if text)
        return (len(plain_ids(setup.source.tokenizer, text)) for text in texts)

    longest = max(setup.tokens.encode(lengths, setup.rows, setup.drop_counts), default=0)
    room = max(math.ceil(1.25 * longest), setup.source.manifest.get("max_critique_tokens", 0))
    return min(room or ROOM_WITHOUT_REFERENCES, setup.max_length // 3)
