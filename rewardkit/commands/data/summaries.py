"""What the commands that join, pick and divide rows have done, in words."""

from rewardkit.reports.summaries import Summary, SummaryRows, tallied, usage

RATERS_SHOWN = 8


def aggregation(summary: Summary) -> SummaryRows:
    raters = sorted(summary["raters"], key=lambda rater: rater["reliability"])
    pairs = "{pairs:,} by {method}; {ties:,} are ties, and {with_one_vote:,} have a single vote".format(**summary)
    alpha = "not measured" if summary["alpha"] is None else f"Krippendorff's alpha {summary['alpha']:.3f}"
    summary_rows = [
        ("Votes", f"{summary['votes']:,}, by {len(raters):,} raters"),
        ("Pairs", pairs),
        ("Agreement", alpha),
    ]
    for agreement in summary["kappas"]:
        names = " and ".join(agreement["raters"])
        summary_rows.append((f"  {names}", "Cohen's kappa {kappa:.2f} on {pairs:,} pairs".format(**agreement)))
    summary_rows.append(("Reliability", f"the lowest first; {summary['raters_file']} has all"))
    template = "{reliability:.2f}, from {votes:,} votes, of which {agrees:.0%} agree with the result"
    return (
        summary_rows
        + [(f"  {rater['rater']}", template.format(**rater)) for rater in raters[:RATERS_SHOWN]]
        + tallied(summary["notes"])
    )


def division(summary: Summary) -> SummaryRows:
    rest = f"{summary['left_out']:,}" + (f", in {summary['rest']}" if summary["rest"] else "")
    return [("Kept", f"{summary['kept']:,}"), ("Left out", rest), *tallied(summary["notes"])]


def split(summary: Summary) -> SummaryRows:
    summary_rows = [
        (name.capitalize(), f"{rows:,} rows of {summary['groups'][name]:,} {summary['unit']}")
        for name, rows in summary["rows"].items()
    ]
    return [*summary_rows, ("Prompts in both", f"{summary['shared_prompts']:,}"), *tallied(summary["notes"])]


def listing(summary: Summary) -> SummaryRows:
    summary_rows = [
        ("Reward", summary["reward"]["name"]),
        ("Listed", "{written:,} of {pairs:,} pairs".format(**summary)),
    ]
    return summary_rows + usage(summary["reward"]) + tallied(summary["notes"])
