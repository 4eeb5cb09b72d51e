"""The reference's log-probs of each pair, kept on disk."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rewardkit.core.console import log, progress
from rewardkit.core.storage.files import digest
from rewardkit.engine.artifacts import array_cache
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.setup import Setup
from rewardkit.preference.disk_dataset import chunks
from rewardkit.reward_models.from_policy.frozen_policy import response_logprobs

PAIRS_IN_A_FILE = 256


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

    def fill(self, policy: Policy, examples: Iterable[Example], count: int) -> None:
        """Compute what is missing, with a `policy` that has not been trained yet."""

        def work(pairs: Sequence[Example]) -> list[list[float]]:
            return policy.infer(lambda batch: response_logprobs(policy(batch), batch).view(-1, 2).tolist(), pairs)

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
    unmerged = ["unmerged"] if setup.settings.trains_own_adapter else []
    weights = setup.distributed.map(hashes, list(model.state_dict().values()))
    return f"{digest([weights, config, rounding, *unmerged]):016x}"
