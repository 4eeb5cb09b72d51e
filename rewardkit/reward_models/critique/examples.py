"""The samples that a critique model trains on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rewardkit.engine.tokens.examples import encode_rows
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import plain_ids
from rewardkit.engine.training.setup import Setup
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.critique import columns
from rewardkit.reward_models.critique.rendering import NO_CRITIQUE, Critique, CritiqueRenderer
from rewardkit.reward_models.held_out import encoded_alone

TOKENS_WITHOUT_REFERENCES = 128


@dataclass(frozen=True)
class TrainingSample:
    """A pair with its better response first, or a response with binary feedback."""

    row: Row
    cued: Example  # each response up to the end of the cue, where its critique begins
    references: list[Critique | None]
    #: Its first responses are the row's, and are scored. Any further ones only teach a critique.
    example: Example
    #: In a held-out sample, each of `cued`'s responses truncated alone, where that gives other tokens.
    cued_alone: list[Example] = field(default_factory=list)

    @property
    def is_critiqued(self) -> bool:
        return all(self.references)

    def scored_with(self, critiques: Sequence[Critique], renderer: CritiqueRenderer) -> "TrainingSample":
        """The sample scored with `critiques`. The model still learns to write the references."""
        triples = list(zip(self.cued.responses, critiques, self.references, strict=True))
        scored = [(response, critique, critique is reference) for response, critique, reference in triples]
        taught = [
            (response, reference, True)
            for response, critique, reference in triples
            if reference and critique is not reference
        ]
        return replace(self, example=renderer.with_critiques(self.cued.prompt, scored + taught))


def training_samples(
    renderer: CritiqueRenderer, rows: Iterable[Row], drop_counts: DropCounts, for_testing: bool = False
) -> Iterator[TrainingSample]:
    judgements = (judgement for row in rows for judgement in columns.judgements(row))
    for encoded in encode_rows(judgements, renderer, drop_counts, for_testing):
        references = [renderer.critique(text) if text else None for text in encoded.row.meta[columns.LISTED]]
        given = list(filter(None, references))
        if not all(critique.finished for critique in given):
            drop_counts.add("with a critique truncated to max_critique_tokens", encoded.row.where)
        if len(given) < len(references) and not for_testing:
            drop_counts.add("with a critique of one response only" if given else "with no critique", encoded.row.where)
        # If one side alone were scored with a critique, having one would give the label away.
        scored_critiques = given if len(given) == len(references) else [NO_CRITIQUE] * len(references)
        alone = encoded_alone(encoded, renderer) if for_testing else []
        sample = TrainingSample(encoded.row, encoded.example, references, encoded.example, alone)
        yield sample.scored_with(scored_critiques, renderer)


def default_critique_tokens(setup: Setup) -> int:
    """Tokens for a critique: a quarter more than the longest reference, as the model's own may run longer."""

    def lengths(rows: Iterable[Row], _: DropCounts) -> Iterator[int]:
        texts = (text for row in rows for text in columns.critiques_of(row) if text)
        return (len(plain_ids(setup.source.tokenizer, text)) for text in texts)

    longest = max(setup.tokens.encode(lengths, setup.rows, setup.drop_counts), default=0)
    room = max(math.ceil(1.25 * longest), setup.source.manifest.get("max_critique_tokens", 0))
    return min(room or TOKENS_WITHOUT_REFERENCES, setup.max_length // 3)
