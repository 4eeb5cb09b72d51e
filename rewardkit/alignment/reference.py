"""The reference: the policy as it was before training."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardkit.core.console import log, progress
from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.engine.artifacts import array_cache
from rewardkit.engine.models.language_model import load_language_model
from rewardkit.engine.models.networks import Policy
from rewardkit.engine.models.source import ModelSource
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.memory import ModelFootprint
from rewardkit.engine.training.setup import Setup
from rewardkit.preference.disk_dataset import chunks

PAIRS_IN_A_FILE = 256


@dataclass(frozen=True)
class Reference:
    """With LoRA it is the policy itself, with its adapters at zero."""

    network: Policy
    is_the_start: bool = True

    def __call__(self, examples: Sequence[Example], temperature: float) -> Tensor:
        """Token log-probs."""
        with torch.no_grad(), self.network.without_adapters():
            return self.network(examples, temperature)


def held_reference(setup: Setup, averaged: ModelSource | None = None) -> list[ModelFootprint]:
    return [] if setup.settings.lora_rank and not averaged else [ModelFootprint("reference", setup.source, "CausalLM")]


def plan_average(setup: Setup, model: Any) -> ModelSource | None:
    if model is None:
        return None
    other = setup.open(model, None if isinstance(model, str | os.PathLike) else setup.source.tokenizer)
    ours, theirs = ({k: v.shape for k, v in it.skeleton("CausalLM").named_parameters()} for it in (setup.source, other))
    if ours != theirs or other.tokenizer.get_vocab() != setup.source.tokenizer.get_vocab():
        raise InputError(f"{other.name} has other shapes or tokens than the policy. Average models of one base.")
    return other


def open_reference(setup: Setup, policy: Policy, averaged: ModelSource | None = None, share: float = 0.0) -> Reference:
    """With `averaged`, that model has a `share` in each weight (SALSA, arXiv 2411.01798)."""
    if policy.adapted and not averaged:
        return Reference(policy)
    frozen = Policy(load_language_model(setup.source), setup.precision).requires_grad_(False)
    if averaged:
        for ours, theirs in zip(frozen.model.parameters(), load_language_model(averaged).parameters(), strict=True):
            ours.data = ours.data.float().lerp(theirs.data.float(), share)
    frozen.follow(policy)
    setup.placement.place(frozen)
    return Reference(frozen, not (averaged and share))


class ReferenceCache:
    """Each pair's two summed log-probs, on disk.

    A folder stands for every byte of a model's weights, and an entry for a pair's tokens. So a change of weights,
    template, length limit or row order can never be served an old value.
    """

    def __init__(self, root: Path, setup: Setup) -> None:
        self.distributed = setup.distributed
        self.values = dict[int, list[float]]()
        self.folder = root / _fingerprint(setup)
        self.values |= {key: sums.tolist() for key, sums in array_cache.stored_in(self.folder)}

    def fill(self, policy: Policy, examples: Iterable[Example], count: int, sums: Callable[..., Tensor]) -> None:
        """Compute what is missing, with a `policy` that has not been trained yet."""

        def work(share: Sequence[Example]) -> list[list[float]]:
            return policy.infer(lambda batch: sums(policy(batch), batch).view(-1, 2).tolist(), share)

        done = computed = 0
        with progress("reference", count) as advance:
            for chunk in chunks(examples, PAIRS_IN_A_FILE * self.distributed.size):
                keys = {_key(example): example for example in chunk}
                lacking = set().union(*self.distributed.gather(keys.keys() - self.values.keys()))
                if missing := {key: example for key, example in keys.items() if key in lacking}:
                    self._store(dict(zip(missing, self.distributed.map(work, list(missing.values())), strict=True)))
                computed += len(missing)
                advance(done := done + len(chunk), "")
        log.info(f"reference: {computed:,} pairs computed, and {done - computed:,} found in {self.folder}")

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([value for example in examples for value in self.values[_key(example)]])

    def _store(self, values: dict[int, list[float]]) -> None:
        self.values |= values
        if self.distributed.is_main:
            array_cache.store(self.folder, list(values), np.array(list(values.values())))


def _key(example: Example) -> int:
    grouping = [example.sequence_counts] if example.sequence_counts else []
    return digest([example.prompt, example.responses, example.loss_mask, *grouping])


def _fingerprint(setup: Setup) -> str:
    model = load_language_model(setup.source)

    def hashes(weights: Sequence[Tensor]) -> list[str]:
        return [hashlib.sha256(weight.reshape(-1).view(torch.uint8).numpy().data).hexdigest() for weight in weights]

    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    config.pop("transformers_version", None)
    # In bf16 each strategy rounds in other places, and a first loss should still be log 2.
    rounding = [setup.precision, setup.settings.load_in_4bit, setup.precision == "bf16" and setup.settings.strategy]
    return f"{digest([setup.distributed.map(hashes, list(model.state_dict().values())), config, rounding]):016x}"
