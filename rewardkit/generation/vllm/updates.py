"""Sending the policy's new weights to vLLM, in full or as a LoRA adapter."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from torch import Tensor

from rewardkit.core.errors import InputError
from rewardkit.engine.artifacts.staging import staged
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.export import checkpoint_layers, sampling_weights, save_adapter
from rewardkit.engine.models.policy import Policy

ADAPTER = "rewardkit-policy"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def refuse_quantised_engine(model: str, method: str) -> NoReturn:
    raise InputError(
        f"vLLM holds {model} quantised ({method}), so it cannot take the trainer's dequantised weights. Train with "
        "--lora-rank, in bf16 and without --load-in-4bit, which sends it only an adapter. Or start from a dequantised "
        "copy of the model, or use --generator local."
    )


def reserved_lora_rank(rank: int) -> int:
    """The smallest `max_lora_rank` that vLLM offers and that holds an adapter of this rank."""
    if rank > _LORA_RANKS[-1]:
        raise InputError(f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}. Lower `lora_rank`.")
    return next(size for size in _LORA_RANKS if size >= rank)


@dataclass
class Updates:
    """A policy in training, as a source of new weights. Every process must make these calls."""

    policy: Policy
    distributed: DistributedContext
    #: Where to write the adapter, if vLLM holds the policy's base model. Otherwise it is sent the full weights.
    adapter_folder: Path | None = None
    lora_rank: int = 0

    def write_adapter(self) -> str:
        assert self.adapter_folder
        with staged(self.adapter_folder) if self.distributed.is_main else nullcontext() as staging:
            save_adapter(self.policy, staging)
        self.distributed.wait()
        return str(self.adapter_folder.resolve())

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The full weights, under the checkpoint's names, which vLLM reads.

        Each layer is converted as one, as its fused experts may have to be split.
        """
        for layer in checkpoint_layers(self.policy.model, sampling_weights(self.policy)):
            yield from layer.items()
