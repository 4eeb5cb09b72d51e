"""What a policy wrote, and what it earned. Nothing here is changed in place: each stage makes a copy."""

import os.path
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from rewardkit.core.reasoning import ParsedResponse
from rewardkit.core.types import Content, Sample, Score
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import by_response, trained_indices, vocabulary_masks
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask
from rewardkit.preference.rows import Row

#: `truncated` is out of turns or tokens. `policy_error`: the environment raised on what the policy wrote, or its last
#: tool call was at fault. `failed`: the infrastructure did, so the episode has no score.
Ending = Literal["finished", "truncated", "policy_error", "failed"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)


class Turn(NamedTuple):
    """The policy wrote `token_ids[start:end]`, after `policy_version` training steps."""

    start: int
    end: int
    policy_version: int
    #: From the environment, for this turn alone. The trajectory's score includes it.
    reward: float = 0.0
    #: A hash of what the turn responded to.
    observation: int = 0

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Episode:
    """What an environment adds to a trajectory."""

    #: The prompt as the policy saw it.
    opening: Content
    tools: list[Any]
    #: The environment's own score, with the rewards of the turns. None if it left that to the run's reward.
    outcome: Score | None = None
    #: The part of that which the environment returned.
    returned: float | None = None
    #: Whether it ran out of turns or tokens before the environment could return.
    is_interrupted: bool = False
    tool_calls: int = 0
    tool_errors: int = 0


class StepReward(NamedTuple):
    """The reward for one step of a solution, at the index of the token that completes it."""

    position: int
    reward: float


@dataclass(frozen=True)
class Trajectory:
    """One rollout. Each tensor has an entry for each token that the policy wrote, and stays on the CPU."""

    prompt_ids: list[int]
    #: All that follows the prompt. Tokens outside `turns` were put there by something other than the policy.
    token_ids: list[int]
    #: The turns in which the policy generated tokens.
    turns: tuple[Turn, ...]
    ending: Ending
    #: What rewards read: text, or messages.
    response: Content
    #: From whatever sampled. They differ from `old_logprobs` only if that was an inference engine.
    sampler_logprobs: Tensor
    #: The trainer's, under the weights that sampled.
    old_logprobs: Tensor
    #: Under a vocabulary mask it is shifted as `old_logprobs` is, so that their difference ignores the mask.
    ref_logprobs: Tensor
    #: If not, the reference has not read it, and `ref_logprobs` is `old_logprobs`.
    has_reference: bool = True
    parsed: ParsedResponse | None = None
    #: The `Score` that the reward gave the response.
    score: Score = field(default_factory=lambda: Score(None))
    #: The score as it is trained on: scaled, less any penalty. None leaves the trajectory out.
    reward: float | None = None
    step_rewards: tuple[StepReward, ...] = ()
    #: With `--step-rewards custom`: for each token, the reward of the score's span that it lies in, or 0.
    span_rewards: Tensor | None = None
    #: Below 1 for a score with a high uncertainty.
    weight: float = 1.0
    #: Where each sequence begins in `token_ids`. Each follows the prompt by itself: when a template or an environment
    #: rewrites the history, the next turn starts a new one.
    sequence_starts: tuple[int, ...] = (0,)
    episode: Episode | None = None
    #: The tokens that top-k and top-p left it to choose from. The policy's log-probs are renormalised over those.
    vocabulary_mask: VocabularyMask | None = None
    #: The prompt, with a hint or a critique, that it was sampled under. All else here is of the plain prompt.
    guided_prompt: Content | None = None
    #: How many of the last `prompt_ids` are a `response_prefix`. `response` begins with it, and it carries no loss.
    prefix_tokens: int = 0

    @property
    def prompt_and_prefix(self) -> tuple[list[int], list[int]]:
        """The prompt's own tokens, and those of any prefix."""
        seam = len(self.prompt_ids) - self.prefix_tokens
        return self.prompt_ids[:seam], self.prompt_ids[seam:]

    @property
    def is_guided(self) -> bool:
        """Whether the response was sampled from a guided prompt, such as one with a hint."""
        return self.guided_prompt is not None

    @property
    def loss_mask(self) -> list[bool]:
        """For each of `token_ids`, whether the policy wrote it."""
        mask = [False] * len(self.token_ids)
        for turn in self.turns:
            mask[turn.start : turn.end] = [True] * turn.length
        return mask

    @property
    def length(self) -> int:
        """The number of tokens that the policy wrote."""
        return sum(turn.length for turn in self.turns)

    @property
    def finished(self) -> bool:
        """Whether it stayed within its turns and tokens."""
        return self.ending != "truncated"

    @property
    def is_penalised(self) -> bool:
        """Whether it made its own scoring fail, and so was given the lowest reward."""
        return self.reward is not None and self.score.value is None

    @property
    def kl(self) -> float:
        """log(policy / reference), summed over its tokens."""
        return float((self.old_logprobs - self.ref_logprobs).sum())

    @property
    def example(self) -> Example:
        """As a model reads it."""
        kept = self.vocabulary_mask
        if self.length == len(self.token_ids) and len(self.sequence_starts) == 1:
            return Example(self.prompt_ids, [self.token_ids], vocabulary_masks=[kept] if kept else None)
        mask = self.loss_mask
        spans = [slice(*ends) for ends in pairwise([*self.sequence_starts, len(self.token_ids)])]
        sequences = [self.token_ids[span] for span in spans]
        masks = [mask[span] for span in spans]
        parts = kept.split(list(map(sum, masks))) if kept else None
        return Example(self.prompt_ids, sequences, masks, sequence_counts=[len(spans)], vocabulary_masks=parts)

    def staleness(self, step: int) -> int:
        """How many training steps its oldest turn lies behind the weights with which `step` begins."""
        return step - 1 - min((turn.policy_version for turn in self.turns), default=step - 1)

    def sample(self, row: Row) -> Sample:
        """Text, never ids: a reward has a tokenizer and a template of its own."""
        sample = replace(
            row.sample(self.response),
            finished=self.finished,
            tokens=self.prefix_tokens + self.length or None,
            parsed=self.parsed,
            token_ids=[*self.prompt_and_prefix[1], *self.token_ids] if self.token_ids else None,
        )
        if self.episode is None:
            return sample
        tools = {"tools": self.episode.tools} if self.episode.tools else {}
        return replace(sample, prompt=self.episode.opening, meta={**sample.meta, **tools})


