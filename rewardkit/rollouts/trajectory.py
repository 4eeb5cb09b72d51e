"""What a policy wrote, and what it earned. Nothing here is changed in place: each stage makes a copy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from rewardkit.core.reasoning import ParsedResponse
from rewardkit.core.types import Content, Sample, Score
from rewardkit.engine.models.networks import by_response
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example

Ending = Literal["finished", "truncated"]


class Turn(NamedTuple):
    """The policy wrote `token_ids[start:end]`, after `policy_version` training steps."""

    start: int
    end: int
    policy_version: int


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
    turns: tuple[Turn, ...]
    ending: Ending
    #: What rewards read: text, or messages.
    response: Content
    #: From whatever sampled. They differ from `old_logprobs` only if that was an inference engine.
    sampler_logprobs: Tensor
    #: The trainer's, under the weights that sampled.
    old_logprobs: Tensor
    ref_logprobs: Tensor
    #: If not, the reference has not read it, and `ref_logprobs` is `old_logprobs`.
    has_reference: bool = True
    parsed: ParsedResponse | None = None
    score: Score = field(default_factory=lambda: Score(None))
    #: The score as it is trained on: scaled, less any penalty. None leaves the trajectory out.
    reward: float | None = None
    step_rewards: tuple[StepReward, ...] = ()
    #: Below 1 for a score with a high uncertainty.
    weight: float = 1.0

    @property
    def loss_mask(self) -> list[bool]:
        """For each of `token_ids`, whether the policy wrote it."""
        mask = [False] * len(self.token_ids)
        for turn in self.turns:
            mask[turn.start : turn.end] = [True] * (turn.end - turn.start)
        return mask

    @property
    def length(self) -> int:
        """The number of tokens that the policy wrote."""
        return sum(turn.end - turn.start for turn in self.turns)

    @property
    def finished(self) -> bool:
        return self.ending == "finished"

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
        has_other_tokens = self.length < len(self.token_ids)
        return Example(self.prompt_ids, [self.token_ids], [self.loss_mask] if has_other_tokens else None)


@dataclass(frozen=True)
class Group:
    """The trajectories that were sampled for one prompt."""

    prompt: EncodedRow
    trajectories: Sequence[Trajectory]
    #: Where the algorithm sets responses against others from outside the group.
    opponent_scores: Sequence[Score] = ()
    #: For an advantage function: the rewards of all the step's groups, and the value above which a reward is a pass.
    batch_rewards: Sequence[float] = ()
    pass_mark: float = 0.5

    @property
    def rewards(self) -> list[float]:
        return [trajectory.reward for trajectory in self.trajectories if trajectory.reward is not None]

    @property
    def has_variance(self) -> bool:
        return len(set(self.rewards)) > 1

    @property
    def example(self) -> Example:
        return joined([trajectory.example for trajectory in self.trajectories])

    def samples(self) -> list[Sample]:
        """Text, never ids: the reward has a tokenizer and a template of its own."""
        return [
            replace(
                self.prompt.row.sample(trajectory.response),
                finished=trajectory.finished,
                tokens=trajectory.length,
                parsed=trajectory.parsed,
            )
            for trajectory in self.trajectories
        ]

    def where(self, is_kept: Callable[[Trajectory], bool]) -> "Group":
        return replace(self, trajectories=list(filter(is_kept, self.trajectories)))


def trajectories_of(groups: Iterable[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def with_fields(groups: Sequence[Group], **columns: Iterable[Any]) -> list[Group]:
    """Copies of the groups, in which each trajectory has the next value of each column."""
    rows = zip(*columns.values(), strict=True)

    def changed(trajectory: Trajectory) -> Trajectory:
        return replace(trajectory, **dict(zip(columns, next(rows), strict=True)))

    return [replace(group, trajectories=list(map(changed, group.trajectories))) for group in groups]


def joined(examples: Sequence[Example]) -> Example:
    """The examples of single trajectories with one prompt, as one."""
    responses = [example.responses[0] for example in examples]
    masks = [example.loss_mask[0] if example.loss_mask else [True] * len(example.responses[0]) for example in examples]
    return Example(examples[0].prompt, responses, masks if any(example.loss_mask for example in examples) else None)


def under_loss_mask(values: Tensor, examples: Sequence[Example]) -> list[Tensor]:
    """A model's output for each response, at the tokens that the policy wrote. Nothing after this needs a mask."""
    masks = [mask for example in examples for mask in example.loss_mask or [[]] * len(example.responses)]
    responses = zip(by_response(values, examples), masks, strict=True)
    return [response[mask] if mask else response for response, mask in responses]
