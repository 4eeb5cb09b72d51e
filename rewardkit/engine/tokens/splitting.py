"""Reading a pair or a group that is too large for one pass, a few responses at a time.

Its loss needs all of its outputs. So they are found with no gradient, the loss gives the gradient at each output, and
each piece is then read again to carry that gradient back. The result is that of one pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rewardkit.engine.tokens.packing import Example, split_example

Reader = Callable[[Sequence[Any]], Tensor]


@dataclass(frozen=True)
class Piece:
    read: Reader
    example: Example
    output: Tensor  # a leaf, which collects the loss's gradient

    def surrogate_loss(self) -> Tensor:
        """Its gradient in the weights is the loss's, through this piece."""
        assert self.output.grad is not None
        return (self.read([self.example]) * self.output.grad).sum()


@dataclass
class Splitter:
    limit: int
    shared: bool
    #: The pieces that were read where a gradient was wanted.
    pieces: list[Piece] = field(default_factory=list)

    def read(self, read: Reader, examples: Sequence[Any]) -> Tensor:
        """`read(examples)`, whose rows follow the responses. Anything too large for a micro-batch comes alone."""
        parts = split_example(examples[0], self.limit, self.shared) if len(examples) == 1 else []
        if len(parts) < 2:
            return read(examples)
        with torch.no_grad():
            outputs = [read([part]) for part in parts]
        if torch.is_grad_enabled():
            self.pieces += [Piece(read, part, leaf.requires_grad_()) for part, leaf in zip(parts, outputs, strict=True)]
        return torch.cat(outputs)


_ACTIVE: ContextVar[Splitter | None] = ContextVar("splitter", default=None)
active_splitter: Callable[[], Splitter | None] = _ACTIVE.get


@contextmanager
def splitting(limit: int, shared: bool) -> Iterator[Splitter]:
    """Inside, every network splits what it is given.

    Sharded ones must be working apart: see `DistributedContext.apart`.
    """
    splitter = Splitter(limit, shared)
    token = _ACTIVE.set(splitter)
    try:
        yield splitter
    finally:
        _ACTIVE.reset(token)
