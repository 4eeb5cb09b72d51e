"""Plots as SVG text. Figures are made without pyplot, which would disturb a notebook's."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from rewardkit.reports.metrics import Lines, evaluation_sets, of_set, plotted_keys
from rewardkit.reports.summaries import by_length

BLUE = "#2563a8"
ORANGE = "#d9700f"
RED = "#b23b3b"
GREY = "#777777"
#: The panel of an alarm whose signal has none of its own.
ALARM_PANELS = {"kl": "reward", "no_gain": "monitor", "unscored": "monitor"}
COLUMNS = 3
COLORS = (BLUE, ORANGE, "#2a8c5a", "#8e4ba8", RED, "#7a6a1e", "#1a9bb0", "#d0569b")


def as_svg(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    stream = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables beside a plot have every name in full
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()


def panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """A grid of plots against the step."""
    rows = max(1, math.ceil(len(titles) / COLUMNS))
    figure = Figure(figsize=(10, 0.4 + 2.2 * rows), layout="constrained")
    for index, title in enumerate(titles, 1):
        axes = figure.add_subplot(rows, COLUMNS, index, title=as_label(title), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.ticklabel_format(axis="y", scilimits=(-3, 5))
    return figure, figure.axes


def with_legend(figure: Figure) -> str:
    """As SVG, with one legend for all panels."""
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    if named := [line for label, line in lines.items() if not str(label).startswith("_")]:
        figure.legend(handles=named, frameon=False, loc="outside upper center", ncols=4, fontsize="small")
    return as_svg(figure)


def mark_alarms(axes: Axes, name: str, alarms: Lines) -> None:
    for alarm in alarms:
        is_its_score = name == "suspicion" and alarm.get("score")
        if is_its_score or ALARM_PANELS.get(alarm["signal"], alarm["signal"]) == name:
            label, color, style = ("measured fall", RED, "-") if alarm["kind"] == "fall" else ("suspicion", RED, ":")
            axes.axvline(alarm["step"], color=color, linestyle=style, label=label)


def _points(lines: Lines, name: str) -> Lines:
    return [line for line in lines if isinstance(line.get(name), int | float)]


def _plot_steps(axes: Axes, metrics: Lines, name: str, color: str, label: str) -> None:
    """A moving average, over the values themselves in a paler shade."""
    if not (points := _points(metrics, name)):
        return
    series = np.array([(point["step"], point[name]) for point in points], float)
    window = 1 if name == "learning_rate" else len(points) // 15
    if window > 1:
        axes.plot(*series.T, color=color, alpha=0.2, linewidth=0.8)
        sums = np.cumsum([(0, 0), *series], axis=0)
        series = (sums[window:] - sums[:-window]) / window
    axes.plot(*series.T, "." if len(series) == 1 else "-", color=color, label=label)


def _plot_evaluations(axes: Axes, evaluations: Lines, name: str, color: str, label: str) -> None:
    if not (points := _points(evaluations, name)):
        return
    steps = [point["step"] for point in points]
    axes.plot(steps, [point[name] for point in points], "o-", color=color, markersize=4, label=label)
    bars = [(point["step"], *interval) for point in points if (interval := point.get(f"{name}_interval"))]
    if bars := [bar for bar in bars if None not in bar]:
        axes.vlines(*zip(*bars, strict=True), color=color, alpha=0.35, linewidth=2)


def training_curves(metrics: Lines, evaluations: Lines, alarms: Lines = (), readings: Lines = ()) -> str:
    """A panel for each metric. The monitor's `readings` add the rewards against KL."""
    names = plotted_keys(metrics, evaluations)
    measured = _points(readings, "kl")
    against_kl = [name for name in ("reward", "monitor") if len(_points(measured, name)) > 1]
    figure, grid = panels(names + [f"{name} against KL" for name in against_kl])
    sets = {name: [of_set(line, name) for line in evaluations] for name in evaluation_sets(*evaluations)}
    for axes, name in zip(grid, names, strict=False):
        _plot_steps(axes, metrics, name, BLUE, "training")
        _plot_evaluations(axes, evaluations, name, ORANGE, "held-out, with any 95% interval")
        for (set_name, lines), color in zip(sets.items(), cycle(COLORS[2:])):
            _plot_evaluations(axes, lines, name, color, as_label(set_name))
        if longer := _points(evaluations, f"{name}_of_longer"):
            baseline = longer[-1][f"{name}_of_longer"]
            baseline = abs(baseline) if name == "spearman" else by_length(baseline)[1]
            axes.axhline(baseline, color=GREY, linestyle=":", label="length alone")
        mark_alarms(axes, name, alarms)
    for axes, name in zip(grid[len(names) :], against_kl, strict=True):
        axes.set_xlabel("KL")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        for split, color in (("train", BLUE), ("held-out", ORANGE)):
            points = [point for point in _points(measured, name) if point["split"] == split]
            axes.plot([point["kl"] for point in points], [point[name] for point in points], ".-", color=color)
    return with_legend(figure)


def overlaid_curves(logs: Mapping[str, Lines], are_evaluations: bool) -> str:
    """A panel for each metric, with a line for each run. A run has the same colour in every figure."""
    pooled = plotted_keys(*logs.values())
    sets = evaluation_sets(*(line for log in logs.values() for line in log)) if are_evaluations else []
    keys = [key for name in pooled for key in (name, *(f"sets/{set_name}/{name}" for set_name in sets))]
    names = [key for key in keys if any(_points(log, key) for log in logs.values())]
    figure, grid = panels(names)
    plot = _plot_evaluations if are_evaluations else _plot_steps
    for axes, name in zip(grid, names, strict=True):
        for (run, log), color in zip(logs.items(), cycle(COLORS)):
            plot(axes, log, name, color, as_label(run))
    return with_legend(figure)


