"""What a run asks of memory: the models that it holds, its updates and its rollouts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rewardkit.engine.distributed.launch import processes_on_this_node
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.packing import Example
from rewardkit.preference.disk_dataset import DiskDataset

GIB = 1 << 30
#: Local sampling holds this many times a micro-batch's tokens: a cached one costs far less than one that is trained.
CACHED_PER_TRAINED_TOKEN = 32
MOST_RESPONSES_AT_ONCE = 256
#: Sampling holds several fp32 copies of the logits.
BYTES_PER_LOGIT = 24
#: Up to this size, local sampling works on a rearranged copy of a model's matrices even where none needs a cast.
MOST_WEIGHTS_COPIED = 600_000_000


def sampling_batch_size(token_budget: int, tokens_per_response: int) -> int:
    """The most responses that local sampling decodes together. A single request may exceed it."""
    return min(MOST_RESPONSES_AT_ONCE, CACHED_PER_TRAINED_TOKEN * token_budget // max(1, tokens_per_response))


@dataclass(frozen=True)
class ModelFootprint:
    role: str
    source: ModelSource
    task: str
    trained: bool = False
    #: Whether it is trained beside the run's own model, as a critic is.
    is_second: bool = False
    #: Whether the policy's loss reads its whole distributions.
    is_teacher: bool = False

    def is_on(self, device_type: str) -> bool:
        """Whether it shares a device with the run. Every process must give the same answer."""
        if self.trained or self.source.device is None:
            return True
        kind, _, index = self.source.device.partition(":")
        return kind == device_type and int(index or 0) < processes_on_this_node()


@dataclass(frozen=True)
class Rollouts:
    """What one process samples in a step."""

    responses: int
    tokens: int  # in the cache: every response's prompt and longest text
    prompt_tokens: int
    engine: str = "local"
    ranks_per_engine: int = 1  # the processes that share one engine
    group_size: int = 1

    def fraction_at_once(self, budget: int) -> float:
        """The fraction of the responses that are decoded together. One process never splits its part of a group."""
        most = sampling_batch_size(budget, self.tokens // max(1, self.responses))
        return min(1.0, max(most, self.group_size) / max(1, self.responses)) if self.engine == "local" else 1.0


@dataclass(frozen=True)
class MemoryRequirements:
    """What a run will hold. The first model is the one that it saves."""

    models: list[ModelFootprint]
    data: DiskDataset[Any]
    #: The largest update that a step's rows can give.
    examples: Callable[[list[Any]], list[Example]] = lambda rows: [row.example for row in rows]
    rollouts: Rollouts | None = None
