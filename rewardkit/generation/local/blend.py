"""Sampling from the geometric mean of a policy and its reference, token by token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Ids
from rewardkit.generation.local.decoding import Decoder
from rewardkit.generation.local.generator import LocalGenerator


class Member(NamedTuple):
    """One model's decoder, the weight of its logits, and the context in which its forward pass runs."""

    weight: float
    decoder: Decoder
    context: Callable[[], AbstractContextManager[None]]


class Blend:
    """A decoder whose logits are a weighted sum of its members'."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.has_fixed_shapes = any(member.decoder.has_fixed_shapes for member in members)
        self.prefilled = members[0].decoder.prefilled
        self.logits = self.combined()

    def step(self, tokens: Tensor) -> None:
        for member in self.members:
            with member.context():
                member.decoder.step(tokens)
        self.logits = self.combined()

    def select(self, rows: Tensor) -> None:
        for member in self.members:
            member.decoder.select(rows)
        self.logits = self.logits[rows]

    def combined(self) -> Tensor:
        return torch.stack([member.weight * member.decoder.logits.float() for member in self.members]).sum(0)


class BlendedGenerator(LocalGenerator):
    """Samples from softmax((1 - w) policy_logits + w ref_logits), where w is `reference_weight`.

    With LoRA, `reference` is the policy itself, and runs without its adapters.
    """

    def __init__(self, policy: Policy, reference: Policy, stop_ids: Sequence[int], reference_weight: float) -> None:
        super().__init__(policy, stop_ids)
        self.reference = LocalGenerator(reference, stop_ids)
        self.reference_weight = reference_weight

    @contextmanager
    def awake(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.reference_weight < 1:
                stack.enter_context(super().awake())
            if self.reference_weight > 0:
                with self.reference.policy.without_adapters():
                    stack.enter_context(self.reference.awake())
            yield

    def start(self, prompts: Sequence[Ids]) -> Decoder:
        members = []
        if self.reference_weight < 1:
            members.append(Member(1 - self.reference_weight, super().start(prompts), nullcontext))
        if self.reference_weight > 0:
            context = self.reference.policy.without_adapters
            with context():
                members.append(Member(self.reference_weight, self.reference.start(prompts), context))
        return Blend(members)
