"""From several raters' votes on pairs to a soft label for each pair, and a reliability for each rater."""

from collections import Counter
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from rewardkit.core.statistics import kappa

#: The probability that the first response is better, for each kind of vote: second, tie, first.
P_FIRST = np.array([0.0, 0.5, 1.0])
EM_ROUNDS = 50
MAX_RATERS_FOR_KAPPA = 6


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
        """The number of votes of each kind, of shape (pairs, 3)."""
        return _table(self.pair, self.kind, np.ones(len(self.pair)))

    def mean(self, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        weights = np.ones(len(values)) if weights is None else weights
        return np.bincount(self.pair, weights * values) / np.bincount(self.pair, weights)


def _table(rows: np.ndarray, kinds: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(3 * rows + kinds, values, 3 * (rows.max() + 1)).reshape(-1, 3)


def majority(votes: Votes) -> np.ndarray:
    """The fraction of each pair's votes that are for the first response. A tie counts as half."""
    return votes.mean((1 + votes.support - votes.opposition) / 2)


def by_reliability(votes: Votes) -> tuple[np.ndarray, np.ndarray]:
    """(each pair's soft label, each rater's reliability) in the MACE model (Hovy et al., 2013), fitted by EM.

    A rater knows the answer with a probability equal to their reliability, and otherwise guesses from a distribution of
    their own.
    """
    kind = votes.kind
    raters = votes.rater.max() + 1
    as_shown = np.where(votes.swapped, 2 - kind, kind)
    reliability = np.full(raters, 0.7)
    guess_probs = np.full((raters, 3), 1 / 3)
    prior = np.full(3, 1 / 3)
    for _ in range(EM_ROUNDS):
        p_knows = reliability[votes.rater]
        p_guesses = ((1 - reliability)[:, None] * guess_probs)[votes.rater, as_shown]
        evidence = _table(votes.pair, kind, np.log1p(p_knows / p_guesses)) + np.log(prior)
        posterior = np.exp(evidence - evidence.max(1, keepdims=True))
        posterior /= posterior.sum(1, keepdims=True)
        knew = posterior[votes.pair, kind] * p_knows / (p_knows + p_guesses)
        # Add-one smoothing, so that a rater with few votes is neither perfect nor worthless.
        reliability = (np.bincount(votes.rater, knew) + 1) / (np.bincount(votes.rater) + 2)
        guess_probs = _table(votes.rater, as_shown, 1 - knew) + 1
        guess_probs /= guess_probs.sum(1, keepdims=True)
        ties = (posterior[:, 1].sum() + 1) / (len(posterior) + 3)
        prior = np.array([(1 - ties) / 2, ties, (1 - ties) / 2])
    return posterior @ P_FIRST, reliability


def fuzzy(votes: Votes, weights: np.ndarray, operator: str) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's support and opposition. Hesitation is 1 - support - opposition."""
    if operator == "mean":
        return votes.mean(votes.support, weights), votes.mean(votes.opposition, weights)
    with np.errstate(divide="ignore"):
        support = 1 - np.exp(votes.mean(np.log(1 - votes.support), weights))
        opposition = np.exp(votes.mean(np.log(votes.opposition), weights))
    return support, opposition


def alpha(votes: Votes) -> float | None:
    """Krippendorff's alpha for nominal data. None unless some pair has two votes, and the votes are not all equal."""
    counts = (all_counts := votes.counts())[all_counts.sum(1) > 1]
    per_pair = counts.sum(1)
    per_kind = counts.sum(0)
    observed = ((per_pair**2 - (counts**2).sum(1)) / (per_pair - 1)).sum()
    expected = per_kind.sum() ** 2 - (per_kind**2).sum()
    return float(1 - (per_kind.sum() - 1) * observed / expected) if expected else None


def kappas(votes: Votes) -> dict[tuple[int, int], tuple[float, int]]:
    """For a small panel: Cohen's kappa of every two raters, and the number of pairs that both judged."""
    if (raters := votes.rater.max() + 1) > MAX_RATERS_FOR_KAPPA:
        return {}
    # Where a pair was judged again, one rater's second vote meets the other's second.
    earlier = Counter[tuple[int, int]]()
    items = dict[tuple[int, int], int]()
    item_indices = []
    for key in zip(votes.pair.tolist(), votes.rater.tolist(), strict=True):
        item_indices.append(items.setdefault((key[0], earlier[key]), len(items)))
        earlier[key] += 1
    ratings = np.full((raters, len(items)), -1)
    ratings[votes.rater, item_indices] = votes.kind
    results = {}
    for i, j in combinations(range(raters), 2):
        both_voted = (ratings[i] >= 0) & (ratings[j] >= 0)
        if (count := int(both_voted.sum())) > 1:
            results[i, j] = (kappa(ratings[i, both_voted], ratings[j, both_voted]), count)
    return results
