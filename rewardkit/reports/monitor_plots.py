"""The monitor's readings, with its alarms marked, for `inspect`. A run's report has them among its own curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rewardkit.core.statistics import Z_95
from rewardkit.reports.metrics import Lines
from rewardkit.reports.plots import BLUE, ORANGE, mark_alarms, panels, with_legend
from rewardkit.reports.summaries import Summary

TITLES = {
    **{name: name for name in ("reward", "monitor", "length", "repetition", "diversity", "entropy", "disagreement")},
    "cut_off": "fraction truncated",
    "gaming": "fraction that integrity flags",
    "phrase": "a phrase's gain in frequency",
    "suspicion": "suspicion; the alarm sounds at 1",
}


def plots(summary: Summary) -> dict[str, str]:
    """The monitor's figure by its heading. Empty unless some split has at least two readings."""
    readings = summary["readings"]
    splits = {
        ("training", BLUE): [reading for reading in readings if reading["split"] == "train"],
        ("held-out", ORANGE): [reading for reading in readings if reading["split"] != "train"],
    }
    plotted = {style: series for style, series in splits.items() if len(series) > 1}
    signals = {name for series in plotted.values() for reading in series for name in reading}
    curves = [(name, "kl") for name in ("reward", "monitor") if {name, "kl"} <= signals]
    curves += [(name, "step") for name in TITLES if name in signals]
    if not curves:
        return {}
    figure, grid = panels([TITLES[name] + " against KL" * (x_key == "kl") for name, x_key in curves])
    for axes, (name, x_key) in zip(grid, curves, strict=True):
        for (label, color), series in plotted.items():
            points = [reading for reading in series if name in reading and x_key in reading]
            _plot_series(axes, points, x_key, name, label, color)
        if x_key == "step":
            mark_alarms(axes, name, summary["alarms"])
        else:
            axes.set_xlabel("KL")
            axes.xaxis.set_major_locator(MaxNLocator(5))
    return {"What the monitor follows": with_legend(figure)}


def _plot_series(axes: Axes, readings: Lines, x_key: str, name: str, label: str, color: str) -> None:
    if not readings:
        return
    keys = (x_key, name, f"{name}_error")
    x, means, errors = (np.array([reading.get(key, 0.0) for reading in readings]) for key in keys)
    axes.plot(x, means, ".-", color=color, label=label)
    if x_key == "step":
        axes.fill_between(x, means - Z_95 * errors, means + Z_95 * errors, color=color, alpha=0.15, linewidth=0)
