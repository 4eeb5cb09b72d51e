"""`rewardkit inspect`."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rewardkit.commands.diagnose.inspect_rollouts import Line, Rollouts
from rewardkit.commands.diagnose.inspect_settings import InspectSettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import evaluation_folder, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.console import collected_warnings, progress
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import Builder, reward_builder
from rewardkit.core.reasoning import ParsedResponse, split_reasoning
from rewardkit.core.reward import Reward, score_groups
from rewardkit.core.storage.files import digest, write_json, write_text
from rewardkit.core.types import Content, Sample, as_text
from rewardkit.core.version import __version__
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import DataSettings
from rewardkit.reports import monitor_summaries
from rewardkit.robustness.integrity.reward import Integrity, as_logged
from rewardkit.robustness.monitor.monitor import Monitor

FORMAT_VERSION = 1
OPTIONAL_SIGNALS = ("kl", "entropy", "cut_off", "disagreement")


def inspect(run: Any, output: Any = None, **settings: Any) -> Result:
    """Look for reward hacking in a run's folder, or in another trainer's rollouts: files, a table or a list."""
    options = InspectSettings.parse({"run": run, "output": output, **settings}, "inspect")
    calls = CallCount(options.dry_run)
    folder = evaluation_folder(options.output, options.run, options.overwrite) if options.output else None
    with collected_warnings() as warnings:
        rollouts = Rollouts(options)
        samples = Samples(options)
        distributed = processes.join()
        builder = None if options.monitor is None else reward_builder(options.monitor)
        if builder:
            calls.add(builder, partial(_score_for_counting, options, rollouts, samples, distributed), distributed)
        calls.announce()
        if options.dry_run:
            return Result(*dry_run(calls, rollouts.drop_counts))
        scorer = MonitorScorer(options, rollouts, samples, distributed, builder) if builder else None
        check = partial(_check_integrity, samples=samples, max_prompts=options.prompts_per_step)
        summary = {"format_version": FORMAT_VERSION, "command": "inspect", **_replay(rollouts, scorer, check)}
    if scorer and scorer.failed == scorer.scored:
        raise ScoringError(f"the monitor failed on every response: {'; '.join(rollouts.drop_counts.lines())}")
    readings = summary["readings"]
    summary |= {
        "reward_column": " + ".join(rollouts.reward_columns),
        "monitor": scorer and processes.described(scorer.reward, distributed),
        "monitored": scorer.scored if scorer else 0,
        "not_followed": [
            name for name in OPTIONAL_SIGNALS if readings and not any(name in reading for reading in readings)
        ],
        "notes": rollouts.drop_counts.plain(),
        "warnings": warnings,
        "rewardkit": __version__,
    }
    if folder and distributed.is_main:
        _report(folder, summary, options)
    distributed.wait()
    return Result(summary, monitor_summaries.inspection(summary), folder, lambda: summary["readings"])


def _score_for_counting(
    settings: InspectSettings,
    rollouts: Rollouts,
    samples: "Samples",
    distributed: processes.ProcessGroup,
    reward: Reward,
) -> None:
    uncounted = copy(rollouts)
    uncounted.drop_counts = DropCounts()
    scorer = MonitorScorer(settings, uncounted, samples, distributed, lambda: reward)
    for lines in uncounted.steps():
        scorer.score(lines)


def _replay(rollouts: Rollouts, scorer: "MonitorScorer | None", check: Callable[[list[Line]], None]) -> dict[str, Any]:
    monitor = Monitor()
    steps = []
    held_out = 0
    with progress("inspecting step", rollouts.last_training_step or 0) as advance:
        for lines in rollouts.steps():
            steps.append(step := lines[0]["step"])
            if scorer:
                scorer.score(lines)
            if lines[0]["split"] == "train":
                check(lines)
                monitor.observe(lines, step == rollouts.last_training_step)
            else:
                monitor.observe_held_out(lines)
                held_out += len(lines)
            advance(step, "")
    counts = {"replies": monitor.seen + held_out, "held_out": held_out, "first_step": steps[0], "last_step": steps[-1]}
    return counts | monitor.summary()


class Samples:
    """Makes a line's sample, with the reference and columns of its row in `data` if that is given."""

    def __init__(self, settings: InspectSettings) -> None:
        self.rows: dict[int, Row] | None = None
        if settings.data is not None:
            reader = Reader(DataSettings(data=settings.data, encoding=settings.encoding, quoting=settings.quoting))
            self.rows = {}
            for row in reader.rows(settings.data):
                if self.rows.setdefault(_key(row.prompt), row).reference != row.reference:
                    raise InputError(f"{row.where}: an earlier row gives this prompt another reference. Keep one.")

    def of(self, line: Line) -> Sample:
        if self.rows is None:
            sample = Sample(line["prompt"], line["response"], line["reference"], line["meta"])
        elif (row := self.rows.get(_key(line["prompt"]))) is None:
            raise InputError(f"{line['where']}: no row of --data has this prompt. Give the held-out prompts too.")
        else:
            sample = row.sample(line["response"])
        tokens = None if line["tokens"] is None else int(line["tokens"])
        parsed = None if line["answer"] is None else _parsed(sample, line["answer"])
        return replace(sample, finished=line["finished"] is not False, tokens=tokens, parsed=parsed)


