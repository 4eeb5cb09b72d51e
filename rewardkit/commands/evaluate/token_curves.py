"""Accuracy against sampled tokens, for each way to spend them: the figures, and their report."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rewardkit.benchmarks.best_of_n import expected_best_of_n
from rewardkit.commands.evaluate.summaries import percent, points
from rewardkit.commands.outputs import write_rows
from rewardkit.core.console import log
from rewardkit.core.statistics import accuracy_interval, mean_interval
from rewardkit.core.storage.files import write_json, write_text
from rewardkit.core.types import Content
from rewardkit.preference.rows import Row
from rewardkit.reports import exports
from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows, usage


class Attempt(NamedTuple):
    """A response. `tokens` are all that were sampled to get it. One that is truncated has no score and no answer."""

    tokens: int = 0
    response: Content | None = None
    is_right: bool = False
    score: float | None = None
    answer: str | None = None


#: For each row, equally many.
Attempts = list[list[Attempt]]


def mean_tokens(groups: Attempts) -> float:
    return fmean(sum(attempt.tokens for attempt in group) for group in groups)


def accuracy_among(method: str, group: Sequence[Attempt], n: int) -> float:
    """How often the method picks a right response from n of a row's. Tied responses share the pick."""
    truths = np.array([attempt.is_right for attempt in group], float)
    if method == "majority vote":
        # Every run of n neighbours, around the end too, is a fair draw.
        return fmean(_vote([*group, *group][start : start + n]) for start in range(len(group)))
    scores = np.array([-math.inf if attempt.score is None else attempt.score for attempt in group])
    return expected_best_of_n(truths if method == "oracle" else scores, truths, n)


def _vote(voters: Sequence[Attempt]) -> float:
    votes = Counter[str | None](attempt.answer for attempt in voters if attempt.answer is not None)
    most = max(votes.values(), default=0)
    return fmean(attempt.is_right for attempt in voters if votes[attempt.answer] == most)


def measure(
    rows: Sequence[Row], greedy: Attempts, pool: Attempts, searches: Mapping[int, Attempts], budgets: Sequence[int]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The summary's `curves` and `differences`, and an item for each row."""
    prompts = [row.prompt_key for row in rows]
    length = mean_tokens(pool) / len(pool[0])
    items: list[dict[str, Any]] = [{"source": row.source, "place": row.place, "prompt": row.prompt} for row in rows]
    curves: dict[str, list[dict[str, Any]]] = {}
    answered = fmean(attempt.answer is not None for group in pool for attempt in group)
    baselines = ("majority vote", "best-of-n") if answered >= 0.5 else ("best-of-n",)
    if answered < 0.5:
        log.warning(
            f"no majority vote is measured, as {answered:.0%} of the samples have a reference and a final answer"
        )

    @cache
    def among(method: str, n: int) -> np.ndarray:
        return np.array([accuracy_among(method, group, n) for group in pool])

    def add(method: str, n: int, tokens: float, credits: np.ndarray) -> None:
        figure = {"accuracy": float(credits.mean()), "interval": accuracy_interval(credits.tolist(), prompts)}
        curves.setdefault(method, []).append({"budget": n, "tokens": tokens, **figure})
        for item, credit in zip(items, credits.tolist(), strict=True):
            item[f"{method}@{n}"] = credit

    def add_attempts(method: str, n: int, groups: Attempts) -> np.ndarray:
        add(method, n, mean_tokens(groups), credits := np.array([attempt.is_right for [attempt] in groups], float))
        for item, [attempt] in zip(items, groups, strict=True):
            item |= {f"{method}@{n}_tokens": attempt.tokens, f"{method}@{n}_response": attempt.response}
        return credits

    def difference(first: str, second: str, n: int, gains: np.ndarray) -> dict[str, Any]:
        names = {"method": first, "baseline": second, "budget": n, "tokens": curves[first][-1]["tokens"]}
        return names | {"difference": float(gains.mean()), "interval": mean_interval(gains.tolist(), prompts)}

    add_attempts("greedy", 1, greedy)
    differences = []
    for n in sorted({1, *budgets, len(pool[0])}):
        for method in (*baselines, "oracle"):
            add(method, n, n * length, among(method, n))
        if n in budgets and "majority vote" in baselines:
            gains = among("best-of-n", n) - among("majority vote", n)
            differences.append(difference("best-of-n", "majority vote", n, gains))
    for n, groups in searches.items():
        credits = add_attempts("search", n, groups)
        # A baseline spends the same on average if it draws the whole number below, or that above, at random.
        draws = min(max(mean_tokens(groups) / length, 1), len(pool[0]))
        below = math.floor(draws)
        for method in baselines:
            at_equal = (1 - draws + below) * among(method, below) + (draws - below) * among(method, math.ceil(draws))
            differences.append(difference("search", method, n, credits - at_equal))
    return {"budgets": list(budgets), "curves": curves, "differences": differences}, items


def summary_rows(summary: Summary) -> SummaryRows:
    lines = [("Model", f"{summary['model']}, guided by {summary['reward']['name']}, on {summary['rows']:,} rows")]
    for method, curve in summary["curves"].items():
        for point in (point for point in curve if method == "greedy" or point["budget"] in summary["budgets"]):
            figure = f"{percent(point['accuracy'], point['interval'])} for {point['tokens']:,.0f} tokens a prompt"
            lines.append((method.capitalize() + f", {point['budget']}" * (method != "greedy"), figure))
    for gain in summary["differences"]:
        figure = f"{points(gain)} points, at {gain['tokens']:,.0f} tokens each"
        lines.append((f"{gain['method'].capitalize()} less {gain['baseline']}", figure))
    return lines + usage(summary["reward"], summary["verifier"]) + drop_rows(summary["notes"])


def write(folder: Path, summary: Summary, items: Sequence[dict[str, Any]]) -> None:
    from rewardkit.reports import plots
    from rewardkit.reports.page import page

    title = f"{summary['model']} with {summary['reward']['name']}"
    lines = summary_rows(summary)
    settings = {"verifier": summary["verifier"]["name"], **summary["sampling"], "rewardkit": summary["rewardkit"]}
    drawn = {"Accuracy against tokens, with 95% intervals": plots.against_tokens(summary["curves"])}
    write_rows(folder / "items.jsonl", items)
    table = {"Figures": [{"Measure": name, "Result": text} for name, text in lines[1:]]}
    report = page(
        title, lines[:1], warnings=summary["warnings"], plots=drawn, figures=table, settings=settings, plots_first=True
    )
    write_text(folder / "report.html", report)
    exports.write_markdown(folder / "summary.md", title, lines, summary["warnings"], {})
    figures = [{"method": method, **point} for method, curve in summary["curves"].items() for point in curve]
    exports.write_csv(folder / "figures.csv", figures + summary["differences"])
    exports.write_csv(folder / "items.csv", items)
    write_json(folder / "summary.json", summary)
