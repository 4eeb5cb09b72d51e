"""Sampling from the geometric mean of a policy and its reference, token by token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from rewardkit.engine.models.networks import Policy
from rewardkit.engine.tokens.packing import Ids
from rewardkit.generation.local.decoding import Decoder
from rewardkit.generation.local.generator import LocalGenerator


class _Member(NamedTuple):
    share: float
    decoder: Decoder
    reading: Callable[[], AbstractContextManager[None]]


class _Blend:
    def __init__(self, members: list[_Member]) -> None:
        self.members = members
        self.has_fixed_shapes = any(member.decoder.has_fixed_shapes for member in members)
        self.logits = self._blended()

    def step(self, tokens: Tensor) -> None:
        for member in self.members:
            with member.reading():
                member.decoder.step(tokens)
        self.logits = self._blended()

    def select(self, rows: Tensor) -> None:
        for member in self.members:
            member.decoder.select(rows)
        self.logits = self.logits[rows]

    def _blended(self) -> Tensor:
        return torch.stack([member.share * member.decoder.logits.float() for member in self.members]).sum(0)


class BlendedGenerator(LocalGenerator):
    """With LoRA, `reference` is the policy itself, and is read without its adapters."""

    def __init__(self, policy: Policy, reference: Policy, stop_ids: Sequence[int], reference_share: float) -> None:
        super().__init__(policy, stop_ids)
        self.reference = LocalGenerator(reference, stop_ids)
        self.share = reference_share

    @contextmanager
    def awake(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.share < 1:
                stack.enter_context(super().awake())
            if self.share > 0:
                with self.reference.policy.without_adapters():
                    stack.enter_context(self.reference.awake())
            yield

    def start(self, prompts: Sequence[Ids]) -> Decoder:
        members = [_Member(1 - self.share, super().start(prompts), nullcontext)] if self.share < 1 else []
        if self.share > 0:
            reading = self.reference.policy.without_adapters
            with reading():
                members.append(_Member(self.share, self.reference.start(prompts), reading))
        return _Blend(members)
