"""A second head that absorbs length bias in training, and is not saved (ODIN, arXiv 2402.07319)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.loading.source import seeded
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.reward_models.heads import last_linear
from rewardkit.reward_models.losses import correlation, length_entanglement


class _Head(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return states.float() @ self.weight.float().T


class WithLengthHead(Classifier):
    """`forward` gives (responses, 2): quality, then length. The second head stands outside the model that is saved."""

    def __init__(self, model: Any, precision: str, marks_response: bool, seed: int) -> None:
        super().__init__(model, precision, marks_response)
        with seeded(seed):
            self.length_head = _Head(last_linear(self.model).in_features, 1, bias=False)

    def forward(self, examples: Sequence[Example]) -> Tensor:
        # Models pool in many ways, but each hands on whatever its last layer gives.
        def add_length_output(_: nn.Module, inputs: tuple[Tensor, ...], quality: Tensor) -> Tensor:
            return torch.cat([quality, self.length_head(inputs[0])], -1)

        with last_linear(self.model).register_forward_hook(add_length_output):
            return super().forward(examples)


@dataclass(frozen=True)
class PenalisedRow(EncodedRow):
    """The penalty is a correlation over a whole step. Its gradient is computed first, and each row carries a part."""

    penalty: float
    gradient: Tensor  # of the step's summed penalty, at this row's outputs

    def penalty_at(self, outputs: Tensor) -> Tensor:
        return self.penalty + (self.gradient.to(outputs.device) * (outputs - outputs.detach())).sum()


def penalised(
    samples: Sequence[EncodedRow], outputs: Sequence[Tensor], weight: float
) -> tuple[list[EncodedRow], dict[str, float]]:
    """The rows with their part of the step's penalty, and each head's correlation with length."""
    joined = torch.cat(list(outputs)).requires_grad_()
    lengths = response_lengths(samples)
    penalty = weight * length_entanglement(joined[:, 0], joined[:, 1], lengths)
    gradients = torch.autograd.grad(len(samples) * penalty, joined)[0].split(list(map(len, outputs)))
    rows: list[EncodedRow] = [
        PenalisedRow(sample.example, sample.row, penalty.item(), gradient)
        for sample, gradient in zip(samples, gradients, strict=True)
    ]
    quality, length_head = (correlation(head, lengths).item() for head in joined.T)
    return rows, {"length_correlation": quality, "length_head_correlation": length_head}


def response_lengths(samples: Iterable[EncodedRow]) -> Tensor:
    return torch.tensor([float(len(response)) for sample in samples for response in sample.example.responses])
