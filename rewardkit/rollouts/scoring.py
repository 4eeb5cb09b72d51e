"""Scoring trajectories: alone, within their groups, or against opponents from outside."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from rewardkit.core.combinators import ByTask
from rewardkit.core.errors import REWARD_ERRORS, RewardkitError, ScoringError, first_line, is_out_of_memory
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Combination, Groups, Reward, score_groups, win_probability
from rewardkit.core.types import Sample, Score
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.rollouts.sharing import map_groups
from rewardkit.rollouts.step_rewards import Shaped
from rewardkit.rollouts.trajectory import Group, Trajectory, with_fields

#: The part of a score that holds the probability of beating the opponent.
WIN_PROBABILITY = "win_chance"


def score_samples(distributed: DistributedContext, reward: Reward, groups: Groups) -> list[list[Score]]:
    """Whatever a reward raises becomes an error at which every process stops, and the loop saves a checkpoint."""

    def work(pieces: Groups) -> list[list[Score]]:
        try:
            return score_groups(reward, pieces)
        except Exception as error:
            # Out of memory, a sharded model may be in the middle of a pass that the other processes wait on.
            if isinstance(error, REWARD_ERRORS) or is_out_of_memory(error):
                raise
            if isinstance(error, RewardkitError):
                raise ScoringError(str(error)) from error
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename}, line {frame.lineno}"
            raise ScoringError(f"{reward.name} raised {first_line(error)} ({place}).") from error

    def tokens(samples: list[Sample]) -> int:
        return sum(sample.tokens or 1 for sample in samples)

    return map_groups(distributed, work, groups, tokens, can_split=not reads_whole_groups(reward))


def reads_whole_groups(reward: Reward) -> bool:
    """Whether a score may depend on the other responses to its prompt."""
    if isinstance(reward, Shaped):
        return bool(reward.shaping and reward.shaping.uses_group_mean) or reads_whole_groups(reward.reward)
    method = type(reward).score_groups
    if isinstance(reward, Combination | ByTask) and method in (Combination.score_groups, ByTask.score_groups):
        return reward.relative or any(map(reads_whole_groups, reward.members))
    return reward.relative or method is not Reward.score_groups


def with_scores(distributed: DistributedContext, reward: Reward, groups: Sequence[Group]) -> list[Group]:
    scores = score_samples(distributed, reward, [group.samples() for group in groups])
    return with_fields(groups, score=chain.from_iterable(scores))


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
