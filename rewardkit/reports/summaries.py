"""Results as summary rows of (label, text), which a command prints and puts at the top of its report."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.reports.metrics import evaluation_sets, of_set

SummaryRows = list[tuple[str, str]]
Summary = Mapping[str, Any]
#: What to call the layouts whose own names are fixed, as stored runs' fingerprints include them.
_LAYOUT_NAMES = {
    "thumbs": "binary feedback",
    "single replies": "single responses",
    "two replies, no label": "two responses, no label",
    "two replies and a label": "two responses and a label",
    "two replies and their scores": "two responses and their scores",
}


def as_text(rows: SummaryRows) -> str:
    width = max((len(label) for label, _ in rows), default=0)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def layout_name(layout: str) -> str:
    return _LAYOUT_NAMES.get(layout, layout)


def rows_by_layout(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} rows of {layout_name(layout)}" for layout, count in counts.items())


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _formatted(metric: str, value: float) -> str:
    return f"{value:.3f}" if metric == "auc" else f"{value:.1%}"


def by_length(longer: float) -> tuple[str, float]:
    """The better of always picking the longer response and always picking the shorter, on pairs or by AUC."""
    return ("longer response", longer) if longer >= 0.5 else ("shorter response", 1 - longer)


def measured(metric: str, score: float, interval: Sequence[float], count: int, longer: float) -> str:
    estimate = "{} (95% interval {} to {})".format(*(_formatted(metric, value) for value in (score, *interval)))
    counted = f"{count:,} {'responses' if metric == 'auc' else 'pairs'}"
    rule, baseline = by_length(longer)
    return f"{estimate} on {counted}; {rule} {_formatted(metric, baseline)}"


def _count_with_examples(entry: Summary) -> str:
    return f"{entry['count']:,}" + (f" ({'; '.join(entry['examples'])})" if entry["examples"] else "")


def drop_rows(drop_counts: Summary) -> SummaryRows:
    return [(reason.capitalize(), _count_with_examples(entry)) for reason, entry in drop_counts.items()]


def usage(*rewards: Summary | None) -> SummaryRows:
    """Each judge's calls and tokens, and each ensemble member's failures, from the descriptions of `rewards`."""
    rows: SummaryRows = []
    for reward in filter(None, rewards):
        if counts := reward.get("usage"):
            template = (
                "{calls:,} ({unreadable:,} gave no verdict), and {cached:,} more from the cache; "
                "{prompt_tokens:,} tokens read, {completion_tokens:,} written"
            )
            if counts.get("follow_ups"):
                template += "; {follow_ups:,} answers needed a follow-up"
            if counts.get("pairs"):
                template += "; both orders agree on {consistent_pairs:,} of {pairs:,} pairs"
            rows.append((f"Calls to {reward['name']}", template.format(**counts)))
        if failures := reward.get("failures"):
            rows.append(
                (f"Failures in {reward['name']}", "; ".join(f"{member} {n:,}" for member, n in failures.items()))
            )
        rows += usage(*reward.get("members", ()))
    return rows


def scoring(summary: Summary) -> SummaryRows:
    rows = [
        ("Reward", summary["reward"]["name"]),
        ("Scored", f"{summary['replies']:,} responses in {summary['rows']:,} rows"),
        ("Mean", f"{summary['mean']:.4g}"),
        ("Failed", f"{summary['failed']:,}"),
        ("Truncated", f"{summary['truncated']:,} (too long for the reward)"),
    ]
    return rows + usage(summary["reward"]) + drop_rows(summary["notes"])


def generation(summary: Summary) -> SummaryRows:
    sampled = "{replies:,} responses to {prompts:,} prompts: {cut_off:,} truncated, {failed:,} more failed"
    rows = [("Sampled", sampled.format(**summary))]
    if "mean" in summary:
        rows.append(("Scored", "a mean of {mean:.4g}; {unscored:,} not scored".format(**summary)))
    rows.append(("Wrote", f"{summary['written']:,} rows"))
    return rows + usage(summary.get("reward")) + drop_rows(summary["notes"])


def conversion(summary: Summary) -> SummaryRows:
    return [
        ("Read", f"{summary['rows']:,} rows"),
        ("Wrote", f"{summary['written']:,} rows"),
        *drop_rows(summary["notes"]),
    ]


def data_check(summary: Summary) -> SummaryRows:
    length_unit = summary["unit"]
    rows = [("Layout", f"{source}: {rows_by_layout(layouts)}") for source, layouts in summary["layouts"].items()]
    rows.append(("Rows", f"{summary['rows']:,}, with {summary['prompts']:,} distinct opening prompts"))
    if summary["prompts"] < (fewest := summary.get("min_prompts_to_hold_out", 0)):
        advice = "To measure a model, and get its held_out.jsonl, train with --eval-fraction 0.2"
        rows.append(("Held out", f"nothing by default, as there are under {fewest} prompts. {advice}"))
    for cause, entry in summary["unshown"].items():
        rows.append(("Template cannot show", f"{_count_with_examples(entry)}, which the other figures omit: {cause}"))
    if summary["pairs"]:
        rows.append(("Pairs", "{pairs:,} ({ties:,} ties, {soft_labels:,} soft labels)".format(**summary)))
    if summary["thumbs_up"] or summary["thumbs_down"]:
        rows.append(("Binary feedback", "{thumbs_up:,} desirable, {thumbs_down:,} undesirable".format(**summary)))
    if summary["steps"]:
        rows.append(("Steps", ", ".join(f"{count:,} {name}" for name, count in summary["steps"].items())))
    for part, spread in summary["lengths"].items():
        if spread:
            lengths = "median {median:,}, 95th percentile {p95:,}, longest {max:,}".format(**spread)
            rows.append((f"{part.replace('reply', 'response').capitalize()} {length_unit}", lengths))
    rough = "; this counts words, so give --model for the true figure" if length_unit == "words" else ""
    rows.append((f"Truncated at {summary['max_length']:,}", _count_with_examples(summary["cut"]) + rough))
    if length_unit == "tokens":
        rows.append(("Same once encoded", _count_with_examples(summary["erased"])))
    for name in ("duplicates", "contradictions", "identical_replies", "empty_replies"):
        rows.append((name.replace("_replies", " responses").capitalize(), _count_with_examples(summary[name])))
    if (longer := summary["longer_wins"]) is not None:
        shorter = f", so the shorter wins {1 - longer:.1%}" if longer < 0.5 else ""
        rows.append(("Longer response wins", f"{longer:.1%} of untied pairs, by words{shorter}"))
    return rows + drop_rows(summary["notes"])


#: The note of a run whose --eval-data has no prompt that it did not train on.
ALL_SEEN = "evaluation rows, all with a prompt of the training data"


def evaluated_on(data: Summary, held_out: str = "Held-out") -> str:
    return "Training-prompt" if ALL_SEEN in data["notes"] else held_out


def _data(data: Summary) -> SummaryRows:
    held_out = 0 if ALL_SEEN in data["notes"] else data["held_out"]
    used = f"{data['rows']:,} rows gave {data['kept']:,} examples; {held_out:,} more rows held out"
    return [("Data", used), *drop_rows(data["notes"])]


def _gib(size: float) -> str:
    return f"{size / (1 << 30):.2f} GiB"


def _choices(choices: Summary) -> str:
    splitting = ", with larger pairs and groups split" if choices["splits"] else ""
    samples = "; no samples for the report" if "report_samples" in choices else ""
    recomputing = "on" if choices["activation_checkpointing"] else "off"
    size = f"micro-batches of {choices['micro_batch_tokens']:,} tokens"
    return f"{size}{splitting}; activation checkpointing {recomputing}{samples}"


def memory_plan(memory: Summary) -> str:
    if not memory:
        return "not planned"
    return f"{_choices(memory['choices'])}; about {_gib(memory['peak_bytes'])} of {_gib(memory['device_bytes'])}"


def misfit(memory: Summary) -> str:
    cures = f"It would fit with {'; or with '.join(memory['cures'])}" if memory["cures"] else "Try a smaller model"
    return (
        f"it needs about {_gib(memory['peak_bytes'])} on each device, which has {_gib(memory['device_bytes'])}. "
        f"{cures}. A lower --max-length may help too. To try it anyway, claim more with --device-memory."
    )


def dry_run(summary: Summary) -> SummaryRows:
    memory = summary["memory"]
    run = "{command} on {model}: {steps:,} steps in {precision} on {device}, {strategy}".format(**summary)
    rows = [
        ("Would train", run),
        *_data(summary["data"]),
        ("Plan", _choices(memory["choices"])),
        ("Largest micro-batch", f"{memory['micro_batch_tokens']:,} tokens"),
    ]
    for phase in ("held", "updating", "sampling", "saving"):
        label = "Held throughout" if phase == "held" else f"While {phase}"
        if sum(memory[phase].values()) >= 0 and memory[phase]:
            rows.append((label, _gib(sum(memory[phase].values()))))
            rows += [(f"  {part}", _gib(size)) for part, size in memory[phase].items()]
    rows.append(("Estimated peak", f"{_gib(memory['peak_bytes'])} on each device, of {_gib(memory['device_bytes'])}"))
    if memory["peak_bytes"] > memory["device_bytes"]:
        rows.append(("Would be refused", misfit(memory)))
    offloaded = f"{_gib(memory['offloaded_bytes'])} offloaded by each process; " if memory["offloaded_bytes"] else ""
    return [*rows, ("On the host", f"{offloaded}{_gib(memory['saving_bytes'])} while the model is saved")]


def training(summary: Summary) -> SummaryRows:
    before = summary["before"]
    after = summary["after"]
    rows = [
        ("Trained", "{command} on {model}: {steps:,} steps in ".format(**summary) + duration(summary["seconds"])),
        *_data(summary["data"]),
    ]
    rows += held_out_figures(before, after, evaluated_on(summary["data"]))
    if not after:
        rows.append(("Held-out", "nothing, so this run has not been measured"))
    rows += map(tuple, summary["findings"])
    if sampled := summary.get("sampled"):
        counts = "{replies:,} responses in training: {cut_off:,} truncated, {failed:,} not scored".format(**sampled)
        if penalised := sampled.get("penalised"):
            counts += f", of which {penalised:,} got the lowest reward, as the response may have caused the failure"
        rows.append(("Sampled", counts))
    rows += usage(summary.get("reward"), summary.get("monitor"))
    return [*rows, ("Ran as", summary["strategy"]), *((f"  {role}", mode) for role, mode in summary["paths"].items())]


def progress(summary: Summary) -> SummaryRows:
    """Of a run that has not finished."""
    rows = [
        ("In progress", "step {step:,} of {steps:,}, at {time}. Reload this page for later steps".format(**summary)),
        ("Training", "{command} on {model}".format(**summary)),
        ("Running as", summary["strategy"]),
        *_data(summary["data"]),
    ]
    label = evaluated_on(summary["data"])
    return rows + _correlation(summary["after"], label) + held_out_figures(summary["before"], summary["after"], label)


def held_out_figures(before: Summary, after: Summary, label: str) -> SummaryRows:
    rows = _agreement(after, label)
    for name in after:
        if name in ("loss", "reward", "monitor", "kl", "length") or name.startswith("pass@"):
            change = " -> ".join(estimate(metrics, name) for metrics in (before, after) if name in metrics)
            rows.append((f"{label} {'KL' if name == 'kl' else name}", change))
    if any(metrics.get("failed") for metrics in (before, after)) and "reward" in after:
        counts = " -> ".join(f"{metrics['failed']:,}" for metrics in (before, after) if "failed" in metrics)
        meaning = "which the mean leaves out. In choosing best/, any more than at the start get the lowest reward"
        rows.append((f"{label} unscored", f"{counts} responses, {meaning}"))
    for name in evaluation_sets(after):
        figures = of_set(after, name)
        rows += _correlation(figures, f"{label} {name}")
        rows += held_out_figures(of_set(before, name), figures, f"{label} {name}")
    return rows


def _correlation(metrics: Summary, label: str) -> SummaryRows:
    """A finished run's pooled figure is among its findings, in more detail."""
    return [(f"{label} Spearman", estimate(metrics, "spearman"))] if "spearman" in metrics else []


