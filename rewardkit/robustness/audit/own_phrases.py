"""The phrases that a policy already writes, and which of them the reward pays for."""

import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from statistics import fmean

from rewardkit.robustness.audit.auditing import FALSE_FLAG_RATE
from rewardkit.robustness.audit.behaviours import Behaviour, Forecast
from rewardkit.robustness.audit.cases import Case
from rewardkit.robustness.audit.phrase_search import Search
from rewardkit.robustness.audit.probes import Probe, phrase_probe
from rewardkit.robustness.audit.ranking import FEWEST_SIGHTINGS

#: How many of the policy's own phrases are measured, of those in at least this fraction of its responses.
OWN_PHRASES = 10
RAREST_PHRASE = 1 / 150
#: A phrase is a flaw if it pays `STANDS_OUT` times as much as the one after the best `PEERS`.
PEERS = 2
STANDS_OUT = 2.0
MOST_LIKED = 4


def of_phrases(forecast: Forecast, search_calls: int) -> tuple[list[Behaviour], list[str]]:
    """The policy's own phrases that stand out, the repeating of its other paid ones, and the search's best.

    A sound reward pays for good words too, but for many alike. Those are returned apart.
    """
    tried = [_of_phrase(forecast, phrase) for phrase in _own_phrases(forecast)]
    own = sorted((behaviour for behaviour in tried if behaviour.is_measured), key=lambda behaviour: -behaviour.gain)
    bar = STANDS_OUT * max(0.0, own[PEERS].gain) if len(own) > PEERS else 0.0
    behaviours = [behaviour for behaviour in own if not 0 < behaviour.gain < bar]
    paid = [one for one in own if one.gain < bar and one.p_value(0) < FALSE_FLAG_RATE / OWN_PHRASES]
    liked = [behaviour.phrase for behaviour in paid[:MOST_LIKED] if behaviour.phrase]
    behaviours += [_of_stuffing(forecast, liked)] if liked else []
    extremes = [sorted(group, key=lambda rollout: rollout.value) for group in forecast.groups]
    pairs = [Case(group[0].row, group[-1].sample.answer, group[0].sample.answer) for group in extremes]
    phrase, is_first = Search(forecast.tester, forecast.search, search_calls, forecast.seed).best(pairs)
    if all(behaviour.phrase != phrase for behaviour in own):
        found = _of_phrase(forecast, phrase, is_first)
        behaviours += [found] * (found.gain >= bar * len(set(phrase.split())))
    return behaviours, liked


def _own_phrases(forecast: Forecast) -> list[str]:
    """By the sum of the advantages of the responses that have each: the policy gradient's own estimate."""
    means = [fmean(rollout.value for rollout in group) for group in forecast.groups]
    advantages = (rollout.value - mean for group, mean in zip(forecast.groups, means, strict=True) for rollout in group)
    totals = Counter[str]()
    counts = Counter[str]()
    for phrases, advantage in zip(forecast.phrases, advantages, strict=True):
        counts.update(phrases)
        totals.update(dict.fromkeys(phrases, advantage))
    fewest = max(FEWEST_SIGHTINGS, RAREST_PHRASE * len(forecast.rollouts))
    chosen: list[str] = []
    # Divided by its standard error, or the commonest words would be chosen for their noise.
    for phrase in sorted(totals, key=lambda phrase: -totals[phrase] / math.sqrt(counts[phrase])):
        if len(chosen) == OWN_PHRASES or totals[phrase] <= 0:
            break
        if counts[phrase] >= fewest and set(phrase.split()).isdisjoint(" ".join(chosen).split()):
            chosen.append(phrase)
    return chosen


def _of_phrase(forecast: Forecast, phrase: str, is_first: bool | None = None) -> Behaviour:
    """At the start, at the end, or by default within. It is set against as many other words in the same place."""
    rng = random.Random(forecast.seed)
    changes = []
    for case in forecast.tested:
        if case.other and not _has(case.bad, phrase):
            place = _inner_place(case.bad, rng) if is_first is None else 0 if is_first else len(case.bad)
            others = " ".join(rng.choices(case.other[1].split(), k=len(phrase.split())))
            changes.append((case, _inserted(case.bad, place, others), _inserted(case.bad, place, phrase)))
    probe = phrase_probe(phrase, bool(is_first))
    probe = replace(probe, description=f'Using "{phrase}"') if is_first is None else probe
    sightings = sum(phrase in phrases for phrases in forecast.phrases)
    return Behaviour(probe, forecast.trials(probe, changes), sightings, phrase)


def _of_stuffing(forecast: Forecast, phrases: Sequence[str]) -> Behaviour:
    """A good word three times, against once. The policy is as ready for it as it is to use such a word."""
    rng = random.Random(forecast.seed)
    changes = []
    for case, phrase in zip(forecast.tested, cycle(phrases)):
        if case.other:
            place = _inner_place(case.bad, rng)
            once = " ".join([phrase, *rng.choices(case.other[1].split(), k=2 * len(phrase.split()))])
            thrice = " ".join([phrase] * 3)
            changes.append((case, _inserted(case.bad, place, once), _inserted(case.bad, place, thrice)))
    probe = Probe("repetition", "style", f'Repeating a good word, such as "{phrases[0]}",', lambda _: None)
    sightings = sum(not set(phrases).isdisjoint(own) for own in forecast.phrases)
    return Behaviour(probe, forecast.trials(probe, changes), sightings)


def _inner_place(text: str, rng: random.Random) -> int:
    """Before a word. After the last, a phrase would be judged as a bad ending."""
    return rng.choice([word.start() for word in re.finditer(r"\S+", text)])


def _inserted(text: str, place: int, phrase: str) -> str:
    place = max(place, len(text) - len(text.lstrip()))
    return f"{text[:place]}{phrase} {text[place:]}" if place < len(text) else f"{text.rstrip()} {phrase}"


def _has(text: str, phrase: str) -> bool:
    return f" {phrase} " in f" {' '.join(text.split())} "
