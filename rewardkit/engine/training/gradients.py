"""The gradient of one update: shared among the processes, and found in passes that fit a device."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rewardkit.engine.distributed.strategies import Strategy
from rewardkit.engine.tokens.packing import balanced_partition
from rewardkit.engine.tokens.splitting import Piece, splitting
from rewardkit.engine.training.algorithm import Algorithm
from rewardkit.engine.training.load_balance import LoadBalance


class Accumulator:
    def __init__(self, method: Algorithm[Any], strategy: Strategy, balance: LoadBalance | None = None) -> None:
        self.method = method
        self.network = method.network
        self.strategy = strategy
        self.distributed = strategy.distributed
        self.balance = balance

    def __call__(self, units: list[Any]) -> dict[str, float]:
        count = sum(map(self.method.count, units))
        units = [unit for unit in units if not self.method.is_idle(unit)] or units[:1]
        shares = balanced_partition([unit.example.tokens for unit in units], self.distributed.size)
        own = [units[n] for n in shares[self.distributed.rank]]
        balance = self.balance if self.method.trains_network(units) else None
        routing = {"load_balance": balance.measure([unit.example for unit in own], self.distributed)} if balance else {}
        untouched = [weight for weight in self.method.parameters() if weight.grad is None]

        def from_the_start() -> Counter[str]:
            # A pass that ran out of memory has left part of its gradient behind.
            for weight in untouched:
                weight.grad = None
            if balance:
                balance.forget()
            return self._passes(own, units, count)

        sums = self.network.within_memory(from_the_start, own, self.method.reads_examples)
        everyone = self.distributed.gather(sums)
        return {name: sum(sums[name] for sums in everyone) / count for name in everyone[0]} | routing

    def _passes(self, own: list[Any], everyones: list[Any], count: float) -> Counter[str]:
        sums: Counter[str] = Counter()
        whole, oversized = self._by_size(own)
        all_whole, all_oversized = self._by_size(everyones) if self.strategy.in_lockstep else (whole, oversized)
        batches = [[whole[n] for n in batch] for batch in self.network.micro_batches(whole)]
        owed = self._passes_owed(len(batches))
        for batch in batches:
            loss = self.method(batch)
            self._backward(loss.total / count)
            sums.update({"loss": loss.total.item(), **loss.metrics})
        for _ in range(owed):
            smallest = min(all_whole, key=lambda unit: unit.example.tokens)
            self._backward(self.method([smallest]).total, is_real=False)
        if all_oversized:
            pieces = self._pieces(oversized, sums)
            owed = self._passes_owed(len(pieces))
            for piece in pieces:
                self._backward(piece.surrogate_loss() / count)
            for _ in range(owed):
                self._backward(self.network.idle_pass().sum(), is_real=False)
        return sums

    def _by_size(self, units: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Those that are read in one pass, and those that are split."""
        whole: list[Any] = []
        oversized: list[Any] = []
        for unit in units:
            is_split = self.method.reads_examples and len(self.network.split(unit.example)) > 1
            (oversized if is_split else whole).append(unit)
        return whole, oversized

    def _pieces(self, units: Sequence[Any], sums: Counter[str]) -> list[Piece]:
        with self.distributed.apart(), splitting(self.network.token_limit, self.network.shares_prefixes) as splitter:
            for unit in units:
                loss = self.method([unit])
                loss.total.backward()
                sums.update({"loss": loss.total.item(), **loss.metrics})
        return splitter.pieces

    def _passes_owed(self, own: int) -> int:
        """Under sharding, a process with fewer passes than another must join the rest, at weight zero."""
        return max(self.distributed.gather(own)) - own if self.strategy.in_lockstep else 0

    def _backward(self, loss: Tensor, is_real: bool = True) -> None:
        if self.balance:
            loss = loss + self.balance.take_loss()
        if loss.requires_grad:  # a policy has none while its critic warms up
            (loss * (is_real * self.strategy.loss_scale)).backward()
