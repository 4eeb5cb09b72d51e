"""What `eval`, `compare` and `winrate` found, in words and in tables."""

from collections.abc import Iterator, Sequence

from rewardkit.reports.summaries import Summary, SummaryRows, tallied, usage

METRICS = {"auc": "AUC", "accuracy": "Accuracy", "F1": "F1"}
BASELINES = {"longer": "longer response"}
FIGURES = {"shorter": "Better is shorter", "auc": "AUC of thumbs", "macro F1": "Macro F1"}
CURVES = ("majority vote", "oracle", "random", "longest")
Row = dict[str, str]


def share(value: float | None, interval: Sequence[float] | None = None) -> str:
    """To a hundredth of a point, as leaderboards give it."""
    if value is None:
        return "none"
    return f"{value:.2%}" + (" ({:.1f} to {:.1f})".format(*(100 * end for end in interval)) if interval else "")


def points(difference: Summary) -> str:
    low, high = (100 * end for end in difference["interval"])
    return f"{100 * difference['difference']:+.1f} ({low:+.1f} to {high:+.1f})"


def figure_name(name: str) -> str:
    return FIGURES.get(name, name.replace("reward@", "best of ").capitalize())


def _in_context(figure: Summary, counted: str = "") -> str:
    baselines = (f"{BASELINES.get(name, name)} {value:.1%}" for name, value in figure["baselines"].items())
    return "; ".join([share(figure["score"], figure["interval"]) + counted, *baselines])


def _counted(part: Summary, rows: str = "rows") -> str:
    pairs = f", {part['pairs']:,} pairs" if part["pairs"] not in (0, part["rows"]) else ""
    return f" on {part['rows']:,} {rows}{pairs}"


def title(summary: Summary) -> str:
    return summary["protocol"]["title"] + " (partial)" * summary["partial"]


def _data(summary: Summary) -> SummaryRows:
    missing = summary["missing"]
    facts = [("Benchmark" if summary["benchmark"] else "Data", title(summary))]
    where = ", ".join(f"{name} {count:,}" for name, count in missing.items())
    where = where if len(missing) < 7 else f"in {len(missing)} subsets"
    faults = [f"{sum(missing.values()):,} rows are missing ({where})"] * bool(missing)
    faults += [f"{name} is no part of it" for name in summary["foreign"]]
    said = f"not comparable with published figures: {'; '.join(faults)}" if faults else "only some of the rows"
    return facts + [("Partial", said)] * summary["partial"]


def parts(summary: Summary) -> Iterator[tuple[str, Summary]]:
    """Each section, with its subsets set in below it. One that would only repeat its parent is left out."""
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
    return METRICS[summary["metric"]], f"none: {why}. Evaluate on prompts that were not trained on"


def _seen(summary: Summary) -> SummaryRows:
    """A comparison has no one score on the seen rows."""
    seen = summary["seen"] or {"rows": 0, "unknown": []}
    said = []
    if seen["rows"]:
        apart = " for every reward"
        if "score" in seen:
            counts = "".join(f"; {seen[name]:,} {name}" for name in ("failed", "truncated") if seen[name])
            apart = f". On them: {share(seen['score'], seen['interval'])}{counts}"
        said.append(f"the prompts of {seen['rows']:,} rows, which are left out{apart}")
    if seen["unknown"]:
        said.append(
            f"cannot know for {', '.join(seen['unknown'])}: there is no record of the training prompts, "
            "so the figure may include training rows"
        )
    return [("Seen in training", text) for text in said]


def _incomplete(summary: Summary) -> SummaryRows:
    said = f"{summary['unanswered']:,} rows got no answer, through an outage or a fault of the row, and count as failed"
    if summary["without_failed"] is not None:
        said += f". Without the failed rows: {share(summary['without_failed'])}"
    return [("Incomplete", said)] * bool(summary["unanswered"])


def evaluation(summary: Summary, with_parts: bool = True) -> SummaryRows:
    protocol = summary["protocol"]
    calibration = summary["calibration"]
    facts = [("Reward", summary["reward"]["name"]), *_data(summary)]
    if summary["score"] is None:
        facts += [_no_score(summary), *_seen(summary), *_incomplete(summary)]
        return facts + usage(summary["reward"]) + tallied(summary["notes"])
    counted = _counted(summary, _rows(summary))
    facts.append((METRICS[summary["metric"]], _in_context(summary, counted) + ". Intervals are 95%"))
    facts += [(f"  {name}", _in_context(part, _counted(part))) for name, part in parts(summary) if with_parts]
    facts += _seen(summary) + _incomplete(summary)
    for name, figure in summary["figures"].items():
        on = f" on {summary['shorter_pairs']:,} pairs"
        said = share(figure["score"], figure["interval"]) + on if name == "shorter" else _in_context(figure)
        facts.append((figure_name(name), said))
    for row in best_of_n(summary)[-1:]:
        others = (f"{name.lower()} {row[name].partition(' ')[0]}" for name in list(row)[2:])
        facts.append((f"Best of {row['n']}", "; ".join([row["Reward"], *others])))
    if calibration:
        graded = "confidence is off by {error:.1%} on average; Brier score {brier:.3f}".format(**calibration)
        ungraded = "none: this reward names a winner, and gives no probability"
        facts.append(("Calibration", graded if calibration["is_graded"] else ungraded))
    if summary["pairs"]:
        left_out = f"; {summary['labelled_ties']:,} labelled equal (left out)" * bool(summary["labelled_ties"])
        facts.append(("Ties", f"{summary['ties']:,} pairs ({protocol['ties']}){left_out}"))
    if not summary["totals_only"]:
        without = "" if summary["without_failed"] is None else f"; {share(summary['without_failed'])} without them"
        facts += [("Failed", f"{summary['failed']:,} rows ({protocol['failures']}){without}")]
        facts += [
            ("Truncated", "not recorded" if summary["reward"].get("recorded") else f"{summary['truncated']:,} rows")
        ]
    if summary["resumed"]:
        facts.append(("Resumed", f"{summary['resumed']:,} answers came from an earlier, unfinished run"))
    return facts + usage(summary["reward"]) + tallied(summary["notes"])


