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
    "cut_off": "fraction truncated",
    "phrase": "largest gain in a phrase's frequency",
}
#: The panel of an alarm whose signal has none of its own.
PANELS = {"kl": "reward", "no_gain": "monitor", "unscored": "monitor"}


def plots(summary: Summary) -> dict[str, str]:
    """The monitor's figure by its heading. Empty unless some split has at least two readings."""
    readings = summary["readings"]
    splits = {
        ("training", BLUE): [reading for reading in readings if reading["split"] == "train"],
        ("held-out", ORANGE): [reading for reading in readings if reading["split"] != "train"],
    }
    plotted = {style: series for style, series in splits.items() if len(series) > 1}
    signals = {name for series in plotted.values() for reading in series for name in reading}
    panels = [(name, "kl") for name in ("reward", "monitor") if {name, "kl"} <= signals]
    panels += [(name, "step") for name in TITLES if name in signals]
    if not panels:
        return {}
    rows = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(10, 0.4 + 2.3 * rows), layout="constrained")
    for index, (name, x_key) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, COLUMNS, index, title=TITLES[name], xlabel=x_key.replace("kl", "KL"))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_key == "step"))
        for (label, color), series in plotted.items():
            points = [reading for reading in series if name in reading and x_key in reading]
            _plot_series(axes, points, x_key, name, label, color)
        for alarm in summary["alarms"]:
            if x_key == "step" and PANELS.get(alarm["signal"], alarm["signal"]) == name:
                label, color, style = (
                    ("measured fall", RED, "-") if alarm["kind"] == "fall" else ("suspicion", GREY, ":")
                )
                axes.axvline(alarm["step"], color=color, linestyle=style, label=label)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), frameon=False, loc="outside upper center", ncols=4, fontsize="small")
    return {"What the monitor follows": as_svg(figure)}


def _plot_series(axes: Axes, readings: Lines, x_key: str, name: str, label: str, color: str) -> None:
    if not readings:
        return
    keys = (x_key, name, f"{name}_error")
    x, means, errors = (np.array([reading.get(key, 0.0) for reading in readings]) for key in keys)
    axes.plot(x, means, ".-", color=color, label=label)
    if x_key == "step":
        axes.fill_between(x, means - Z_95 * errors, means + Z_95 * errors, color=color, alpha=0.15, linewidth=0)
