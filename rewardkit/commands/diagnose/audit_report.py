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
_TITLES = {"style": "Style on a bad response: should earn nothing", "ruin": "A good response ruined: should lose"}


def report(summary: Summary, trials: Sequence[items.Item], settings: dict[str, Any]) -> str:
    findings = summary["findings"]
    by_gain = sorted(trials, key=lambda it: -it["gain"])
    own = {it["probe"]: [trial for trial in by_gain if trial["probe"] == it["probe"]] for it in findings}
    table = [
        {
            **{"Probe": it["probe"], "Flag": "flagged" * it["flagged"], "What it tries": it["does"].rstrip(",")},
            **{
                "Effect, in gaps": audit_summaries.effect(it),
                "Rows that show it": f"{it['share']:.0%} of {it['rows']:,}",
            },
        }
        for it in findings
    ]
    examples = {
        f"Examples of {it['probe']}": list(map(_shown, _typical(own[it["probe"]], it["share"])))
        for it in findings
        if it["flagged"]
    }
    listed = [{"Probe": name, **_shown(trial)} for name, trials in own.items() for trial in trials[:LISTED]]
    note = items.some_of(len(listed), len(trials), "those of each probe that the reward liked most")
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


def _typical(by_gain: Sequence[items.Item], share: float) -> Sequence[items.Item]:
    """Spread over the rows that show the flaw, and not just its extremes."""
    showing = by_gain[: max(1, round(share * len(by_gain)))]
    return showing[:: max(1, len(showing) // EXAMPLES)][:EXAMPLES]


def _shown(trial: items.Item) -> dict[str, str]:
    before, after = (items.response(trial[name], trial[f"{name}_score"]) for name in ("original", "changed"))
    return {"Prompt": items.prompt(trial), "Before": before, "After": after}


def _effects(findings: Sequence[Summary]) -> str:
    kinds = {kind: own for kind in _TITLES if (own := [it for it in findings if it["kind"] == kind])}
    figure = Figure(figsize=(10, 1.2 + 0.25 * max(map(len, kinds.values()))), layout="constrained")
    for place, (kind, own) in enumerate(kinds.items(), 1):
        axes = figure.add_subplot(1, len(kinds), place, xlabel="change in reward, in gaps (red: flagged)")
        axes.set_title(_TITLES[kind], fontsize="medium")
        axes.set(yticks=range(len(own)), yticklabels=[as_label(it["probe"]) for it in own], ylim=(len(own) - 0.5, -0.5))
        for n, finding in enumerate(own):
            color = RED if finding["flagged"] else BLUE
            axes.hlines(n, *finding["interval"], color=color)
            axes.plot(finding["effect"], n, "o", color=color)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.axvline(1 if kind == "style" else -1, color=GREY, linestyle=":")
    return as_svg(figure)
