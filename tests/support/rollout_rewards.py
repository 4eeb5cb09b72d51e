"""Rewards and advantages that take the less usual paths through a rollout source. Launched processes import them."""

import os

import tiny

import rewardkit as rk


def even(sample):
    return float(len(sample.response) % 2 == 0)


def flaky(sample):
    """It fails in both ways, and gives an uncertainty."""
    if len(sample.response) % 7 == 0:
        return rk.Score(None, "refused", response_fault=len(sample.response) % 2 == 0)
    return rk.Score(tiny.vowels(sample), std=len(sample.response) % 3)


def by_step(sample):
    text = sample.response
    spans = [rk.Span(start, min(start + 3, len(text)), ord(text[start]) % 5 / 4) for start in range(0, len(text), 3)]
    return rk.Score(even(sample), spans=spans)


class Longer(rk.Comparator):
    def compare(self, pairs):
        return [rk.Verdict(0.2 + 0.6 * (len(first.response) > len(second.response))) for first, second in pairs]


def scorers_rank(sample):
    return rk.Score(tiny.vowels(sample), parts={"rank": int(os.environ.get("RANK", 0))})


def fails_on_one_process(group):
    return [0 / (os.environ.get("RANK") != "2")] * len(group.rewards)
