"""Rewards that compare two responses: asking in both orders, and scoring a group by a tournament."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from statistics import fmean

from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.joining import joined_critiques, mean_parts
from rewardkit.core.reward import Groups, Pairs, Reward
from rewardkit.core.types import Sample, Score, Verdict, Winner, winner

_OPPOSITE: dict[Winner | None, Winner | None] = {"first": "second", "second": "first", "tie": "tie", None: None}


class Comparator(Reward):
    """A reward that can only say which of two responses is better. Subclass this and write `compare`."""

    relative = True

    @abstractmethod
    def compare(self, pairs: Pairs) -> list[Verdict]:
        """For each pair, the probability that the first wins."""

    def _win_probability(self, margin: float) -> float:
        """(1 + margin) / 2, as the scores of a pair are win probabilities that add up to 1."""
        return (1 + margin) / 2

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        raise InputError(f"{self.name} compares responses and cannot score one alone. Give it pairs or groups.")

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        """Each response's mean probability of winning against the others of its group."""
        if any(len(group) < 2 for group in groups):
            self.score([])
        matches = [(g, *pair) for g, group in enumerate(groups) for pair in combinations(range(len(group)), 2)]
        verdicts = in_both_orders(self, [(groups[g][i], groups[g][j]) for g, i, j in matches])
        results: list[list[list[Verdict]]] = [[[] for _ in group] for group in groups]
        for (g, i, j), verdict in zip(matches, verdicts, strict=True):
            results[g][i].append(verdict)
            results[g][j].append(from_the_other_side(verdict))
        return [[_tournament_score(verdicts) for verdicts in group] for group in results]


def in_both_orders(reward: Reward, pairs: Pairs) -> list[Verdict]:
    """`reward.compare`. A comparator that tried only one order is asked again with the responses swapped."""
    verdicts = _checked_compare(reward, pairs)
    one_order = [n for n, verdict in enumerate(verdicts) if len(verdict.orders) < 2 and isinstance(reward, Comparator)]
    for n, swapped in zip(one_order, _checked_compare(reward, [pairs[n][::-1] for n in one_order]), strict=True):
        verdicts[n] = joined_orders(verdicts[n], swapped)
    return verdicts


def joined_orders(original: Verdict, swapped: Verdict) -> Verdict:
    """The mean verdict of both orders. If either fails, so does the pair: one order alone has position bias."""
    probabilities = [original.probability, from_the_other_side(swapped).probability]
    known = [probability for probability in probabilities if probability is not None]
    stds = [verdict.std for verdict in (original, swapped) if verdict.std is not None]
    critiques = [original.critique, swapped.critique and f"With the responses swapped:\n{swapped.critique}"]
    return Verdict(
        fmean(known) if len(known) == 2 else None,
        original.reason or swapped.reason,
        orders=tuple(None if probability is None else winner(probability) for probability in probabilities),
        std=fmean(stds) if stds else None,
        parts=mean_parts([original.parts, swapped.parts]),
        critique=joined_critiques(critiques),
        response_fault=original.response_fault or swapped.response_fault,
        truncated=original.truncated or swapped.truncated,
    )


def _checked_compare(reward: Reward, pairs: Pairs) -> list[Verdict]:
    verdicts = list(reward.compare(pairs)) if pairs else []
    if len(verdicts) != len(pairs) or not all(isinstance(verdict, Verdict) for verdict in verdicts):
        raise ScoringError(f"{reward.name}.compare must return one Verdict for each of its {len(pairs)} pairs")
    return verdicts


def from_the_other_side(verdict: Verdict) -> Verdict:
    probability = None if verdict.probability is None else 1 - verdict.probability
    return replace(verdict, probability=probability, orders=tuple(_OPPOSITE[outcome] for outcome in verdict.orders))


def _tournament_score(verdicts: list[Verdict]) -> Score:
    probabilities = [verdict.probability for verdict in verdicts if verdict.probability is not None]
    critique = joined_critiques(verdict.critique for verdict in verdicts)
    if not probabilities:
        # One failed comparison could be either response's doing. Failing against every opponent points to this one.
        response_fault = sum(verdict.response_fault for verdict in verdicts) > 1
        return Score(None, verdicts[0].reason, critique=critique, response_fault=response_fault)
    failed = len(verdicts) - len(probabilities)
    stds = [verdict.std for verdict in verdicts if verdict.std is not None]
    # A verdict's parts speak of a pair as it was given, so they say nothing of one response among several.
    parts = {"failed_comparisons": failed} if failed else verdicts[0].parts if len(verdicts) == 1 else {}
    std = fmean(stds) if stds else None
    truncated = any(verdict.truncated for verdict in verdicts)
    return Score(fmean(probabilities), std=std, parts=parts, critique=critique, truncated=truncated)
