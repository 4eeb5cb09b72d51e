"""Responses from outside a group that its own are measured against: who writes them, and who wins."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from rewardkit.alignment.policy import RngStream
from rewardkit.alignment.rollouts import Group, Rollout, Sampler
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Reward, win_probability
from rewardkit.core.types import Sample, Score
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.generation.local.blend import BlendedGenerator


def written_by_a_blend(
    sampler: Sampler, prompts: Sequence[EncodedRow], count: int, reference_share: float, step: int
) -> list[list[Sample]]:
    """Always by the models themselves: no engine can blend two."""
    writer = copy(sampler.writer)
    writer.generator = BlendedGenerator(
        sampler.policy, sampler.reference.network, writer.renderer.stop_ids, reference_share
    )
    written = zip(prompts, writer.write(prompts, count, RngStream.RIVALS, step), strict=True)
    return [[response.as_sample(prompt) for response in responses] for prompt, responses in written]


def score_against(
    sampler: Sampler,
    reward: Reward,
    groups: Sequence[Group],
    rivals: Sequence[list[Sample]],
    faults_lose: bool = False,
) -> list[list[Score]]:
    """Give each rollout its score, with the part `win_chance`, and return the rivals' scores.

    A group has one rival, or one for each response. With `faults_lose`, a rival that made its own scoring fail has
    lost.
    """
    asked = [(group.samples(), own) for group, own in zip(groups, rivals, strict=True)]
    if reward.relative:
        duels = [[mine, theirs[n % len(theirs)]] for own, theirs in asked for n, mine in enumerate(own)]
        played = regroup(sampler.scores(reward, duels), [own for own, _ in asked])
        scored = [[duel[side] for side in (0, 1) for duel in own] for own in played]
    else:
        scored = sampler.scores(reward, [own + theirs for own, theirs in asked])
    for group, scores in zip(groups, scored, strict=True):
        theirs = scores[len(group.rollouts) :]
        for n, (rollout, own) in enumerate(zip(group.rollouts, scores, strict=False)):
            rival = theirs[n % len(theirs)]
            if own.value is not None and rival.response_fault and faults_lose:
                rollout.score = replace(own, parts={**own.parts, "win_chance": 1.0})
            elif own.value is None or rival.value is None:
                rollout.score = replace(own, value=None, reason=own.reason or f"its rival: {rival.reason}")
            else:
                won = win_probability(reward, own.value - rival.value)
                rollout.score = replace(own, parts={**own.parts, "win_chance": won})
    return [scores[len(group.rollouts) :] for group, scores in zip(groups, scored, strict=True)]


def win_chance(rollout: Rollout) -> float:
    """Less any penalty for being truncated, down to 0. A response that made its scoring fail has lost."""
    if rollout.is_penalised:
        return 0.0
    penalty = (rollout.score.value or 0.0) - (rollout.reward or 0.0)
    return max(0.0, (rollout.score.parts["win_chance"] or 0.0) - penalty)