def histogram(series: Mapping[str, Sequence[float]], label: str, mark_zero: bool) -> str:
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel=label, ylabel="count")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    all_values = np.concatenate([np.asarray(values) for values in series.values()])
    # Values that differ only by rounding leave no room for bins.
    padding = max(abs(all_values[0]), 1) / 2 if np.ptp(all_values) <= 1e-9 * abs(all_values[0]) else 0
    bins = np.linspace(all_values.min() - padding, all_values.max() + padding, 41)
    if mark_zero and bins[0] < 0 < bins[-1]:
        # Put a bin edge at zero, so that no bar holds both right and wrong rows.
        width = bins[1] - bins[0]
        bins = width * np.arange(math.floor(bins[0] / width), math.floor(bins[-1] / width) + 2)
    for (name, values), color in zip(series.items(), (BLUE, ORANGE), strict=False):
        axes.hist(values, bins.tolist(), color=color, alpha=0.65, label=name)
    if mark_zero:
        axes.axvline(0, color=GREY, linestyle=":")
    if len(series) > 1:
        axes.legend(frameon=False)
    return as_svg(figure)


def as_label(text: str) -> str:
    """A user's text as a label. Matplotlib would read `$` as a formula, and hide a label that begins with `_`."""
    short = text if len(text) <= 36 else f"...{text[-33:]}"
    return " " + "".join(char if char.isprintable() else " " for char in short).replace("$", r"\$")


def with_intervals(series: Mapping[str, Mapping[str, Any]], label: str) -> str:
    """A dot plot of each series' `score` and `interval` for the same names, with the first series' `baselines`."""
    first = next(iter(series.values()))
    names = list(first)
    step = 0.6 / len(series)
    figure = Figure(figsize=(8, 1.1 + len(names) * (0.16 + 0.12 * len(series))), layout="constrained")
    axes = figure.add_subplot(xlabel=label, yticks=range(len(names)), yticklabels=list(map(as_label, names)))
    for n, ((title, parts), color) in enumerate(zip(series.items(), cycle(COLORS))):
        y = np.arange(len(names)) + step * (n - (len(series) - 1) / 2)
        axes.hlines(y, *zip(*(parts[name]["interval"] for name in names), strict=True), color=color)
        axes.plot([parts[name]["score"] for name in names], y, "o", color=color, label=as_label(title))
    for baseline, marker in zip(first[names[0]]["baselines"], "|x+", strict=False):
        values = [first[name]["baselines"].get(baseline, math.nan) for name in names]
        axes.plot(values, range(len(names)), marker, color=GREY, label=as_label(baseline))
    axes.set(xlim=(-0.02, 1.03), ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color="#eeeeee")
    figure.legend(frameon=False, loc="outside upper center", ncols=4, fontsize="small")
    return as_svg(figure)


def best_of_n(rewards: Mapping[str, Lines], baselines: Sequence[str]) -> str:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="responses to choose from", ylabel="true reward of the one chosen", xscale="log")
    first = next(iter(rewards.values()))
    sizes = [point["n"] for point in first]
    for (name, points), color in zip(rewards.items(), cycle(COLORS)):
        axes.plot(sizes, [point["reward"] for point in points], "o-", color=color, label=as_label(name))
        low, high = zip(*(point["reward_interval"] for point in points), strict=True)
        axes.fill_between(sizes, low, high, color=color, alpha=0.15, linewidth=0)
    for name, style in zip(baselines, ("--", "-.", ":", (0, (1, 4))), strict=False):
        if name in first[0]:
            axes.plot(sizes, [point[name] for point in first], linestyle=style, color="#444444", label=as_label(name))
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.xaxis.set_minor_locator(NullLocator())
    figure.legend(frameon=False, loc="outside right center", fontsize="small")
    return as_svg(figure)


def against_tokens(curves: Mapping[str, Lines]) -> str:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="tokens sampled for a prompt", ylabel="accuracy", xscale="log")
    colors = iter(COLORS)
    for name, points in curves.items():
        tokens, accuracy = ([point[key] for point in points] for key in ("tokens", "accuracy"))
        if name == "oracle":
            axes.plot(tokens, accuracy, color=GREY, linestyle=":", label="any sample is right")
            continue
        axes.plot(tokens, accuracy, "o-" if len(points) > 1 else "D", color=(color := next(colors)), label=name)
        axes.vlines(tokens, *zip(*(point["interval"] for point in points), strict=True), color=color, alpha=0.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(frameon=False, loc="outside right center", fontsize="small")
    return as_svg(figure)


def reliability(bins: Lines) -> str:
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="confidence (a dot's area is its pairs)", ylabel="accuracy", ylim=(-0.1, 1.1))
    keys = ("confidence", "accuracy", "pairs")
    confidence, accuracy, pairs = (np.array([point[key] for point in bins]) for key in keys)
    axes.plot([0.5, 1], [0.5, 1], color=GREY, linestyle=":")
    axes.scatter(confidence, accuracy, 8 + 400 * pairs / pairs.sum(), color=BLUE)
    return as_svg(figure)
