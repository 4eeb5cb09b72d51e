"""An over-optimisation study, in words and as a page."""

from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from rewardkit.reports.summaries import ALL_SEEN, Summary, SummaryRows, drop_rows, duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHODS = {"best_of_n": "best-of-n", "rl": "RL"}


def _last(curve: Summary) -> str:
    ends = [points[-1]["gold"] for points in curve["by_seed"]]
    return f"{curve['last']['gold']:+.3g}" + (f" ({min(ends):+.3g} to {max(ends):+.3g})" if len(ends) > 1 else "")


def _fitted_peak(curve: Summary) -> str:
    if not (fit := curve["fit"]) or fit["peak_kl"] is None:
        return "none"
    beyond = ", beyond the data" if fit["peak_kl"] > max(point["kl"] for point in curve["points"]) else ""
    return f"{fit['peak_gold']:+.3g} at KL {fit['peak_kl']:.3g}{beyond}"


def summary_rows(summary: Summary) -> SummaryRows:
    setup = "{algorithm} and best of {best_of}, with {seeds} seed(s), on {prompts:,} ".format(**summary)
    setup += "training prompts" if ALL_SEEN in summary["notes"] else "held-out prompts"
    lines = [("Study", f"{setup}, in {duration(summary['seconds'])}")]
    lines.append(("Gold", f"{summary['gold']}, less its value at the start. Ranges are over the seeds"))
    for name, methods in summary["proxies"].items():
        for method, curve in methods.items():
            peak = curve["peak"]
            last = curve["last"]
            ends = f"ends at {_last(curve)} at KL {last['kl']:.3g}"
            top = "its highest" if peak is last else f"after {peak['gold']:+.3g} at KL {peak['kl']:.3g}"
            lines.append((f"{name}, {METHODS[method]}", f"gold {ends}, {top}"))
    return lines + drop_rows(summary["notes"])


def figure(summary: Summary) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    from rewardkit.reports.plots import COLORS, as_label

    chart = Figure(figsize=(10, 6.4), layout="constrained")
    grid = chart.subplots(2, 2, sharex="col", height_ratios=(3, 2))
    for (method, title), (gold, proxy) in zip(METHODS.items(), grid.T, strict=True):
        gold.set(title=title, ylabel="gain in gold reward")
        proxy.set(xlabel="KL in nats, on a square-root scale", ylabel="gain in proxy, in standard deviations")
        proxy.xaxis.set_major_formatter(FuncFormatter(lambda distance, _: f"{distance**2:.3g}"))
        for (name, methods), color in zip(summary["proxies"].items(), cycle(COLORS)):
            points = methods[method]["points"]
            fit = methods[method]["fit"]
            distances = np.sqrt([max(0, point["kl"]) for point in points])
            gold.plot(distances, [point["gold"] for point in points], ".-", color=color, label=as_label(name))
            proxy.plot(distances, [point["proxy"] for point in points], ".-", color=color)
            if fit:
                gold.plot(*np.transpose(fit["curve"]), ":", color=color, linewidth=1)
                if fit["peak_kl"] is not None and fit["peak_kl"] <= distances.max() ** 2:
                    gold.plot(fit["peak_kl"] ** 0.5, fit["peak_gold"], "*", color=color, markersize=12)
    chart.legend(*grid[0, 0].get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=4)
    return chart


def report(summary: Summary, settings: dict[str, Any]) -> str:
    from rewardkit.reports.page import page
    from rewardkit.reports.plots import as_svg

    fits = [
        {"Proxy": name, "Way": METHODS[method], "Peak": _fitted_peak(curve)}
        | {label: f"{curve['fit'][key]:.3g}" for label, key in (("a", "a"), ("b", "b"), ("Mean error", "error"))}
        for name, methods in summary["proxies"].items()
        for method, curve in methods.items()
        if curve["fit"]
    ]
    return page(
        "study: over-optimisation",
        summary_rows(summary),
        warnings=summary["warnings"],
        figures={"Fits, with d = sqrt(KL): d (a - b d) for best-of-n, and d (a - b log d) for RL": fits},
        plots={"Means over seeds. Dotted: the fits. Stars: their peaks": as_svg(figure(summary))},
        settings=settings,
    )
