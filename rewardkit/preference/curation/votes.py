"""From several raters' votes on pairs to one soft label each, and to how far each rater can be trusted."""

from collections import Counter
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from rewardkit.core.statistics import kappa

#: The chance that the first response is better, for each kind of vote: second, tie, first.
CHANCES = np.array([0.0, 0.5, 1.0])
ROUNDS = 50
MOST_RATERS_IN_PAIRS = 6


@dataclass(frozen=True)
class Votes:
    """An entry for each vote. Pairs and raters count from 0. Support and opposition are for the first response."""

    pair: np.ndarray
    rater: np.ndarray
    support: np.ndarray
    opposition: np.ndarray
    #: Whether the rater saw the pair's second response first.
    swapped: np.ndarray

    @property
    def kind(self) -> np.ndarray:
        return 1 + np.sign(self.support - self.opposition).astype(int)

    def counts(self) -> np.ndarray:
        """(pairs, kinds)."""
        return _table(self.pair, self.kind, np.ones(len(self.pair)))

    def mean(self, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        weights = np.ones(len(values)) if weights is None else weights
        return np.bincount(self.pair, weights * values) / np.bincount(self.pair, weights)


def _table(rows: np.ndarray, kinds: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(3 * rows + kinds, values, 3 * (rows.max() + 1)).reshape(-1, 3)


def majority(votes: Votes) -> np.ndarray:
    """The share of the votes for the first response. A tie gives each half."""
    return votes.mean((1 + votes.support - votes.opposition) / 2)


def by_reliability(votes: Votes) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's chance, and each rater's reliability, in the model of MACE (Hovy et al., 2013), fitted by EM.

    A rater knows the answer with the chance that is their reliability, and otherwise guesses by a habit of their own.
    """
    kind = votes.kind
    raters = votes.rater.max() + 1
    as_shown = np.where(votes.swapped, 2 - kind, kind)
    reliability = np.full(raters, 0.7)
    habits = np.full((raters, 3), 1 / 3)
    prior = np.full(3, 1 / 3)
    for _ in range(ROUNDS):
        knowing = reliability[votes.rater]
        guessing = ((1 - reliability)[:, None] * habits)[votes.rater, as_shown]
        evidence = _table(votes.pair, kind, np.log1p(knowing / guessing)) + np.log(prior)
        truth = np.exp(evidence - evidence.max(1, keepdims=True))
        truth /= truth.sum(1, keepdims=True)
        knew = truth[votes.pair, kind] * knowing / (knowing + guessing)
        # One vote of each sort is added, so that a rater with few votes is neither perfect nor worthless.
        reliability = (np.bincount(votes.rater, knew) + 1) / (np.bincount(votes.rater) + 2)
        habits = _table(votes.rater, as_shown, 1 - knew) + 1
        habits /= habits.sum(1, keepdims=True)
        ties = (truth[:, 1].sum() + 1) / (len(truth) + 3)
        prior = np.array([(1 - ties) / 2, ties, (1 - ties) / 2])
    return truth @ CHANCES, reliability


def fuzzy(votes: Votes, weights: np.ndarray, operator: str) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's support and opposition. What they leave of 1 is hesitation."""
    if operator == "mean":
        return votes.mean(votes.support, weights), votes.mean(votes.opposition, weights)
    with np.errstate(divide="ignore"):
        lacking, opposed = (np.exp(votes.mean(np.log(it), weights)) for it in (1 - votes.support, votes.opposition))
    return 1 - lacking, opposed


def alpha(votes: Votes) -> float | None:
    """Krippendorff's, for names. None unless some pair has two votes, and the votes are not all the same."""
    counts = (every := votes.counts())[every.sum(1) > 1]
    each = counts.sum(1)
    kinds = counts.sum(0)
    observed = ((each**2 - (counts**2).sum(1)) / (each - 1)).sum()
    expected = kinds.sum() ** 2 - (kinds**2).sum()
    return float(1 - (kinds.sum() - 1) * observed / expected) if expected else None


def kappas(votes: Votes) -> dict[tuple[int, int], tuple[float, int]]:
    """For a small panel: Cohen's kappa of every two raters, and the number of pairs that both judged."""
    if (raters := votes.rater.max() + 1) > MOST_RATERS_IN_PAIRS:
        return {}
    # Where a pair was judged again, one rater's second vote meets the other's second.
    earlier = Counter[tuple[int, int]]()
    items = dict[tuple[int, int], int]()
    places = []
    for key in zip(votes.pair.tolist(), votes.rater.tolist(), strict=True):
        places.append(items.setdefault((key[0], earlier[key]), len(items)))
        earlier[key] += 1
    said = np.full((raters, len(items)), -1)
    said[votes.rater, places] = votes.kind
    shared = {(i, j): (said[i] >= 0) & (said[j] >= 0) for i, j in combinations(range(raters), 2)}
    return {(i, j): (kappa(said[i, it], said[j, it]), int(it.sum())) for (i, j), it in shared.items() if it.sum() > 1}
