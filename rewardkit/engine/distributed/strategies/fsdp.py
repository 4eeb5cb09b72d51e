"""FSDP2: each process holds a slice of every weight, gradient and moment."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rewardkit.engine.distributed.strategies.replicated import Strategy
from rewardkit.engine.models.sharded_module import ShardedModule


class Fsdp(Strategy):
    in_lockstep = True

    def shard(self, piece: nn.Module) -> None:
        self.shard_frozen(piece, offload=False)

    def shard_frozen(self, piece: nn.Module, offload: bool) -> None:
        # Blocks are gathered in bf16. Embeddings, the last norm and the heads stay in fp32.
        is_half = self.precision == "bf16" and not isinstance(piece, ShardedModule)
        fully_shard(
            piece,
            mesh=self._mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32) if is_half else MixedPrecisionPolicy(),
            offload_policy=CPUOffloadPolicy(self.distributed.device.type == "cuda") if offload else OffloadPolicy(),
        )
        if isinstance(piece, ShardedModule):
            self._enlist(piece)

    def _enlist(self, part: ShardedModule) -> None:
        def entry(*args: Any, **kwargs: Any) -> Any:
            self.distributed.await_turn(part)
            return part(*args, **kwargs)

        part.entry = entry
        part.is_sharded = True
        self.distributed.register_sharded(part)

    @cached_property
    def _mesh(self) -> DeviceMesh:
        return init_device_mesh(self.distributed.device.type, (self.distributed.size,))

    def _local(self, tensor: Any) -> Tensor:
        return tensor.detach().to_local()

    def _joined(self, local: Tensor, weight: Any) -> Tensor:
        layout = {"shape": weight.shape, "stride": weight.stride()}
        return DTensor.from_local(
            local.to(self.distributed.device), self._mesh, weight.placements, **layout
        ).full_tensor()

    def _share(self, whole: Any) -> Tensor:
        rows = math.ceil(len(whole) / self.distributed.size)
        return whole[rows * self.distributed.rank : rows * (self.distributed.rank + 1)]

    def _whole_norms(self, norms: list[float]) -> list[float]:
        return [math.hypot(*shares) for shares in zip(*self.distributed.gather(norms), strict=True)]
