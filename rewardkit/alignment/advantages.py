"""From rewards to advantages. Responses are never padded, so no masked position can leak in."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardkit.rollouts.trajectory import Group, Trajectory, Turn

EPSILON = 1e-6


def group_mean(group: Group) -> list[float]:
    """Dr. GRPO (arXiv 2503.20783): reward - mean(the group's rewards)."""
    mean = fmean(group.rewards)
    return [reward - mean for reward in group.rewards]


def group_std(group: Group, *, epsilon: float = EPSILON) -> list[float]:
    """GRPO (arXiv 2402.03300): `group_mean`, over the group's standard deviation."""
    return _divided(group, lambda: stdev(group.rewards) + epsilon)


def batch_std(group: Group, *, epsilon: float = EPSILON) -> list[float]:
    """Lite PPO (arXiv 2508.08221): `group_mean`, over the standard deviation of all the step's rewards."""
    return _divided(group, lambda: stdev(group.batch_rewards) + epsilon)


def leave_one_out(group: Group) -> list[float]:
    """RLOO (arXiv 2402.14740): reward - mean(the group's other rewards)."""
    return _divided(group, lambda: 1 - 1 / len(group.rewards))


def signed(group: Group) -> list[float]:
    """1 for a pass, and -1 for a fail."""
    return [1.0 if reward > group.pass_mark else -1.0 for reward in group.rewards]


def gigpo(group: Group, *, discount: float = 0.95, turn_weight: float = 1.0, normalise: bool = False) -> list[Tensor]:
    """GiGPO (arXiv 2505.10978): `group_mean`, plus a turn's return less the mean of all that had its observation.

    With `normalise`, each of the two terms is divided by its standard deviation.
    """
    returns = [_turn_returns(trajectory, discount) for trajectory in group.trajectories]
    by_observation: dict[int, list[float]] = defaultdict(list)
    for trajectory, turn_returns in zip(group.trajectories, returns, strict=True):
        for turn, value in zip(trajectory.turns, turn_returns, strict=True):
            by_observation[turn.observation].append(value)

    def credit(turn: Turn, value: float) -> float:
        peers = by_observation[turn.observation]
        return (value - fmean(peers)) / (stdev(peers) + EPSILON if normalise and len(peers) > 1 else 1.0)

    advantages = []
    baselines = group_std(group) if normalise else group_mean(group)
    for trajectory, turn_returns, baseline in zip(group.trajectories, returns, baselines, strict=True):
        credits = torch.tensor(list(map(credit, trajectory.turns, turn_returns)))
        lengths = torch.tensor([turn.length for turn in trajectory.turns])
        advantages.append((baseline + turn_weight * credits).repeat_interleave(lengths))
    return advantages


def _turn_returns(trajectory: Trajectory, discount: float) -> list[float]:
    """The last turn also earns all of the episode's reward that no turn was given."""
    rewards = [turn.reward for turn in trajectory.turns]
    rewards[-1] += (trajectory.reward or 0.0) - sum(rewards)
    return list(accumulate(reversed(rewards), lambda later, reward: reward + discount * later))[::-1]


def _divided(group: Group, divisor_of_several: Callable[[], float]) -> list[float]:
    """A lone response has no advantage, and no standard deviation."""
    divisor = divisor_of_several() if len(group.rewards) > 1 else 1.0
    return [advantage / divisor for advantage in group_mean(group)]


def token_rewards(
    reward: float, old_logprobs: Tensor, ref_logprobs: Tensor, *, beta: float, steps: Iterable[tuple[int, float]] = ()
) -> Tensor:
    """Every token pays its KL cost, and the last earns the reward. `steps` are further (position, reward)s."""
    rewards = -beta * (old_logprobs - ref_logprobs)
    for position, step_reward in steps:
        rewards[position] += step_reward
    rewards[-1] += reward
    return rewards


def gae(rewards: Tensor, values: Tensor, *, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation over one response. The value after its last token is 0."""
    errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages = [0.0]
    for error in reversed(errors.tolist()):
        advantages.append(error + gamma * lam * advantages[-1])
    return rewards.new_tensor(advantages[:0:-1])


def whitened(advantages: Sequence[Tensor], concatenate: Callable[[list[Any]], list[Any]] = list) -> list[Tensor]:
    """Mean 0 and standard deviation 1 over all tokens. `concatenate` brings in the moments of other processes."""
    moments = []
    if advantages:
        tokens = torch.cat(list(advantages))
        statistics = torch.stack([tokens.mean(), tokens.std(correction=0), tokens.min(), tokens.max()])
        moments.append([len(tokens), *statistics.tolist()])
    if not (moments := concatenate(moments)):
        return []
    counts, means, stds, minima, maxima = np.array(moments).T
    if maxima.max() == minima.min():  # their mean's rounding error would be scaled up to an advantage
        return list(map(torch.zeros_like, advantages))
    mean = np.average(means, weights=counts)
    std = torch.tensor(math.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=counts)))
    return [(response - float(mean)) / (std + 1e-8) for response in advantages]


def drawn_by_rank(groups: Sequence[Sequence[float]], rank_filter: str, random: np.random.Generator) -> list[int]:
    """PF-PPO (arXiv 2409.06957): the index of one response in each group of rewards. Equal rewards rank at random."""
    picks = []
    for group in groups:
        best, *others = np.lexsort((random.random(len(group)), np.negative(group))).tolist()
        if rank_filter == "best" or not others or random.random() < 0.5:
            picks.append(best)
        else:
            picks.append(others[-1] if rank_filter == "best-worst" else others[random.integers(len(others))])
    return picks
