"""Whole models on every process: one process, or DDP. The other strategies change only what they must."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.launch import processes_on_this_node
from rewardkit.engine.models.sharded_module import ShardedModule, shape_of, trained_weights
from rewardkit.engine.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
#: Reads a weight's stored value (for ""), one of its `MOMENTS`, or its "step". None if it has never been updated.
Stored = Callable[[nn.Parameter, str], Tensor | None]


def adamw(models: Iterable[tuple[Sequence[Tensor], float]], settings: TrainSettings) -> torch.optim.AdamW:
    """From each model's weights and peak learning rate. Only matrices decay."""
    groups = []
    for (weights, rate), is_matrix in product(models, (True, False)):
        if members := [weight for weight in weights if (len(shape_of(weight)) > 1) == is_matrix]:
            groups.append({"params": members, "peak_lr": rate, "weight_decay": settings.weight_decay * is_matrix})
    return torch.optim.AdamW(groups, eps=settings.adam_epsilon, fused=True)


class Strategy:
    #: Whether every process must make the same number of backward passes.
    in_lockstep = False
    #: The type in which a trained model's weights are held for its passes.
    dtype = torch.float32

    def __init__(self, distributed: DistributedContext, precision: str) -> None:
        self.distributed = distributed
        self.precision = precision

    def shard(self, piece: nn.Module) -> None:
        """Called with each block of a trained model as it reaches the device, and then with the whole
        `ShardedModule`.
        """

    def shard_frozen(self, piece: nn.Module, offload: bool) -> None:
        """The same for a model that is not trained."""
        if offload and not isinstance(piece, ShardedModule):
            _visit_device(piece, self.distributed.device)

    def start(self, models: Sequence[tuple[ShardedModule, float]], settings: TrainSettings) -> None:
        """Make the optimiser for `models`, each with its peak learning rate."""
        self.settings = settings
        self._models = [list(trained_weights(model).values()) for model, _ in models]
        # The optimiser sees plain tensors: this process's part of each weight, or a copy of that on the host.
        self._masters = {
            weight: self._local(weight).to("cpu", copy=True) if settings.offload_optimizer else self._local(weight)
            for weights in self._models
            for weight in weights
        }
        masters = [[self._masters[weight] for weight in weights] for weights in self._models]
        self._optimizer = adamw(zip(masters, [rate for _, rate in models], strict=True), settings)
        if (replicas := self._replicas()) is not None:
            # A model that was made in Python may have other random weights on each process.
            for weight, master in self._masters.items():
                dist.broadcast(self._local(weight), group=replicas, group_src=0)
                master.copy_(self._local(weight))

    @property
    def loss_scale(self) -> int:
        """The sharding libraries average gradients over the processes, where we want their sum."""
        return self.distributed.size if self.in_lockstep else 1

    @torch.no_grad()
    def step(self, rate_factor: float) -> list[float]:
        """Clip each model's gradient and apply it, unless one is not finite. Returns their norms."""
        if self._is_replicated:
            self._add_up_gradients()
        updated = [[weight for weight in weights if weight.grad is not None] for weights in self._models]
        gradients = [[self._local(weight.grad) for weight in weights] for weights in updated]
        norms = self._whole_norms([float(nn.utils.get_total_norm(own)) for own in gradients])
        if not all(map(math.isfinite, norms)):
            return norms
        for weights, own, norm in zip(updated, gradients, norms, strict=True):
            if own and (scale := (self.settings.max_grad_norm or math.inf) / (norm + 1e-6)) < 1:
                torch._foreach_mul_(own, scale)
            for weight, gradient in zip(weights, own, strict=True):
                self._masters[weight].grad = gradient.to(self._masters[weight].device)
                weight.grad = None
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        with threads_for_update(self.settings.offload_optimizer and self.distributed.device.type != "cpu"):
            self._optimizer.step()
        self._optimizer.zero_grad()
        self._publish()
        return norms

    def full_tensor(self, weight: Tensor) -> Tensor:
        """All of a weight. Every process must ask."""
        return self._joined(self._local(weight), weight)

    def full_frozen_tensor(self, weight: Tensor) -> Tensor:
        """The same for a model that is not trained."""
        return self.full_tensor(weight)

    def moments(self, weight: nn.Parameter) -> dict[str, Tensor]:
        """All of a weight's optimiser state. Every process must ask."""
        state = self._optimizer.state.get(self._masters[weight])
        return {"step": state["step"], **{key: self._joined(state[key], weight) for key in MOMENTS}} if state else {}

    @torch.no_grad()
    def restore(self, stored: Stored) -> None:
        for weight, master in self._masters.items():
            master.copy_(self._share(stored(weight, "")))
            if (step := stored(weight, "step")) is not None:
                state = {"step": step, **{key: self._share(stored(weight, key)) for key in MOMENTS}}
                self._optimizer.state[master] = {key: it.to(master.device, copy=True) for key, it in state.items()}
        self._publish()

    def close(self) -> None:
        """Free what only training needs."""
        self.__dict__.update(_optimizer=None, _masters={})

    @property
    def _is_replicated(self) -> bool:
        return self.distributed.size > 1 and not self.in_lockstep

    def _replicas(self) -> dist.ProcessGroup | None:
        """The processes that hold the same values as this one, if there are any others."""
        return dist.group.WORLD if self._is_replicated else None

    def _add_up_gradients(self) -> None:
        """Only after the last pass, so that a process can make its passes again without the others."""
        weights = list(self._masters)
        reached = self.distributed.gather([weight.grad is not None for weight in weights])
        transfers = []
        for weight, *has_gradient in zip(weights, *reached, strict=True):
            if any(has_gradient):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                transfers.append(dist.all_reduce(weight.grad, async_op=True))
        for transfer in transfers:
            transfer.wait()

    def _publish(self) -> None:
        for weight, master in self._masters.items():
            if (local := self._local(weight)).data_ptr() != master.data_ptr():
                local.copy_(master)

    def _local(self, tensor: Any) -> Tensor:
        return tensor.detach()

    def _joined(self, local: Tensor, weight: Any) -> Tensor:
        return local

    def _share(self, whole: Any) -> Tensor:
        return whole

    def _whole_norms(self, norms: list[float]) -> list[float]:
        return norms


@contextmanager
def threads_for_update(is_on_host: bool) -> Iterator[None]:
    """torchrun gives each process one thread, which is too few for an offloaded update."""
    usual = torch.get_num_threads()
    if is_on_host:
        torch.set_num_threads(max(usual, (os.cpu_count() or 1) // processes_on_this_node()))
    try:
        yield
    finally:
        if is_on_host:
            torch.set_num_threads(usual)


def _visit_device(block: nn.Module, device: torch.device) -> None:
    """Keep a frozen block's weights on the host, and bring a copy to the device for each pass."""
    homes = {weight: weight.data.cpu() for weight in block.parameters()}
    if device.type == "cuda":
        homes = {weight: home.pin_memory() for weight, home in homes.items()}

    def arrive(*_: Any) -> None:
        for weight, home in homes.items():
            weight.data = home.to(device, non_blocking=True)

    def leave(*_: Any) -> None:
        for weight, home in homes.items():
            weight.data = home

    block.register_forward_pre_hook(arrive)
    block.register_forward_hook(leave, always_call=True)
    leave()
