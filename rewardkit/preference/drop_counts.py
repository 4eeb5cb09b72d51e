"""Counting the rows that were dropped or truncated, so that none goes unnoticed."""

from collections import Counter, defaultdict
from typing import Any

from rewardkit.core.errors import InputError

EXAMPLES = 3


class DropCounts:
    """Counts by reason, with the first few rows of each."""

    def __init__(self, prefix: str = "", skips_bad_rows: bool = False) -> None:
        self.prefix = prefix
        self.skips_bad_rows = skips_bad_rows
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, where: str) -> None:
        reason = self.prefix + reason
        self.counts[reason] += 1
        if len(self.examples[reason]) < EXAMPLES and where not in self.examples[reason]:
            self.examples[reason].append(where)

    def bad_row(self, fault: str) -> None:
        """Stop at a row that cannot be used, or count it if the user asked to go on."""
        if not self.skips_bad_rows:
            raise InputError(f"{fault} (--skip-bad-rows counts such rows and goes on.)") from None
        self.add("dropped as malformed", fault)

    def lines(self) -> list[str]:
        return [
            f"{count:,} {reason} ({'; '.join(self.examples[reason])})" for reason, count in self.counts.most_common()
        ]

    def plain(self) -> dict[str, Any]:
        return {reason: {"count": count, "examples": self.examples[reason]} for reason, count in self.counts.items()}
