"""Scoring trajectories: alone, within their groups, or against opponents from outside."""

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rewardkit.core.combinators import ByTask
from rewardkit.core.errors import REWARD_ERRORS, RewardkitError, ScoringError, first_line, is_out_of_memory
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Combination, Groups, Reward, score_groups, win_probability
from rewardkit.core.types import Sample, Score, on_one_prompt
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.rollouts.sharing import map_groups
from rewardkit.rollouts.step_rewards import Shaped
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of, with_fields

#: The part of a score that holds the probability of beating the opponent.
WIN_PROBABILITY = "win_chance"
#: The part of a score that an environment gave.
ENVIRONMENT = "environment"
_ALONE = Score(None, "no other episode of its group is left to compare it with")


class NoReward(Reward):
    """Stands for the reward of a run whose environment gives the only one."""

    def __init__(self) -> None:
        self.name = ENVIRONMENT

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [Score(None, "the environment returned None, and the run has no `reward`")] * len(samples)


class _EnvironmentPlus(Combination):
    """Its parts keep the two apart."""

    def combine(self, scores: Sequence[Score]) -> Score:
        values = [score.value for score in scores if score.value is not None]
        stds = [score.std for score in scores if score.std is not None]
        total = sum(values) if len(values) == len(scores) else None
        return self._joined(scores, total, std=math.hypot(*stds) if stds else None)


def with_outcome(outcome: Score | None, score: Score, reward: Reward) -> Score:
    """An episode's score: its environment's outcome, plus the reward's `score`, as far as there are both."""
    if outcome is None:
        return score
    if outcome.value is None or isinstance(reward.reward if isinstance(reward, Shaped) else reward, NoReward):
        return outcome
    return _EnvironmentPlus([NoReward(), reward]).combine([outcome, score])


def score_here(reward: Reward, groups: Groups) -> list[list[Score]]:
    """Whatever a reward raises becomes an error at which every process stops, and the loop saves a checkpoint."""
    try:
        return score_groups(reward, list(map(on_one_prompt, groups)) if reward.relative else groups)
    except Exception as error:
        # Out of memory, a sharded model may be in the middle of a pass that the other processes wait on.
        if isinstance(error, REWARD_ERRORS) or is_out_of_memory(error):
            raise
        if isinstance(error, RewardkitError):
            raise ScoringError(str(error)) from error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename}, line {frame.lineno}"
        raise ScoringError(f"{reward.name} raised {first_line(error)} ({place}).") from error


def score_samples(distributed: DistributedContext, reward: Reward, groups: Groups) -> list[list[Score]]:
    """`score_here`, with the work shared among the processes."""

    def tokens(samples: list[Sample]) -> int:
        return sum(sample.tokens or 1 for sample in samples)

    return map_groups(distributed, partial(score_here, reward), groups, tokens, not reads_whole_groups(reward))


def score_trajectories(
    score: Callable[[Groups], list[list[Score]]], reward: Reward, groups: Sequence[Group], adds_outcomes: bool = True
) -> list[Score]:
    """A score for each trajectory. An episode that its environment could not score is not shown to the reward."""
    readable = [group.where(is_readable).samples() for group in groups]
    least = 2 if reward.relative and any(trajectory.episode for trajectory in trajectories_of(groups)) else 1
    results = iter(score([samples for samples in readable if len(samples) >= least]))
    scores = []
    for group, samples in zip(groups, readable, strict=True):
        own = iter(next(results) if len(samples) >= least else ())
        for trajectory in group.trajectories:
            outcome = trajectory.episode.outcome if trajectory.episode else None
            result = next(own, _ALONE) if is_readable(trajectory) else outcome
            assert result
            scores.append(with_outcome(outcome, result, reward) if adds_outcomes else result)
    return scores


def is_readable(trajectory: Trajectory) -> bool:
    outcome = trajectory.episode.outcome if trajectory.episode else None
    return outcome is None or outcome.value is not None


def reads_whole_groups(reward: Reward) -> bool:
    """Whether a score may depend on the other responses to its prompt."""
    if isinstance(reward, Shaped):
        return bool(reward.shaping and reward.shaping.uses_group_mean) or reads_whole_groups(reward.reward)
    method = type(reward).score_groups
    if isinstance(reward, Combination | ByTask) and method in (Combination.score_groups, ByTask.score_groups):
        return reward.relative or any(map(reads_whole_groups, reward.members))
    return reward.relative or method is not Reward.score_groups


def with_scores(distributed: DistributedContext, reward: Reward, groups: Sequence[Group]) -> list[Group]:
    return with_fields(groups, score=score_trajectories(partial(score_samples, distributed, reward), reward, groups))


def with_scores_against(
    distributed: DistributedContext,
    reward: Reward,
    groups: Sequence[Group],
    opponents: Sequence[list[Sample]],
    faults_lose: bool,
) -> list[Group]:
    """Each score gains the probability of beating the opponent. A group has one opponent, or one for each response.

    With `faults_lose`, an opponent that made its own scoring fail has lost.
    """
    sides = [(group.samples(), others) for group, others in zip(groups, opponents, strict=True)]
    if reward.relative:
        pairs = [[sample, others[n % len(others)]] for samples, others in sides for n, sample in enumerate(samples)]
        by_group = regroup(score_samples(distributed, reward, pairs), [samples for samples, _ in sides])
        scores = [[pair[side] for side in (0, 1) for pair in scored_pairs] for scored_pairs in by_group]
    else:
        scores = score_samples(distributed, reward, [samples + others for samples, others in sides])
    scored = []
    for group, both_sides in zip(groups, scores, strict=True):
        count = len(group.trajectories)
        others = both_sides[count:]
        results = [_against(reward, both_sides[n], others[n % len(others)], faults_lose) for n in range(count)]
        scored += with_fields([replace(group, opponent_scores=others)], score=results)
    return scored


def _against(reward: Reward, score: Score, opponent: Score, faults_lose: bool) -> Score:
    if score.value is not None and opponent.response_fault and faults_lose:
        return replace(score, parts={**score.parts, WIN_PROBABILITY: 1.0})
    if score.value is None or opponent.value is None:
        return replace(score, value=None, reason=score.reason or f"its opponent: {opponent.reason}")
    return replace(score, parts={**score.parts, WIN_PROBABILITY: win_probability(reward, score.value - opponent.value)})


def win_reward(trajectory: Trajectory) -> float:
    """The probability of beating the opponent, less any penalty for truncation, and at least 0."""
    if trajectory.is_penalised:
        return 0.0
    penalty = (trajectory.score.value or 0.0) - (trajectory.reward or 0.0)
    return max(0.0, (trajectory.score.parts[WIN_PROBABILITY] or 0.0) - penalty)
