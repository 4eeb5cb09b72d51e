"""What `eval`, `compare` and `winrate` found, in words and in tables."""

from collections.abc import Iterator, Sequence

from rewardkit.reports import items, rating_summaries
from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows, usage

METRICS = {"auc": "AUC", "accuracy": "Accuracy"}
BASELINES = {"longer": "longer response", "shorter": "shorter response"}
FIGURES = {"shorter": "Better is shorter", "auc": "AUC of feedback", "macro F1": "Macro F1"}
CURVES = ("majority vote", "oracle", "random", "longest")
Row = dict[str, str]


def percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    """Such as "71.25% (68.0 to 74.3)": to a hundredth of a point, as leaderboards give it."""
    if value is None:
        return "none"
    return f"{value:.2%}" + (" ({:.1f} to {:.1f})".format(*(100 * end for end in interval)) if interval else "")


def points(difference: Summary) -> str:
    low, high = (100 * end for end in difference["interval"])
    return f"{100 * difference['difference']:+.1f} ({low:+.1f} to {high:+.1f})"


def metric_name(summary: Summary) -> str:
    return METRICS.get(summary["metric"]) or summary["metric"]


def figure_name(name: str) -> str:
    return FIGURES.get(name, name.replace("reward@", "best of ").capitalize())


def with_shorter(summary: Summary) -> Summary:
    """An evaluation or a comparison for display, with the baseline of always picking the shorter response.

    On the user's data, accuracy and AUC give it 1 - the longer's. A benchmark has rules of its own, so it gets none.
    """

    def added(part: Summary) -> Summary:
        changed = {
            level: {name: added(child) for name, child in part[level].items()}
            for level in ("subsets", "figures")
            if level in part
        }
        if (longer := part.get("baselines", {}).get("longer")) is not None:
            changed["baselines"] = {**part["baselines"], "shorter": 1 - longer}
        return {**part, **changed}

    if summary["benchmark"] or summary["metric"] not in METRICS:
        return summary
    entries = {"leaderboard": list(map(added, summary["leaderboard"]))} if "leaderboard" in summary else {}
    return {**added(summary), **entries}


def _baselines(figure: Summary) -> list[str]:
    """Of the two length baselines, only the one to beat."""
    values = figure["baselines"]
    weaker = min(("shorter", "longer"), key=values.get) if "shorter" in values else None
    return [f"{BASELINES.get(name, name)} {value:.1%}" for name, value in values.items() if name != weaker]


def _with_baselines(figure: Summary, counted: str = "") -> str:
    return "; ".join([percent(figure["score"], figure["interval"]) + counted, *_baselines(figure)])


def _counted(part: Summary, rows: str = "rows") -> str:
    pairs = f", {part['pairs']:,} pairs" if part["pairs"] not in (0, part["rows"]) else ""
    return f" on {part['rows']:,} {rows}{pairs}"


def title(summary: Summary) -> str:
    files = [] if summary["benchmark"] else list(map(items.file_name, summary.get("data", ())))
    is_named = 0 < len(files) <= 3 and "data" not in files  # rows from memory have no other name
    name = ", ".join(files) if is_named else summary["protocol"]["title"]
    return name + " (partial)" * summary["partial"]


def _data(summary: Summary) -> SummaryRows:
    missing = summary["missing"]
    lines = [("Benchmark" if summary["benchmark"] else "Data", title(summary))]
    where = ", ".join(f"{name} {count:,}" for name, count in missing.items())
    where = where if len(missing) < 7 else f"in {len(missing)} subsets"
    problems = [f"{sum(missing.values()):,} rows are missing ({where})"] * bool(missing)
    problems += [f"{name} is no part of it" for name in summary["foreign"]]
    reason = f"not comparable with published figures: {'; '.join(problems)}" if problems else "only some of the rows"
    return lines + [("Partial", reason)] * summary["partial"]


def parts(summary: Summary) -> Iterator[tuple[str, Summary]]:
    """Each section, with its subsets indented below it. One that would only repeat its parent is left out."""
    for section in summary["sections"] or [""]:
        subsets = {name: part for name, part in summary["subsets"].items() if part["section"] == section}
        is_shown = len(summary["sections"]) > 1
        if is_shown:
            yield section, summary["sections"][section]
        if len(subsets) > 1 or (is_shown and section not in subsets):
            yield from (("  " * is_shown + name, part) for name, part in subsets.items())


def _rows(summary: Summary) -> str:
    seen = summary["seen"]
    return "unseen rows" if seen and not seen["unknown"] else "rows"


def _no_score(summary: Summary) -> tuple[str, str]:
    why = (
        f"the {summary['rows']:,} unseen rows are too few to measure" if summary["rows"] else "there are no unseen rows"
    )
    return metric_name(summary), f"none: {why}. Evaluate on prompts that were not trained on"


