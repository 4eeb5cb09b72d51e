"""The reference: the policy as it was before training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.errors import InputError
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.setup import Setup


@dataclass(frozen=True)
class Reference:
    """With LoRA it is the policy itself, with its adapters at zero."""

    network: Policy
    is_the_start: bool = True

    def __call__(self, examples: Sequence[Example], temperature: float) -> Tensor:
        """Token log-probs."""
        with torch.no_grad(), self.network.without_adapters():
            return self.network(examples, temperature)


def open_averaged(setup: Setup, model: Any) -> ModelSource | None:
    if model is None:
        return None
    other = setup.open(model, None if isinstance(model, str | os.PathLike) else setup.source.tokenizer)
    if _shapes(setup.source) != _shapes(other) or other.tokenizer.get_vocab() != setup.source.tokenizer.get_vocab():
        raise InputError(f"{other.name} has other shapes or tokens than the policy. Average models of one base.")
    return other


def _shapes(source: ModelSource) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in source.skeleton("CausalLM").named_parameters()}


def open_reference(
    setup: Setup, policy: Policy, averaged: ModelSource | None = None, fraction: float = 0.0
) -> Reference:
    """With `averaged`, that model makes up this `fraction` of each weight (SALSA, arXiv 2411.01798)."""
    if policy.adapted and not averaged:
        return Reference(policy)
    frozen = Policy(load_language_model(setup.source), setup.precision).requires_grad_(False)
    if averaged:
        for ours, theirs in zip(frozen.model.parameters(), load_language_model(averaged).parameters(), strict=True):
            ours.data = ours.data.float().lerp(theirs.data.float(), fraction)
    frozen.follow(policy)
    setup.placement.place(frozen)
    return Reference(frozen, not (averaged and fraction))
