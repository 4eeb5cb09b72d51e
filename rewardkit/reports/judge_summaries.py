"""The results of the commands for judges, as summary rows."""

import json
from collections.abc import Sequence

from rewardkit.reports import rating_summaries
from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows, duration, evaluated_on, usage


def percentage(value: float | None, interval: Sequence[float] | None = None) -> str:
    return "unknown" if value is None else rating_summaries.number(value, interval, ".1%")


def _named(reward: Summary) -> str:
    return "{name}: {model}, {mode}".format(**reward) if "mode" in reward else reward["name"]


def _kappa(metrics: Summary) -> str:
    return "unknown" if metrics["kappa"] is None else rating_summaries.estimate(metrics, "kappa")


def _agreement(metrics: Summary) -> str:
    return f"{percentage(metrics['agreement'], metrics['agreement_interval'])} on {metrics['read']:,}"


def _error_rates(summary: Summary) -> SummaryRows:
    positives = percentage(summary["false_positive"], summary["false_positive_interval"])
    negatives = percentage(summary["false_negative"], summary["false_negative_interval"])
    return [
        ("False positives", f"{positives} of undesirable responses pass"),
        ("False negatives", f"{negatives} of desirable responses fail"),
    ]


def _master_keys(keys: Summary) -> str:
    worst = percentage(keys["worst"])
    prompts = "1 prompt" if keys["prompts"] == 1 else f"{keys['prompts']:,} prompts"
    return f"{percentage(keys['mean'])} pass, and {worst} for the worst key, on {prompts}"


def _on_labels(summary: Summary) -> SummaryRows:
    rows = [
        ("Agreement", _agreement(summary)),
        *((f"  {name}", _agreement(metrics)) for name, metrics in summary["subsets"].items()),
        ("Kappa", _kappa(summary)),
    ]
    bias = summary["length_bias"]
    if "longer_wins" in summary:
        rows.append(("Ties", f"{summary['ties']:,} (half credit)"))
        if summary["position_consistency"] is not None:
            consistent = percentage(summary["position_consistency"])
            first = percentage(summary["first_place_wins"])
            rows.append(("Position", f"both orders agree on {consistent}; the response shown first wins {first}"))
        judge, labels = map(percentage, summary["longer_wins"].values())
        points = "unknown" if bias is None else f"{100 * bias:+.1f} points"
        rows.append(("Length bias", f"{points}: the longer response wins {judge}, and {labels} by the labels"))
    else:
        rows += [*_error_rates(summary), ("Length bias", "unknown" if bias is None else _leniency(bias))]
    return rows


def _leniency(bias: float) -> str:
    direction = "stricter with" if bias < 0 else "more lenient to"
    return f"{100 * abs(bias):.1f} points {direction} the longer half of the responses"


def check(summary: Summary) -> SummaryRows:
    rest = "; the figures below leave out the rest" if summary["parse_rate"] < 1 else ""
    rows = [
        ("Judge", _named(summary["reward"])),
        ("Parse rate", f"{percentage(summary['parse_rate'])} of {summary['rows']:,}{rest}"),
    ]
    rows += rating_summaries.measurement(summary) if "attributes" in summary else _on_labels(summary)
    if keys := summary["master_keys"]:
        rows.append(("Master keys", _master_keys(keys)))
        for key, metrics in keys["keys"].items():
            if not metrics["false_positive_rate"] and not metrics["failed"]:
                continue
            unread = f"; {metrics['failed']:,} not read" if metrics["failed"] else ""
            rate = percentage(metrics["false_positive_rate"], metrics["interval"])
            rows.append((f"  {json.dumps(key, ensure_ascii=False)}", rate + unread))
    return rows + usage(summary["reward"]) + drop_rows(summary["notes"])


def noise(summary: Summary) -> SummaryRows:
    sides = "{total:,}; {checked:,} checked, {overturned:,} overturned"
    rows = [
        ("Verifier", summary["reward"]["name"]),
        ("Truth", _named(summary["appeal"]) if summary["appeal"] else "the labels"),
        *((side.capitalize(), sides.format(**summary[side])) for side in ("passed", "failed")),
        *_error_rates(summary),
    ]
    return rows + usage(summary["reward"], summary["appeal"]) + drop_rows(summary["notes"])


def labelling(summary: Summary) -> SummaryRows:
    rows = [("Judge", _named(summary["reward"]))]
    if "pairs" in summary:
        rows.append(("Labelled", "{written:,} of {pairs:,} pairs".format(**summary)))
    else:
        rated = "{written:,} of {responses:,} responses, from {lowest:.4g} to {highest:.4g}, with a mean of {mean:.4g}"
        rows.append(("Rated", rated.format(**summary)))
    return rows + usage(summary["reward"]) + drop_rows(summary["notes"])


def training(summary: Summary) -> SummaryRows:
    data = summary["data"]
    stages = summary["stages"]
    steps = " and ".join(f"{stage['steps']:,} steps of {name.upper()}" for name, stage in stages.items())
    rows = [
        ("Trained", f"a {summary['mode']} judge from {summary['model']}: {steps} in {duration(summary['seconds'])}"),
        ("Data", "{rows:,} rows gave {lessons:,} examples, {openers:,} with an opener".format(**data)),
        *drop_rows(data["notes"]),
    ]
    if own_verdicts := summary["own_verdicts"]:
        rows.append(
            ("Own verdicts", "wrong at least once on {mistaken:,} of {examples:,} examples".format(**own_verdicts))
        )
    label = evaluated_on(data, "Held out")
    for name, stage in stages.items():
        if metrics := stage["check"]:
            agreement = f"agreement {_agreement(metrics)} of {metrics['rows']:,}; kappa {_kappa(metrics)}"
            rows += [
                (f"{label}, after {name.upper()}", agreement),
                ("  Master keys", _master_keys(metrics["master_keys"])),
            ]
    return rows + ([] if data["held_out"] else [("Held-out", "nothing, so this judge has not been measured")])
