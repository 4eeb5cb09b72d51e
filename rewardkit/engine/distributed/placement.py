"""Bringing a model to the device a block at a time, so that no process ever holds more than its shards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rewardkit.engine.distributed.context import device_of
from rewardkit.engine.distributed.strategies import Strategy
from rewardkit.engine.kernels.allocator import keep_freed_memory, return_freed_memory
from rewardkit.engine.kernels.cpu_products import install_products
from rewardkit.engine.kernels.overriding import overriding
from rewardkit.engine.models.adapters.layers import START, layers_with_dropout
from rewardkit.engine.models.experts import follow_autocast
from rewardkit.engine.models.forward_check import choose_forward_mode, stand_in
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.sharded_module import ShardedModule, trained_weights


@dataclass(frozen=True)
class Placement:
    device: torch.device
    strategy: Strategy | None = None
    offload_frozen: bool = False
    four_bit: bool = False
    recompute: bool = False

    def checked(self, network: Network, max_length: int, is_decoder: bool = True, share_prefixes: bool = True) -> str:
        """Place a network and choose its forward mode. Returns a description of that mode, with the reason."""
        network.set_towers_aside()
        network.read_up_to(max_length)
        trains = bool(trained_weights(network))
        choose = partial(
            choose_forward_mode,
            max_length=max_length,
            is_decoder=is_decoder,
            share_prefixes=share_prefixes,
            train=trains,
        )
        is_sharded = self.strategy is not None and self.strategy.in_lockstep
        if is_decoder and (is_sharded or self.four_bit or self.offload_frozen or network.precision != "fp32"):
            # The check needs unsharded fp32 weights, which only the first layers can be given.
            small_copy = stand_in(network, self.device)
            description = choose(small_copy)
            network.follow(small_copy)
            del small_copy
            self.place(network)
        else:
            self.place(network)
            description = choose(network)
        if self.recompute and trains:
            for block in network.blocks():
                _recompute(block, network)
        return description

    def place(self, module: ShardedModule) -> None:
        if isinstance(module, Network):
            module.set_towers_aside()
        trains = bool(trained_weights(module))
        placed = set[int]()
        is_bf16 = getattr(module, "precision", None) == "bf16"
        for block in [*module.blocks(), module]:
            if self.four_bit and trains and block is not module:
                from rewardkit.engine.models.adapters.four_bit import quantize_frozen_layers

                quantize_frozen_layers(block, self.device)
            for name, weight in block.named_parameters():
                if id(weight) in placed:
                    continue
                # Autocast would round a frozen matrix to bf16 in every pass, so holding it so changes nothing.
                is_compact = is_bf16 and block is not module and not weight.requires_grad and weight.ndim > 1
                is_compact &= f".{START}." not in name  # it must compute exactly what the trained adapter first does
                dtype = self.strategy.dtype if self.strategy and trains else torch.float32
                weight.data = weight.data.to(self.device, torch.bfloat16 if is_compact else dtype, copy=True)
            for buffer in block.buffers():
                buffer.data = buffer.data.to(self.device, copy=True)
            if self.strategy:
                self.strategy.shard(block) if trains else self.strategy.shard_frozen(block, self.offload_frozen)
            placed.update(map(id, block.parameters()))
        if self.device.type == "cpu":
            (return_freed_memory if self.recompute else keep_freed_memory)()
            install_products(module)
        elif self.device.type == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for every new length
        follow_autocast(module)
        if isinstance(module, Network):
            module.device = self.device
            module.can_retry = not (self.strategy and self.strategy.in_lockstep)
            if self.strategy:
                module.full_tensor = self.strategy.full_tensor if trains else self.strategy.full_frozen_tensor


def _recompute(block: nn.Module, network: Network) -> None:
    """Activation checkpointing. That of transformers needs training mode, which would turn dropout on."""
    forward = block.forward
    config = network.text_config
    has_dropout = bool(layers_with_dropout(block))

    def run(attention: str, *args: Any, **kwargs: Any) -> Any:
        with overriding(config, "_attn_implementation", attention):
            return forward(*args, **kwargs)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        layer = partial(run, config._attn_implementation, **kwargs)
        return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=has_dropout)

    block.forward = checkpointed


_FOR_REWARDS: ContextVar[Placement | None] = ContextVar("placement", default=None)
placement_for_rewards: Callable[[], Placement | None] = _FOR_REWARDS.get


@contextmanager
def placing_rewards(placement: Placement) -> Iterator[None]:
    """A reward model that is built inside, however deep in a spec, is placed like the run's other frozen models."""
    token = _FOR_REWARDS.set(placement)
    try:
        yield
    finally:
        _FOR_REWARDS.reset(token)


def placement_of(source: ModelSource) -> Placement:
    """Where a reward's model goes. One that was given a device of its own is held there whole."""
    in_a_run = None if source.device else placement_for_rewards()
    return in_a_run or Placement(device_of(source.device))


def open_for_sampling(source: ModelSource, precision: str, max_length: int) -> Policy:
    policy = Policy(load_language_model(source), precision).requires_grad_(False)
    Placement(device_of(source.device)).checked(policy, max_length)
    return policy
