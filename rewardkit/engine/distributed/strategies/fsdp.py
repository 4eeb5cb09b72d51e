"""FSDP2: each process holds a shard of every weight, gradient and moment.

With several shard groups (HSDP), each group of consecutive ranks holds one replica of the model. Weights are gathered
within a group, and only the shards of gradients are averaged between groups.
"""

import math
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rewardkit.engine.distributed.context import PATIENCE, DistributedContext
from rewardkit.engine.distributed.strategies.replicated import Strategy
from rewardkit.engine.models.sharded_module import ShardedModule


class Fsdp(Strategy):
    in_lockstep = True

    def __init__(self, distributed: DistributedContext, precision: str, shard_group_size: int | None = None) -> None:
        super().__init__(distributed, precision)
        self.shard_group_size = shard_group_size or distributed.size

    def shard(self, module: nn.Module) -> None:
        self.shard_frozen(module, offload=False)

    def shard_frozen(self, module: nn.Module, offload: bool) -> None:
        # Blocks are gathered in bf16. Embeddings, the last norm and the heads stay in fp32.
        is_bf16 = self.precision == "bf16" and not isinstance(module, ShardedModule)
        fully_shard(
            module,
            mesh=self._mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32) if is_bf16 else MixedPrecisionPolicy(),
            offload_policy=CPUOffloadPolicy(self.distributed.device.type == "cuda") if offload else OffloadPolicy(),
        )
        if not isinstance(module, ShardedModule):
            return

        def entry(*args: Any, **kwargs: Any) -> Any:
            self.distributed.await_turn(module)
            return module(*args, **kwargs)

        module.entry = entry
        module.is_sharded = True
        self.distributed.register_sharded(module)

    @cached_property
    def _mesh(self) -> DeviceMesh:
        device_type = self.distributed.device.type
        if self.shard_group_size == self.distributed.size:
            return init_device_mesh(device_type, (self.distributed.size,))
        ranks = torch.arange(self.distributed.size).view(-1, self.shard_group_size)
        # `init_device_mesh` would give these groups torch's short timeout.
        groups = [dist.new_subgroups_by_enumeration(axis.tolist(), PATIENCE)[0] for axis in (ranks.T, ranks)]
        return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))

    def _replicas(self) -> dist.ProcessGroup | None:
        return self._mesh.get_group("replicate") if self._mesh.ndim == 2 else None

    def _to_local(self, tensor: Any) -> Tensor:
        return tensor.detach().to_local()

    def _all_gather(self, local: Tensor, weight: Any) -> Tensor:
        shard = local.to(self.distributed.device)  # NCCL cannot gather a shard that is offloaded
        layout = {"shape": weight.shape, "stride": weight.stride()}
        return DTensor.from_local(shard, weight.device_mesh, weight.placements, **layout).full_tensor()

    def _local_shard(self, full: Any) -> Tensor:
        rows = math.ceil(len(full) / self.shard_group_size)
        start = rows * (self.distributed.rank % self.shard_group_size)
        return full[start : start + rows]

    def _global_norms(self, norms: list[float]) -> list[float]:
        """Every shard group has the same gradient, so only the first is counted."""
        shard_norms = self.distributed.gather(norms)[: self.shard_group_size]
        return [math.hypot(*model_norms) for model_norms in zip(*shard_norms, strict=True)]