def _seen(summary: Summary) -> SummaryRows:
    """What was seen in training. A comparison has no single score on those rows."""
    seen = summary["seen"] or {"rows": 0, "unknown": []}
    texts = []
    if seen["rows"]:
        ending = " for every reward"
        if "score" in seen:
            counts = "".join(f"; {seen[name]:,} {name}" for name in ("failed", "truncated") if seen[name])
            score = percent(seen["score"], seen["interval"])
            if "attributes" in summary:
                score = rating_summaries.number(seen["score"], seen["interval"])
            ending = f". On them: {score}{counts}"
        texts.append(f"the prompts of {seen['rows']:,} rows, which are left out{ending}")
    if seen["unknown"]:
        texts.append(
            f"cannot know for {', '.join(seen['unknown'])}: there is no record of the training prompts, "
            "so the figure may include training rows"
        )
    return [("Seen in training", text) for text in texts]


def _incomplete(summary: Summary) -> SummaryRows:
    text = f"{summary['unanswered']:,} rows got no answer, through an outage or a fault of the row, and count as failed"
    if summary["without_failed"] is not None:
        text += f". Without the failed rows: {percent(summary['without_failed'])}"
    return [("Incomplete", text)] * bool(summary["unanswered"])


def _on_ratings(summary: Summary) -> SummaryRows:
    lines = [("Reward", summary["reward"]["name"]), ("Data", title(summary))]
    lines += rating_summaries.measurement(summary) + _seen(summary)
    if summary["unanswered"]:
        lines.append(
            ("Incomplete", f"{summary['unanswered']:,} rows got no answer, through an outage or a row's fault")
        )
    lines.append(("Failed", f"{summary['failed']:,} of {summary['rows']:,} rows (left out)"))
    return lines + _truncated_and_resumed(summary) + usage(summary["reward"]) + drop_rows(summary["notes"])


def _truncated_and_resumed(summary: Summary) -> SummaryRows:
    truncated = f"{summary['truncated']:,} rows (too long for the reward)"
    lines = [("Truncated", "not recorded" if summary["reward"].get("recorded") else truncated)]
    if summary["resumed"]:
        lines.append(("Resumed", f"{summary['resumed']:,} answers came from an earlier, unfinished run"))
    return lines


def _calibration(calibration: Summary) -> str:
    if not calibration["is_graded"]:
        return "none: this reward names a winner, and gives no probability"
    excess = sum(part["pairs"] * (part["confidence"] - part["accuracy"]) for part in calibration["bins"])
    direction = f", mostly too {'high' if excess > 0 else 'low'}" if excess else ""
    return (
        f"confidence is off by {calibration['error']:.1%} on average{direction}; Brier score {calibration['brier']:.3f}"
    )


def evaluation(summary: Summary, with_parts: bool = True) -> SummaryRows:
    if "attributes" in summary:
        return _on_ratings(summary)
    summary = with_shorter(summary)
    protocol = summary["protocol"]
    calibration = summary["calibration"]
    lines = [("Reward", summary["reward"]["name"]), *_data(summary)]
    if summary["score"] is None:
        lines += [_no_score(summary), *_seen(summary), *_incomplete(summary)]
        return lines + usage(summary["reward"]) + drop_rows(summary["notes"])
    counted = _counted(summary, _rows(summary))
    lines.append((metric_name(summary), _with_baselines(summary, counted) + ". Intervals are 95%"))
    lines += [(f"  {name}", _with_baselines(part, _counted(part))) for name, part in parts(summary) if with_parts]
    lines += _seen(summary) + _incomplete(summary)
    for name, figure in summary["figures"].items():
        on = f" on {summary['shorter_pairs']:,} pairs"
        text = percent(figure["score"], figure["interval"]) + on if name == "shorter" else _with_baselines(figure)
        lines.append((figure_name(name), text))
    for row in best_of_n(summary)[-1:]:
        others = (f"{name.lower()} {row[name].partition(' ')[0]}" for name in list(row)[2:])
        lines.append((f"Best of {row['n']}", "; ".join([row["Reward"], *others])))
    if calibration:
        lines.append(("Calibration", _calibration(calibration)))
    if summary["pairs"]:
        left_out = f"; {summary['labelled_ties']:,} labelled equal (left out)" * bool(summary["labelled_ties"])
        lines.append(("Ties", f"{summary['ties']:,} pairs ({protocol['ties']}){left_out}"))
    if not summary["totals_only"]:
        without = "" if summary["without_failed"] is None else f"; {percent(summary['without_failed'])} without them"
        lines += [("Failed", f"{summary['failed']:,} rows ({protocol['failures']}){without}")]
        lines += _truncated_and_resumed(summary)
    return lines + usage(summary["reward"]) + drop_rows(summary["notes"])


