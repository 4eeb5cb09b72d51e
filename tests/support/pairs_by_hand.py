"""Log-probs of a pair, for losses that are worked by hand."""

import math

import torch

from rewardkit.alignment import offline_objectives


def pair(chosen=-3.0, rejected=-6.0, chance=1.0, reward_gap=1.0):
    """The log-ratios are +1 and -1, so h = 2; the responses have 2 and 4 tokens."""
    values = (chosen, rejected, -4.0, -5.0, 2.0, 4.0, chance, reward_gap)
    return offline_objectives.PairLogProbs(*(torch.as_tensor(value) for value in values))


def softplus(x):
    return math.log1p(math.exp(x))