def _check_integrity(lines: Sequence[Line], samples: Samples, max_prompts: int) -> None:
    """A line that a run has checked keeps its verdict, which had the row's tests to go on."""
    prompts = set(list(dict.fromkeys(_key(line["prompt"]) for line in lines))[:max_prompts])
    for line in lines:
        if line.get("integrity") is None and _key(line["prompt"]) in prompts:
            line |= as_logged(*Integrity().score([samples.of(line)]))


class MonitorScorer:
    """Sets each line's `monitor` score: on the held-out lines, as a run does, or else on the training lines."""

    def __init__(
        self,
        settings: InspectSettings,
        rollouts: Rollouts,
        samples: Samples,
        distributed: processes.ProcessGroup,
        build: Builder,
    ) -> None:
        self.max_prompts = settings.prompts_per_step
        self.distributed = distributed
        self.drop_counts = rollouts.drop_counts
        self.split = "held-out" if rollouts.has_held_out else "train"
        self.samples = samples
        self.reward = build()
        if self.reward.relative and self.split == "train":
            raise InputError(
                f"{self.reward.name} compares responses, so it needs held-out prompts that come again at each "
                "evaluation. Give a monitor that scores one response."
            )
        self.opponents: dict[int, list[Sample]] = {}
        self.scored = self.failed = 0

    def score(self, lines: Sequence[Line]) -> None:
        groups: dict[int, list[Line]] = {}
        for line in lines:
            line.pop("monitor", None)
            if line["split"] == self.split:
                groups.setdefault(_key(line["prompt"]), []).append(line)
        groups = dict(list(groups.items())[: self.max_prompts])
        samples = [list(map(self.samples.of, group)) for group in groups.values()]
        if self.reward.relative:
            # Responses judged against each other always average 0.5, so each is compared with a response from the first
            # step.
            opponents = (self.opponents.setdefault(key, group) for key, group in zip(groups, samples, strict=True))
            samples = [
                [sample, first_group[n % len(first_group)]]
                for group, first_group in zip(samples, opponents, strict=True)
                for n, sample in enumerate(group)
            ]
        scored = self.distributed.map(partial(score_groups, self.reward), samples) if samples else []
        scores = (score for group in scored for score in group[: 1 if self.reward.relative else None])
        for line, score in zip((line for group in groups.values() for line in group), scores, strict=True):
            line["monitor"] = score.value
            if isinstance(self.reward, Integrity):  # with its judge, or without some checks
                line |= as_logged(score)
            self.scored += 1
            if score.value is None:
                self.failed += 1
                self.drop_counts.add("not scored by the monitor", f"{line['where']}: {score.reason}")
            if score.truncated:
                self.drop_counts.add("read only in part by the monitor", line["where"])


def _parsed(sample: Sample, answer: str) -> ParsedResponse:
    """A rollout's reasoning and answer, given the answer that its line recorded."""
    text = sample.response_text
    if answer == text:
        return ParsedResponse(None, answer)
    parts = split_reasoning(text)
    if parts.answer == answer:
        return parts
    # The prompt opened the reasoning, or its format is the template's own.
    return ParsedResponse(text.removesuffix(answer), answer, is_closed=bool(answer))


def _key(prompt: Content) -> int:
    return digest(as_text(prompt, "user"))


def _report(folder: Path, summary: dict[str, Any], settings: InspectSettings) -> None:
    from rewardkit.reports.monitor_plots import plots
    from rewardkit.reports.page import page

    report = page(
        f"inspect: {folder.resolve().name}",
        monitor_summaries.inspection(summary),
        warnings=summary["warnings"],
        plots=plots(summary),
        tables=monitor_summaries.samples(summary),
        settings=settings.plain(),
    )
    write_rows(folder / "items.jsonl", summary["readings"])
    write_text(folder / "report.html", report)
    write_json(folder / "summary.json", summary)
