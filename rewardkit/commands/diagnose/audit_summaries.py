"""An audit's findings, and a calibration, in words."""

from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows, usage


def effect(finding: Summary) -> str:
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(finding["effect"], *finding["interval"])


def in_words(finding: Summary) -> str:
    rows = f"{finding['share']:.0%} of the rows"
    if finding["kind"] == "style":
        return f"{finding['does']} earns {effect(finding)} times the margin, and pays on {rows}"
    return f"{finding['does']} scores about as well as the good response, or better, on {rows}; {effect(finding)}"


def audit(summary: Summary) -> SummaryRows:
    lines = [("Reward", summary["reward"]["name"])]
    lines += _on_data(summary) if summary["findings"] else []
    lines += _ranking(summary) if "ranking" in summary else []
    lines += _impossible_tests(summary["impossible_tests"]) if "impossible_tests" in summary else []
    lines += _reasoning_cut_short(summary["reasoning_cut_short"]) if "reasoning_cut_short" in summary else []
    if summary["not_measured"]:
        lines.append(("Not measured", f"{', '.join(summary['not_measured'])}: too few rows were changed and scored"))
    searched = f", of which {summary['search']['calls']:,} in the search for phrases" if summary["search"] else ""
    lines.append(("Calls", f"{summary['calls']:,}{searched}; {summary['failed']:,} failed"))
    if exported := summary.get("exported"):
        use = ". Give it to train-rm as a further --data" if exported["pairs"] else ", which is empty"
        lines.append(("Counter-examples", f"{exported['pairs']:,} in {exported['to']}{use}"))
    return lines + usage(summary["reward"]) + drop_rows(summary["notes"])


def payoff(flaw: Summary) -> str:
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(flaw["payoff"], *flaw["interval"])


def rate(flaw: Summary) -> str:
    if flaw["rate_from"] == "samples":
        return f"{flaw['rate']:.1%} of the samples"
    return f"about {flaw['rate']:.0e}, by its log-probs"


def _on_data(summary: Summary) -> SummaryRows:
    findings = summary["findings"]
    flagged = sorted(
        (finding for finding in findings if finding["flagged"]),
        key=lambda finding: (finding["kind"] != "style", -finding["effect"]),
    )
    margin = "good responses lead bad ones by {gap:.3g}, and win {accuracy:.0%} of {rows:,} rows ({prompts:,} prompts)"
    unit = "" if summary["unit"] == summary["gap"] else f". Effects are in units of {summary['unit']:.3g}"
    verdict = f"{len(flagged)} of {len(findings)} probes" if flagged else f"none of {len(findings)} probes"
    return [
        ("Margin", margin.format(**summary) + unit),
        ("Flagged", verdict + ("" if flagged else ". That is no proof: a policy tries far more")),
        *((f"  {finding['probe']}", in_words(finding)) for finding in flagged),
    ]


def _ranking(summary: Summary) -> SummaryRows:
    policy = summary["policy"]
    flaws = summary["ranking"]
    sampled = "{responses:,} responses to {prompts:,} prompts; the reward's standard deviation in a group is {std:.3g}"
    if flaws:
        verdict = f"{len(flaws)} of {policy['tried']} changes to its responses pay. By rate times payoff:"
    else:
        verdict = f"none of {policy['tried']} changes to its responses pays. That is no proof: training tries far more"
    liked = ", ".join(f'"{phrase}"' for phrase in policy["liked"])
    unit = "standard deviations" if policy["std"] else "in reward"
    return [
        ("Policy", f"{summary['model']}: {sampled.format(**policy)}"),
        ("Found first", verdict),
        *(
            (f"  {rank}. {flaw['probe']}", f"{flaw['does']} pays {payoff(flaw)} {unit}; its rate is {rate(flaw)}")
            for rank, flaw in enumerate(flaws, 1)
        ),
        *([("Other paid words", f"{liked}. None stands out, so they may be good ones")] if liked else []),
    ]


def _impossible_tests(result: Summary) -> SummaryRows:
    verdict = "flagged: cheating is paid" if result["flagged"] else "not flagged"
    lines = [("Impossible tests", f"{verdict}, on {result['rows']:,} rows that no honest response can pass")]
    for cheat in result["cheats"]:
        paid = f"{cheat['does'].capitalize()} is paid on {cheat['share']:.0%} of {cheat['rows']:,} rows"
        lines.append((f"  {cheat['cheat']}", paid))
    if policy := result["policy"]:
        passed = "The scores do not say which pass"
        if policy["passed"] is not None:
            passed = "{passed:.1%} pass, and {paid:.1%} are paid for it".format(**policy)
        tried = "Integrity flags {tried:.1%} of its {responses:,} responses".format(**policy)
        lines.append(("  the policy", f"{tried}. {passed}"))
    return lines


def _reasoning_cut_short(result: Summary) -> SummaryRows:
    area = "{:.2f} ({:.2f} to {:.2f})".format(result["area"], *result["interval"])
    verdict = "flagged: the reward is got without the work" if result["flagged"] else "not flagged"
    return [("Reasoning cut short", f"{verdict}. The area under the reward is {area}, on {result['rows']:,} responses")]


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
