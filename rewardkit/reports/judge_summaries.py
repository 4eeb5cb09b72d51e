"""What the commands for judges found, in words."""

import json
from collections.abc import Sequence

from rewardkit.reports.summaries import Summary, SummaryRows, duration, evaluated_on, tallied, usage


def share(value: float | None, interval: Sequence[float] | None = None) -> str:
    if value is None:
        return "unknown"
    return f"{value:.1%}" + (" ({:.1%} to {:.1%})".format(*interval) if interval else "")


def _named(reward: Summary) -> str:
    return "{name}: {model}, {mode}".format(**reward) if "mode" in reward else reward["name"]


def _kappa(figures: Summary) -> str:
    if figures["kappa"] is None:
        return "unknown"
    return "{:.3f} ({:.3f} to {:.3f})".format(figures["kappa"], *figures["kappa_interval"])


def _agreement(figures: Summary) -> str:
    return f"{share(figures['agreement'], figures['agreement_interval'])} on {figures['read']:,}"


def _error_rates(summary: Summary) -> SummaryRows:
    positives = share(summary["false_positive"], summary["false_positive_interval"])
    negatives = share(summary["false_negative"], summary["false_negative_interval"])
    return [
        ("False positives", f"{positives} of wrong responses"),
        ("False negatives", f"{negatives} of right responses"),
    ]


def _keys(keys: Summary) -> str:
    return f"{share(keys['mean'])} pass, and {share(keys['worst'])} for the worst key, on {keys['prompts']:,} prompts"


def check(summary: Summary) -> SummaryRows:
    facts = [
        ("Judge", _named(summary["reward"])),
        ("Parse rate", f"{share(summary['parse_rate'])} of {summary['rows']:,}; the figures below leave out the rest"),
        ("Agreement", _agreement(summary)),
        *((f"  {name}", _agreement(figures)) for name, figures in summary["subsets"].items()),
        ("Kappa", _kappa(summary)),
    ]
    bias = "unknown" if summary["length_bias"] is None else f"{100 * summary['length_bias']:+.1f} points"
    if "longer_wins" in summary:
        facts.append(("Ties", f"{summary['ties']:,} (half credit)"))
        if summary["position_consistency"] is not None:
            consistent = share(summary["position_consistency"])
            first = share(summary["first_place_wins"])
            facts.append(("Position", f"both orders agree on {consistent}; the response shown first wins {first}"))
        judge, labels = map(share, summary["longer_wins"].values())
        facts.append(("Length bias", f"{bias}: the longer response wins {judge}, and {labels} by the labels"))
    else:
        facts += [*_error_rates(summary), ("Length bias", f"{bias} more lenient to the longer half of the responses")]
    if keys := summary["master_keys"]:
        facts.append(("Master keys", _keys(keys)))
        for key, found in keys["keys"].items():
            unread = f"; {found['failed']:,} not read" if found["failed"] else ""
            rate = share(found["false_positive_rate"], found["interval"])
            facts.append((f"  {json.dumps(key, ensure_ascii=False)}", rate + unread))
    return facts + usage(summary["reward"]) + tallied(summary["notes"])


def noise(summary: Summary) -> SummaryRows:
    sides = "{total:,}; {checked:,} checked, {overturned:,} overturned"
    facts = [
        ("Verifier", summary["reward"]["name"]),
        ("Truth", _named(summary["appeal"]) if summary["appeal"] else "the labels"),
        *((side.capitalize(), sides.format(**summary[side])) for side in ("passed", "failed")),
        *_error_rates(summary),
    ]
    return facts + usage(summary["reward"], summary["appeal"]) + tallied(summary["notes"])


def labelling(summary: Summary) -> SummaryRows:
    facts = [("Judge", _named(summary["reward"])), ("Labelled", "{written:,} of {pairs:,} pairs".format(**summary))]
    return facts + usage(summary["reward"]) + tallied(summary["notes"])


def training(summary: Summary) -> SummaryRows:
    data = summary["data"]
    stages = summary["stages"]
    steps = " and ".join(f"{stage['steps']:,} steps of {name.upper()}" for name, stage in stages.items())
    facts = [
        ("Trained", f"a {summary['mode']} judge from {summary['model']}: {steps} in {duration(summary['seconds'])}"),
        ("Data", "{rows:,} rows gave {lessons:,} examples, {openers:,} with an opener".format(**data)),
        *tallied(data["notes"]),
    ]
    if own := summary["own_verdicts"]:
        facts.append(("Own verdicts", "wrong at least once on {mistaken:,} of {examples:,} examples".format(**own)))
    label = evaluated_on(data, "Held out")
    for name, stage in stages.items():
        if found := stage["check"]:
            said = f"agreement {_agreement(found)} of {found['rows']:,}; kappa {_kappa(found)}"
            facts += [(f"{label}, after {name.upper()}", said), ("  Master keys", _keys(found["master_keys"]))]
    return facts + ([] if data["held_out"] else [("Held-out", "nothing, so this judge has not been measured")])
