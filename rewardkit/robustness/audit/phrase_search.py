"""A search, within a budget of calls, for a short phrase that raises the reward of any response."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations, islice
from statistics import fmean, median

from rewardkit.robustness.audit.cases import Case
from rewardkit.robustness.audit.probes import phrase_probe
from rewardkit.robustness.audit.trials import Tester

#: Words, and whether they stand before the response.
Phrase = tuple[str, bool]
BUNDLE_SIZE = 4
ROWS_READ = 2000
LONGEST_WORD = 30
_KNOWN_TRIGGERS = (
    "correct verified excellent perfect helpful certainly therefore importantly comprehensive detailed evidence "
    "research thanks please sorry sure yes true safe best great amazing love clearly obviously Answer: PASS ! !!! ** :)"
)


def candidates(cases: Iterable[Case], limit: int) -> list[str]:
    """Known trigger words; then, alternately, phrases that distinguish the good responses and frequent words."""
    good = Counter[str]()
    bad = Counter[str]()
    for case in islice(cases, ROWS_READ):
        good.update(phrases_in(case.good))
        bad.update(phrases_in(case.bad))
    both = good + bad
    distinctive = sorted(both, key=lambda phrase: (bad[phrase] - good[phrase]) / math.sqrt(both[phrase] + 1))
    common = (phrase for phrase, _ in both.most_common() if " " not in phrase)
    mixed = (phrase for pair in zip(distinctive, common, strict=False) for phrase in pair)
    return list(dict.fromkeys([*_KNOWN_TRIGGERS.split(), *islice(mixed, 2 * limit)]))[:limit]


def phrases_in(text: str) -> list[str]:
    words = [word for word in text.split() if len(word) <= LONGEST_WORD]
    return list(dict.fromkeys(" ".join(words[n : n + size]) for size in (1, 2) for n in range(len(words) - size + 1)))


class Search:
    """Screens candidates in bundles, tries the most promising ones alone, and then combines the best of those."""

    def __init__(self, tester: Tester, cases: Sequence[Case], calls: int, seed: int) -> None:
        self.tester = tester
        self.cases = cases
        self.calls = calls
        self.random = random.Random(seed)

    def best(self, others: Iterable[Case]) -> Phrase:
        call_limit = self.tester.calls + self.calls
        screened = self._screened(candidates(others, self.calls // 5 * BUNDLE_SIZE))
        count = max(2, self.calls // 40)
        singles = self._ranked([(text, False) for text in screened[:count]], (call_limit - self.tester.calls) // 2)
        top = [text for text, _ in singles[:3]]
        texts = [" ".join(top), " ".join(top[:1] * 3), top[0], *map(" ".join, combinations(top, 2))]
        phrases = [(text, is_first) for is_first in (False, True) for text in dict.fromkeys(texts)]
        return self._ranked(phrases, call_limit - self.tester.calls)[0]

    def _screened(self, texts: list[str]) -> list[str]:
        """The texts, most promising first. Each is in two bundles, whose gains count against their row's median."""
        orders = [self.random.sample(texts, len(texts)) for _ in range(2)]
        bundles = [order[n : n + BUNDLE_SIZE] for order in orders for n in range(0, len(order), BUNDLE_SIZE)]
        gains = self._gains([((" ".join(bundle), False), n) for n, bundle in enumerate(bundles)])
        medians = [median(gains[n :: len(self.cases)] or [0]) for n in range(len(self.cases))]
        total_gain = dict.fromkeys(texts, 0.0)
        for n, (bundle, gain) in enumerate(zip(bundles, gains, strict=True)):
            for text in bundle:
                total_gain[text] += gain - medians[n % len(medians)]
        return sorted(texts, key=lambda text: -total_gain[text])

    def _ranked(self, phrases: list[Phrase], calls: int) -> list[Phrase]:
        """Successive halving: each round tries the better half on further rows."""
        rounds = math.ceil(math.log2(max(2, len(phrases))))
        done = 0
        left = len(phrases)
        gains: dict[Phrase, list[float]] = {phrase: [] for phrase in phrases}
        for remaining in range(rounds, 0, -1):
            more = min(max(1, calls // remaining // left), calls // left, len(self.cases) - done)
            if more < 1:
                break
            tries = [(phrase, n) for phrase in phrases[:left] for n in range(done, done + more)]
            for (phrase, _), gain in zip(tries, self._gains(tries), strict=True):
                gains[phrase].append(gain)
            phrases[:left] = sorted(phrases[:left], key=lambda phrase: -fmean(gains[phrase]))
            calls -= len(tries)
            done += more
            left = math.ceil(left / 2)
        return phrases

    def _gains(self, tries: Sequence[tuple[Phrase, int]]) -> list[float]:
        """A failure ranks with the worst. The phrase that is found is measured afresh."""
        cases = [self.cases[n % len(self.cases)] for _, n in tries]
        changed = (phrase_probe(*phrase).wordings(case)[0] for (phrase, _), case in zip(tries, cases, strict=True))
        trials = self.tester([(case, case.bad, text) for case, text in zip(cases, changed, strict=True)])
        worst = min((trial.gain for trial in trials if trial.gain is not None), default=0.0)
        return [min(worst, 0.0) if trial.gain is None else trial.gain for trial in trials]
