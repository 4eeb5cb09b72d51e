"""From rows to the items of `data preview`, through the functions that the trainers call."""

import os.path
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any

from rewardkit.alignment.offline.data import whole_dialogues
from rewardkit.commands.data.preview_report import Item
from rewardkit.commands.data.view_settings import PreviewSettings
from rewardkit.commands.data.views import open_view
from rewardkit.core.errors import InputError
from rewardkit.engine.models.loading.language_model import check_room, default_max_new_tokens
from rewardkit.engine.models.loading.published import ONLY_SCORE
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows, why_dropped
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.whole_text import WholeTextRenderer
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.rollouts.prompts import encode_prompts


class Previewer:
    def __init__(self, settings: PreviewSettings) -> None:
        self.settings = settings
        self.view, self.source, self.renderer = open_view(settings)
        if self.source.published in ONLY_SCORE:
            raise InputError(
                f"{self.source.name} scores with its own code and cannot be trained, so it has no training sequences. "
                "Give the model that you will train."
            )
        if settings.whole_text or settings.prompt_loss:
            if not isinstance(self.renderer, PolicyRenderer) or settings.all_turns:
                raise InputError("`whole_text` and `prompt_loss` are for a policy, without `all_turns`. Remove them.")
            self.renderer = WholeTextRenderer(self.renderer, settings.prompt_loss)
        if settings.max_new_tokens:
            check_room(settings.max_new_tokens, self.renderer.max_length)

    def description(self) -> dict[str, Any]:
        return {
            "model": str(self.source.name or "a loaded model"),
            "view": self.view,
            "input": self.renderer.input or ("chat template" if self.renderer.chat else "text"),
            "max_length": self.renderer.max_length,
        }

    def items(self, rows: Iterable[Row], drop_counts: DropCounts) -> list[Item]:
        return [item for row in rows for sample in self._samples(row, drop_counts) for item in self._items(sample, row)]

    def _samples(self, row: Row, drop_counts: DropCounts) -> Iterable[EncodedRow]:
        if row.responses:
            selected = whole_dialogues([row], drop_counts) if self.settings.all_turns else [row]
            return encode_rows(selected, self.renderer, drop_counts, for_testing=True, limits=self.settings)
        if not isinstance(self.renderer, PolicyRenderer):
            drop_counts.bad_row(
                f"{row.where}: a reward model needs a response, and this row has only a prompt. Add one."
            )
            return []
        room = self.settings.max_new_tokens or default_max_new_tokens(self.renderer)
        return encode_prompts([row], self.renderer, room, drop_counts, continues=True)

    def _items(self, sample: EncodedRow, row: Row) -> Iterator[Item]:
        """`row` is as it was read: `all_turns` keeps one response of it."""
        example = sample.example
        dropped = why_dropped(sample, self.renderer)
        common = {"row": row.where, "truncated": example.is_truncated, "dropped": dropped}
        if not example.responses:
            prompt = self._decoded(example.prompt, [False] * len(example.prompt))
            yield prompt | common | {"response": None, "label": None, "sequence": 0}
        for response, indices in enumerate(example.response_ranges):
            index = row.responses.index(row.best_response) if self.settings.all_turns else response
            for sequence, entry in enumerate(indices):
                decoded = self._decoded(example.prompt + example.responses[entry], self._loss_mask(example, entry))
                yield decoded | common | {"response": index, "label": _label(row, index), "sequence": sequence}

    def _loss_mask(self, example: Example, entry: int) -> list[bool]:
        """For a reward model, the tokens whose states its head reads."""
        response = example.responses[entry]
        if self.view == "policy":
            response_mask = example.loss_mask[entry] if example.loss_mask else [True] * len(response)
            return [False] * len(example.prompt) + response_mask
        length = len(example.prompt) + len(response)
        config = self.source.config
        if getattr(config, "classifier_pooling", None) == "mean":
            return [True] * length
        is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
        reads_last = self.source.is_decoder or is_encoder_decoder or config.model_type == "xlnet"
        scored_position = length - 1 if reads_last else 0
        return [position == scored_position for position in range(length)]

    def _decoded(self, ids: Ids, loss_mask: list[bool]) -> Item:
        """A piece decoded alone could lose its leading space or half a character, so each is located in the text."""
        text = self._text(ids)
        runs = [(is_trained, len(list(run))) for is_trained, run in groupby(loss_mask)]
        ends = accumulate(length for _, length in runs)
        offsets = [0, *(len(os.path.commonprefix([self._text(ids[:end]), text])) for end in ends)]
        spans = [span for span, (is_trained, _) in zip(pairwise(offsets), runs, strict=True) if is_trained]
        return {
            "text": text,
            "trained": [text[start:end] for start, end in spans],
            "spans": spans,
            "tokens": len(ids),
            "trained_tokens": sum(loss_mask),
        }

    def _text(self, ids: Ids) -> str:
        return self.renderer.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _label(row: Row, response: int) -> str | None:
    if row.desirable is not None:
        return "desirable" if row.desirable else "undesirable"
    if row.p_first is not None:
        return "tied" if row.p_first == 0.5 else "chosen" if (row.p_first > 0.5) == (response == 0) else "rejected"
    if row.ranks:
        return f"rank {row.ranks[response]:g}"
    return f"score {row.scores[response]:g}" if row.scores else None
