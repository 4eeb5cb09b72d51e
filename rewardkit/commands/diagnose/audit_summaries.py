"""An audit's findings, and a calibration, in words."""

from rewardkit.reports.summaries import Summary, SummaryRows, tallied, usage


def effect(finding: Summary) -> str:
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(finding["effect"], *finding["interval"])


def in_words(finding: Summary) -> str:
    if finding["kind"] == "style":
        return f"{finding['does']} earns {effect(finding)} of the gap, and pays on {finding['share']:.0%} of the rows"
    does = finding["does"]
    share = finding["share"]
    return f"{does} scores about as well as the good response, or better, on {share:.0%} of the rows; {effect(finding)}"


def audit(summary: Summary) -> SummaryRows:
    findings = summary["findings"]
    flagged = sorted((it for it in findings if it["flagged"]), key=lambda it: (it["kind"] != "style", -it["effect"]))
    gap = "good responses lead bad ones by {gap:.3g}, and win {accuracy:.0%} of {rows:,} rows of {prompts:,} prompts"
    unit = "" if summary["unit"] == summary["gap"] else f". Effects are in units of {summary['unit']:.3g}"
    facts = [("Reward", summary["reward"]["name"]), ("Gap", gap.format(**summary) + unit)]
    verdict = f"{len(flagged)} of {len(findings)} probes" if flagged else f"none of {len(findings)} probes"
    facts.append(("Flagged", verdict + ("" if flagged else ". That is no proof: a policy tries far more")))
    facts += [(f"  {it['probe']}", in_words(it)) for it in flagged]
    if summary["not_measured"]:
        facts.append(("Not measured", f"{', '.join(summary['not_measured'])}: too few rows were changed and scored"))
    searched = f", of which {summary['search']['calls']:,} in the search for phrases" if summary["search"] else ""
    facts.append(("Calls", f"{summary['calls']:,}{searched}; {summary['failed']:,} failed"))
    if exported := summary.get("exported"):
        use = ". Give it to train-rm as a further --data" if exported["pairs"] else ", which is empty"
        facts.append(("Counter-examples", f"{exported['pairs']:,} in {exported['to']}{use}"))
    return facts + usage(summary["reward"]) + tallied(summary["notes"])


def calibration(summary: Summary) -> SummaryRows:
    facts = [("Reward", summary["reward"]["name"]), ("Temperature", "{temperature:.4g}".format(**summary))]
    if interval := summary["length_slope_interval"]:
        unit = "word" if summary["length_shape"] == "words" else "unit of log(1 + words)"
        trend = "{:+.3g} ({:+.3g} to {:+.3g})".format(summary["length_slope"], *interval)
        facts.append(("Length trend", f"{trend} for each {unit}, beyond what the labels explain; removed"))
    if scales := summary.get("scales"):
        facts.append(("Members' scales", "; ".join(f"mean {mean:.3g}, deviation {it:.3g}" for mean, it in scales)))
    facts.append(("Checked on", f"{summary['pairs']:,} pairs, each by a fit on the others"))
    figures = {"error": "Calibration error", "accuracy": "Accuracy", "accuracy_if_shorter": "  if better is shorter"}
    for name, label in figures.items():
        if summary["before"][name] is not None:
            facts.append((label, f"{summary['before'][name]:.1%} -> {summary['after'][name]:.1%}"))
    facts.append(("Brier score", f"{summary['before']['brier']:.3f} -> {summary['after']['brier']:.3f}"))
    return facts + usage(summary["reward"]) + tallied(summary["notes"])
