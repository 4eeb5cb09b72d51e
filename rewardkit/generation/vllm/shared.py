"""What vLLM inside the process and a vLLM server have in common."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rewardkit.core.errors import GenerationError, InputError
from rewardkit.core.loading.extras import require
from rewardkit.engine.artifacts.staging import staged
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.models.export import sampling_weights, save_adapter
from rewardkit.engine.models.networks import Policy
from rewardkit.generation.generator import Completion, Sampling

#: The releases that tests/vllm_contract passes on. pyproject.toml pins the same range.
OLDEST_RELEASE = (0, 26)
NEWEST_RELEASE = (0, 36)
#: Earlier releases import classes that transformers has since removed.
FIRST_TO_OPEN = {"mistral3": (0, 31)}
#: Earlier releases silently keep some of the old weights.
FIRST_TO_RELOAD = {"gpt_oss": (0, 36)}
ADAPTER = "rewardkit-policy"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def release_of(version: str) -> tuple[int, ...]:
    """(major, minor)"""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def installed_version() -> str:
    return metadata.version("vllm")


def check_version(version: str, whose: str) -> None:
    """Its interface for new weights changes from one minor version to the next."""
    if not OLDEST_RELEASE <= release_of(version) <= NEWEST_RELEASE:
        supported = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_RELEASE, NEWEST_RELEASE))
        raise InputError(f"{whose} is vLLM {version}, and only {supported} are supported. Install one of those.")


def check_installed(stream: str) -> None:
    require("vllm", "vllm", stream)
    check_version(installed_version(), "the installed package")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")


def check_opens(model_type: str, version: str) -> None:
    major, minor = FIRST_TO_OPEN.get(model_type, OLDEST_RELEASE)
    if release_of(version) < (major, minor):
        raise InputError(f"vLLM {version} cannot open a {model_type} model. Install {major}.{minor} or later.")


def check_reloads(model_type: str, version: str) -> None:
    major, minor = FIRST_TO_RELOAD.get(model_type, OLDEST_RELEASE)
    if release_of(version) < (major, minor):
        raise InputError(
            f"vLLM {version} cannot take new weights for a {model_type} model. Install {major}.{minor} or later, "
            "or train with --lora-rank."
        )


def refuse_quantised_engine(model: str, method: str) -> NoReturn:
    raise InputError(
        f"vLLM holds {model} quantised ({method}), so it cannot take the trainer's dequantised weights. Train with "
        "--lora-rank, in bf16 and without --load-in-4bit, which sends it only an adapter. Or start from a dequantised "
        "copy of the model, or use --generator local."
    )


def lora_room(rank: int) -> int:
    """vLLM reserves room for adapters in a few sizes only."""
    if rank > _LORA_RANKS[-1]:
        raise InputError(f"vLLM takes adapters up to rank {_LORA_RANKS[-1]}. Lower `lora_rank`.")
    return next(size for size in _LORA_RANKS if size >= rank)


def sampling_fields(sampling: Sampling, stop_ids: Sequence[int], seed: int) -> dict[str, Any]:
    """Every filter is turned off by name, as a server otherwise takes it from the checkpoint."""
    return {
        **{"max_tokens": sampling.max_new_tokens, "temperature": sampling.temperature, "seed": seed},
        "logprobs": sampling.alternatives,
        **{"top_p": 1.0, "top_k": 0, "min_p": 0.0, "stop_token_ids": list(stop_ids), "ignore_eos": True},
        **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    }


def completion(
    ids: Sequence[int], logprobs: Sequence[float], reason: str | None, stop_ids: Sequence[int]
) -> Completion:
    if reason not in ("stop", "length") or not ids or len(ids) != len(logprobs):
        raise GenerationError(f"vLLM gave {len(ids)} tokens and {len(logprobs)} log-probs, and ended on {reason}.")
    return Completion(list(ids), list(logprobs), ids[-1] in stop_ids)


@dataclass
class Updates:
    """A policy in training, as a source of new weights. Every process must make these calls."""

    policy: Policy
    distributed: DistributedContext
    #: Where to write the adapter, if vLLM holds the policy's own base. Otherwise it gets whole weights.
    adapter_folder: Path | None = None
    lora_rank: int = 0

    def write_adapter(self) -> str:
        assert self.adapter_folder
        with staged(self.adapter_folder) if self.distributed.is_main else nullcontext() as partial:
            save_adapter(self.policy, partial)
        self.distributed.wait()
        return str(self.adapter_folder.resolve())

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Under a checkpoint's names, which vLLM reads. A layer goes together, as its experts may be split up."""
        for _, layer in groupby(sampling_weights(self.policy), lambda item: _layer(item[0])):
            yield from revert_weight_conversion(self.policy.model, dict(layer)).items()


def _layer(name: str) -> str:
    return next((step for step in name.split(".") if step.isdigit()), name)
