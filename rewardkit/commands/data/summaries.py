"""What the commands that join, pick and divide rows have done, in words."""

from rewardkit.reports.summaries import Summary, SummaryRows, tallied, usage

RATERS_SHOWN = 8


def aggregation(summary: Summary) -> SummaryRows:
    raters = sorted(summary["raters"], key=lambda it: it["reliability"])
    made = "{pairs:,} by {method}; {ties:,} are ties, and {with_one_vote:,} have a single vote".format(**summary)
    alpha = "not measured" if summary["alpha"] is None else f"Krippendorff's alpha {summary['alpha']:.3f}"
    facts = [("Votes", f"{summary['votes']:,}, by {len(raters):,} raters"), ("Pairs", made), ("Agreement", alpha)]
    for it in summary["kappas"]:
        facts.append((f"  {' and '.join(it['raters'])}", "Cohen's kappa {kappa:.2f} on {pairs:,} pairs".format(**it)))
    facts.append(("Reliability", f"the lowest first; {summary['raters_file']} has all"))
    said = "{reliability:.2f}, from {votes:,} votes, of which {agrees:.0%} agree with the result"
    return facts + [(f"  {it['rater']}", said.format(**it)) for it in raters[:RATERS_SHOWN]] + tallied(summary["notes"])


def division(summary: Summary) -> SummaryRows:
    rest = f"{summary['left_out']:,}" + (f", in {summary['rest']}" if summary["rest"] else "")
    return [("Kept", f"{summary['kept']:,}"), ("Left out", rest), *tallied(summary["notes"])]


def split(summary: Summary) -> SummaryRows:
    facts = [
        (name.capitalize(), f"{rows:,} rows of {summary['groups'][name]:,} {summary['unit']}")
        for name, rows in summary["rows"].items()
    ]
    return [*facts, ("Prompts in both", f"{summary['shared_prompts']:,}"), *tallied(summary["notes"])]


def listing(summary: Summary) -> SummaryRows:
    facts = [("Reward", summary["reward"]["name"]), ("Listed", "{written:,} of {pairs:,} pairs".format(**summary))]
    return facts + usage(summary["reward"]) + tallied(summary["notes"])
