"""Sampling trajectories from a policy, and computing their log-probs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import chain, groupby, repeat
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from rewardkit.core import event_loop
from rewardkit.core.console import log
from rewardkit.core.errors import GenerationError, InputError
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Reward
from rewardkit.core.types import Content, Span, as_text
from rewardkit.engine.distributed.context import DistributedContext, even_ranges
from rewardkit.engine.kernels.logprobs import MaskReader
from rewardkit.engine.models.networks import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.spans import last_tokens, rewards_by_token
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.preference.rows import RESPONSE_PREFIX, Row
from rewardkit.rollouts.episodes.session import Seat
from rewardkit.rollouts.prompts import with_prefix
from rewardkit.rollouts.sampling.early_scoring import EarlyScorer
from rewardkit.rollouts.sampling.pending import PendingBatch
from rewardkit.rollouts.sampling.reference import Reference
from rewardkit.rollouts.scoring import with_scores
from rewardkit.rollouts.sharing import map_groups
from rewardkit.rollouts.trajectory import (
    Ending,
    Group,
    Trajectory,
    Turn,
    joined,
    trajectories_of,
    under_loss_mask,
    with_fields,
)

if TYPE_CHECKING:
    from rewardkit.rollouts.episodes.runner import EpisodeRunner

R = TypeVar("R")
Job = tuple[EncodedRow, Request]


class RngStream(IntEnum):
    """Part of a seed, so that each use of randomness has a stream of its own. The step's number follows it."""

    TRAINING = 1
    EVALUATION = 2
    MINIBATCHES = 3
    FILTER = 4
    OPPONENTS = 5
    REFILLS = 6
    PROBES = 7
    LEARNERS = 8
    ALGORITHM = 9
    GUIDANCE = 10


