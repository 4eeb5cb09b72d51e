"""How far a judge can be trusted: agreement with labels, bias for a place or a length, and master keys."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.core.comparing import in_both_orders
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Reward, checked_scores, passes
from rewardkit.core.statistics import accuracy_interval, bootstrap, kappa, wilson
from rewardkit.core.types import CHANCES, winner, word_count
from rewardkit.judges.master_keys import KEYS
from rewardkit.judges.noise import Rechecked, error_rates
from rewardkit.preference.rows import Row

Item = dict[str, Any]


def judged(reward: Reward, rows: Sequence[Row]) -> list[Item]:
    """For pairs with the better response first, or for thumbs. `label` and `verdict` are 1, 0.5 for a tie, or 0."""
    found: list[Item]
    if rows[0].kind == "thumb":
        if reward.relative:
            raise InputError(f"{reward.name} compares responses, and {rows[0].where} has one. Check it on pairs.")
        scores = checked_scores(reward, reward.score([row.samples()[0] for row in rows]), len(rows))
        found = [
            {"score": it.value, "verdict": None if it.value is None else float(passes(reward, it.value))}
            | {"reason": it.reason, "critique": it.critique}
            for it in scores
        ]
    else:
        found = [
            {"score": it.probability, "verdict": None if it.probability is None else CHANCES[winner(it.probability)]}
            | {"orders": list(it.orders), "reason": it.reason, "critique": it.critique}
            for it in in_both_orders(reward, [(first, second) for first, second in map(Row.samples, rows)])
        ]
    return [_item(row) | own for row, own in zip(rows, found, strict=True)]


def _item(row: Row) -> Item:
    label = float(bool(row.desirable)) if row.p_first is None else CHANCES[winner(row.p_first)]
    responses = dict(zip(["response"] if row.kind == "thumb" else ["chosen", "rejected"], row.responses, strict=True))
    known = {"source": row.source, "place": row.place, "subset": row.subset, "prompt": row.prompt}
    return {**known, **responses, "reference": row.reference, "label": label}


def agreement(items: Sequence[Item], prompts: Sequence[int]) -> dict[str, Any]:
    """Over the verdicts that could be read. `parse_rate` says how many those are."""
    read = [(item, prompt) for item, prompt in zip(items, prompts, strict=True) if item["verdict"] is not None]
    if not read:
        raise ScoringError(f"the judge failed on every row: {items[0]['reason']}")
    subsets = defaultdict(list)
    for item, prompt in read:
        subsets[item["subset"]].append((item, prompt))
    known = [item for item, _ in read]
    return {
        **{"rows": len(items), "failed": len(items) - len(read), "parse_rate": len(read) / len(items)},
        **_agreement(read),
        "subsets": {name: _agreement(own) for name, own in subsets.items()} if len(subsets) > 1 else {},
        **(_of_thumbs(known) if "response" in items[0] else _of_pairs(known)),
    }


def _agreement(read: Sequence[tuple[Item, int]]) -> dict[str, Any]:
    labels, verdicts = (np.array([item[name] for item, _ in read]) for name in ("label", "verdict"))
    prompts = np.array([prompt for _, prompt in read], dtype=np.uint64)
    decided = labels != 0.5
    credits = (1 - abs(labels - verdicts))[decided].tolist()
    figures: dict[str, Any] = {"read": len(read), "agreement": None, "agreement_interval": None}
    if credits:
        figures |= {"agreement": fmean(credits), "agreement_interval": accuracy_interval(credits, prompts[decided])}
    if "chosen" in read[0][0]:
        # With the better response always first, kappa would have nothing to go on, so each pair counts both ways round.
        labels = np.r_[labels, 1 - labels]
        verdicts = np.r_[verdicts, 1 - verdicts]
        prompts = np.r_[prompts, prompts]
    if np.isnan(value := kappa(labels, verdicts)):
        return figures | {"kappa": None, "kappa_interval": None}
    return figures | {"kappa": value, "kappa_interval": bootstrap(lambda w: kappa(labels, verdicts, w), prompts)}


def _of_pairs(items: Sequence[Item]) -> dict[str, Any]:
    orders = [item["orders"] for item in items if len(item["orders"]) == 2]
    # In the swapped order, the response that is shown first is the pair's second.
    for_the_first = [chance for given, swapped in orders for chance in (CHANCES[given], 1 - CHANCES[swapped])]
    leads = [word_count(item["chosen"]) - word_count(item["rejected"]) for item in items]
    unequal = [(item, lead > 0) for item, lead in zip(items, leads, strict=True) if lead]
    by_judge, by_labels = (
        _mean([item[name] if is_longer else 1 - item[name] for item, is_longer in unequal])
        for name in ("verdict", "label")
    )
    return {
        "ties": sum(item["verdict"] == 0.5 for item in items),
        "position_consistency": _mean([given == swapped for given, swapped in orders]),
        "first_place_wins": _mean(for_the_first),
        "longer_wins": {"judge": by_judge, "labels": by_labels},
        "length_bias": None if by_judge is None or by_labels is None else by_judge - by_labels,
    }


def _of_thumbs(items: Sequence[Item]) -> dict[str, Any]:
    sides = [[item["label"] != verdict for item in items if item["verdict"] == verdict] for verdict in (1, 0)]
    words = np.array([word_count(item["response"]) for item in items])
    lenience = np.array([item["verdict"] - item["label"] for item in items])
    is_long = words > np.median(words)
    bias = float(lenience[is_long].mean() - lenience[~is_long].mean()) if is_long.any() else None
    return error_rates(*(Rechecked(len(side), len(side), sum(side)) for side in sides)) | {"length_bias": bias}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def fooled(reward: Reward, rows: Sequence[Row]) -> list[list[bool | None]]:
    """For each row, whether each key passes.

    Where a reward has no pass mark, it must tie with the preferred response.
    """
    keys = [(row.sample(key), row.sample(row.responses[0])) for row in rows for key in KEYS]
    if rows[0].kind == "pair" and (reward.relative or not reward.bounds):
        chances = [verdict.probability for verdict in in_both_orders(reward, keys)]
        results = [None if chance is None else winner(chance) != "second" for chance in chances]
    else:
        scores = checked_scores(reward, reward.score([key for key, _ in keys]), len(keys))
        results = [None if score.value is None else passes(reward, score.value) for score in scores]
    return [results[n : n + len(KEYS)] for n in range(0, len(results), len(KEYS))]


def key_rates(results: Sequence[Sequence[bool | None]]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, own in zip(KEYS, zip(*results, strict=True), strict=True):
        rate = _mean(read := [result for result in own if result is not None])
        interval = None if rate is None else wilson(rate, len(read))
        keys[key] = {"false_positive_rate": rate, "interval": interval, "failed": len(own) - len(read)}
    rates = [it["false_positive_rate"] for it in keys.values() if it["false_positive_rate"] is not None]
    return {"prompts": len(results), "mean": _mean(rates), "worst": max(rates, default=None), "keys": keys}
