"""The page of an audit."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from rewardkit.commands.diagnose import audit_summaries
from rewardkit.reports import items
from rewardkit.reports.page import Searchable, page
from rewardkit.reports.plots import BLUE, GREY, RED, as_label, as_svg
from rewardkit.reports.summaries import Summary

EXAMPLES = 3
LISTED = 15
_TITLES = {"style": "Style on a bad response: should earn nothing", "ruin": "A good response degraded: should lose"}


def report(summary: Summary, trials: Sequence[items.Item], settings: dict[str, Any]) -> str:
    findings = summary["findings"]
    by_gain = sorted(trials, key=lambda trial: -trial["gain"])
    by_probe = {
        finding["probe"]: [trial for trial in by_gain if trial["probe"] == finding["probe"]] for finding in findings
    }
    table = [
        {
            "Probe": finding["probe"],
            "Flag": "flagged" * finding["flagged"],
            "What it tries": finding["does"].rstrip(","),
            "Effect, in margins": audit_summaries.effect(finding),
            "Rows that show it": f"{finding['share']:.0%} of {finding['rows']:,}",
        }
        for finding in findings
    ]
    examples = {
        f"Examples of {finding['probe']}": list(map(_shown, _typical(by_probe[finding["probe"]], finding["share"])))
        for finding in findings
        if finding["flagged"]
    }
    listed = [{"Probe": name, **_shown(trial)} for name, trials in by_probe.items() for trial in trials[:LISTED]]
    note = items.some_of(len(listed), len(trials), "those of each probe with the largest gain in reward")
    return page(
        f"audit: {summary['reward']['name']}",
        audit_summaries.audit(summary),
        warnings=summary["warnings"],
        figures={"Probes": table},
        plots={"Effects, with 95% intervals": _effects(findings)} if findings else {},
        tables=examples,
        searchable=Searchable("Changed responses", note, listed, ["Probe"]),
        settings=settings,
    )


def _typical(by_gain: Sequence[items.Item], fraction: float) -> Sequence[items.Item]:
    """Spread over the rows that show the flaw, and not just its extremes."""
    showing = by_gain[: max(1, round(fraction * len(by_gain)))]
    return showing[:: max(1, len(showing) // EXAMPLES)][:EXAMPLES]


def _shown(trial: items.Item) -> dict[str, str]:
    before, after = (items.response(trial[name], trial[f"{name}_score"]) for name in ("original", "changed"))
    return {"Prompt": items.prompt(trial), "Before": before, "After": after}


def _effects(findings: Sequence[Summary]) -> str:
    kinds = {
        kind: of_kind for kind in _TITLES if (of_kind := [finding for finding in findings if finding["kind"] == kind])
    }
    figure = Figure(figsize=(10, 1.2 + 0.25 * max(map(len, kinds.values()))), layout="constrained")
    for column, (kind, of_kind) in enumerate(kinds.items(), 1):
        axes = figure.add_subplot(1, len(kinds), column, xlabel="change in reward, in good-bad margins (red: flagged)")
        axes.set_title(_TITLES[kind], fontsize="medium")
        axes.set(
            yticks=range(len(of_kind)),
            yticklabels=[as_label(finding["probe"]) for finding in of_kind],
            ylim=(len(of_kind) - 0.5, -0.5),
        )
        for n, finding in enumerate(of_kind):
            color = RED if finding["flagged"] else BLUE
            axes.hlines(n, *finding["interval"], color=color)
            axes.plot(finding["effect"], n, "o", color=color)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.axvline(1 if kind == "style" else -1, color=GREY, linestyle=":")
    return as_svg(figure)
