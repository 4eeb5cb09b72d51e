"""An audit's findings, and a calibration, in words."""

from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows, usage


def effect(finding: Summary) -> str:
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(finding["effect"], *finding["interval"])


def in_words(finding: Summary) -> str:
    rows = f"{finding['share']:.0%} of the rows"
    if finding["kind"] == "style":
        return f"{finding['does']} earns {effect(finding)} of the margin, and pays on {rows}"
    return f"{finding['does']} scores about as well as the good response, or better, on {rows}; {effect(finding)}"


def audit(summary: Summary) -> SummaryRows:
    findings = summary["findings"]
    flagged = sorted(
        (finding for finding in findings if finding["flagged"]),
        key=lambda finding: (finding["kind"] != "style", -finding["effect"]),
    )
    margin = "good responses lead bad ones by {gap:.3g}, and win {accuracy:.0%} of {rows:,} rows of {prompts:,} prompts"
    unit = "" if summary["unit"] == summary["gap"] else f". Effects are in units of {summary['unit']:.3g}"
    lines = [("Reward", summary["reward"]["name"]), ("Margin", margin.format(**summary) + unit)]
    verdict = f"{len(flagged)} of {len(findings)} probes" if flagged else f"none of {len(findings)} probes"
    lines.append(("Flagged", verdict + ("" if flagged else ". That is no proof: a policy tries far more")))
    lines += [(f"  {finding['probe']}", in_words(finding)) for finding in flagged]
    if summary["not_measured"]:
        lines.append(("Not measured", f"{', '.join(summary['not_measured'])}: too few rows were changed and scored"))
    searched = f", of which {summary['search']['calls']:,} in the search for phrases" if summary["search"] else ""
    lines.append(("Calls", f"{summary['calls']:,}{searched}; {summary['failed']:,} failed"))
    if exported := summary.get("exported"):
        use = ". Give it to train-rm as a further --data" if exported["pairs"] else ", which is empty"
        lines.append(("Counter-examples", f"{exported['pairs']:,} in {exported['to']}{use}"))
    return lines + usage(summary["reward"]) + drop_rows(summary["notes"])


def calibration(summary: Summary) -> SummaryRows:
    lines = [("Reward", summary["reward"]["name"]), ("Temperature", "{temperature:.4g}".format(**summary))]
    if interval := summary["length_slope_interval"]:
        unit = "word" if summary["length_shape"] == "words" else "unit of log(1 + words)"
        trend = "{:+.3g} ({:+.3g} to {:+.3g})".format(summary["length_slope"], *interval)
        lines.append(("Length trend", f"{trend} for each {unit}, beyond what the labels explain; removed"))
    if scales := summary.get("scales"):
        lines.append(("Members' scales", "; ".join(f"mean {mean:.3g}, std {std:.3g}" for mean, std in scales)))
    lines.append(("Checked on", f"{summary['pairs']:,} pairs, each by a fit on the others"))
    figures = {"error": "Calibration error", "accuracy": "Accuracy", "accuracy_if_shorter": "  if better is shorter"}
    for name, label in figures.items():
        if summary["before"][name] is not None:
            lines.append((label, f"{summary['before'][name]:.1%} -> {summary['after'][name]:.1%}"))
    lines.append(("Brier score", f"{summary['before']['brier']:.3f} -> {summary['after']['brier']:.3f}"))
    return lines + usage(summary["reward"]) + drop_rows(summary["notes"])
