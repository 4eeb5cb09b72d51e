"""A stock classifier whose outputs are ratings, in the ratings' own units.

Adam moves each weight by about the learning rate, whatever the units, so it would train such a head well on one scale
only. So the head is fitted in closed form to the untrained backbone's features, and held while the backbone is trained
(a linear probe, and then fine-tuning). Every saved copy of the model is then a stock one, on the ratings' scale.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.tokens.packing import Example
from rewardkit.reward_models.heads import last_linear

#: The least that the loaded head varies the output by, in standard deviations of the ratings. If the features do not
#: yet predict the ratings, ridge regression alone gives a head near zero, through which no backbone could learn.
MIN_SPREAD = 0.25
#: The largest norm of a head, in standard deviations of the ratings, for features of unit size. A usual one has
#: about 1. A much larger one magnifies every step of the backbone, as too high a learning rate would.
MAX_NORM = 4.0
#: The ridge penalties that are tried, relative to the total variance of the features.
PENALTIES = torch.logspace(-4, 3, 29, dtype=torch.float64)
#: The size of the constant feature that stands for a bias, relative to the others. It is large, to escape the penalty.
BIAS_FEATURE = 100.0
MIN_FOLDS = 5


class RatingNetwork(Classifier):
    """`forward` gives (responses, attributes), or with `features` what the head reads: (responses, width)."""

    @property
    def head(self) -> nn.Linear:
        return last_linear(self.model)

    def forward(self, examples: Sequence[Example], features: bool = False) -> Tensor:
        # Models pool in many ways, but each hands on whatever its last layer gives.
        with self.head.register_forward_hook(_features if features else _held, prepend=True):
            return super().forward(examples)


def _features(head: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return inputs[0].float()


def _held(head: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """The output in fp32, with a gradient of zero for the head. A frozen head would be left out of an adapter."""
    with torch.autocast(output.device.type, enabled=False):
        bias = None if head.bias is None else head.bias.detach().float()
        return nn.functional.linear(inputs[0].float(), head.weight.detach().float(), bias) + 0 * output.float()


def fit_head(
    features: Tensor, ratings: Tensor, prompts: Sequence[int], loaded: Tensor, mean: float, std: float, has_bias: bool
) -> tuple[Tensor, float]:
    """The weights (width,) and bias that predict `ratings` (rows,) from `features` (rows, width).

    It is ridge regression towards the `loaded` head, rescaled, so that what a trained reward model knows is kept.
    A decoder's stock head has no bias. There the weights supply the ratings' mean, from the features' own mean.
    """
    features = features.double()
    offset = mean if has_bias else 0.0
    targets = (ratings.double() - offset) / std
    max_norm = MAX_NORM / features.square().mean().sqrt()
    bias_feature = BIAS_FEATURE * features.norm(dim=1).mean() * has_bias
    design = torch.cat([features, bias_feature.expand(len(features), 1)], 1)
    centre = design.mean(0)
    constant = centre / (centre @ centre)  # these weights give about 1 for any response

    prior = _rescaled(nn.functional.pad(loaded.double(), (0, 1)), design, targets)
    prior *= (max_norm / 2 / prior.norm()).clamp(max=1)
    prior += (targets - design @ prior).mean() * constant
    penalties = PENALTIES * features.var(0).sum().clamp(min=1e-12)
    changes, errors = _ridge(design, targets - design @ prior, penalties, _folds(prompts))
    heads = prior + changes
    norms = (heads - (heads @ centre)[:, None] * constant).norm(dim=1)
    is_allowed = norms <= norms.min().clamp(min=max_norm)
    totals = errors.sum(1).where(is_allowed, torch.inf)
    best = totals.argmin()
    standard_error = errors[best].std().nan_to_num() * errors.shape[1] ** 0.5
    # The largest penalty within one standard error: a head that fits noise is harder to train through than none.
    head = heads[(totals <= totals[best] + standard_error).nonzero().max()]
    return (std * head[:-1]).float(), offset + std * float(bias_feature * head[-1])


def _rescaled(head: Tensor, features: Tensor, targets: Tensor) -> Tensor:
    """`head` times its least-squares slope, or the nearest slope that gives `MIN_SPREAD`."""
    outputs = features @ head
    if not outputs.std() > 0:
        return torch.zeros_like(head)
    spread = torch.cov(torch.stack([outputs, targets]))[0, 1] / outputs.std()
    return head / outputs.std() * spread.abs().clamp(min=MIN_SPREAD).copysign(spread)


def _folds(prompts: Sequence[int]) -> list[list[int]]:
    """The rows of each prompt. Left out singly, a row would be predicted from its prompt's others, and overfit."""
    folds = defaultdict(list)
    for row, prompt in enumerate(prompts):
        folds[prompt].append(row)
    return list(folds.values()) if len(folds) >= MIN_FOLDS else [[row] for row in range(len(prompts))]


def _ridge(features: Tensor, targets: Tensor, penalties: Tensor, folds: list[list[int]]) -> tuple[Tensor, Tensor]:
    """For each penalty, the ridge solution and its cross-validated squared error on each fold.

    With K = XX' + penalty I and duals a = K^-1 y, the residuals on a fold F that is left out are (K^-1[F, F])^-1 a[F].
    """
    eigenvalues, vectors = torch.linalg.eigh(features @ features.T)
    inverses = 1 / (eigenvalues.clamp(min=0) + penalties[:, None])  # (penalties, rows)
    duals = (inverses * (targets @ vectors)) @ vectors.T
    errors = []
    for fold in folds:
        blocks = (vectors[fold] * inverses[:, None]) @ vectors[fold].T
        errors.append(torch.linalg.solve(blocks, duals[:, fold, None]).square().sum((1, 2)))
    return duals @ features, torch.stack(errors, 1)
