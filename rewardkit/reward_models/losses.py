"""The losses on pairs, rankings, binary feedback and ratings."""

from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from rewardkit.core.errors import InputError
from rewardkit.preference.rows import Row

#: From the rewards of the chosen and the rejected response, and their row.
PairLoss = Callable[[Tensor, Tensor, Row], Tensor]


def logistic(logit: Tensor, probability: Tensor) -> Tensor:
    """Cross-entropy against a label that may be soft. Its minimum lies at sigmoid(logit) = probability."""
    return -probability * logsigmoid(logit) - (1 - probability) * logsigmoid(-logit)


def labelled_pair_loss(chosen: Tensor, rejected: Tensor, row: Row) -> Tensor:
    """The Bradley-Terry loss. `row.p_first` is 1 for a plain preference and 0.5 for a tie."""
    return logistic(chosen - rejected - chosen.new_tensor(row.margin), chosen.new_tensor(row.p_first))


def row_loss(
    row: Row,
    rewards: Tensor,
    label_weights: Mapping[bool, float],
    center: float = 0.0,
    pair_loss: PairLoss = labelled_pair_loss,
) -> Tensor:
    """The loss of a response with binary feedback, or of a pair with its better response first."""
    if row.desirable is not None:
        return label_weights[row.desirable] * logistic(rewards[0], rewards.new_tensor(float(row.desirable)))
    chosen, rejected = rewards[:2]
    return pair_loss(chosen, rejected, row) + center * (chosen + rejected) ** 2


def refuse_one_sided_feedback(desirable: Collection[bool | None], source: str) -> None:
    """`desirable` holds each row's binary label, or None for a pair."""
    if set(desirable) in ({True}, {False}):
        raise InputError(
            f"{source}: all binary feedback has the same label, which teaches nothing. "
            "Give both desirable and undesirable responses."
        )


def class_weights(desirable: int, undesirable: int) -> dict[bool, float]:
    """Desirable and undesirable responses get the same total weight, and the mean weight is one."""
    if not desirable or not undesirable:
        return {True: 1.0, False: 1.0}
    total = desirable + undesirable
    return {True: total / (2 * desirable), False: total / (2 * undesirable)}


def plackett_luce(rewards: Tensor, places: Sequence[int]) -> Tensor:
    """The negative log-likelihood of one ranking, in which the lowest place is best.

    The best of the remaining responses is picked again and again. Tied responses leave together, an equal part of each
    at every pick (Efron's rule), so their order in the row does not matter.
    """
    place = rewards.new_tensor(places)
    is_tied = place[None] == place[:, None]
    is_worse = place[None] > place[:, None]
    remaining = is_worse + is_tied * is_tied.triu().sum(1, keepdim=True) / is_tied.sum(1, keepdim=True)
    return ((rewards + remaining.log()).logsumexp(1) - rewards).sum()


def rating_loss(rewards: Tensor, ratings: Tensor) -> Tensor:
    """The mean squared error over a response's ratings. Both are (responses, heads), with NaN for no rating."""
    is_rated = ~ratings.isnan()
    return ((rewards - ratings.nan_to_num()) ** 2 * is_rated).sum(-1) / is_rated.sum(-1).clamp(min=1)


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's. It is 0, with no gradient, where either side is constant."""
    first = first - first.mean()
    second = second - second.mean()
    norms = first.norm() * second.norm()
    return first @ second / norms if norms > 1e-9 else 0 * (first @ second)


def length_entanglement(quality: Tensor, length_head: Tensor, lengths: Tensor) -> Tensor:
    """0 when the length head follows length exactly, and quality not at all (ODIN, arXiv 2402.07319)."""
    return correlation(quality, lengths).abs() + 1 - correlation(length_head, lengths)