@dataclass(frozen=True)
class Group:
    """The trajectories that were sampled for one prompt."""

    #: The prompt's data row, with its token ids.
    prompt: EncodedRow
    #: The rollouts that were sampled for the prompt.
    trajectories: Sequence[Trajectory]
    #: Where the algorithm sets responses against others from outside the group.
    opponent_scores: Sequence[Score] = ()
    #: For an advantage function: the rewards of all the step's groups, and the value above which a reward is a pass.
    batch_rewards: Sequence[float] = ()
    pass_mark: float = 0.5
    #: The kind of task, if the prompt was derived from an earlier rollout.
    task: str | None = None

    @property
    def rewards(self) -> list[float]:
        """The rewards of the trajectories that have one."""
        return [trajectory.reward for trajectory in self.trajectories if trajectory.reward is not None]

    @property
    def has_variance(self) -> bool:
        """False for a zero-variance group, whose rewards are all equal."""
        return len(set(self.rewards)) > 1

    @property
    def example(self) -> Example:
        return joined([trajectory.example for trajectory in self.trajectories])

    def samples(self) -> list[Sample]:
        return [trajectory.sample(self.prompt.row) for trajectory in self.trajectories]

    def where(self, is_kept: Callable[[Trajectory], bool]) -> "Group":
        return replace(self, trajectories=list(filter(is_kept, self.trajectories)))


def trajectories_of(groups: Iterable[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def unguided(groups: Iterable[Group]) -> list[Group]:
    """What measures the policy: its responses to the run's own prompts, with no hint."""
    return [group.where(lambda trajectory: not trajectory.is_guided) for group in groups if not group.task]


def with_fields(groups: Sequence[Group], **columns: Iterable[Any]) -> list[Group]:
    """Copies of the groups, in which each trajectory has the next value of each column."""
    rows = zip(*columns.values(), strict=True)

    def changed(trajectory: Trajectory) -> Trajectory:
        return replace(trajectory, **dict(zip(columns, next(rows), strict=True)))

    return [replace(group, trajectories=list(map(changed, group.trajectories))) for group in groups]


def joined(examples: Sequence[Example]) -> Example:
    """The examples of single trajectories, as one. Its prompt is what theirs share."""
    prompt = os.path.commonprefix([example.prompt for example in examples])
    responses = []
    masks = []
    for example in examples:
        rest = example.prompt[len(prompt) :]
        responses += [rest + response for response in example.responses]
        masks += [[False] * len(rest) + mask for mask in example.response_masks]
    kept = None
    if any(example.vocabulary_masks for example in examples):
        kept = [part for example in examples for part in vocabulary_masks(example)]
    if all(map(all, masks)):
        return Example(list(prompt), responses, vocabulary_masks=kept)
    counts = [len(example.responses) for example in examples]
    return Example(list(prompt), responses, masks, sequence_counts=counts, vocabulary_masks=kept)


def under_loss_mask(values: Tensor, examples: Sequence[Example]) -> list[Tensor]:
    """A model's output for each trajectory, at the tokens that the policy wrote. Nothing after this needs a mask."""
    if not any(example.loss_mask for example in examples):
        return by_response(values, examples)
    masks = [example.response_masks for example in examples]
    lengths = [
        sum(sum(example_masks[sequence]) for sequence in sequences)
        for example, example_masks in zip(examples, masks, strict=True)
        for sequences in example.response_ranges
    ]
    return list(values[torch.tensor(trained_indices(examples), device=values.device)].split(lengths))