def subsets(summary: Summary) -> list[Row]:
    def cells(part: Summary) -> Row:
        figures = {METRICS[summary["metric"]]: part} | {
            figure_name(name): part["figures"].get(name) for name in summary["figures"]
        }
        shown = {name: share(it["score"], it["interval"]) if it else "none" for name, it in figures.items()}
        others = (name for name in summary["baselines"] if name != "chance")
        return shown | {BASELINES.get(it, it).capitalize(): share(part["baselines"].get(it)) for it in others}

    return [{"Subset": name, "Rows": f"{part['rows']:,}", **cells(part)} for name, part in parts(summary)]


def best_of_n(summary: Summary) -> list[Row]:
    """True worth is a share where responses are right or wrong, and any number where they have scores."""
    is_share = any("majority vote" in point for point in summary["best_of_n"])

    def cell(point: Summary, name: str) -> str:
        value = point[name]
        interval = point.get(f"{name}_interval")
        if is_share:
            return share(value, interval)
        return f"{value:.4g}" + (" ({:.3g} to {:.3g})".format(*interval) if interval else "")

    return [
        {"n": str(point["n"])} | {name.capitalize(): cell(point, name) for name in ("reward", *CURVES) if name in point}
        for point in summary["best_of_n"]
    ]


def comparison(summary: Summary, with_tables: bool = True) -> SummaryRows:
    baselines = "; ".join(f"{BASELINES.get(name, name)} {value:.1%}" for name, value in summary["baselines"].items())
    measured = f"on {summary['rows']:,} {_rows(summary)}, with 95% intervals; {baselines}"
    headline = (METRICS[summary["metric"]], measured) if summary["differences"] else _no_score(summary)
    facts = [*_data(summary), headline, *_seen(summary)]
    if with_tables:
        facts += [
            (
                f"  {n}. {it['name']}",
                f"{share(it['score'], it['interval'])}; {it['failed']:,} failed, {it['truncated']:,} truncated"
                + (f"; {share(it['seen']['score'])} on the seen rows" if it["seen"] else ""),
            )
            for n, it in enumerate(summary["leaderboard"], 1)
        ]
        facts += [
            ("Difference", "{Better} over {Worse}: {Points} points, {Verdict}".format(**row))
            for row in differences(summary)
        ]
    return [*facts, ("Disagreements", f"{summary['disagreements']:,} rows")]


def leaderboard(summary: Summary) -> list[Row]:
    """With the sections, or else the subsets, as far as a page has room for them."""
    first = summary["leaderboard"][0]
    level = "sections" if len(first["sections"]) > 1 else "subsets"
    names = list(first[level]) if 1 < len(first[level]) <= 8 else []
    return [
        {"Reward": it["name"], METRICS[summary["metric"]]: share(it["score"], it["interval"])}
        | {f"{name} ": share(it[level].get(name, {}).get("score")) for name in names}
        | {name.capitalize(): _count(it[name]) for name in ("ties", "failed", "truncated")}
        | ({"On seen rows": share(it["seen"]["score"])} if it["seen"] else {})
        for it in summary["leaderboard"]
    ]


def _count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def differences(summary: Summary) -> list[Row]:
    return [
        {"Better": it["better"], "Worse": it["worse"], "Points": points(it)}
        | {"Verdict": "a clear lead" if it["is_clear"] else "within noise"}
        | {"Rows won": f"{it['rows_won']:,}", "Rows lost": f"{it['rows_lost']:,}"}
        for it in summary["differences"]
    ]


def winrate(summary: Summary) -> SummaryRows:
    counts = "{wins:,} wins, {ties:,} ties (half credit) and {losses:,} losses".format(**summary)
    texture = (
        "{name}: {words:.1f} words a response (median {median_words:g}), {cut_off:,} truncated, {empty:,} empty; "
        "{distinct_replies:.0%} of responses and {distinct_pairs:.0%} of word pairs are "
        "distinct, and {repeated:.0%} of "
        "a response repeats itself"
    )
    controlled = summary["length_controlled"]
    facts = [
        ("Reward", summary["reward"]["name"]),
        ("Win rate", _in_context(summary, f", from {counts}") + ". Intervals are 95%"),
        ("At equal length", share(controlled["score"], controlled["interval"])),
        *((side.capitalize(), texture.format(**summary[side])) for side in ("model", "baseline")),
        ("Failed", f"{summary['failed']:,} of {summary['rows']:,} (left out)"),
        ("Truncated", f"{summary['truncated']:,} read in part by the reward"),
    ]
    return facts + usage(summary["reward"]) + tallied(summary["notes"])
