"""Full models on every process: one process, or DDP. The other strategies change only what they must."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.launch import processes_on_this_node
from rewardkit.engine.distributed.strategies.optimizers import STATE_KEYS, make_optimizer, restored_step, state_to_save
from rewardkit.engine.models.sharded_module import ShardedModule, trained_weights
from rewardkit.engine.settings import TrainSettings

#: Reads a weight's stored value (for ""), one of its `STATE_KEYS`, or its "step". None if it has no such state.
Stored = Callable[[nn.Parameter, str], Tensor | None]


class Strategy:
    #: Whether every process must make the same number of backward passes.
    in_lockstep = False
    #: The type in which a trained model's weights are held for its passes.
    dtype = torch.float32

    def __init__(self, distributed: DistributedContext, precision: str) -> None:
        self.distributed = distributed
        self.precision = precision

    def shard(self, module: nn.Module) -> None:
        """Shard a trained model: called with each block as it reaches the device, then with the `ShardedModule`."""

    def shard_frozen(self, module: nn.Module, offload: bool) -> None:
        """`shard`, for a model that is not trained."""
        if offload and not isinstance(module, ShardedModule):
            _offload_block(module, self.distributed.device)

    def start(self, models: Sequence[tuple[ShardedModule, float]], settings: TrainSettings) -> None:
        """Make the optimiser for `models`, each with its peak learning rate."""
        self.settings = settings
        self._models = [list(trained_weights(model).values()) for model, _ in models]
        # The optimiser sees plain tensors: this process's shard of each weight, or a copy of that on the host.
        self._masters = {
            weight: self._to_local(weight).to("cpu", copy=True)
            if settings.offload_optimizer
            else self._to_local(weight)
            for weights in self._models
            for weight in weights
        }
        masters = [[self._masters[weight] for weight in weights] for weights in self._models]
        tables = {layer.weight for model, _ in models for layer in model.modules() if isinstance(layer, nn.Embedding)}
        embeddings = [master for weight, master in self._masters.items() if weight in tables]
        self._optimizer = make_optimizer(zip(masters, [rate for _, rate in models], strict=True), settings, embeddings)
        if (replicas := self._replicas()) is not None:
            # A model that was made in Python may have other random weights on each process.
            for weight, master in self._masters.items():
                dist.broadcast(self._to_local(weight), group=replicas, group_src=0)
                master.copy_(self._to_local(weight))

    @property
    def loss_scale(self) -> int:
        """The sharding libraries average gradients over the processes, where we want their sum."""
        return self.distributed.size if self.in_lockstep else 1

    @torch.no_grad()
    def step(self, rate_factor: float) -> list[float]:
        """Clip each model's gradient and apply it, unless one is not finite. Returns their norms."""
        if self._is_ddp:
            self._sum_gradients()
        updated = [[weight for weight in weights if weight.grad is not None] for weights in self._models]
        gradients = [[self._to_local(weight.grad) for weight in weights] for weights in updated]
        norms = self._global_norms([float(nn.utils.get_total_norm(model_gradients)) for model_gradients in gradients])
        if not all(map(math.isfinite, norms)):
            return norms
        for weights, model_gradients, norm in zip(updated, gradients, norms, strict=True):
            if model_gradients and (scale := (self.settings.max_grad_norm or math.inf) / (norm + 1e-6)) < 1:
                torch._foreach_mul_(model_gradients, scale)
            for weight, gradient in zip(weights, model_gradients, strict=True):
                self._masters[weight].grad = gradient.to(self._masters[weight].device)
                weight.grad = None
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        with threads_for_update(self.settings.offload_optimizer and self.distributed.device.type != "cpu"):
            self._optimizer.step()
        self._optimizer.zero_grad()
        self._copy_masters_to_model()
        return norms

    def full_tensor(self, weight: Tensor) -> Tensor:
        """A weight, gathered from its shards. Every process must call it."""
        return self._all_gather(self._to_local(weight), weight)

    def full_frozen_tensor(self, weight: Tensor) -> Tensor:
        """`full_tensor`, for a model that is not trained."""
        return self.full_tensor(weight)

    def optimizer_state(self, weight: nn.Parameter) -> dict[str, Tensor]:
        """A weight's optimiser state, gathered from its shards. Every process must call it."""
        state = self._optimizer.state.get(self._masters[weight], {})
        return state_to_save(state, self.settings.optim, partial(self._all_gather, weight=weight))

    @torch.no_grad()
    def assign(self, weight: Any, full: Tensor) -> None:
        """Set a trained weight, after `start`. Every process must call it, with the same value."""
        self._masters[weight].copy_(self._local_shard(full))
        self._copy_masters_to_model()

    @torch.no_grad()
    def restore(self, stored: Stored) -> None:
        optim = self.settings.optim
        for weight, master in self._masters.items():
            master.copy_(self._local_shard(stored(weight, "")))
            if (step := stored(weight, "step")) is not None:
                tensors = {key: full for key in STATE_KEYS[optim] if (full := stored(weight, key)) is not None}
                state = {key: self._local_shard(full).to(master.device, copy=True) for key, full in tensors.items()}
                self._optimizer.state[master] = {"step": restored_step(step, optim, master.device), **state}
        self._copy_masters_to_model()

    def close(self) -> None:
        """Free what only training needs."""
        self.__dict__.update(_optimizer=None, _masters={})

    @property
    def _is_ddp(self) -> bool:
        return self.distributed.size > 1 and not self.in_lockstep

    def _replicas(self) -> dist.ProcessGroup | None:
        """The processes that hold the same values as this one, if there are any others."""
        return dist.group.WORLD if self._is_ddp else None

    def _sum_gradients(self) -> None:
        """All-reduce only after the last micro-batch, so that a process that runs out of memory can retry alone."""
        weights = list(self._masters)
        reached = self.distributed.gather([weight.grad is not None for weight in weights])
        transfers = []
        for weight, *has_gradient in zip(weights, *reached, strict=True):
            if any(has_gradient):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                transfers.append(dist.all_reduce(weight.grad, async_op=True))
        for transfer in transfers:
            transfer.wait()

    def _copy_masters_to_model(self) -> None:
        for weight, master in self._masters.items():
            if (local := self._to_local(weight)).data_ptr() != master.data_ptr():
                local.copy_(master)

    def _to_local(self, tensor: Any) -> Tensor:
        return tensor.detach()

    def _all_gather(self, local: Tensor, weight: Any) -> Tensor:
        return local

    def _local_shard(self, full: Any) -> Tensor:
        return full

    def _global_norms(self, norms: list[float]) -> list[float]:
        return norms


@contextmanager
def threads_for_update(is_on_host: bool) -> Iterator[None]:
    """torchrun gives each process one thread, which is too few for an offloaded update."""
    thread_count = torch.get_num_threads()
    if is_on_host:
        torch.set_num_threads(max(thread_count, (os.cpu_count() or 1) // processes_on_this_node()))
    try:
        yield
    finally:
        if is_on_host:
            torch.set_num_threads(thread_count)


def _offload_block(block: nn.Module, device: torch.device) -> None:
    """Keep a frozen block's weights on the host, and bring a copy to the device for each pass."""
    host_copies = {weight: weight.data.cpu() for weight in block.parameters()}
    if device.type == "cuda":
        host_copies = {weight: host_copy.pin_memory() for weight, host_copy in host_copies.items()}

    def arrive(*_: Any) -> None:
        for weight, host_copy in host_copies.items():
            weight.data = host_copy.to(device, non_blocking=True)

    def leave(*_: Any) -> None:
        for weight, host_copy in host_copies.items():
            weight.data = host_copy

    block.register_forward_pre_hook(arrive)
    block.register_forward_hook(leave, always_call=True)
    leave()
