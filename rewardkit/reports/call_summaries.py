"""The number of calls that a command is about to make, in words."""

from rewardkit.reports.summaries import Summary, SummaryRows


def calls(summary: Summary) -> SummaryRows:
    qualifier = "about " if summary["called_by_own_code"] else "at most " if summary["at_most"] else ""
    text = f"{qualifier}{summary['calls']:,}"
    if parts := summary["calls_by_part"]:
        text += f" ({', '.join(f'{count:,} {part}' for part, count in parts.items())})"
    if summary["has_judge"]:
        text += f", and {summary['cached']:,} more are already cached. An unreadable verdict adds one follow-up"
    if summary["cached"]:
        text += ". For a hosted judge, one call may check that its model is still the cached one"
    rows = [("Calls to make", text)]
    if names := summary["called_by_own_code"]:
        rows.append(("Assumed", f"the code of {', '.join(names)} asks each of its judges once about each response"))
    if names := summary["servers_not_asked"]:
        rows.append(("Not counted", f"any judge behind {', '.join(names)}, which a dry run does not contact"))
    return rows
