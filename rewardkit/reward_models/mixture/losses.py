"""MiCRo's losses. `gaps` and `log_weights` are (pairs, heads); `chance` is that of the first response being better."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.reward_models.losses import logistic


def mixture_loss(gaps: Tensor, log_weights: Tensor, chance: Tensor) -> Tensor:
    """It mixes the heads' probabilities. Mixed rewards would be only one more Bradley-Terry model."""
    first, second = ((log_weights + logsigmoid(lead)).logsumexp(-1) for lead in (gaps, -gaps))
    return -chance * first - (1 - chance) * second


def entropy(log_weights: Tensor) -> Tensor:
    return -(log_weights.exp() * log_weights).sum(-1)


def router_targets(gaps: Tensor, log_weights: Tensor, chance: Tensor, temperature: float) -> Tensor:
    """The router's weights, moved towards the heads that explain each pair. At a temperature of 1, the posterior."""
    return (log_weights - logistic(gaps, chance[:, None]) / temperature).softmax(-1)


def rating_loss(rewards: Tensor, ratings: Tensor) -> Tensor:
    """The mean squared error over a response's ratings. Both are (responses, heads), with NaN for no rating."""
    is_rated = ~ratings.isnan()
    return ((rewards - ratings.nan_to_num()) ** 2 * is_rated).sum(-1) / is_rated.sum(-1).clamp(min=1)