@dataclass(frozen=True)
class Sampler:
    """Every process calls each method, and gets the groups whose home it is."""

    #: The policy that is being trained.
    policy: Policy
    generator: Generator
    renderer: PolicyRenderer
    sampling: Sampling
    distributed: DistributedContext
    seed: int
    #: The reference model, or None if the run has none.
    reference: Reference | None = None
    #: With one, each response is an episode.
    episodes: "EpisodeRunner | None" = None
    #: For held-out responses. None is that of `sampling`.
    eval_temperature: float | None = None

    @property
    def has_chat_template(self) -> bool:
        """Whether prompts are formatted with a chat template."""
        return self.renderer.chat

    def encode(self, prompt: Content, row: Row, response_prefix: str | None = None) -> EncodedRow:
        """Text or messages as a prompt for this model, with the reference and other columns of `row`.

        Responses go on from `response_prefix`, and not from the row's own. A prompt that leaves no room for a
        response loses its start, and has `example.is_truncated`.
        """
        meta = {name: value for name, value in row.meta.items() if name != RESPONSE_PREFIX}
        row = replace(row, prompt=prompt, meta=meta | ({RESPONSE_PREFIX: response_prefix} if response_prefix else {}))
        example = (self.renderer.render if response_prefix else self.renderer.abridged)(prompt, [], row.meta)
        return with_prefix(example, row, response_prefix, self.renderer, self.sampling.max_new_tokens)

    def respond(
        self, prompts: Sequence[EncodedRow], count: int, stream: tuple[int, ...], logprobs: bool = False
    ) -> list[Group]:
        """A group of `count` responses, of one turn each, to each of this process's own prompts.

        `stream` is from an algorithm's or a learner's `stream`. With `logprobs`, they are fit to be trained on.
        """
        writer = replace(self, episodes=None)
        homes = self.distributed.ranges(len(prompts))
        groups = writer.generate(self.distributed.concatenate(prompts), count, stream, stream[1] - 1, homes)
        if logprobs:
            return self.with_logprobs(groups, recomputes_old=self.policy.precision != "fp32", is_untrained=False)
        return with_fields(groups, has_reference=repeat(False))

    def score(self, groups: Sequence[Group], reward: Reward) -> list[Group]:
        """This process's groups, in which each trajectory has its `score`."""
        return with_scores(self.distributed, reward, groups)

    def last_tokens(self, group: Group, trajectory: Trajectory, spans: Sequence[Span]) -> list[int]:
        """For each span of a response's text, the index of the sampled token that completes it: -1 within a prefix."""
        positions = last_tokens(spans, *self._ids_and_decoder(group, trajectory)) if spans else []
        return [max(-1, position - trajectory.prefix_tokens) for position in positions]

    def span_rewards(self, group: Group, trajectory: Trajectory) -> Tensor:
        """For each sampled token, the reward of the score's span that it lies in, or 0."""
        rewards = rewards_by_token(trajectory.score.spans, *self._ids_and_decoder(group, trajectory))
        return torch.tensor(rewards[trajectory.prefix_tokens :])

    def _ids_and_decoder(self, group: Group, trajectory: Trajectory) -> tuple[list[int], Callable[[list[int]], str]]:
        """Of the whole response, with any prefix."""
        prompt, prefix = trajectory.prompt_and_prefix
        return [*prefix, *trajectory.token_ids], partial(self.renderer.decode, group.prompt.row.prompt, prompt)

    def generate(
        self,
        prompts: Sequence[EncodedRow],
        count: int,
        stream: tuple[int, ...],
        policy_version: int = 0,
        homes: Sequence[range] | None = None,
    ) -> list[Group]:
        """`count` responses to each prompt, with the generator's own log-probs in all three places.

        All processes give the same `prompts`. By default, their homes are equal parts in rank order.
        """
        if not prompts:
            return []
        with self.awake(policy_version):
            pending = self.start(prompts, count, stream, homes)
        return pending.groups()

    def held_out(self, prompts: Sequence[EncodedRow], count: int, step: int) -> list[Group]:
        """Responses at the evaluation's temperature, with old and reference log-probs at the training one."""
        stream = (RngStream.EVALUATION, 0)
        temperature = self.eval_temperature
        if temperature is None or temperature == self.sampling.temperature:
            groups = self.generate(prompts, count, stream, policy_version=step)
            return self.with_logprobs(groups, recomputes_old=False, is_untrained=step == 0)
        writer = replace(self, sampling=replace(self.sampling, temperature=temperature))
        groups = with_fields(writer.generate(prompts, count, stream, step), vocabulary_mask=repeat(None))
        # These were not drawn from the distribution that training samples from, so its mask is not theirs.
        return self._without_mask.with_logprobs(groups, recomputes_old=True, is_untrained=step == 0)

    def awake(self, policy_version: int) -> AbstractContextManager[None]:
        """Inside, the generator has the policy's weights, which have taken that many training steps."""
        self.generator.policy_version = policy_version
        return self.generator.awake()

    def start(
        self,
        prompts: Sequence[EncodedRow],
        count: int,
        stream: tuple[int, ...],
        homes: Sequence[range] | None = None,
        scorer: EarlyScorer | None = None,
        hints: Sequence[Sequence[EncodedRow]] = (),
    ) -> PendingBatch:
        """Call it while `awake`. Servers go on sampling after it returns. A generator in this process has finished.

        `hints` has, for each prompt, those under which its first responses are sampled instead.
        """
        if self.episodes and (continued := next((prompt for prompt in prompts if prompt.prefix_tokens), None)):
            raise InputError(f"{continued.row.where}: an episode cannot go on from a `{RESPONSE_PREFIX}`. Remove it.")
        distributed = self.distributed
        ranks_per_engine = 1 if self.episodes else self.generator.ranks_per_engine
        # Responses are dealt out, not prompts, so that a few large groups keep many processes busy.
        indices = distributed.local_range(len(prompts) * count, ranks_per_engine)
        if scorer and scorer.needs_whole_groups:
            own_prompts = distributed.local_range(len(prompts), ranks_per_engine)
            indices = range(own_prompts.start * count, own_prompts.stop * count)
        jobs = []
        hints = hints or [()] * len(prompts)
        for (number, hint), run in groupby(indices, lambda n: (n // count, min(n % count, len(hints[n // count])))):
            first, *others = run
            seed = (self.seed, *stream, number)
            prompt = [*hints[number], prompts[number]][hint]
            request = Request(prompt.example.prompt, 1 + len(others), seed, first=first % count, route=number)
            jobs.append((prompt, request))
        pieces = self._start_episodes(jobs) if self.episodes else self._start_responses(jobs)
        if distributed.rank % ranks_per_engine:  # the first process of its engine has the same
            indices = range(0)
            pieces = []
        scores = scorer.add(pieces, step=stream[1]) if scorer else []
        if self.episodes:
            self.episodes.serve(distributed, scorer.when_idle if scorer else lambda: None)
        homes = homes or even_ranges(len(prompts), distributed.size)
        return PendingBatch(distributed, prompts, count, homes, indices, pieces, scorer, scores)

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

    @property
    def _without_mask(self) -> "Sampler":
        return replace(self, sampling=replace(self.sampling, top_k=0, top_p=1.0))

    def from_data(self, prompts: Sequence[EncodedRow], responses: Sequence[Content]) -> list[Group]:
        """A group for each of this process's responses from the data, truncated as a sampled one would be."""
        limit = self.sampling.max_new_tokens
        unread = torch.empty(0)
        groups = []
        for prompt, response in zip(prompts, responses, strict=True):
            row = prompt.row
            if prompt.prefix_tokens:
                [ids] = self.renderer.after_prefix(
                    row.response_prefix or "", row.prompt, [response], row.meta
                ).responses
            else:
                ids = self.renderer.response_after(row.prompt, response, row.meta)
            turns = (Turn(0, len(ids[:limit]), 0),)
            ending: Ending = "finished" if len(ids) <= limit else "truncated"
            text = as_text(response, "assistant")
            trajectory = Trajectory(prompt.example.prompt, ids[:limit], turns, ending, text, unread, unread, unread)
            groups.append(Group(prompt, [replace(trajectory, prefix_tokens=prompt.prefix_tokens)]))
        finished = self.distributed.concatenate(trajectory.finished for trajectory in trajectories_of(groups))
        if truncated := finished.count(False):
            log.warning(
                f"{truncated:,} of a step's {len(finished):,} responses from the data are cut at --max-new-tokens"
            )
        return self._without_mask.with_logprobs(groups, recomputes_old=True, is_untrained=False)

    def first_responses(self, prompts: Sequence[EncodedRow]) -> list[Content]:
        """One response to each of a report's few prompts, on every process."""
        groups = self.generate(prompts, 1, (RngStream.EVALUATION, 0))
        return self.distributed.concatenate(trajectory.response for trajectory in trajectories_of(groups))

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

    def _start_episodes(self, jobs: Sequence[Job]) -> list[Future[Group]]:
        assert self.episodes
        pieces = []
        for prompt, request in jobs:
            members = range(request.first, request.first + request.count)
            route = request.route or 0
            seats = (
                Seat(prompt.row, request.seed, member, route + member, self.sampling.temperature) for member in members
            )
            pieces.append(event_loop.combined(list(map(self.episodes.start, seats)), partial(Group, prompt)))
        return pieces

    def _start_responses(self, jobs: Sequence[Job]) -> list[Future[Group]]:
        generator = self.generator
        requests = [request for _, request in jobs]
        if generator.servers:
            sampled = [generator.submit(request, self.sampling) for request in requests]
        else:
            groups = self.distributed.work_apart(partial(generator.generate, sampling=self.sampling), requests)
            sampled = list(map(event_loop.finished, groups))
        return [
            event_loop.combined([future], partial(self._group, prompt, generator.policy_version))
            for (prompt, _), future in zip(jobs, sampled, strict=True)
        ]

    def _group(self, prompt: EncodedRow, policy_version: int, sampled: list[list[Completion]]) -> Group:
        return Group(prompt, [self._trajectory(prompt, completion, policy_version) for completion in sampled[0]])

    def _trajectory(self, prompt: EncodedRow, completion: Completion, policy_version: int) -> Trajectory:
        if completion.failure:
            raise GenerationError(f"{prompt.row.where}: {completion.failure}")
        prompt_ids = prompt.example.prompt
        seam = len(prompt_ids) - prompt.prefix_tokens
        decode = partial(self.renderer.decode, prompt.row.prompt, prompt_ids[:seam])
        prefix = decode(prompt_ids[seam:]) if prompt.prefix_tokens else ""
        text = prefix + self.sampling.stop.trimmed(decode([*prompt_ids[seam:], *completion.ids])[len(prefix) :])
        logprobs = torch.tensor(completion.logprobs)
        version = policy_version if completion.policy_version is None else completion.policy_version
        return Trajectory(
            prompt_ids=prompt_ids,
            token_ids=completion.ids,
            turns=(Turn(0, len(completion.ids), version),),
            ending="finished" if completion.finished else "truncated",
            response=text,
            sampler_logprobs=logprobs,
            old_logprobs=logprobs,
            ref_logprobs=logprobs,
            parsed=self.renderer.parse(prompt_ids[:seam], text),
            prefix_tokens=prompt.prefix_tokens,
            vocabulary_mask=completion.vocabulary_mask,
        )
