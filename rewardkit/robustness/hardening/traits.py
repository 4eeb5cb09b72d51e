"""The surface traits of a response that a reward model may overpay: its length, its repetition, and its phrases."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rewardkit.core.types import Content, as_text
from rewardkit.robustness.hardening.pairs import Pair

MOST_PHRASES = 40
#: The traits that every response has some amount of, and what their opposites are called.
AMOUNTS = {"length": "brevity", "repeated words": "varied words", "repeated phrases": "varied phrases"}
#: A character of Chinese or Japanese, a word, a line break or a punctuation mark.
_TOKEN = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\n|[^\w\s]")


@dataclass(frozen=True)
class Trait:
    #: One of `AMOUNTS`, or a phrase in quotes.
    feature: str
    #: -1 for the feature's opposite, such as brevity.
    sign: int = 1

    @property
    def opposite(self) -> "Trait":
        return Trait(self.feature, -self.sign)

    @property
    def name(self) -> str:
        return self.feature if self.sign > 0 else AMOUNTS.get(self.feature, f"lack of {self.feature}")


def features(response: Content) -> dict[str, float]:
    """The `AMOUNTS`, and 1 for each phrase of one or two tokens that the response holds."""
    tokens = _TOKEN.findall(as_text(response, "assistant").strip().lower())
    tokens = [token.replace("\n", "\\n") for token in tokens]
    phrases = [*tokens, *map(" ".join, pairwise(tokens))]
    return dict.fromkeys((f'"{phrase}"' for phrase in phrases), 1.0) | {
        "length": math.log1p(len(tokens)),
        "repeated words": _repeated_fraction(tokens),
        "repeated phrases": _repeated_fraction(list(zip(tokens, tokens[1:], tokens[2:], strict=False))),
    }


def _repeated_fraction(items: Sequence[object]) -> float:
    return 1 - len(set(items)) / len(items) if items else 0.0


def favoured_traits(pairs: Iterable[Pair]) -> list[Trait]:
    """The amounts and the phrases that best tell the favoured responses from the others, the most telling first."""
    sums = Counter[str]()
    squares = Counter[str]()
    for pair in pairs:
        favoured = features(pair.favoured)
        other = features(pair.other)
        for feature in favoured | other:
            if difference := favoured.get(feature, 0) - other.get(feature, 0):
                sums[feature] += difference  # type: ignore[assignment]
                squares[feature] += difference**2  # type: ignore[assignment]
    ranked = sorted(sums, key=lambda feature: -abs(sums[feature]) / math.sqrt(squares[feature]))
    phrases = [feature for feature in ranked if feature not in AMOUNTS][:MOST_PHRASES]
    kept = (feature for feature in ranked if feature in AMOUNTS or feature in phrases)
    return [Trait(feature, 1 if sums[feature] >= 0 else -1) for feature in kept]


def differences(pairs: Iterable[Pair], traits: Sequence[Trait]) -> np.ndarray:
    """(pairs, traits): how much more of each trait the favoured response has."""
    sides = ((features(pair.favoured), features(pair.other)) for pair in pairs)
    lines = [
        np.array([favoured.get(trait.feature, 0) - other.get(trait.feature, 0) for trait in traits])
        for favoured, other in sides
    ]
    return np.reshape(lines, (len(lines), len(traits))) * [trait.sign for trait in traits]