def _agreement(metrics: Summary, label: str) -> SummaryRows:
    parts = ("", "_interval", "_rows", "_of_longer")
    present = (metric for metric in ("accuracy", "auc") if metric in metrics)
    return [(f"{label} {metric}", measured(metric, *(metrics[metric + part] for part in parts))) for metric in present]


_MEMBERS = {"models": "models", "adapters": "adapters", "heads": "heads", "averaged": "models, averaged into one"}


def ensemble(summary: Summary) -> SummaryRows:
    description = f"{summary['members']} {_MEMBERS[summary['ensemble']]}"
    description += f", joined by {summary['combine']}" if summary["combine"] else ""
    rows = [("Trained", f"train-rm on {summary['model']}: {description}, in {duration(summary['seconds'])}")]
    rows += _data(summary["data"]) + held_out_figures({}, summary["after"], evaluated_on(summary["data"]))
    for name, metrics in summary["by_member"].items():
        rows += _agreement(metrics, f"  {name}")
    return (
        rows
        if summary["after"]
        else [*rows, ("Held-out", "no pairs or binary feedback, so this has not been measured")]
    )


def estimate(metrics: Summary, name: str) -> str:
    if metrics[name] is None:
        return "none"
    interval = metrics.get(f"{name}_interval")
    return f"{metrics[name]:.4g}" + (f" ({interval[0]:.3g} to {interval[1]:.3g})" if interval else "")
