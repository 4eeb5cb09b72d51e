"""Sampling trajectories from a policy."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import groupby, repeat
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rewardkit.core import event_loop
from rewardkit.core.console import log
from rewardkit.core.errors import GenerationError, InputError
from rewardkit.core.reward import Reward
from rewardkit.core.types import Content, Span, as_text
from rewardkit.engine.distributed.context import DistributedContext, even_ranges
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.spans import last_tokens, rewards_by_token
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.preference.rows import RESPONSE_PREFIX, Row
from rewardkit.rollouts.episodes.session import Seat
from rewardkit.rollouts.prompts import with_prefix
from rewardkit.rollouts.sampling.early_scoring import EarlyScorer
from rewardkit.rollouts.sampling.logprobs import LogprobReader
from rewardkit.rollouts.sampling.pending import PendingBatch
from rewardkit.rollouts.sampling.reference import Reference
from rewardkit.rollouts.scoring import with_scores
from rewardkit.rollouts.trajectory import Ending, Group, Trajectory, Turn, trajectories_of, with_fields

if TYPE_CHECKING:
    from rewardkit.rollouts.episodes.runner import EpisodeRunner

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

    @property
    def reader(self) -> LogprobReader:
        return LogprobReader(self.policy, self.reference, self.sampling, self.distributed, self.generator)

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
        sampler = replace(self, episodes=None)
        homes = self.distributed.ranges(len(prompts))
        groups = sampler.generate(self.distributed.concatenate(prompts), count, stream, stream[1] - 1, homes)
        if logprobs:
            return self.reader.with_logprobs(groups, recomputes_old=self.policy.precision != "fp32", is_untrained=False)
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
        """`count` responses to each prompt, whose old and reference log-probs are still the generator's own.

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
            return self.reader.with_logprobs(groups, recomputes_old=False, is_untrained=step == 0)
        sampler = replace(self, sampling=replace(self.sampling, temperature=temperature))
        groups = with_fields(sampler.generate(prompts, count, stream, step), vocabulary_mask=repeat(None))
        # These were not drawn from the distribution that training samples from, so its mask is not theirs.
        return self.reader.without_mask().with_logprobs(groups, recomputes_old=True, is_untrained=step == 0)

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
        # Responses are divided among processes, and not prompts, so that a few large groups keep many processes busy.
        indices = distributed.local_range(len(prompts) * count, ranks_per_engine)
        if scorer and scorer.needs_whole_groups:
            own_prompts = distributed.local_range(len(prompts), ranks_per_engine)
            indices = range(own_prompts.start * count, own_prompts.stop * count)
        jobs = self._jobs(prompts, hints or [()] * len(prompts), count, stream, indices)
        pieces = self._start_episodes(jobs) if self.episodes else self._start_responses(jobs)
        if distributed.rank % ranks_per_engine:  # the first process of its engine has the same
            indices = range(0)
            pieces = []
        scores = scorer.add(pieces, step=stream[1]) if scorer else []
        if self.episodes:
            self.episodes.serve(distributed, scorer.when_idle if scorer else lambda: None)
        homes = homes or even_ranges(len(prompts), distributed.size)
        return PendingBatch(distributed, prompts, count, homes, indices, pieces, scorer, scores)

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
                f"{truncated:,} of a step's {len(finished):,} responses from the data are truncated at --max-new-tokens"
            )
        return self.reader.without_mask().with_logprobs(groups, recomputes_old=True, is_untrained=False)

    def first_responses(self, prompts: Sequence[EncodedRow]) -> list[Content]:
        """One response to each of a report's few prompts, on every process."""
        groups = self.generate(prompts, 1, (RngStream.EVALUATION, 0))
        return self.distributed.concatenate(trajectory.response for trajectory in trajectories_of(groups))

    def _jobs(
        self,
        prompts: Sequence[EncodedRow],
        hints: Sequence[Sequence[EncodedRow]],
        count: int,
        stream: tuple[int, ...],
        indices: range,
    ) -> list[Job]:
        """Requests for the responses at `indices`: one for each hint, and one for the rest of each group."""

        def prompt_and_hint(index: int) -> tuple[int, int]:
            number, member = divmod(index, count)
            return number, min(member, len(hints[number]))

        jobs = []
        for (number, hint), run in groupby(indices, prompt_and_hint):
            first, *others = run
            seed = (self.seed, *stream, number)
            prompt = [*hints[number], prompts[number]][hint]
            request = Request(prompt.example.prompt, 1 + len(others), seed, first=first % count, route=number)
            jobs.append((prompt, request))
        return jobs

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
