"""The gradient of one update, found in passes that fit a device."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rewardkit.engine.distributed.strategies import Strategy
from rewardkit.engine.tokens.splitting import Piece, splitting
from rewardkit.engine.training.algorithm import Update
from rewardkit.engine.training.load_balance import LoadBalance


class Accumulator:
    """With `can_split`, a pair or group that is too large for one pass is read in pieces."""

    def __init__(
        self, models: nn.Module, strategy: Strategy, can_split: bool = True, balance: LoadBalance | None = None
    ) -> None:
        self.models = models
        self.strategy = strategy
        self.distributed = strategy.distributed
        self.can_split = can_split
        self.balance = balance

    def __call__(self, update: Update[Any]) -> dict[str, float]:
        """Add the update's gradient to the weights, and return its mean loss and metrics."""
        balance = self.balance
        routing = {}
        if balance and balance.network is update.model and update.trains_model:
            routing["load_balance"] = balance.measure([sample.example for sample in update.samples], self.distributed)
        untouched = [weight for weight in self.models.parameters() if weight.grad is None]

        def from_the_start() -> Counter[str]:
            # A pass that ran out of memory has left part of its gradient behind.
            for weight in untouched:
                weight.grad = None
            if balance:
                balance.forget()
            return self._passes(update)

        all_sums = self.distributed.gather(update.model.within_memory(from_the_start, update.samples, self.can_split))
        names = dict.fromkeys(name for sums in all_sums for name in sums)
        return {name: sum(sums[name] for sums in all_sums) / update.count for name in names} | routing

    def _passes(self, update: Update[Any]) -> Counter[str]:
        sums: Counter[str] = Counter()
        fitting: list[Any] = []
        oversized: list[Any] = []
        for sample in update.samples:
            is_split = self.can_split and len(update.model.split(sample.example)) > 1
            (oversized if is_split else fitting).append(sample)
        batches = [[fitting[index] for index in batch] for batch in update.model.micro_batches(fitting)]
        fillers = self._fillers(fitting, self._passes_owed(len(batches)))
        for batch in batches:
            loss = update.objective(batch)
            self._backward(loss.total / update.count)
            sums.update({"loss": loss.total.item(), **loss.metrics})
        for filler in fillers:
            self._backward(update.objective([filler]).total, is_real=False)
        if self._passes_owed(len(oversized)) or oversized:
            pieces = self._pieces(update, oversized, sums)
            owed = self._passes_owed(len(pieces))
            for piece in pieces:
                self._backward(piece.surrogate_loss() / update.count)
            for _ in range(owed):
                self._backward(update.model.idle_pass().sum(), is_real=False)
        return sums

    def _pieces(self, update: Update[Any], samples: Sequence[Any], sums: Counter[str]) -> list[Piece]:
        with self.distributed.apart(), splitting(update.model.token_limit, update.model.shares_prefixes) as splitter:
            for sample in samples:
                loss = update.objective([sample])
                loss.total.backward()
                sums.update({"loss": loss.total.item(), **loss.metrics})
        return splitter.pieces

    def _passes_owed(self, passes: int) -> int:
        """Under sharding, a process with fewer passes than another must join the rest, at weight zero."""
        return max(self.distributed.gather(passes)) - passes if self.strategy.in_lockstep else 0

    def _fillers(self, samples: Sequence[Any], owed: int) -> list[Any]:
        """A sample for each pass that is owed: the process's smallest, or a borrowed one if it has none."""
        if not self.strategy.in_lockstep:
            return []
        smallest = sorted(samples, key=lambda sample: sample.example.tokens)[:1]
        sizes = self.distributed.gather(smallest[0].example.tokens if smallest else math.inf)
        if min(sizes) < max(sizes) == math.inf:
            lender = sizes.index(min(sizes))
            offered = {0: smallest[0]} if self.distributed.rank == lender else {}
            smallest += self.distributed.redistribute(offered, [[0] if size == math.inf else [] for size in sizes])
        return smallest * owed

    def _backward(self, loss: Tensor, is_real: bool = True) -> None:
        if self.balance:
            loss = loss + self.balance.take_loss()
        if loss.requires_grad:  # a policy has none while its critic warms up
            (loss * (is_real * self.strategy.loss_scale)).backward()
