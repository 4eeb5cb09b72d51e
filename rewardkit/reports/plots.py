"""Plots as SVG text. Figures are made without pyplot, which would disturb a notebook's."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

Lines = Sequence[Mapping[str, Any]]
BLUE = "#2563a8"
ORANGE = "#d9700f"
RED = "#b23b3b"
GREY = "#777777"
CURVES = ("reward", "monitor", "kl", "pass@1", "length", "loss", "accuracy", "auc", "reward_gap", "value_loss")
EPISODE_CURVES = ("turns", "tool_errors", "ending/truncated", "ending/policy_error", "ending/failed")
DIAGNOSTIC_CURVES = ("clipped", "staleness", "stale_gap", "engine_gap", "grad_norm", "learning_rate")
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


def _series(lines: Lines, name: str) -> tuple[list[float], list[float]]:
    points = [line for line in lines if line.get(name) is not None]
    return [line["step"] for line in points], [line[name] for line in points]


def training_curves(metrics: Lines, evaluations: Lines) -> str:
    names = [name for name in CURVES + EPISODE_CURVES + DIAGNOSTIC_CURVES if _series([*metrics, *evaluations], name)[0]]
    rows = math.ceil(len(names) / COLUMNS)
    figure = Figure(figsize=(10, 2.4 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, COLUMNS, index, title=name.replace("_", " "), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        steps, values = _series(metrics, name)
        window = len(values) // 15
        if window > 1:
            axes.plot(steps, values, color=BLUE, alpha=0.2, linewidth=0.8)
            kernel = np.ones(window) / window
            steps, values = (list(np.convolve(series, kernel, "valid")) for series in (steps, values))
        if values:
            axes.plot(steps, values, "." if len(values) == 1 else "-", color=BLUE, label="training")
        if (held_out := _series(evaluations, name))[0]:
            axes.plot(*held_out, "o-", color=ORANGE, markersize=4, label="held-out")
            if (longer := evaluations[-1].get(f"{name}_of_longer")) is not None:
                axes.axhline(longer, color=GREY, linestyle=":", label="longer response")
            axes.legend(frameon=False, fontsize="small")
    return as_svg(figure)


def histogram(series: Mapping[str, Sequence[float]], label: str, mark_zero: bool) -> str:
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel=label, ylabel="count")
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


def reliability(bins: Lines) -> str:
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="confidence (a dot's area is its pairs)", ylabel="accuracy", ylim=(-0.05, 1.05))
    keys = ("confidence", "accuracy", "pairs")
    confidence, accuracy, pairs = (np.array([point[key] for point in bins]) for key in keys)
    axes.plot([0.5, 1], [0.5, 1], color=GREY, linestyle=":")
    axes.scatter(confidence, accuracy, 8 + 400 * pairs / pairs.sum(), color=BLUE)
    return as_svg(figure)
