"""A trunk that turns each text into one vector of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content, as_text
from rewardkit.engine.models.loading.source import ModelSource, refuse_missing_weights, seeded
from rewardkit.engine.models.networks import Network
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.rendering import EncoderRenderer, Meta, Renderer


@dataclass(frozen=True)
class Text:
    """A prompt with one response, for the heads; or a prompt or context alone, for the router."""

    prompt: tuple[int, ...]
    response: tuple[int, ...] | None = None

    @property
    def example(self) -> Example:
        return Example(list(self.prompt), [list(self.response or ())])


def response_texts(example: Example) -> tuple[Text, ...]:
    return tuple(Text(tuple(example.prompt), tuple(response)) for response in example.responses)


class RouterRenderer:
    """The prompt is read alone: beside a response, its last token and its truncation would depend on that response.

    So is the context. Before a prompt, it leaves too faint a trace in the features to be learnt from a few pairs.
    """

    def __init__(self, renderer: Renderer) -> None:
        self.is_encoder = isinstance(renderer, EncoderRenderer)
        self.renderer = (
            EncoderRenderer(renderer.tokenizer, renderer.max_length, "response", renderer.options)
            if self.is_encoder
            else renderer
        )

    def encode(self, prompt: Content, context: str | None, meta: Meta) -> tuple[Text, Text | None, bool]:
        """Both texts, and whether either was truncated."""
        prompt_text, is_truncated = self._alone(prompt, meta)
        context_text, is_context_truncated = self._alone(context, {}) if context else (None, False)
        return prompt_text, context_text, is_truncated or is_context_truncated

    def _alone(self, content: Content, meta: Meta) -> tuple[Text, bool]:
        """Too long a text loses its middle, and keeps any system message and its last turn."""
        example = self.renderer.render(content, [as_text(content, "user")] if self.is_encoder else [], meta)
        ids = sum(example.responses, example.prompt) or [self.renderer.tokenizer.eos_token_id or 0]
        half = self.renderer.max_length // 2
        excess = max(0, len(ids) - self.renderer.max_length)
        return Text((*ids[:half], *ids[half + excess :])), excess > 0


class Backbone(Network):
    """`forward` gives (texts, width): the mean state of a prompt or response, or a decoder's last of a response."""

    def __init__(self, source: ModelSource, precision: str, marks_response: bool) -> None:
        trunk, width = _load_trunk(source)
        super().__init__(trunk, precision)
        self.width = width
        self.is_decoder = source.is_decoder
        self.marks_response = marks_response

    def forward(self, texts: Sequence[Text]) -> Tensor:
        sequences = [[*text.prompt, *(text.response or ())] for text in texts]
        wanted = [slice(self._first_read(text), len(ids)) for text, ids in zip(texts, sequences, strict=True)]

        def encode(rows: list[int], **inputs: Tensor) -> Tensor:
            if self.marks_response:
                seams = torch.tensor([[len(texts[n].prompt)] for n in rows], device=self.device)
                inputs["token_type_ids"] = (inputs["attention_mask"].cumsum(1) > seams).long()
            return self.model(**inputs)[0]

        with self.autocast():
            states = self.states(sequences, wanted) if self.is_decoder else self.padded(sequences, wanted, encode)
        by_text = states.float().split([span.stop - span.start for span in wanted])
        return torch.stack([text_states.mean(0) for text_states in by_text])

    def features(self, texts: Sequence[Text]) -> list[Tensor]:
        """On the host, and with no gradient."""
        return self.infer(lambda batch: [row.to("cpu", copy=True) for row in self(batch)], texts)

    def probe(self, examples: Sequence[Example]) -> Tensor:
        return self([text for example in examples for text in (Text(tuple(example.prompt)), *response_texts(example))])

    def idle_pass(self) -> Tensor:
        return self([Text((0, 0))])

    def _first_read(self, text: Text) -> int:
        if text.response is None:
            return 0
        return len(text.prompt) + (len(text.response) - 1 if self.is_decoder or not text.response else 0)


def _load_trunk(source: ModelSource) -> tuple[Any, int]:
    """As `AutoModel` has it, so that the saved folder holds no untrained head. A pooler is never read."""
    if getattr(source.config, "is_encoder_decoder", False):
        raise InputError(f"{source.name} is an encoder and a decoder. A mixture needs a model that is one of them.")
    with seeded(0):
        model, fresh = source.load("SequenceClassification")
    lacking = [name for name in fresh if name.startswith(f"{model.base_model_prefix}.") and ".pooler." not in name]
    refuse_missing_weights(source, lacking, "Check the model's files.")
    trunk = source.skeleton("").eval()
    pooler = {name: weight for name, weight in trunk.named_parameters() if name.startswith("pooler.")}
    zeros = {name: torch.zeros(weight.shape) for name, weight in pooler.items()}
    trunk.load_state_dict(zeros | model.base_model.state_dict(), assign=True)
    for name in pooler:
        trunk.get_parameter(name).requires_grad_(False)
    return trunk, model.score.in_features if hasattr(model, "score") else trunk.config.get_text_config().hidden_size
