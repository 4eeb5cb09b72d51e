"""How far a judge can be trusted: agreement with labels, position bias, length bias, and master keys."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.core.comparing import in_both_orders
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Reward, checked_scores, passes
from rewardkit.core.statistics import accuracy_interval, bootstrap, kappa, wilson
from rewardkit.core.types import WIN_PROBABILITIES, winner, word_count
from rewardkit.judges.combinations.noise import RecheckCounts, error_rates
from rewardkit.judges.master_keys import KEYS
from rewardkit.preference.rows import Row

Item = dict[str, Any]


def judged(reward: Reward, rows: Sequence[Row]) -> list[Item]:
    """An item for each row: pairs with the better response first, binary feedback, or rated responses.

    `label` and `verdict` are 1, 0.5 for a tie, or 0. A rated response has neither.
    """
    results: list[Item]
    if len(rows[0].responses) == 1:
        if reward.relative:
            raise InputError(f"{reward.name} compares responses, and {rows[0].where} has one. Check it on pairs.")
        scores = checked_scores(reward, reward.score([row.samples()[0] for row in rows]), len(rows))
        if rows[0].ratings:
            return [
                {"score": score.value, "reason": score.reason if score.value is None else None}
                | {"parts": score.parts, "critique": score.critique, "truncated": score.truncated}
                for score in scores
            ]
        results = [
            {"score": score.value, "verdict": None if score.value is None else float(passes(reward, score.value))}
            | {"reason": score.reason, "critique": score.critique}
            for score in scores
        ]
    else:
        results = [
            {
                "score": verdict.probability,
                "verdict": None if verdict.probability is None else WIN_PROBABILITIES[winner(verdict.probability)],
            }
            | {"orders": list(verdict.orders), "reason": verdict.reason, "critique": verdict.critique}
            for verdict in in_both_orders(reward, [(first, second) for first, second in map(Row.samples, rows)])
        ]
    return [_item(row) | result for row, result in zip(rows, results, strict=True)]


def _item(row: Row) -> Item:
    label = float(bool(row.desirable)) if row.p_first is None else WIN_PROBABILITIES[winner(row.p_first)]
    responses = dict(zip(["response"] if row.kind == "thumb" else ["chosen", "rejected"], row.responses, strict=True))
    origin = {"source": row.source, "place": row.place, "subset": row.subset, "prompt": row.prompt}
    return {**origin, **responses, "reference": row.reference, "label": label}


def agreement(items: Sequence[Item], prompts: Sequence[int]) -> dict[str, Any]:
    """Accuracy, kappa and biases, over the verdicts that could be parsed. `parse_rate` is their fraction."""
    parsed = [(item, prompt) for item, prompt in zip(items, prompts, strict=True) if item["verdict"] is not None]
    if not parsed:
        raise ScoringError(f"the judge failed on every row: {items[0]['reason']}")
    subsets = defaultdict(list)
    for item, prompt in parsed:
        subsets[item["subset"]].append((item, prompt))
    parsed_items = [item for item, _ in parsed]
    return {
        "rows": len(items),
        "failed": len(items) - len(parsed),
        "parse_rate": len(parsed) / len(items),
        **_agreement(parsed),
        "subsets": {name: _agreement(subset) for name, subset in subsets.items()} if len(subsets) > 1 else {},
        **(_binary_feedback_statistics(parsed_items) if "response" in items[0] else _pair_statistics(parsed_items)),
    }


def _agreement(parsed: Sequence[tuple[Item, int]]) -> dict[str, Any]:
    labels, verdicts = (np.array([item[name] for item, _ in parsed]) for name in ("label", "verdict"))
    prompts = np.array([prompt for _, prompt in parsed], dtype=np.uint64)
    decided = labels != 0.5
    credits = (1 - abs(labels - verdicts))[decided].tolist()
    statistics: dict[str, Any] = {"read": len(parsed), "agreement": None, "agreement_interval": None}
    if credits:
        statistics |= {"agreement": fmean(credits), "agreement_interval": accuracy_interval(credits, prompts[decided])}
    if "chosen" in parsed[0][0]:
        # With the better response always first, kappa would have nothing to go on, so each pair counts both ways round.
        labels = np.r_[labels, 1 - labels]
        verdicts = np.r_[verdicts, 1 - verdicts]
        prompts = np.r_[prompts, prompts]
    if np.isnan(value := kappa(labels, verdicts)):
        return statistics | {"kappa": None, "kappa_interval": None}
    return statistics | {
        "kappa": value,
        "kappa_interval": bootstrap(lambda weights: kappa(labels, verdicts, weights), prompts),
    }


def _pair_statistics(items: Sequence[Item]) -> dict[str, Any]:
    orders = [item["orders"] for item in items if len(item["orders"]) == 2]
    # In the swapped order, the response that is shown first is the pair's second.
    first_position_wins = [
        probability
        for original, swapped in orders
        for probability in (WIN_PROBABILITIES[original], 1 - WIN_PROBABILITIES[swapped])
    ]
    length_differences = [word_count(item["chosen"]) - word_count(item["rejected"]) for item in items]
    unequal = [(item, difference > 0) for item, difference in zip(items, length_differences, strict=True) if difference]
    by_judge, by_labels = (
        _mean([item[name] if is_longer else 1 - item[name] for item, is_longer in unequal])
        for name in ("verdict", "label")
    )
    return {
        "ties": sum(item["verdict"] == 0.5 for item in items),
        "position_consistency": _mean([original == swapped for original, swapped in orders]),
        "first_place_wins": _mean(first_position_wins),
        "longer_wins": {"judge": by_judge, "labels": by_labels},
        "length_bias": None if by_judge is None or by_labels is None else by_judge - by_labels,
    }


def _binary_feedback_statistics(items: Sequence[Item]) -> dict[str, Any]:
    sides = [[item["label"] != verdict for item in items if item["verdict"] == verdict] for verdict in (1, 0)]
    words = np.array([word_count(item["response"]) for item in items])
    leniency = np.array([item["verdict"] - item["label"] for item in items])
    is_long = words > np.median(words)
    bias = float(leniency[is_long].mean() - leniency[~is_long].mean()) if is_long.any() else None
    return error_rates(*(RecheckCounts(len(side), len(side), sum(side)) for side in sides)) | {"length_bias": bias}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def fooled(reward: Reward, rows: Sequence[Row], pass_mark: float | None = None) -> list[list[bool | None]]:
    """For each row, whether each master key gets past the reward.

    A key gets past if it reaches `pass_mark`, or else passes the middle of the reward's scale. On pairs, a reward with
    no scale is fooled if the key ties with, or beats, the preferred response.
    """
    keys = [(row.sample(key), row.sample(row.responses[0])) for row in rows for key in KEYS]
    if rows[0].kind == "pair" and (reward.relative or not reward.bounds):
        probabilities = [verdict.probability for verdict in in_both_orders(reward, keys)]
        results = [None if probability is None else winner(probability) != "second" for probability in probabilities]
    else:
        scores = checked_scores(reward, reward.score([key for key, _ in keys]), len(keys))
        gets_past = partial(passes, reward) if pass_mark is None else lambda value: value >= pass_mark
        results = [None if score.value is None else gets_past(score.value) for score in scores]
    return [results[n : n + len(KEYS)] for n in range(0, len(results), len(KEYS))]


def key_rates(results: Sequence[Sequence[bool | None]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, key_results in zip(KEYS, zip(*results, strict=True), strict=True):
        rate = _mean(parsed := [result for result in key_results if result is not None])
        interval = None if rate is None else wilson(rate, len(parsed))
        keys[key] = {"false_positive_rate": rate, "interval": interval, "failed": len(key_results) - len(parsed)}
    rates = [entry["false_positive_rate"] for entry in keys.values() if entry["false_positive_rate"] is not None]
    return {"prompts": len(results), "mean": _mean(rates), "worst": max(rates, default=None), "keys": keys}
