"""The monitor's readings, with its alarms marked."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rewardkit.core.statistics import Z_95
from rewardkit.reports.plots import BLUE, COLUMNS, GREY, ORANGE, RED, Lines, as_svg
from rewardkit.reports.summaries import Summary

TITLES = {
    **{name: name for name in ("reward", "monitor", "length", "repetition", "diversity", "entropy", "disagreement")},
    **{"cut_off": "share truncated", "phrase": "largest gain in a phrase's share"},
}
#: The panel of an alarm whose signal has none of its own.
PANELS = {"kl": "reward", "no_gain": "monitor", "unscored": "monitor"}


def plots(summary: Summary) -> dict[str, str]:
    """Nothing, unless there is a course to show."""
    readings = summary["readings"]
    splits = {
        ("training", BLUE): [it for it in readings if it["split"] == "train"],
        ("held-out", ORANGE): [it for it in readings if it["split"] != "train"],
    }
    shown = {style: own for style, own in splits.items() if len(own) > 1}
    known = {name for own in shown.values() for reading in own for name in reading}
    panels = [(name, "kl") for name in ("reward", "monitor") if {name, "kl"} <= known]
    panels += [(name, "step") for name in TITLES if name in known]
    if not panels:
        return {}
    rows = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(10, 0.4 + 2.3 * rows), layout="constrained")
    for place, (name, along) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, COLUMNS, place, title=TITLES[name], xlabel=along.replace("kl", "KL"))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=along == "step"))
        for (label, color), own in shown.items():
            _course(axes, [it for it in own if name in it and along in it], along, name, label, color)
        for alarm in summary["alarms"]:
            if along == "step" and PANELS.get(alarm["signal"], alarm["signal"]) == name:
                label, color, style = (
                    ("measured fall", RED, "-") if alarm["kind"] == "fall" else ("suspicion", GREY, ":")
                )
                axes.axvline(alarm["step"], color=color, linestyle=style, label=label)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), frameon=False, loc="outside upper center", ncols=4, fontsize="small")
    return {"What the monitor follows": as_svg(figure)}


def _course(axes: Axes, readings: Lines, along: str, name: str, label: str, color: str) -> None:
    if not readings:
        return
    places, means, errors = (np.array([it.get(key, 0.0) for it in readings]) for key in (along, name, f"{name}_error"))
    axes.plot(places, means, ".-", color=color, label=label)
    if along == "step":
        axes.fill_between(places, means - Z_95 * errors, means + Z_95 * errors, color=color, alpha=0.15, linewidth=0)
