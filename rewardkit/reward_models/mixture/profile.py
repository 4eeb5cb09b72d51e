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
from rewardkit.reward_models.mixture.stages import Seen

#: Heads whose reward gaps correlate this well are one head.
ALIKE = 0.9
ALWAYS = 0.98
FEWEST_TO_COMPARE = 10
WORDS = 6
FEWEST_USES = 3
GROUPS = 30
CHARACTERS = 400
Table = list[dict[str, Any]]


class Profile:
    """Heads are compared by their gaps between two responses: nothing fixes the level of a head's rewards."""

    def __init__(self, layout: Layout, seen: Sequence[Seen], rows: str) -> None:
        self.layout = layout
        self.seen = seen
        self.rows = rows
        self.pairs = [it for it in seen if len(it.rewards) == 2]
        singles = [it for it in seen if len(it.rewards) == 1]
        # Responses that come alone are set against their neighbours.
        duels = [(it, 0, it, 1) for it in self.pairs] or [(a, 0, b, 0) for a, b in pairwise(singles)]
        self.responses = [(a.row.responses[i], b.row.responses[j]) for a, i, b, j in duels]
        self.gaps = np.array([a.rewards[i] - b.rewards[j] for a, i, b, j in duels]).reshape(-1, len(layout.heads))
        self.gaps = self.gaps / np.sqrt((self.gaps**2).sum(0) / max(1, len(duels))).clip(min=1e-12)
        #: Not centred, as which response of a pair comes first is arbitrary.
        self.correlations = self.gaps.T @ self.gaps / max(1, len(duels))
        count, taste_of_head = connected_components(self.correlations >= ALIKE)
        #: The heads, in groups that are alike; none if there is too little to tell by.
        self.tastes = [np.flatnonzero(taste_of_head == n) for n in range(count) if len(duels) >= FEWEST_TO_COMPARE]
        self.weights = np.mean([it.weights for it in seen], axis=0)
        self.heads = list(self._describe_heads())

    def collapse(self, trained_on: Sequence[Seen]) -> str | None:
        """A warning, if the heads are all alike, or the router favours the same ones throughout `trained_on`."""
        if len(self.heads) < 2 or not self.tastes:
            return None
        if len(self.tastes) == 1:
            found = f"their reward gaps all correlate at {ALIKE} or more"
        else:
            shares = np.array([[it.weights[taste].sum() for taste in self.tastes] for it in trained_on])
            if not trained_on or (leads := np.bincount(shares.argmax(1)) / len(shares)).max() < ALWAYS:
                return None
            found = (
                f"the router favours {self._names(self.tastes[leads.argmax()])} for {leads.max():.0%} of the training "
                f"examples, with {shares[:, leads.argmax()].mean():.0%} of the weight, so the rest may only fit noise"
            )
        return f"the heads have collapsed into one: {found}. {_CURE}"

    def facts(self) -> SummaryRows:
        facts = [("Heads", f"{len(self.heads)}, described on {len(self.seen):,} {self.rows} examples")]
        for head in self.heads:
            said = [f"{_shown(key, head[key])} {words}" for key, words in _SAID.items() if head[key] is not None]
            facts.append((f"  {head['head']}", "; ".join(said)))
        if alike := [self._names(taste) for taste in self.tastes if len(taste) > 1]:
            facts.append(("Distinct tastes", f"{len(self.tastes)}, as these heads are alike: {'; '.join(alike)}"))
        return facts

    def tables(self) -> dict[str, Table]:
        return {
            "What each head prefers": [
                {key.replace("_", " "): _shown(key, value) for key, value in head.items()} for head in self.heads
            ],
            "Where each head parts most from the others": list(self._dissents()),
            "Weights by context": list(self._groups(self.layout.context_column)),
            "Weights by user": list(self._groups(self.layout.user_column)),
        }

    def _names(self, heads: np.ndarray) -> str:
        return ", ".join(self.layout.heads[n] for n in heads)

    def _describe_heads(self) -> Iterator[dict[str, Any]]:
        longer = np.sign([word_count(first) - word_count(second) for first, second in self.responses])
        words, pulls = self._pulls_of_words()
        for n, name in enumerate(self.layout.heads):
            others = np.where(np.arange(len(self.weights)) == n, -np.inf, self.correlations[n])
            is_compared = len(others) > 1 and len(self.gaps) > 0
            order = np.argsort(-pulls[:, n], kind="stable")
            yield {
                "head": name,
                "weight": float(self.weights[n]),
                "accuracy": _share_positive([it.rewards[0, n] - it.rewards[1, n] for it in _untied(self.pairs)]),
                "rating_correlation": self._fit_to_ratings(n),
                "prefers_longer": _share_positive((self.gaps[:, n] * longer)[longer != 0]),
                "words_for": [words[it] for it in order[:WORDS] if pulls[it, n] > 0],
                "words_against": [words[it] for it in order[::-1][:WORDS] if pulls[it, n] < 0],
                "most_like": self.layout.heads[others.argmax()] if is_compared else None,
                "likeness": float(others.max()) if is_compared else None,
            }

    def _fit_to_ratings(self, head: int) -> float | None:
        name = self.layout.heads[head]
        both = np.array([(it.rewards[0, head], it.ratings[name]) for it in self.seen if name in it.ratings]).T
        return float(np.corrcoef(both)[0, 1]) if both.size and np.ptp(both, axis=1).all() else None

    def _pulls_of_words(self) -> tuple[list[str], np.ndarray]:
        """For each distinctive word, a z-score of how each head leans to the response that has it."""
        leads: dict[str, list[np.ndarray]] = defaultdict(list)
        for responses, gaps in zip(self.responses, self.gaps, strict=True):
            first, second = (set(re.findall(r"\w+", as_text(it, "assistant").lower())) for it in responses)
            for word in first ^ second:
                leads[word].append(gaps if word in first else -gaps)
        words = sorted(word for word in leads if len(leads[word]) >= FEWEST_USES)
        pulls = [np.sum(leads[word], axis=0) / len(leads[word]) ** 0.5 for word in words]
        return words, np.array(pulls).reshape(-1, len(self.weights))

    def _dissents(self) -> Iterator[dict[str, str]]:
        for n, name in enumerate(self.layout.heads if len(self.gaps) and len(self.heads) > 1 else ()):
            own = self.gaps[:, n]
            others = np.delete(self.gaps, n, axis=1).mean(1)
            if (own * others)[duel := int((own * others).argmin())] < 0:
                preferred, other = self.responses[duel][:: 1 if own[duel] > 0 else -1]
                yield {"head": name, "prefers": _excerpt(preferred), "to": _excerpt(other)}

    def _groups(self, column: str | None) -> Iterator[dict[str, Any]]:
        groups: dict[str, list[Seen]] = defaultdict(list)
        for it in self.seen if column else ():
            groups[text_in(it.row.meta, column) or "(none)"].append(it)
        for name, own in sorted(groups.items(), key=lambda group: -len(group[1]))[:GROUPS]:
            leads = [(it.rewards[0] - it.rewards[1]) @ it.weights for it in _untied(own)]
            weights = zip(self.layout.heads, np.mean([it.weights for it in own], axis=0), strict=True)
            yield {
                **{str(column): _excerpt(name), "examples": len(own)},
                "accuracy": _shown("accuracy", _share_positive(leads)),
                **{f"{head} weight": _shown("weight", weight) for head, weight in weights},
            }


_CURE = (
    "Either the data has one taste, and Bradley-Terry will do, or its prompts do not tell the tastes apart. "
    "Try --user-column or --context-column in stage 1, more --epochs, or a lower --router-entropy."
)
_SAID = {
    "weight": "of the weight",
    "accuracy": "right alone",
    "rating_correlation": "correlation with its ratings",
    "prefers_longer": "for the longer response",
}


def _untied(seen: Sequence[Seen]) -> list[Seen]:
    return [it for it in seen if it.row.p_first not in (None, 0.5)]


def _share_positive(values: Any) -> float | None:
    return float(np.mean(np.sign(values)) + 1) / 2 if len(values) else None


def _shown(key: str, value: Any) -> str:
    if value is None or isinstance(value, str | list):
        return value if isinstance(value, str) else ", ".join(value or ())
    return f"{value:.2f}" if key in ("likeness", "rating_correlation") else f"{value:.0%}"


def _excerpt(content: Content) -> str:
    text = as_text(content, "assistant")
    return text if len(text) <= CHARACTERS else f"{text[:CHARACTERS]}..."
