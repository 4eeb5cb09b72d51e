"""A second head that takes up a taste for length in training, and is not saved (ODIN, arXiv 2402.07319)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.models.networks import Classifier
from rewardkit.engine.models.source import seeded
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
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
            self.length_head = _Head(self._quality_head().in_features, 1, bias=False)

    def forward(self, examples: Sequence[Example]) -> Tensor:
        # Models pool in many ways, but each hands on whatever its last layer gives.
        def beside(_: nn.Module, inputs: tuple[Tensor, ...], quality: Tensor) -> Tensor:
            return torch.cat([quality, self.length_head(inputs[0])], -1)

        with self._quality_head().register_forward_hook(beside):
            return super().forward(examples)

    def _quality_head(self) -> nn.Linear:
        """Found afresh, as LoRA puts a copy in its place."""
        *_, last = (layer for layer in self.model.modules() if isinstance(layer, nn.Linear))
        return last


@dataclass(frozen=True)
class PenalisedRow(EncodedRow):
    """A correlation is of a whole step. Its gradient is found first, so that micro-batches can carry it in parts."""

    penalty: float
    slopes: Tensor  # of the step's summed penalty, at this row's outputs

    def penalty_at(self, outputs: Tensor) -> Tensor:
        return self.penalty + (self.slopes.to(outputs.device) * (outputs - outputs.detach())).sum()


def penalised(
    units: Sequence[EncodedRow], outputs: Sequence[Tensor], weight: float
) -> tuple[list[EncodedRow], dict[str, float]]:
    """The rows with their part of the step's penalty, and each head's correlation with length."""
    both = torch.cat(list(outputs)).requires_grad_()
    lengths = response_lengths(units)
    penalty = weight * length_entanglement(both[:, 0], both[:, 1], lengths)
    slopes = torch.autograd.grad(len(units) * penalty, both)[0].split(list(map(len, outputs)))
    update: list[EncodedRow] = [
        PenalisedRow(unit.example, unit.row, penalty.item(), own) for unit, own in zip(units, slopes, strict=True)
    ]
    quality, length_head = (correlation(head, lengths).item() for head in both.T)
    return update, {"length_correlation": quality, "length_head_correlation": length_head}


def response_lengths(units: Iterable[EncodedRow]) -> Tensor:
    return torch.tensor([float(len(response)) for unit in units for response in unit.example.responses])
