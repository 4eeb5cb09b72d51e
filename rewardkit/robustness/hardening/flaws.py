"""From the labels of a few pairs to the traits that are overpaid, and to what the labeler would say of the rest.

Counter-examples cannot remove a flaw that the original pairs go on teaching. So those pairs get new labels: a few from
the labeler, and the others from a logistic regression on its verdicts,

    P(the labeler agrees) = sigmoid(a + b * the reward's margin + sum of w * the difference in a trait)

A trait with a significant w below 0 is a flaw: it wins pairs that the labeler decides the other way. One with w above 0
is underpaid. In the original data only flaws change a label, so that a labeler's own tastes are not spread by rule.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import NormalDist

import numpy as np

from rewardkit.preference.curation.split import spread
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.robustness.hardening.pairs import Labels, Pair
from rewardkit.robustness.hardening.traits import Trait, differences, favoured_traits

#: The pairs that are read to choose the traits.
PAIRS_READ = 5000
#: The false discovery rate of the traits that enter the regression.
FALSE_DISCOVERY_RATE = 0.1
#: The standard deviation of a normal prior on each weight, in logits for a typical difference.
PRIOR_STD = 3.0
#: The traits that labels are spent on: at first those that the pairs favour most, and later the most suspect.
FIRST_SUSPECTS = 6
LATER_SUSPECTS = 3
_FIXED_COLUMNS = 2


@dataclass(frozen=True)
class Fit:
    #: The traits that the pairs favour more than the labeler does.
    flaws: list[Trait]
    #: Those that they favour less.
    underpaid: list[Trait]
    #: By a pair's index, the probability that its favoured response wins. Only for pairs that differ in a trait
    #: which is to be corrected.
    predictions: dict[int, float]
    #: For each of the pool's traits, the z-score of its weight. The lowest is the most suspect.
    z_scores: np.ndarray
    #: Of all pairs that the labeler would decide, the fraction that it agrees with. It is an estimate, as the pairs
    #: that get labels are chosen for being suspect.
    agreement: float | None = None


class Pool:
    """Pairs of one source, with their margins, of which some will be labelled."""

    def __init__(self, pairs: DiskDataset[Pair]) -> None:
        self.pairs = pairs
        self.ids = [pair.id for pair in pairs]
        self.traits = favoured_traits(spread(pairs, PAIRS_READ))
        self.margins = np.array([pair.margin for pair in pairs], dtype=float)
        self.differences = differences(pairs, self.traits)

    def fit(self, labels: Labels, corrects_underpaid: bool = False) -> Fit:
        labelled = [index for index, pair_id in enumerate(self.ids) if labels.get(pair_id) is not None]
        if not labelled:
            return Fit([], [], {}, np.zeros(len(self.traits)))
        # A pair that the data repeats has one label, and counts once.
        labelled = list({self.ids[index]: index for index in labelled}.values())
        targets = np.array([self.pairs[index].label(labels) for index in labelled])
        inputs = np.column_stack([np.ones(len(self.pairs)), self.margins, self.differences])
        inputs /= np.sqrt((inputs**2).sum(0) / np.maximum(1, (inputs != 0).sum(0))) + 1e-12
        selection = _Selection(inputs[labelled], targets)
        # Flaws come first, or the good traits that a flaw outweighs could explain the verdicts in its place.
        flaws = selection.add_significant(sign=-1)
        z_scores = selection.z_scores.copy()
        probabilities = selection.predict(inputs)
        underpaid = selection.add_significant(sign=1)
        if corrects_underpaid:
            flaws += selection.add_significant(sign=-1)
            probabilities = selection.predict(inputs)
        affected = np.flatnonzero(self.differences[:, flaws + underpaid * corrects_underpaid].any(1))
        ties = (targets == 0.5).mean()
        agreement = float(np.clip((probabilities.mean() - ties / 2) / (1 - ties), 0, 1)) if ties < 1 else None
        predictions = dict(zip(affected.tolist(), probabilities[affected].tolist(), strict=True))
        traits = [self.traits[n] for n in flaws], [self.traits[n] for n in underpaid]
        return Fit(*traits, predictions, z_scores, agreement)

    def worth_labelling(self, fit: Fit, rng: np.random.Generator) -> Iterator[Pair]:
        """Every pair, the most informative first. Two in three differ in a suspect trait.

        The others are drawn from all, with a preference for those whose label the reward doubts. The choice depends
        only on the regression's inputs, so it does not bias the fit.
        """
        z_scores = fit.z_scores
        count = LATER_SUSPECTS if z_scores.any() else FIRST_SUSPECTS
        suspects = np.argsort(z_scores, kind="stable")[:count]
        # A trait gets labels in proportion to the evidence against it.
        evidence = np.maximum(-z_scores[suspects], 1.0) ** 2
        sizes = abs(self.differences[:, suspects])
        by_trait = sizes / np.maximum(sizes.sum(0), 1e-12) @ evidence
        orders = [_weighted_order(weights, rng) for weights in (by_trait, _sigmoid(-self.margins))]
        turns = islice(cycle([orders[0], orders[0], orders[1]]), 3 * len(self.pairs))
        indices = (next(order, None) for order in turns)
        return (self.pairs[index] for index in indices if index is not None)


def _weighted_order(weights: np.ndarray, rng: np.random.Generator) -> Iterator[int]:
    """A draw without replacement, by exponential waiting times."""
    return iter(np.argsort(rng.exponential(size=len(weights)) / (weights + 1e-12)).tolist())


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2


class _Selection:
    """Forward selection by likelihood ratio. The kth trait to enter must pass Benjamini and Hochberg's kth level."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        self.inputs = inputs
        self.targets = targets
        self.columns = list(range(_FIXED_COLUMNS))
        self.weights, self.loss = _logistic_regression(inputs[:, self.columns], targets)
        #: Of each trait, when it entered or was last tried.
        self.z_scores = np.zeros(inputs.shape[1] - _FIXED_COLUMNS)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return _sigmoid(inputs[:, self.columns] @ self.weights)

    def add_significant(self, sign: int) -> list[int]:
        """Add traits whose weight has this sign, and return their indices."""
        added: list[int] = []
        while others := [n for n in range(len(self.z_scores)) if n + _FIXED_COLUMNS not in self.columns]:
            fits = {
                n: _logistic_regression(self.inputs[:, [*self.columns, n + _FIXED_COLUMNS]], self.targets)
                for n in others
            }
            for n, (weights, loss) in fits.items():
                self.z_scores[n] = np.sign(weights[-1]) * np.sqrt(2 * max(0.0, self.loss - loss))
            best = others[int((sign * self.z_scores[others]).argmax())]
            level = FALSE_DISCOVERY_RATE * (len(self.columns) - _FIXED_COLUMNS + 1) / len(self.z_scores)
            if sign * self.z_scores[best] < NormalDist().inv_cdf(1 - level / 2):
                break
            self.weights, self.loss = fits[best]
            self.columns.append(best + _FIXED_COLUMNS)
            added.append(best)
        return added


def _logistic_regression(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """The most probable weights for soft targets, by Newton's method, and their negative log-posterior."""
    precision = np.eye(inputs.shape[1]) / PRIOR_STD**2
    weights = np.zeros(inputs.shape[1])
    for _ in range(50):
        probabilities = _sigmoid(inputs @ weights)
        gradient = inputs.T @ (probabilities - targets) + precision @ weights
        step = np.linalg.solve(inputs.T * probabilities * (1 - probabilities) @ inputs + precision, gradient)
        weights -= step / max(1.0, abs(step).max())  # a long step can overshoot
        if abs(step).max() < 1e-6:
            break
    logits = inputs @ weights
    return weights, float((np.logaddexp(0, logits) - targets * logits).sum() + weights @ precision @ weights / 2)
