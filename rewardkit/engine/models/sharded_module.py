"""A module that a strategy can shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rewardkit.engine.kernels.overriding import overriding


class ShardedModule(nn.Module, ABC):
    """A module whose weights may be used only inside a call to it, as sharded ones are gathered only then."""

    def __init__(self) -> None:
        super().__init__()
        #: What a call must go through. It ends by calling this module again.
        self.entry: Callable[..., Any] | None = None
        #: Whether a process holds only shards of the weights, so that all must pass through together.
        self.is_sharded = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        entry = self.entry or super().__call__
        with overriding(self, "entry", None):
            return entry(*args, **kwargs)

    @abstractmethod
    def idle_pass(self) -> Tensor:
        """The smallest pass that uses every weight."""

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which are sharded, offloaded and recomputed one at a time."""
        return [block for stack in stacks(self) for block in stack]

    def loose_weights(self) -> list[nn.Parameter]:
        """Weights that a pass uses any number of times, and so without calling their own module."""
        return []


def stacks(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of layers."""
    if isinstance(module, nn.ModuleList):
        return [module]
    return [stack for child in module.children() for stack in stacks(child)]


def trained_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def shape_of(weight: Tensor) -> list[int]:
    """The shape of the full weight. ZeRO-3 leaves an empty tensor in its place."""
    return list(getattr(weight, "ds_shape", weight.shape))
