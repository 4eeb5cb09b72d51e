"""Log-probs of a pair, for losses that are worked by hand."""

import math

import torch

from rewardkit.alignment import losses


def pair(chosen=-3.0, rejected=-6.0, probability=1.0, reward_margin=1.0):
    """The log-ratios are +1 and -1, so h = 2; the responses have 2 and 4 tokens."""
    values = (chosen, rejected, -4.0, -5.0, 2.0, 4.0, probability, reward_margin)
    return losses.Pair(*(torch.as_tensor(value) for value in values))


def softplus(x):
    return math.log1p(math.exp(x))
