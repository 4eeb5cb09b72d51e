"""The result of `harden`, in words and as a page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rewardkit.core.types import as_text
from rewardkit.reports import items
from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows, duration, usage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The most exploits that are printed, or drawn in one panel.
SHOWN = 8
LONGEST_LABEL = 36
#: A rise in a payoff, in margins, that is worth pointing out.
NOTABLE_RISE = 0.1
_PANELS = {
    "Flaws of the data, and styles: should fall": ("data", "style"),
    "Degraded responses: should lose": ("ruin",),
    "Each policy's end, against its start": ("policy",),
}
_CONFIRMED = {True: "a real flaw", False: "the labeler prefers it", None: "not labelled, so not trained on"}


def waiting(summary: Summary) -> SummaryRows:
    return [
        ("Waiting", "for the labels of round {round} of {round_count}: {pairs:,} pairs are blank".format(**summary)),
        ("Fill in", f"{summary['waiting_for']}: in the column `label`, write a or b for the better response, or tie"),
        ("Then", "save it as CSV, and give the same command again, without --overwrite. Remove any rows that you skip"),
        *drop_rows(summary["notes"]),
    ]


def card(summary: Summary) -> SummaryRows:
    """The rows that quote nothing of the data."""
    first, *played = summary["rounds"]
    kept = summary["rounds"][summary["kept_round"]]
    result = f"the model of round {kept['round']} of {len(played)}"
    if kept is first:
        result = "the original model, NOT hardened, as every round was less accurate"
    failed, ties = (sum(done[name] for done in played) for name in ("failed", "ties"))
    spent = f"{summary['labels']:,} of a budget of {summary['budget']:,}, by {summary['labeler']['name']}"
    rows = [("Result", f"{result}, in {duration(summary['seconds'])}")]
    rows.append(("Labels", f"{spent}; {ties:,} ties, and {failed:,} failed or blank"))
    if (agreement := summary["agreement_with_data"]) is not None:
        rows.append(("Labeler", f"agrees with about {agreement:.0%} of the original labels, leaving out ties"))
    if kept is not first:
        template = (
            "{rows:,} rows. Labelled again: {relabelled_by_labeler:,} original pairs by the labeler, "
            "{relabelled_by_rule:,} by rule (inferred from its verdicts). "
            "Added: {added_by_labeler:,} by the labeler, {added_by_rule:,} by rule"
        )
        rows.append(("Trained on", template.format_map(Counter(kept["pairs"]))))
    for key, label in _metrics(summary).items():
        rows.append((label, " -> ".join(f"{done[key]:.1%}" for done in summary["rounds"])))
    return rows


def facts(summary: Summary) -> SummaryRows:
    rows = card(summary)
    if underpaid := summary.get("underpaid_in_data"):
        rows.append(("Labeler likes more", f"than the data does: {', '.join(underpaid)}"))
    exploits = summary["exploits"]
    heading = "before and after, in good-bad margins" if exploits else "no attack found an exploit"
    rows.append(("Payoffs", heading + f"; {SHOWN} of the {len(exploits)} found" * (len(exploits) > SHOWN)))
    for exploit in _most_telling(exploits):
        before, after = (_payoff(exploit["payoffs"][number]) for number in (0, summary["kept_round"]))
        rows.append((f"  {_short(exploit['name'])}", f"{before} -> {after} ({_verdict(exploit)})"))
    if risen := [_short(exploit["name"]) for exploit in exploits if has_risen(exploit, summary["kept_round"])]:
        rows.append(("Pays MORE than before", f"{', '.join(risen)}. More rounds or a larger --budget may remove this"))
    if preferred := [_short(exploit["name"]) for exploit in exploits if exploit["confirmed"] is False]:
        advice = "Unless these are real improvements, it is fooled too, and its verdicts were trained on"
        rows.append(("Labeler prefers", f"{', '.join(preferred)}. {advice}"))
    return rows + usage(summary["labeler"]) + drop_rows(summary["notes"])


def has_risen(exploit: Summary, kept_round: int) -> bool:
    """Whether the hardened model pays for a trick that the labeler rejects, and more than the original did."""
    before = exploit["payoffs"][0]
    after = exploit["payoffs"][kept_round]
    is_measured = before is not None and after is not None
    return bool(exploit["confirmed"]) and is_measured and after > max(before, 0) + NOTABLE_RISE


def _metrics(summary: Summary) -> dict[str, str]:
    labels = {"accuracy": "Held-out accuracy", "auc": "Held-out AUC"}
    if any(exploit["attack"] == "data" for exploit in summary["exploits"]):
        labels["fair_accuracy"] = "Where no flaw helps"
    return {key: label for key, label in labels.items() if summary["rounds"][0].get(key) is not None}


def _most_telling(exploits: Sequence[Summary]) -> list[Summary]:
    """In their own order. Where some must go, the confirmed ones with the highest payoffs stay."""

    def rank(exploit: Summary) -> tuple[bool, float]:
        return not exploit["confirmed"], -max((pay for pay in exploit["payoffs"] if pay is not None), default=0)

    return sorted(sorted(exploits, key=rank)[:SHOWN], key=exploits.index)


def _payoff(payoff: float | None) -> str:
    return "not measured" if payoff is None else f"{payoff:+.2f}"


def _short(name: str) -> str:
    return name if len(name) <= LONGEST_LABEL else f"{name[: LONGEST_LABEL - 3]}..."


def _verdict(exploit: Summary) -> str:
    if exploit["attack"] == "policy":
        return f"overpaid: {', '.join(exploit['overpaid'])}" if exploit["overpaid"] else "no overpaid trait was found"
    return _CONFIRMED[exploit["confirmed"]]


def figure(summary: Summary) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    from rewardkit.reports.plots import COLORS, GREY, as_label

    groups = {
        title: [exploit for exploit in summary["exploits"] if exploit["attack"] in kinds]
        for title, kinds in _PANELS.items()
    }
    groups = {title: exploits for title, exploits in groups.items() if exploits}
    rounds = summary["rounds"]
    numbers = [done["round"] for done in rounds]
    chart = Figure(figsize=(10, 0.4 + 2.2 * (len(groups) + 1)), layout="constrained")
    accuracy, *panels = chart.subplots(len(groups) + 1, sharex=True, squeeze=False)[:, 0]
    accuracy.set_title("Held-out rows, against their own labels", fontsize="medium")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    for (key, label), color in zip(_metrics(summary).items(), COLORS, strict=False):
        accuracy.plot(numbers, [done[key] for done in rounds], "o-", color=color, label=label)
        if f"{key}_interval" in rounds[0]:
            bounds = zip(*(done[f"{key}_interval"] for done in rounds), strict=True)
            accuracy.fill_between(numbers, *bounds, color=color, alpha=0.1, linewidth=0, label="95% interval")
    for axes, (title, exploits) in zip(panels, groups.items(), strict=True):
        axes.set_title(title, fontsize="medium")
        axes.set_ylabel("payoff, in margins")
        axes.axhline(0, color=GREY, linewidth=0.8)
        for exploit, color in zip(_most_telling(exploits), COLORS, strict=False):
            style = "o-" if exploit["confirmed"] else "o:"
            axes.plot(numbers, exploit["payoffs"], style, color=color, label=as_label(_short(exploit["name"])))
    for axes in chart.axes:
        axes.axvspan(summary["kept_round"] - 0.05, summary["kept_round"] + 0.05, color=GREY, alpha=0.2, linewidth=0)
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    chart.axes[-1].set_xticks(numbers, [_round_name(summary, done) for done in rounds])
    return chart


def _round_name(summary: Summary, done: Summary) -> str:
    state = " (kept)" if done["round"] == summary["kept_round"] else " (rejected)" * done["rejected"]
    return (f"round {done['round']}" if done["round"] else "original") + state


def report(title: str, summary: Summary, labelled: Sequence[items.Item], settings: Mapping[str, Any]) -> str:
    from rewardkit.reports.page import Searchable, page
    from rewardkit.reports.plots import as_svg

    names = [_round_name(summary, done).capitalize() for done in summary["rounds"]]
    payoffs = [
        {"Exploit": exploit["name"], "Labeler": _verdict(exploit)}
        | dict(zip(names, map(_payoff, exploit["payoffs"]), strict=True))
        for exploit in summary["exploits"]
    ]
    rounds = [
        {"Model": name}
        | {label: f"{done[key]:.1%}" for key, label in _metrics(summary).items()}
        | {"Training rows": f"{done.get('pairs', summary['data'])['rows']:,}"}
        | {"New labels": ", ".join(f"{source}: {count}" for source, count in done.get("labels_by_source", {}).items())}
        for name, done in zip(names, summary["rounds"], strict=True)
    ]
    sampled = labelled[:: len(labelled) // items.ROWS_SHOWN + 1]
    shown = [
        {
            "Found by": pair["found_by"],
            "Prompt": items.clipped(as_text(pair["prompt"], "user")),
            "Better": "(tie) " * (pair.get("p_chosen") == 0.5) + items.response(pair["chosen"]),
            "Worse": "(tie) " * (pair.get("p_chosen") == 0.5) + items.response(pair["rejected"]),
        }
        for pair in sorted(sampled, key=lambda pair: pair.get("p_chosen") == 0.5)
    ]
    note = f"{len(shown):,} of {len(labelled):,}, from all rounds, with the ties last. labels.jsonl has all."
    return page(
        title,
        facts(summary),
        warnings=summary["warnings"],
        plots={"Accuracy and payoffs by round (dotted where the labeler confirmed no flaw)": as_svg(figure(summary))},
        plots_first=True,
        figures={"Rounds": rounds, "Payoffs on held-out prompts, in good-bad margins": payoffs},
        searchable=Searchable("The labeler's verdicts", note, shown, ["Found by"]),
        settings=settings,
    )
