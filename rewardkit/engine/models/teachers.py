"""A loss between the whole distributions of a policy and of frozen teachers, a chunk of positions at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from rewardkit.engine.kernels.logprobs import DistributionReader
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import trained_indices


def kl_divergence(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """KL(first || other) for each row of (positions, vocabulary)."""
    return (logprobs.exp() * (logprobs - other_logprobs)).sum(-1)


def read_with_teachers(
    policy: Policy,
    teachers: Sequence[Policy],
    examples: Sequence[Example],
    loss: Callable[..., Tensor],
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """A row of `DistributionReader` for each response token, and the policy's states.

    A teacher may be the policy itself, which is then read with its adapters at zero.
    """
    trained = trained_indices(examples)
    readings = []
    for teacher in teachers:
        with torch.no_grad(), teacher.without_adapters():
            states, *head = teacher(examples, give="unprojected")
        readings.append((partial(_logits, teacher, head), states[trained] if trained else states))
    return policy(examples, temperature, DistributionReader(readings, loss))


def _logits(teacher: Policy, head: Sequence[Tensor], states: Tensor) -> Tensor:
    return teacher.scaled_and_capped(nn.functional.linear(states, *head)) if head else states
