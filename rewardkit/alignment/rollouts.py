"""Sampled responses, with their scores and log-probs."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment.online_objectives import k3
from rewardkit.alignment.policy import Response, RngStream, Writer
from rewardkit.alignment.reference import Reference
from rewardkit.alignment.settings import OnlineSettings
from rewardkit.core.console import log
from rewardkit.core.errors import REWARD_ERRORS, RewardkitError, ScoringError, first_line, is_out_of_memory
from rewardkit.core.joining import regroup
from rewardkit.core.reasoning import Reasoned
from rewardkit.core.reward import Reward, score_groups
from rewardkit.core.types import Content, Sample, Score, as_text
from rewardkit.engine.models.networks import Policy, by_response
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example


@dataclass
class Rollout:
    """Tensors have an entry for each token, and stay on the CPU."""

    ids: list[int]
    text: str
    finished: bool
    old: Tensor  # the trainer's log-probs under the weights that sampled
    sampled: Tensor  # an engine's own. The same as `old` when the policy itself sampled
    reference: Tensor
    score: Score = field(default_factory=lambda: Score(None))
    reward: float | None = None  # the score as it is trained on: scaled, less any penalty
    weight: float = 1.0  # lower for a score that is in doubt
    has_kl: bool = True  # if not, the reference has not read it, and `reference` is `old`
    parsed: Reasoned | None = None
    is_penalised: bool = False  # it has no score, and `reward` is the lowest of the others'

    @property
    def is_truncated_in_reasoning(self) -> bool:
        return not self.finished and self.parsed is not None and not self.parsed.is_closed

    @property
    def step_reward(self) -> float:
        return sum(span.reward for span in self.score.spans)

    @property
    def kl(self) -> float:
        return float((self.old - self.reference).sum())


@dataclass
class Group:
    """The responses to one prompt."""

    prompt: EncodedRow
    rollouts: list[Rollout]

    @property
    def example(self) -> Example:
        return Example(self.prompt.example.prompt, [rollout.ids for rollout in self.rollouts])

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def is_contest(self) -> bool:
        return len(set(self.rewards)) > 1

    def samples(self) -> list[Sample]:
        """Text, never ids: the reward has a tokenizer and a template of its own."""
        sample = self.prompt.row.sample
        return [
            replace(sample(rollout.text), finished=rollout.finished, tokens=len(rollout.ids), parsed=rollout.parsed)
            for rollout in self.rollouts
        ]

    def scored(self) -> "Group":
        return Group(self.prompt, [rollout for rollout in self.rollouts if rollout.reward is not None])

    def records(self, step: int, split: str) -> list[dict[str, Any]]:
        """Lines for `rollouts.jsonl`."""
        return [
            {
                **{"step": step, "split": split, "prompt": self.prompt.row.prompt, "response": rollout.text},
                **{"reward": rollout.score.value, "parts": rollout.score.parts, "reason": rollout.score.reason},
                **({"response_fault": True} if rollout.score.response_fault else {}),
                **({"spans": [astuple(span) for span in rollout.score.spans]} if rollout.score.spans else {}),
                **({"critique": rollout.score.critique} if rollout.score.critique else {}),
                **{"kl": rollout.kl if rollout.has_kl else None, "tokens": len(rollout.ids)},
                "finished": rollout.finished,
                **({"answer": rollout.parsed.answer} if rollout.parsed else {}),
                **{"entropy": -float(rollout.old.mean()), "std": rollout.score.std},
            }
            for rollout in self.rollouts
        ]


class Sampler:
    def __init__(self, writer: Writer, policy: Policy, reference: Reference, settings: OnlineSettings) -> None:
        self.writer = writer
        self.policy = policy
        self.distributed = writer.distributed
        self.reference = reference
        self.settings = settings

    def sample(
        self, prompts: Sequence[EncodedRow], count: int, stream: RngStream, turn: int, untrained: bool = False
    ) -> list[Group]:
        """Groups with log-probs but no scores yet. An `untrained` policy is its own reference, which saves a pass."""
        written = self.writer.write(prompts, count, stream, turn)
        groups = [
            Group(prompt, list(map(_rollout, responses))) for prompt, responses in zip(prompts, written, strict=True)
        ]
        settings = self.settings
        is_engine = self.writer.generator.is_engine
        is_reference = untrained and self.reference.is_the_start
        is_training = stream is RngStream.TRAINING
        # An engine, or bf16, rounds differently from the trainer, and a first ratio must still be 1. A lone update
        # takes its own log-probs for the old ones, but an untrained policy's must still equal the reference's.
        needs_exact = not settings.updates_once or (is_reference and settings.learns_from_reference)
        if is_engine or (self.policy.precision != "fp32" and is_training and needs_exact):
            for rollout, logprobs in self._read(self.policy, groups):
                rollout.old = rollout.reference = logprobs
                rollout.sampled = rollout.sampled if is_engine else logprobs
        if is_reference:
            return groups
        measured = groups
        if is_training and not settings.learns_from_reference:
            # The KL is then only watched, and one response of each group will do for that.
            measured = [Group(group.prompt, group.rollouts[:1]) for group in groups]
            for rollout in (rollout for group in groups for rollout in group.rollouts[1:]):
                rollout.has_kl = False
        for rollout, logprobs in self._read(self.reference, measured):
            rollout.reference = logprobs
        return groups

    def _read(self, model: Policy | Reference, groups: Sequence[Group]) -> Iterator[tuple[Rollout, Tensor]]:
        return zip(rollouts_of(groups), self.per_token(model, groups, self.writer.sampling.temperature), strict=True)

    def given(self, prompts: Sequence[EncodedRow], responses: Sequence[Content]) -> list[Group]:
        """A group for each response that the policy did not write, cut as a sampled one would be."""
        renderer = self.writer.renderer
        most = self.writer.sampling.max_new_tokens
        groups = []
        for prompt, response in zip(prompts, responses, strict=True):
            ids = renderer.response_after(prompt.row.prompt, response, prompt.row.meta)
            unread = torch.empty(0)
            text = as_text(response, "assistant")
            groups.append(Group(prompt, [Rollout(ids[:most], text, len(ids) <= most, unread, unread, unread)]))
        if cut := sum(not rollout.finished for rollout in rollouts_of(groups)):
            log.warning(f"{cut:,} of a step's {len(groups):,} responses from the data are cut at --max-new-tokens")
        for rollout, logprobs in self._read(self.policy, groups):
            rollout.old = rollout.sampled = logprobs
        for rollout, logprobs in self._read(self.reference, groups):
            rollout.reference = logprobs
        return groups

    def per_token(self, read: Any, groups: Sequence[Group], *arguments: Any) -> list[Tensor]:
        """`read(examples, *arguments)` for each rollout, with no gradient, shared out over the processes."""

        def work(batch: list[Group]) -> list[list[Tensor]]:
            examples = [group.example for group in batch]
            responses = by_response(read(examples, *arguments).cpu(), examples)
            return regroup([response.clone() for response in responses], [group.rollouts for group in batch])

        results = self.distributed.map(lambda share: self.policy.infer(work, share), groups)
        return [values for group in results for values in group]

    def scores(self, reward: Reward, groups: Sequence[Sequence[Sample]]) -> list[list[Score]]:
        """Whatever a reward raises becomes an error at which every process stops, and the loop saves a checkpoint."""

        def score_share(share: Sequence[Sequence[Sample]]) -> list[list[Score]]:
            try:
                return score_groups(reward, share)
            except Exception as error:
                # Out of memory, a sharded model may be in the middle of a pass that the other processes wait on.
                if isinstance(error, REWARD_ERRORS) or is_out_of_memory(error):
                    raise
                if isinstance(error, RewardkitError):
                    raise ScoringError(str(error)) from error
                frame = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{frame.filename}, line {frame.lineno}"
                raise ScoringError(f"{reward.name} raised {first_line(error)} ({place}).") from error

        return self.distributed.map(score_share, groups)


def _rollout(response: Response) -> Rollout:
    logprobs = torch.tensor(response.completion.logprobs)
    ids = response.completion.ids
    return Rollout(
        ids, response.text, response.completion.finished, logprobs, logprobs, logprobs, parsed=response.parsed
    )


def rollouts_of(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


def set_scores(groups: Sequence[Group], scores: Sequence[Sequence[Score]]) -> None:
    for rollout, score in zip(rollouts_of(groups), (score for group in scores for score in group), strict=True):
        rollout.score = score


def statistics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Means for a response. `reward` and its parts are over the responses that were scored."""
    values: dict[str, list[float]] = {}
    for rollout in rollouts:
        for name, value in {
            "reward": rollout.score.value,
            **{f"reward/{k}": v for k, v in rollout.score.parts.items()},
        }.items():
            values.setdefault(name, []).extend([] if value is None else [value])
    if any(rollout.score.spans for rollout in rollouts):
        scored = [rollout for rollout in rollouts if rollout.score.value is not None]
        values["step_reward"] = [rollout.step_reward for rollout in scored]
        values["spans"] = [len(rollout.score.spans) for rollout in scored]
    return {
        **{name: fmean(known) if known else None for name, known in values.items()},
        "kl": fmean(rollout.kl for rollout in rollouts if rollout.has_kl),
        "kl_k3": fmean(float(k3(rollout.old, rollout.reference).sum()) for rollout in rollouts if rollout.has_kl),
        "length": fmean(len(rollout.ids) for rollout in rollouts),
        "cut_off": fmean(not rollout.finished for rollout in rollouts),
        "failed": sum(rollout.score.value is None for rollout in rollouts),
    }
