"""The result of a dry run of a command that trains nothing."""

from typing import Any

from rewardkit.judges.counting import CallCount
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.reports import call_summaries
from rewardkit.reports.summaries import SummaryRows, drop_rows


def dry_run(calls: CallCount, drop_counts: DropCounts) -> tuple[dict[str, Any], SummaryRows]:
    """The summary and the printed rows of a dry run. Use it as `Result(*dry_run(calls, drop_counts))`."""
    summary = {"dry_run": True, **calls.summary(), "notes": drop_counts.plain()}
    checked = ("Dry run", "the data and settings were checked, and nothing was sent or written")
    return summary, [checked, *call_summaries.calls(summary), *drop_rows(summary["notes"])]
