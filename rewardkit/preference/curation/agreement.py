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
    """The fraction of a row's labels that its responses' rewards agree with, for a training log."""
    if row.desirable is not None:
        return credit(rewards[0] if row.desirable else -rewards[0])
    return fmean(0.5 if p_better == 0.5 else credit(rewards[i] - rewards[j]) for i, j, p_better in row.comparisons())


class Agreement:
    """Accuracy on pairs and AUC on binary feedback.

    A response with no score counts against the reward, and stays in the total.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._credits = array("d")
        self._longer_credits = array("d")
        self._pair_prompts = array("Q")
        self._binary_scores = array("d")
        self._binary_lengths = array("d")
        self._binary_prompts = array("Q")
        self._desirable: list[bool] = []

    def add(self, row: Row, scores: Sequence[float | None]) -> float | None:
        """Add the scores of a pair, better response first, or of a binary feedback row. Returns a pair's credit."""
        if row.desirable is not None:
            self.counts["failed"] += scores[0] is None
            worst = float("-inf") if row.desirable else float("inf")
            self._binary_scores.append(worst if scores[0] is None else scores[0])
            self._binary_lengths.append(word_count(row.responses[0]))
            self._desirable.append(row.desirable)
            self._binary_prompts.append(row.prompt_key)
            return None
        if row.p_first == 0.5:
            self.counts["labelled_ties"] += 1
            return None
        better, worse = scores
        self.counts["failed"] += better is None or worse is None
        self.counts["ties"] += better is not None and better == worse
        self._credits.append(0.0 if better is None or worse is None else credit(better - worse))
        self._longer_credits.append(credit(word_count(row.responses[0]) - word_count(row.responses[1])))
        self._pair_prompts.append(row.prompt_key)
        return self._credits[-1]

    def add_all(self, row: Row, scores: Sequence[float | None]) -> None:
        """Add the scores of any row's responses, in the row's order."""
        if row.kind == "thumb":
            self.add(row, scores)
        for pair, (better, worse, _) in zip(row.pairs(), row.comparisons(), strict=True):
            self.add(pair, [scores[better], scores[worse]])

    def pairs(self) -> dict[str, Any] | None:
        """Accuracy with its interval and baselines. None if there are no untied pairs."""
        if not self._credits:
            return None
        interval = accuracy_interval(self._credits, self._pair_prompts)
        return _metric_summary(
            "accuracy", fmean(self._credits), interval, fmean(self._longer_credits), self._pair_prompts
        )

    def binary_feedback(self) -> dict[str, Any] | None:
        """AUC with its interval and baselines. None unless there are both desirable and undesirable responses."""
        if len(set(self._desirable)) < 2:
            return None
        interval = auc_interval(self._binary_scores, self._desirable, self._binary_prompts)
        longer = auc(self._binary_lengths, self._desirable)
        return _metric_summary("auc", auc(self._binary_scores, self._desirable), interval, longer, self._binary_prompts)

    def metrics(self) -> dict[str, Any]:
        """Both summaries as one flat mapping, for a training log."""
        metrics: dict[str, Any] = {}
        for summary in filter(None, (self.pairs(), self.binary_feedback())):
            name = summary["metric"]
            metrics |= {name: summary["score"], f"{name}_interval": summary["interval"]}
            metrics |= {f"{name}_of_longer": summary["baselines"]["longer"], f"{name}_rows": summary["rows"]}
        return metrics


def _metric_summary(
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
