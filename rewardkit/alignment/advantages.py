"""From rewards to advantages. Responses are never padded, so no masked place can leak in."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor


def centred(rewards: Sequence[float | None]) -> list[float]:
    """Each reward less its group's mean. A response with no score gets 0, and leaves the mean alone."""
    known = [reward for reward in rewards if reward is not None]
    mean = fmean(known) if known else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def token_rewards(
    reward: float, old: Tensor, reference: Tensor, *, beta: float, steps: Iterable[tuple[int, float]] = ()
) -> Tensor:
    """Every token pays its KL cost, and the last earns the reward. `steps` are further (place, reward)s."""
    rewards = -beta * (old - reference)
    for place, step_reward in steps:
        rewards[place] += step_reward
    rewards[-1] += reward
    return rewards


def gae(rewards: Tensor, values: Tensor, *, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation over one response. The value after its last token is 0."""
    errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages = [0.0]
    for error in reversed(errors.tolist()):
        advantages.append(error + gamma * lam * advantages[-1])
    return rewards.new_tensor(advantages[:0:-1])


def whitened(advantages: Sequence[Tensor]) -> list[Tensor]:
    """Mean 0 and deviation 1 over all the tokens of all the responses."""
    joined = torch.cat(list(advantages))
    if joined.max() == joined.min():  # their mean's rounding error would be scaled up to an advantage
        return list(map(torch.zeros_like, advantages))
    mean = joined.mean()
    std = joined.std(correction=0)
    return [(own - mean) / (std + 1e-8) for own in advantages]


def in_groups(groups: Sequence[Sequence[float]], way: str, passing: float = 0.5) -> list[list[float]]:
    """GRPO's advantages, and their variants. Deviations divide by n - 1."""
    if way == "signed":
        return [[1.0 if reward > passing else -1.0 for reward in group] for group in groups]
    every = [reward for group in groups for reward in group]
    of_the_step = stdev(every) if way == "batch-std" and len(every) > 1 else 0.0

    def divisor(group: Sequence[float]) -> float:
        if len(group) == 1 or way == "group-mean":
            return 1.0
        if way == "leave-one-out":
            return 1 - 1 / len(group)
        return (stdev(group) if way == "group-std" else of_the_step) + 1e-6

    return [(np.array(centred(group)) / divisor(group)).tolist() for group in groups]


def drawn_by_rank(groups: Sequence[Sequence[float]], way: str, random: np.random.Generator) -> list[int]:
    """PF-PPO (arXiv 2409.06957): the place of one response in each group. Equal rewards rank at random."""
    picks = []
    for group in groups:
        best, *others = np.lexsort((random.random(len(group)), np.negative(group))).tolist()
        if way == "best" or not others or random.random() < 0.5:
            picks.append(best)
        else:
            picks.append(others[-1] if way == "best-worst" else others[random.integers(len(others))])
    return picks
