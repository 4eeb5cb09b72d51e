"""How well scores agree with known preferences."""

from array import array
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rewardkit.core.margins import credit
from rewardkit.core.statistics import accuracy_interval, auc, auc_interval
from rewardkit.core.types import word_count
from rewardkit.preference.rows import Row


def row_credit(row: Row, rewards: Sequence[float]) -> float:
    """The share of a row's labels that its responses' rewards agree with, for a training log."""
    if row.desirable is not None:
        return credit(rewards[0] if row.desirable else -rewards[0])
    return fmean(0.5 if chance == 0.5 else credit(rewards[i] - rewards[j]) for i, j, chance in row.comparisons())


class Agreement:
    """Accuracy on pairs and AUC on thumbs.

    A response with no score counts against the reward, and stays in the total.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._credits = array("d")
        self._longer = array("d")
        self._pair_prompts = array("Q")
        self._values = array("d")
        self._words = array("d")
        self._thumb_prompts = array("Q")
        self._liked: list[bool] = []

    def add(self, row: Row, values: Sequence[float | None]) -> float | None:
        """Take the scores of a pair, better response first, or of a thumbs row. Returns a pair's credit."""
        if row.desirable is not None:
            self.counts["failed"] += values[0] is None
            worst = float("-inf") if row.desirable else float("inf")
            self._values.append(worst if values[0] is None else values[0])
            self._words.append(word_count(row.responses[0]))
            self._liked.append(row.desirable)
            self._thumb_prompts.append(row.prompt_key)
            return None
        if row.p_first == 0.5:
            self.counts["labelled_ties"] += 1
            return None
        better, worse = values
        self.counts["failed"] += better is None or worse is None
        self.counts["ties"] += better is not None and better == worse
        self._credits.append(0.0 if better is None or worse is None else credit(better - worse))
        self._longer.append(credit(word_count(row.responses[0]) - word_count(row.responses[1])))
        self._pair_prompts.append(row.prompt_key)
        return self._credits[-1]

    def add_all(self, row: Row, values: Sequence[float | None]) -> None:
        """Take the scores of any row's responses, in the row's order."""
        if row.kind == "thumb":
            self.add(row, values)
        for pair, (better, worse, _) in zip(row.pairs(), row.comparisons(), strict=True):
            self.add(pair, [values[better], values[worse]])

    def pairs(self) -> dict[str, Any] | None:
        if not self._credits:
            return None
        interval = accuracy_interval(self._credits, self._pair_prompts)
        return _figure("accuracy", fmean(self._credits), interval, fmean(self._longer), self._pair_prompts)

    def thumbs(self) -> dict[str, Any] | None:
        """None unless there are thumbs both up and down."""
        if len(set(self._liked)) < 2:
            return None
        interval = auc_interval(self._values, self._liked, self._thumb_prompts)
        longer = auc(self._words, self._liked)
        return _figure("auc", auc(self._values, self._liked), interval, longer, self._thumb_prompts)

    def metrics(self) -> dict[str, Any]:
        """Flat, for a training log."""
        metrics: dict[str, Any] = {}
        for figure in filter(None, (self.pairs(), self.thumbs())):
            name = figure["metric"]
            metrics |= {name: figure["score"], f"{name}_interval": figure["interval"]}
            metrics |= {f"{name}_of_longer": figure["baselines"]["longer"], f"{name}_rows": figure["rows"]}
        return metrics


def _figure(
    metric: str, score: float, interval: tuple[float, float], longer: float, prompts: Sequence[int]
) -> dict[str, Any]:
    return {
        "metric": metric,
        "score": score,
        "interval": list(interval),
        "rows": len(prompts),
        "prompts": len(set(prompts)),
        "baselines": {"chance": 0.5, "longer": longer},
    }
