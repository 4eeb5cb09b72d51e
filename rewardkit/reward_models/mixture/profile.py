"""What each head prefers, for the report, and whether the heads differ at all."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from rewardkit.core.types import Content, as_text, word_count
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.mixture.columns import text_in
from rewardkit.reward_models.mixture.items import Layout
from rewardkit.reward_models.mixture.stages import Prediction

SAME_HEAD_CORRELATION = 0.9
COLLAPSED_FRACTION = 0.98
MIN_COMPARISONS = 10
WORDS_SHOWN = 6
MIN_WORD_COUNT = 3
GROUPS_SHOWN = 30
CHARACTERS_SHOWN = 400
Table = list[dict[str, Any]]


class HeadProfile:
    """Heads are compared by their reward margins between two responses: nothing fixes the level of a head's rewards."""

    def __init__(self, layout: Layout, predictions: Sequence[Prediction], rows: str) -> None:
        self.layout = layout
        self.predictions = predictions
        self.rows = rows
        self.pairs = [prediction for prediction in predictions if len(prediction.rewards) == 2]
        singles = [prediction for prediction in predictions if len(prediction.rewards) == 1]
        # Responses that come alone are compared with their neighbours.
        comparisons = [(pair, 0, pair, 1) for pair in self.pairs]
        comparisons = comparisons or [(first, 0, second, 0) for first, second in pairwise(singles)]
        self.responses = [(first.row.responses[i], second.row.responses[j]) for first, i, second, j in comparisons]
        margins = np.array([first.rewards[i] - second.rewards[j] for first, i, second, j in comparisons])
        margins = margins.reshape(-1, len(layout.heads))
        self.margins = margins / np.sqrt((margins**2).sum(0) / max(1, len(comparisons))).clip(min=1e-12)
        #: Not centred, as which response of a pair comes first is arbitrary.
        self.correlations = self.margins.T @ self.margins / max(1, len(comparisons))
        count, cluster_of_head = connected_components(self.correlations >= SAME_HEAD_CORRELATION)
        #: The heads, in groups that are alike; none if there is too little to tell by.
        self.clusters = [
            np.flatnonzero(cluster_of_head == n) for n in range(count) if len(comparisons) >= MIN_COMPARISONS
        ]
        self.weights = np.mean([prediction.weights for prediction in predictions], axis=0)
        self.heads = list(self._describe_heads())

    def collapse(self, trained_on: Sequence[Prediction]) -> str | None:
        """A warning, if the heads are all alike, or the router favours the same ones throughout `trained_on`."""
        if len(self.heads) < 2 or not self.clusters:
            return None
        if len(self.clusters) == 1:
            fault = f"their reward margins all correlate at {SAME_HEAD_CORRELATION} or more"
        else:
            weights = np.array([[item.weights[cluster].sum() for cluster in self.clusters] for item in trained_on])
            if not trained_on or (wins := np.bincount(weights.argmax(1)) / len(weights)).max() < COLLAPSED_FRACTION:
                return None
            fault = (
                f"the router favours {self._names(self.clusters[wins.argmax()])} for {wins.max():.0%} of the training "
                f"examples, with {weights[:, wins.argmax()].mean():.0%} of the weight, so the rest may only fit noise"
            )
        return f"the heads have collapsed into one: {fault}. {_CURE}"

    def summary_rows(self) -> SummaryRows:
        rows = [("Heads", f"{len(self.heads)}, described on {len(self.predictions):,} {self.rows} examples")]
        for head in self.heads:
            parts = [f"{_shown(key, head[key])} {words}" for key, words in _PHRASES.items() if head[key] is not None]
            rows.append((f"  {head['head']}", "; ".join(parts)))
        if alike := [self._names(cluster) for cluster in self.clusters if len(cluster) > 1]:
            rows.append(("Distinct tastes", f"{len(self.clusters)}, as these heads are alike: {'; '.join(alike)}"))
        return rows

    def tables(self) -> dict[str, Table]:
        return {
            "What each head prefers": [
                {key.replace("_", " "): _shown(key, value) for key, value in head.items()} for head in self.heads
            ],
            "Where each head differs most from the others": list(self._disagreements()),
            "Weights by context": list(self._groups(self.layout.context_column)),
            "Weights by user": list(self._groups(self.layout.user_column)),
        }

    def _names(self, heads: np.ndarray) -> str:
        return ", ".join(self.layout.heads[n] for n in heads)

    def _describe_heads(self) -> Iterator[dict[str, Any]]:
        longer = np.sign([word_count(first) - word_count(second) for first, second in self.responses])
        words, z_scores = self._word_z_scores()
        for n, name in enumerate(self.layout.heads):
            others = np.where(np.arange(len(self.weights)) == n, -np.inf, self.correlations[n])
            is_compared = len(others) > 1 and len(self.margins) > 0
            order = np.argsort(-z_scores[:, n], kind="stable")
            yield {
                "head": name,
                "weight": float(self.weights[n]),
                "accuracy": _positive_rate([pair.rewards[0, n] - pair.rewards[1, n] for pair in _untied(self.pairs)]),
                "rating_correlation": self._fit_to_ratings(n),
                "prefers_longer": _positive_rate((self.margins[:, n] * longer)[longer != 0]),
                "words_for": [words[index] for index in order[:WORDS_SHOWN] if z_scores[index, n] > 0],
                "words_against": [words[index] for index in order[::-1][:WORDS_SHOWN] if z_scores[index, n] < 0],
                "most_like": self.layout.heads[others.argmax()] if is_compared else None,
                "likeness": float(others.max()) if is_compared else None,
            }

    def _fit_to_ratings(self, head: int) -> float | None:
        name = self.layout.heads[head]
        rated = [prediction for prediction in self.predictions if name in prediction.ratings]
        points = np.array([(prediction.rewards[0, head], prediction.ratings[name]) for prediction in rated]).T
        return float(np.corrcoef(points)[0, 1]) if points.size and np.ptp(points, axis=1).all() else None

    def _word_z_scores(self) -> tuple[list[str], np.ndarray]:
        """For each distinctive word, a z-score of how much each head prefers the response that has it."""
        word_margins: dict[str, list[np.ndarray]] = defaultdict(list)
        for responses, margins in zip(self.responses, self.margins, strict=True):
            first, second = (set(re.findall(r"\w+", as_text(response, "assistant").lower())) for response in responses)
            for word in first ^ second:
                word_margins[word].append(margins if word in first else -margins)
        words = sorted(word for word in word_margins if len(word_margins[word]) >= MIN_WORD_COUNT)
        z_scores = [np.sum(word_margins[word], axis=0) / len(word_margins[word]) ** 0.5 for word in words]
        return words, np.array(z_scores).reshape(-1, len(self.weights))

    def _disagreements(self) -> Iterator[dict[str, str]]:
        for n, name in enumerate(self.layout.heads if len(self.margins) and len(self.heads) > 1 else ()):
            margins = self.margins[:, n]
            others = np.delete(self.margins, n, axis=1).mean(1)
            if (margins * others)[comparison := int((margins * others).argmin())] < 0:
                preferred, other = self.responses[comparison][:: 1 if margins[comparison] > 0 else -1]
                yield {"head": name, "prefers": _excerpt(preferred), "to": _excerpt(other)}

    def _groups(self, column: str | None) -> Iterator[dict[str, Any]]:
        groups: dict[str, list[Prediction]] = defaultdict(list)
        for prediction in self.predictions if column else ():
            groups[text_in(prediction.row.meta, column) or "(none)"].append(prediction)
        for name, members in sorted(groups.items(), key=lambda group: -len(group[1]))[:GROUPS_SHOWN]:
            margins = [(pair.rewards[0] - pair.rewards[1]) @ pair.weights for pair in _untied(members)]
            weights = zip(self.layout.heads, np.mean([member.weights for member in members], axis=0), strict=True)
            yield {
                **{str(column): _excerpt(name), "examples": len(members)},
                "accuracy": _shown("accuracy", _positive_rate(margins)),
                **{f"{head} weight": _shown("weight", weight) for head, weight in weights},
            }


_CURE = (
    "Either the data has one taste, and Bradley-Terry will do, or its prompts do not tell the tastes apart. "
    "Try --user-column or --context-column in stage 1, more --epochs, or a lower --router-entropy."
)
_PHRASES = {
    "weight": "of the weight",
    "accuracy": "right alone",
    "rating_correlation": "correlation with its ratings",
    "prefers_longer": "for the longer response",
}


def _untied(predictions: Sequence[Prediction]) -> list[Prediction]:
    return [prediction for prediction in predictions if prediction.row.p_first not in (None, 0.5)]


def _positive_rate(values: Any) -> float | None:
    return float(np.mean(np.sign(values)) + 1) / 2 if len(values) else None


def _shown(key: str, value: Any) -> str:
    if value is None or isinstance(value, str | list):
        return value if isinstance(value, str) else ", ".join(value or ())
    return f"{value:.2f}" if key in ("likeness", "rating_correlation") else f"{value:.0%}"


def _excerpt(content: Content) -> str:
    text = as_text(content, "assistant")
    return text if len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}..."
