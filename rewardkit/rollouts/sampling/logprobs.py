"""The old and reference log-probs of sampled trajectories."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import TypeVar

import torch
from torch import Tensor

from rewardkit.core.joining import regroup
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.kernels.logprobs import MaskReader
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask
from rewardkit.generation.generator import Generator, Sampling
from rewardkit.rollouts.sampling.reference import Reference
from rewardkit.rollouts.sharing import map_groups
from rewardkit.rollouts.trajectory import Group, joined, trajectories_of, under_loss_mask, with_fields

R = TypeVar("R")


@dataclass(frozen=True)
class LogprobReader:
    """Passes with no gradient. Every process calls each method, with the groups whose home it is."""

    policy: Policy
    reference: Reference | None
    sampling: Sampling
    distributed: DistributedContext
    #: What sampled. An inference engine's log-probs are not quite the trainer's, so they cannot be the old ones.
    generator: Generator

    def with_logprobs(
        self,
        groups: list[Group],
        recomputes_old: bool,
        is_untrained: bool,
        measures_all: bool = True,
        may_be_stale: bool = False,
    ) -> list[Group]:
        """The groups with their old and reference log-probs.

        An untrained policy is its own reference, which saves a pass. Without `measures_all`, the KL is only watched,
        and the reference reads one trajectory of each group.
        """
        is_other_sampler = self.generator.is_engine or may_be_stale
        shifts: list[Tensor] | None = None
        if self.sampling.masks_vocabulary:
            groups, shifts = self.under_masks(groups)
        elif recomputes_old or is_other_sampler:
            groups = with_fields(groups, old_logprobs=self.compute_logprobs(self.policy, groups))
        old = [trajectory.old_logprobs for trajectory in trajectories_of(groups)]
        groups = with_fields(groups, ref_logprobs=old, **({} if is_other_sampler else {"sampler_logprobs": old}))
        if self.reference is None:
            return with_fields(groups, has_reference=repeat(False))
        if is_untrained and self.reference.is_the_start:
            return groups
        if measures_all:
            return self._with_reference(groups, shifts)
        firsts = [replace(group, trajectories=group.trajectories[:1]) for group in groups]
        if shifts:
            shifts = [first for first, *_ in regroup(shifts, [group.trajectories for group in groups])]
        firsts = self._with_reference(firsts, shifts)
        others = ([replace(other, has_reference=False) for other in group.trajectories[1:]] for group in groups)
        return [
            replace(first, trajectories=[*first.trajectories, *rest])
            for first, rest in zip(firsts, others, strict=True)
        ]

    def under_masks(self, groups: list[Group]) -> tuple[list[Group], list[Tensor]]:
        """The groups with their vocabulary masks and old log-probs, and what the masks add to those: -log p(mask).

        Where the generator gave no masks, the policy makes them, so it must still have the weights that sampled.
        """

        def read(examples: list[Example]) -> list[tuple[Tensor, VocabularyMask | None]]:
            reader = MaskReader(self.sampling.top_k, self.sampling.top_p)
            tables = under_loss_mask(self.policy(examples, self.sampling.temperature, reader).cpu(), examples)
            masks = VocabularyMask.concatenate(reader.masks).split(list(map(len, tables)))
            return [(table.clone(), mask) for table, mask in zip(tables, masks, strict=True)]

        empty: tuple[Tensor, VocabularyMask | None] = (torch.empty(0, 2), None)
        results = self._per_trajectory(read, groups, empty)
        old = [table[:, 0].clone() for table, _ in results]
        groups = with_fields(groups, old_logprobs=old, vocabulary_mask=[mask for _, mask in results])
        return groups, [table[:, 0] - table[:, 1] for table, _ in results]

    def _with_reference(self, groups: list[Group], shifts: list[Tensor] | None) -> list[Group]:
        """Renormalised over the mask, the reference would agree with any policy that is sure of its token.

        So it is read without the mask, and shifted as the policy was. The KL then ignores the mask.
        """
        assert self.reference
        if shifts is None:
            return with_fields(groups, ref_logprobs=self.compute_logprobs(self.reference, groups))
        logprobs = self.compute_logprobs(self.reference, with_fields(groups, vocabulary_mask=repeat(None)))
        return with_fields(groups, ref_logprobs=map(torch.add, logprobs, shifts))

    def without_mask(self) -> "LogprobReader":
        """For responses that were not drawn under this run's top-k and top-p."""
        return replace(self, sampling=replace(self.sampling, top_k=0, top_p=1.0))

    def compute_logprobs(self, model: Policy | Reference, groups: Sequence[Group]) -> list[Tensor]:
        return self.per_token(partial(model, temperature=self.sampling.temperature), groups)

    def per_token(self, model: Callable[[list[Example]], Tensor], groups: Sequence[Group]) -> list[Tensor]:
        """The model's output for each trajectory, with no gradient."""

        def read(examples: list[Example]) -> list[Tensor]:
            return [output.clone() for output in under_loss_mask(model(examples).cpu(), examples)]

        return self._per_trajectory(read, groups, torch.empty(0))

    def _per_trajectory(self, read: Callable[[list[Example]], list[R]], groups: Sequence[Group], empty: R) -> list[R]:
        """`read` gives a result for each response. An episode that failed before its first turn gets `empty`."""

        def by_example(examples: list[Example]) -> list[list[R]]:
            return regroup(read(examples), [example.response_ranges for example in examples])

        def work(pieces: Sequence[list[Example]]) -> list[list[R]]:
            return self.policy.infer(by_example, list(map(joined, pieces)))

        members = [[trajectory.example for trajectory in group.trajectories if trajectory.turns] for group in groups]
        results = chain.from_iterable(map_groups(self.distributed, work, members, lambda piece: joined(piece).tokens))
        return [next(results) if trajectory.turns else empty for trajectory in trajectories_of(groups)]
