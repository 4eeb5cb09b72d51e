"""A sequence classifier as a `Network`: the logits of each response."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.models.networks import ForwardMode, Network
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import sequences_of


class Classifier(Network):
    """A sequence classifier. `forward` gives fp32 logits: (responses, labels)."""

    def __init__(self, model: Any, precision: str, marks_response: bool = False) -> None:
        super().__init__(model, precision)
        self.marks_response = marks_response
        *_, last = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
        last.register_forward_hook(_in_float32)

    @property
    def can_pad(self) -> bool:
        """A stock decoder needs a pad id to find its last token, and XLNet reads its last place, pad or not."""
        has_pad = getattr(self.text_config, "pad_token_id", None) is not None
        return self.forward_mode is not ForwardMode.STOCK or (has_pad and self.text_config.model_type != "xlnet")

    def forward(self, examples: Sequence[Example]) -> Tensor:
        sequences = sequences_of(examples)
        with self.autocast():
            if self.forward_mode is not ForwardMode.STOCK:
                return self.model.score(
                    self.states(sequences, [slice(len(sequence) - 1, len(sequence)) for sequence in sequences])
                ).float()
            prompt_lengths = torch.tensor(
                [len(example.prompt) for example in examples for _ in example.responses], device=self.device
            )

            def run(rows: list[int], **inputs: Tensor) -> Tensor:
                if self.marks_response:
                    places = torch.arange(inputs["input_ids"].shape[1], device=self.device)
                    inputs["token_type_ids"] = (places >= prompt_lengths[rows, None]).long()
                return self.stock_logits(**inputs)[:, None]

            return self.padded(sequences, [slice(1)] * len(sequences), run).float()

    def stock_logits(self, **inputs: Tensor) -> Tensor:
        """The logits of the stock forward: (rows, labels)."""
        return self.model(**inputs).logits


def _in_float32(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A hook that computes the head again in fp32. In bf16, rewards of 20.01 and 20.05 would tie."""
    if output.dtype == torch.float32:
        return output
    with torch.autocast(output.device.type, enabled=False):
        return nn.functional.linear(
            inputs[0].float(), layer.weight.float(), None if layer.bias is None else layer.bias.float()
        )