def subsets(summary: Summary) -> list[Row]:
    def cells(part: Summary) -> Row:
        figures = {metric_name(summary): part} | {
            figure_name(name): part["figures"].get(name) for name in summary["figures"]
        }
        shown = {
            name: percent(figure["score"], figure["interval"]) if figure else "none" for name, figure in figures.items()
        }
        others = (name for name in summary["baselines"] if name != "chance")
        return shown | {BASELINES.get(name, name).capitalize(): percent(part["baselines"].get(name)) for name in others}

    return [{"Subset": name, "Rows": f"{part['rows']:,}", **cells(part)} for name, part in parts(summary)]


def best_of_n(summary: Summary) -> list[Row]:
    """True scores are shown as percentages if responses are right or wrong, and otherwise as plain numbers."""

    def cell(point: Summary, name: str) -> str:
        value = point[name]
        interval = point.get(f"{name}_interval")
        if summary["binary_scores"]:
            return percent(value, interval)
        return f"{value:.4g}" + (" ({:.3g} to {:.3g})".format(*interval) if interval else "")

    return [
        {"n": str(point["n"])} | {name.capitalize(): cell(point, name) for name in ("reward", *CURVES) if name in point}
        for point in summary["best_of_n"]
    ]


def comparison(summary: Summary, with_tables: bool = True) -> SummaryRows:
    baselines = "; ".join(_baselines(with_shorter(summary)))
    measured = f"{metric_name(summary)} on {summary['rows']:,} {_rows(summary)}, with 95% intervals; {baselines}"
    headline = ("Ranked by", measured) if summary["differences"] else _no_score(summary)
    lines = [*_data(summary), headline, *_seen(summary)]
    if with_tables:
        lines += [
            (
                f"  {n}. {entry['name']}",
                f"{percent(entry['score'], entry['interval'])}; "
                f"{entry['failed']:,} failed, {entry['truncated']:,} truncated"
                + (f"; {percent(entry['seen']['score'])} on the seen rows" if entry["seen"] else ""),
            )
            for n, entry in enumerate(summary["leaderboard"], 1)
        ]
        lines += [
            ("Difference", "{Better} over {Worse}: {Points} points, {Verdict}".format(**row))
            for row in differences(summary)
        ]
    if summary["disagreements"]:  # under AUC or a correlation no single row is right or wrong, so there are none
        lines.append(("Disagreements", f"{summary['disagreements']:,} rows"))
    return lines


def leaderboard(summary: Summary) -> list[Row]:
    """With the sections, or else the subsets, as far as a page has room for them."""
    first = summary["leaderboard"][0]
    level = "sections" if len(first["sections"]) > 1 else "subsets"
    names = list(first[level]) if 1 < len(first[level]) <= 8 else []
    return [
        {"Reward": entry["name"], metric_name(summary): percent(entry["score"], entry["interval"])}
        | {f"{name} ": percent(entry[level].get(name, {}).get("score")) for name in names}
        | {name.capitalize(): _count(entry[name]) for name in ("ties", "failed", "truncated")}
        | ({"On seen rows": percent(entry["seen"]["score"])} if entry["seen"] else {})
        for entry in summary["leaderboard"]
    ]


def _count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def differences(summary: Summary) -> list[Row]:
    return [
        {"Better": pair["better"], "Worse": pair["worse"], "Points": points(pair)}
        | {"Verdict": "a clear lead" if pair["is_clear"] else "within noise"}
        | {f"Rows {end}": f"{pair[f'rows_{end}']:,}" for end in ("won", "lost") if summary["disagreements"]}
        for pair in summary["differences"]
    ]


def winrate(summary: Summary) -> SummaryRows:
    counts = "{wins:,} wins, {ties:,} ties (half credit) and {losses:,} losses".format(**summary)
    response_stats = (
        "{name}: {words:.1f} words a response (median {median_words:g}), {cut_off:,} truncated in sampling, "
        "{empty:,} empty; {distinct_replies:.0%} of responses and {distinct_pairs:.0%} of word pairs are distinct; "
        "{repeated:.0%} repetition within a response"
    )
    controlled = summary["length_controlled"]
    lines = [
        ("Reward", summary["reward"]["name"]),
        ("Win rate", _with_baselines(summary, f", from {counts}") + ". Intervals are 95%"),
        ("At equal length", percent(controlled["score"], controlled["interval"])),
        *((side.capitalize(), response_stats.format(**summary[side])) for side in ("model", "baseline")),
        ("Failed", f"{summary['failed']:,} of {summary['rows']:,} (left out)"),
        ("Too long", f"{summary['truncated']:,} of {summary['rows']:,} (the reward read them in part)"),
    ]
    return lines + usage(summary["reward"]) + drop_rows(summary["notes"])
