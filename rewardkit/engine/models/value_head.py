"""A value before each token of a response, from a head on a model's states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.sharded_module import ShardedModule
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import before_each_token

RAW_UNITS = (0.0, 1.0)
# Adam moves every weight by about the learning rate, so a head's output moves by about that times its width.
BARE_HEAD_STEP = 0.2


class ValueHead(ShardedModule):
    """In fp32. A new head starts at zero and reads normalised states, whose size differs widely between models."""

    def __init__(self, width: int, trained: Tensor | None = None) -> None:
        super().__init__()
        self.in_features = width
        self.normalises = trained is None
        self.weight = nn.Parameter(torch.zeros(1, width) if trained is None else trained.detach().float().clone())
        self.bias = nn.Parameter(torch.zeros(1))
        #: The mean and standard deviation by which a trained head's output is standardised.
        self.units: Sequence[float] = RAW_UNITS

    def idle_pass(self) -> Tensor:
        return self(torch.zeros(1, self.in_features, device=self.bias.device))

    def forward(self, states: Tensor) -> Tensor:
        states = states.float()
        mean, std = self.units
        states = nn.functional.layer_norm(states, states.shape[-1:]) if self.normalises else states
        return (states @ self.weight[0].float() - mean) / std + self.bias.float()


class Critic(Network):
    """A trunk of its own under a value head."""

    def __init__(self, trunk: Any, precision: str, head: ValueHead) -> None:
        super().__init__(trunk, precision)
        self.head = head

    def forward(self, examples: Sequence[Example]) -> Tensor:
        with self.autocast():
            states = self.states(*before_each_token(examples))
        return self.head(states)

    def probe(self, examples: Sequence[Example]) -> Tensor:
        """A head of zeros would pass the start-up check in any forward mode."""
        with self.autocast():
            return self.states(*before_each_token(examples)).float()
