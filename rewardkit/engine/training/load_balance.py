"""The loss that spreads tokens over a model's experts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.kernels.overriding import overriding
from rewardkit.engine.models.networks import ForwardMode, Network
from rewardkit.engine.settings import TrainSettings
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Algorithm


def is_balanced_by_a_loss(config: Any) -> bool:
    """Families that balance their experts by a bias, such as DeepSeek-V3, declare no such loss."""
    return all(hasattr(config.get_text_config(), name) for name in ("router_aux_loss_coef", "num_experts_per_tok"))


def open_balance(algorithm: Algorithm[Any], settings: TrainSettings) -> "LoadBalance | None":
    network = algorithm.network
    given = settings.router_aux_loss_coef
    coefficient = settings.default_router_aux_loss_coef if given is None else given
    if not coefficient or not is_balanced_by_a_loss(network.model.config):
        return None
    is_trained = any(weight.requires_grad for weight in network.trunk.parameters())
    hides_padding = network.forward_mode is ForwardMode.STOCK and bool(network.towers)
    if (
        is_trained
        and algorithm.reads_examples
        and "router_logits" in network.trunk.can_record_outputs
        and not hides_padding
    ):
        return LoadBalance(network, coefficient)
    if given:
        raise InputError("this run cannot balance the model's experts. Remove `router_aux_loss_coef`.")
    if is_trained:
        log.warning("this run cannot balance the model's experts, so it has no load-balancing loss")
    return None


class LoadBalance:
    """The Switch Transformer's loss (arXiv 2101.03961), as a mean over layers.

    Each expert's load is that of the whole update, on all processes (arXiv 2501.11873). That takes a pass of its own,
    and makes the loss independent of how tokens are packed.
    """

    def __init__(self, network: Network, coefficient: float) -> None:
        self.network = network
        self.coefficient = coefficient
        self.experts_per_token = network.text_config.num_experts_per_tok
        self._is_measuring = False
        #: For each pass of the trunk: its router logits (layers, tokens, experts), and how often each token counts.
        self._routed: list[tuple[Tensor, Tensor]] = []
        self._slopes = torch.empty(0)
        network.trunk.register_forward_pre_hook(self._ask_for_logits, with_kwargs=True)
        network.trunk.register_forward_hook(self._keep_logits, with_kwargs=True)

    def measure(self, examples: Sequence[Example], distributed: DistributedContext) -> float:
        """Find the loads, and return the loss. With equal loads, it is `num_experts_per_tok`."""
        with distributed.apart():
            local_sums = self.network.within_memory(partial(self._sums, examples), examples, can_split=True)
        picks, probabilities = np.sum([sums for sums in distributed.gather(local_sums) if sums is not None], axis=0)
        layers, experts = picks.shape
        tokens = picks[0].sum() / self.experts_per_token
        slopes = experts * picks / (layers * tokens**2)
        self._slopes = torch.tensor(slopes, dtype=torch.float32, device=self.network.device)
        return float((slopes * probabilities).sum())

    def take_loss(self) -> Tensor | float:
        """The part of the weighted loss that comes from the passes since the last call."""
        terms = [(_weighted_sum(logits.softmax(-1), counts) * self._slopes).sum() for logits, counts in self._routed]
        self.forget()
        return self.coefficient * sum(terms)

    def forget(self) -> None:
        self._routed.clear()

    @torch.no_grad()
    def _sums(self, examples: Sequence[Example]) -> Any:
        """How often each expert is picked, and its summed probability: (2, layers, experts). None for no examples."""
        parts = [part for example in examples for part in self.network.split(example)]
        sums = []
        for batch in self.network.micro_batches(parts):
            self.forget()
            with overriding(self, "_is_measuring", True):
                self.network([parts[index] for index in batch])
            # A sharded model's one pass may have come after idle ones, made for other processes.
            for logits, counts in self._routed[-1:] if self.network.is_sharded else self._routed:
                picked = torch.zeros_like(logits).scatter_(-1, logits.topk(self.experts_per_token).indices, 1.0)
                sums.append(torch.stack([_weighted_sum(picked, counts), _weighted_sum(logits.softmax(-1), counts)]))
        self.forget()
        return torch.stack(sums).double().sum(0).cpu().numpy() if sums else None

    def _ask_for_logits(self, trunk: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        if self._is_measuring or torch.is_grad_enabled():
            return arguments, options | {"output_router_logits": True}
        return None

    def _keep_logits(self, trunk: nn.Module, arguments: Any, options: dict[str, Any], output: Any) -> None:
        if not options.get("output_router_logits"):
            return
        logits = torch.stack([layer.flatten(0, -2) for layer in output.router_logits]).float()
        if layout := options.get("tree_layout"):
            # A token that several sequences share counts for each of them.
            counts = np.bincount(np.concatenate(layout.tree.places), minlength=logits.shape[1])
            self._routed.append((logits, logits.new_tensor(counts)))
        else:
            self._routed.append((logits, options["attention_mask"].flatten().float()))


def _weighted_sum(values: Tensor, counts: Tensor) -> Tensor:
    """The sum over tokens: (layers, tokens, experts) to (layers, experts)."""
    return (values * counts[:, None]).sum(1)
