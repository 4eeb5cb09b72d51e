"""MiCRo's losses. `margins` and `log_weights` are (pairs, heads); `probability` is that the first response wins."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.reward_models.losses import logistic


def mixture_loss(margins: Tensor, log_weights: Tensor, probability: Tensor) -> Tensor:
    """It mixes the heads' probabilities. Mixed rewards would be only one more Bradley-Terry model."""
    first, second = ((log_weights + logsigmoid(margin)).logsumexp(-1) for margin in (margins, -margins))
    return -probability * first - (1 - probability) * second


def entropy(log_weights: Tensor) -> Tensor:
    return -(log_weights.exp() * log_weights).sum(-1)


def router_targets(margins: Tensor, log_weights: Tensor, probability: Tensor, temperature: float) -> Tensor:
    """The router's weights, moved towards the heads that explain each pair. At a temperature of 1, the posterior."""
    return (log_weights - logistic(margins, probability[:, None]) / temperature).softmax(-1)
