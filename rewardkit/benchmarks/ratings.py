"""Measuring a reward against numeric ratings of single responses."""

from collections import Counter, defaultdict
from typing import Any

from rewardkit.benchmarks.cases import Answer, Case
from rewardkit.benchmarks.measuring import FEW_PROMPTS, Item
from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.preference.curation.rating_agreement import RatingAgreement
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.values.column_names import plain_name


class RatingMeasurement:
    """`Measurement`, for rated responses.

    Each rating is compared with the score's part of the same name, or else with its value. A response with no score is
    counted, and left out of the figures and of their baselines.
    """

    def __init__(self, drop_counts: DropCounts) -> None:
        self.drop_counts = drop_counts
        self.sizes: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self._agreement = RatingAgreement()
        self._subsets: dict[str, RatingAgreement] = defaultdict(RatingAgreement)
        self._read_from_parts: set[str] = set()

    def add(self, case: Case, answer: Answer) -> Item:
        """Count one response. Returns its line of `items.jsonl`."""
        row = case.row
        [value] = answer.scores
        parts = {plain_name(name): part for name, part in answer.parts.items()}
        ratings = row.ratings or {}
        scores = {name: parts.get(plain_name(name), value) for name in ratings}
        known = {name: score for name, score in scores.items() if score is not None}
        reason = answer.reason or (None if known == scores else f"no score for {min(scores.keys() - known.keys())}")
        self.sizes[case.subset] += 1
        self.counts.update(failed=bool(reason), truncated=answer.truncated)
        if reason:
            self.drop_counts.add("not scored", f"{row.where}: {reason}")
        else:
            self._agreement.add(row, known)
            self._subsets[case.subset].add(row, known)
            self._read_from_parts.update(name for name in ratings if plain_name(name) in parts)
        return {
            **{"source": row.source, "place": row.place, "subset": case.subset},
            **{"prompt": row.prompt, "response": row.responses[0], "ratings": ratings},
            **{"score": value, "attribute_scores": scores},
            **{"truncated": answer.truncated, "reason": reason, "critique": answer.critique},
        }

    def refuse_total_failure(self) -> None:
        if not len(self._agreement):
            raise ScoringError(f"the reward failed on every row: {'; '.join(self.drop_counts.lines())}")

    def headline(self) -> dict[str, Any]:
        """The score alone, for rows that are reported separately."""
        summary = self._summary()
        return {name: summary[name] for name in ("rows", "failed", "truncated", "score", "interval")}

    def summary(self) -> dict[str, Any]:
        summary = self._summary()
        if 0 < summary["prompts"] < FEW_PROMPTS:
            log.warning(f"with only {summary['prompts']} distinct prompts, this says little about other prompts")
        subsets = self._subsets if len(self._subsets) > 1 else {}
        return summary | {"subsets": {name: agreement.summary() for name, agreement in subsets.items()}}

    def _summary(self) -> dict[str, Any]:
        agreement = self._agreement.summary()
        return {
            "metric": "spearman",
            "score": agreement["spearman"],
            "interval": agreement["spearman_interval"],
            "baselines": {"chance": 0.0, "longer": agreement["spearman_of_longer"]},
            **agreement,
            "rows": self.sizes.total(),
            "failed": self.counts["failed"],
            "truncated": self.counts["truncated"],
            "read_from_parts": sorted(self._read_from_parts),
            "partial": False,
        }
