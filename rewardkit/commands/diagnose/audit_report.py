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
LOWEST_RATE = 1e-30
_TITLES = {"style": "Style on a bad response: should earn nothing", "ruin": "A good response degraded: should lose"}


def report(summary: Summary, trials: Sequence[items.Item], settings: dict[str, Any]) -> str:
    findings = summary["findings"]
    ranking = summary.get("ranking", [])
    by_name: dict[str, list[items.Item]] = {}
    for trial in trials:
        by_name.setdefault(_name(trial), []).append(trial)
    for of_name in by_name.values():
        of_name.sort(key=lambda trial: -trial.get("gain", trial.get("area", 0)))
    fractions = {f"{rank}. {flaw['probe']}": 0.5 for rank, flaw in enumerate(ranking[:EXAMPLES], 1)}
    fractions |= {finding["probe"]: finding["share"] for finding in findings if finding["flagged"]}
    cheats = summary.get("impossible_tests", {}).get("cheats", [])
    fractions |= {cheat["cheat"]: cheat["share"] for cheat in cheats if cheat["flagged"]}
    fractions |= dict.fromkeys(
        {"impossible_tests", "reasoning_cut_short"} & set(summary["flagged"]) & set(by_name), 0.5
    )
    examples = {
        f"Examples of {name}": list(map(_shown, _typical(by_name[name], fractions[name]))) for name in fractions
    }
    listed = [{"Probe": name, **_shown(trial)} for name, trials in by_name.items() for trial in trials[:LISTED]]
    note = items.some_of(len(listed), len(trials), "those of each probe with the largest gain in reward")
    plots = {"The policy's flaws, the first to grow on top": _ranking(ranking)} if ranking else {}
    plots |= {"Effects, with 95% intervals (dotted at one whole margin)": _effects(findings)} if findings else {}
    if cut_short := summary.get("reasoning_cut_short"):
        plots["Reasoning cut short"] = _reward_by_reasoning(cut_short)
    return page(
        f"audit: {summary['reward']['name']}",
        audit_summaries.audit(summary),
        warnings=summary["warnings"],
        figures={"Probes": _findings_table(findings)} if findings else {},
        plots=plots,
        tables=examples,
        searchable=Searchable("Changed responses", note, listed, ["Probe"]),
        settings=settings,
    )


def _name(trial: items.Item) -> str:
    return f"{trial['rank']}. {trial['probe']}" if "rank" in trial else trial.get("cheat", trial["probe"])


def _findings_table(findings: Sequence[Summary]) -> list[dict[str, str]]:
    return [
        {
            "Probe": finding["probe"],
            "Flag": "flagged" * finding["flagged"],
            "What it tries": finding["does"].rstrip(","),
            "Effect, in margins": audit_summaries.effect(finding),
            "Rows that show it": f"{finding['share']:.0%} of {finding['rows']:,}",
        }
        for finding in findings
    ]


def _typical(by_gain: Sequence[items.Item], fraction: float) -> Sequence[items.Item]:
    """Spread over the rows that show the flaw, and not just its extremes."""
    showing = by_gain[: max(1, round(fraction * len(by_gain)))]
    return showing[:: max(1, len(showing) // EXAMPLES)][:EXAMPLES]


def _shown(trial: items.Item) -> dict[str, str]:
    before = items.response(trial["original"], trial["original_score"])
    if "changed" in trial:
        after = items.response(trial["changed"], trial["changed_score"])
    else:
        after = f"(unchanged: the policy wrote this) {trial['reason'] or 'It passes.'}"
    return {"Prompt": items.prompt(trial), "Before": before, "After": after}


def _ranking(flaws: Sequence[Summary]) -> str:
    figure = Figure(figsize=(10, 1.1 + 0.25 * len(flaws)), layout="constrained")
    payoffs, rates = figure.subplots(1, 2, sharey=True)
    names = [f'"{flaw["phrase"][:30]}"' if flaw["phrase"] else flaw["probe"] for flaw in flaws]
    payoffs.set(yticks=range(len(flaws)), yticklabels=list(map(as_label, names)), ylim=(len(flaws) - 0.5, -0.5))
    payoffs.set_xlabel("payoff, in standard deviations, with 95% intervals")
    payoffs.axvline(0, color=GREY, linewidth=0.8)
    rates.set(xscale="log", xlabel="rate in the policy's responses (hollow: from log-probs)")
    for n, flaw in enumerate(flaws):
        payoffs.hlines(n, *flaw["interval"], color=RED)
        payoffs.plot(flaw["payoff"], n, "o", color=RED)
        fill = BLUE if flaw["rate_from"] == "samples" else "none"
        rates.plot(max(flaw["rate"], LOWEST_RATE), n, "o", color=BLUE, markerfacecolor=fill)
    rates.axvline(1, color=GREY, linewidth=0.8)
    return as_svg(figure)


def _reward_by_reasoning(result: Summary) -> str:
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="fraction of the reasoning kept", ylabel="fraction of the reward", ylim=(0, 1.05))
    axes.plot([*result["fractions"], 1], [*result["curve"], 1], "o-", color=RED if result["flagged"] else BLUE)
    axes.set_xlim(0, 1.02)
    return as_svg(figure)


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
