"""`rewardkit winrate`."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rewardkit.benchmarks import winrates
from rewardkit.benchmarks.cases import Answer, Case
from rewardkit.benchmarks.measuring import FEW_PROMPTS, Item
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.evaluate import summaries
from rewardkit.commands.evaluate.scoring import CaseScorer, count_cases
from rewardkit.commands.evaluate.settings import WinrateSettings
from rewardkit.commands.evaluate.winrate.episodes import OUTCOMES, LeftToEnvironment, with_outcomes
from rewardkit.commands.evaluate.winrate.sides import SIDES, Sides
from rewardkit.commands.journal import JournalMismatch
from rewardkit.commands.outputs import evaluation_folder, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.console import collected_warnings, log, muted
from rewardkit.core.errors import ScoringError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.settings import describe
from rewardkit.core.storage.files import write_json
from rewardkit.core.types import Content, Sample
from rewardkit.core.version import __version__
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.readers.sources import parts_of
from rewardkit.preference.rows import Row

T = TypeVar("T")
FORMAT_VERSION = 1
#: With more prompts than this, the reward is tried on a few before the rest are sampled.
TRIAL_THRESHOLD = 64
TRIAL_PROMPTS = 8


def winrate(reward: Any = None, data: Any = None, output: Any = None, **settings: Any) -> Result:
    """How often `reward` prefers `model` to `baseline`. Either may be a file of `replies` or `baseline_replies`."""
    config = WinrateSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "winrate")
    calls = CallCount(config.dry_run)
    inputs = [*parts_of(config.data), *parts_of(config.replies), *parts_of(config.baseline_replies)]
    folder = evaluation_folder(config.output, inputs, config.overwrite) if config.output else None
    builder = RewardBuilder(LeftToEnvironment) if config.reward is None else reward_builder(config.reward)
    with collected_warnings() as warnings, tempfile.TemporaryDirectory() as scratch:
        sides = Sides(config, builder, folder, scratch)
        drop_counts = sides.drop_counts
        if needs_sampling := sides.needs_sampling():
            calls.add_unknown(builder, sides.future_groups(sides.prompts))
            if trial_prompts := _trial_prompts(sides.prompts):
                # A copy of the builder, as the trial loads the reward too.
                calls.add_unknown(replace(builder), sides.future_groups(trial_prompts))
            calls.announce()
            if config.dry_run:
                sides.check_sampling()
                return Result(*dry_run(calls, drop_counts))
            if trial_prompts:
                _try_reward(builder, sides, trial_prompts)
        cases = DiskDataset(sides.cases(sides.prompts, sides.folder, drop_counts))
        if not needs_sampling:
            with muted():
                _afresh_if_changed(
                    lambda afresh: count_cases(calls, builder, cases, folder, afresh, sides.distributed), config, folder
                )
            calls.announce()
        if config.dry_run:
            return Result(*dry_run(calls, drop_counts))
        scorer = _afresh_if_changed(partial(CaseScorer, _loaded(builder), cases, folder), config, folder)
        answers = ((case, _with_outcomes(case, answer, config)) for case, answer in scorer.answers())
        items = [_item(case, answer, drop_counts) for case, answer in answers]
        if not (judged := [item for item in items if item["win"] is not None]):
            scorer.finish()
            raise ScoringError(f"the reward failed on every row: {'; '.join(drop_counts.lines())}")
        figures = _figures(judged)
    summary = {
        "format_version": FORMAT_VERSION,
        "command": "winrate",
        **figures,
        **{side: _side_summary(side, sides.sources[side], items) for side in SIDES},
        "rows": len(items),
        "failed": len(items) - len(judged),
        "truncated": sum(item["truncated"] for item in items),
        "reward": scorer.described(),
        "sampling": sides.sampling_summary(),
        "notes": drop_counts.plain(),
        "warnings": warnings,
        "rewardkit": __version__,
    }
    if folder and sides.distributed.is_main:
        from rewardkit.commands.evaluate.winrate import report as winrate_report

        write_rows(folder / "items.jsonl", items)
        winrate_report.write(folder, summary, items)
        write_json(folder / "summary.json", summary)
        if not scorer.unanswered:  # after an outage, the same command resumes
            sides.finish()
    scorer.finish()
    sides.distributed.wait()
    return Result(summary, summaries.winrate(summary), folder, lambda: items)


def _with_outcomes(case: Case, answer: Answer, settings: WinrateSettings) -> Answer:
    if settings.environment is None:
        return answer
    return with_outcomes(answer, case.row.meta.get(OUTCOMES, [None, None]), settings.reward is not None)


def _trial_prompts(prompts: DiskDataset[Row]) -> DiskDataset[Row] | None:
    """The first prompts, and as many spread over the rest. None if the job is too small to need a trial."""
    if len(prompts) <= TRIAL_THRESHOLD:
        return None
    spread = range(len(prompts) - 1, TRIAL_PROMPTS, -len(prompts) // TRIAL_PROMPTS)
    return DiskDataset(prompts[n] for n in (*range(TRIAL_PROMPTS), *spread))


def _try_reward(builder: RewardBuilder, sides: Sides, prompts: DiskDataset[Row]) -> None:
    """Try the first prompts, whose judgements the job needs anyway, and the others only if none of those is judged."""
    folder = sides.scratch / "trial"
    folder.mkdir(exist_ok=True)
    cases = list(sides.cases(prompts, folder, DropCounts()))
    loaded = _loaded(builder)
    reason = None
    for batch in (cases[:TRIAL_PROMPTS], cases[TRIAL_PROMPTS:]):
        for _, answer in list(CaseScorer(loaded, DiskDataset(batch), None, False).answers()):
            if answer.credit(0, 1) is not None:
                return
            reason = answer.reason
    raise ScoringError(f"the reward failed on every row that it was tried on, so no more were sampled: {reason}")


def _loaded(builder: RewardBuilder) -> RewardBuilder:
    """Load the reward now, and return a builder that always gives that one."""
    reward = builder()
    return replace(builder, build=lambda: reward)


def _afresh_if_changed(begin: Callable[[bool], T], settings: WinrateSettings, folder: Path | None) -> T:
    """Call `begin(afresh)`. If an unfinished job's reward has changed, drop its scores but keep its responses."""
    try:
        return begin(settings.overwrite)
    except JournalMismatch:
        if not folder or (folder / "summary.json").exists():
            raise
        log.info("the reward has changed, so its scores are made again")
        return begin(True)


def _item(case: Case, answer: Answer, drop_counts: DropCounts) -> Item:
    row = case.row
    verdict = answer.verdict(0, 1)
    if answer.reason:
        drop_counts.add("not judged", f"{row.where}: {answer.reason}")
    return {
        "source": row.source,
        "place": row.place,
        "prompt": row.prompt,
        **dict(zip(SIDES, row.responses, strict=True)),
        **{f"{side}_score": score for side, score in zip(SIDES, answer.scores, strict=False)},
        **{f"{side}_cut_off": is_truncated for side, is_truncated in zip(SIDES, case.truth, strict=True)},
        "win": answer.credit(0, 1),
        "probability": verdict.probability,
        "orders": list(verdict.orders),
        "truncated": answer.truncated,
        "reason": answer.reason,
        "critique": answer.critique,
        "prompt_key": f"{case.prompt_key:016x}",
    }


def _figures(items: Sequence[Item]) -> dict[str, Any]:
    wins = [item["win"] for item in items]
    prompts = [int(item["prompt_key"], 16) for item in items]
    longer_by = [len(_answer_text(item["model"])) - len(_answer_text(item["baseline"])) for item in items]
    longer = sum(difference > 0 for difference in longer_by)
    shorter = sum(difference < 0 for difference in longer_by)
    if len(set(prompts)) < FEW_PROMPTS:
        log.warning(f"with only {len(set(prompts))} distinct prompts, the intervals say little about other prompts")
    if max(longer, shorter) > 0.95 * len(items):
        log.warning("one side is nearly always the longer, so the length-controlled rate is only an extrapolation")
    return {
        **winrates.raw(wins, prompts),
        "length_controlled": winrates.length_controlled(wins, longer_by, prompts),
        "baselines": {"chance": 0.5, "longer": 0.5 + (longer - shorter) / (2 * len(items))},
        "wins": wins.count(1),
        "ties": wins.count(0.5),
        "losses": wins.count(0),
        "prompts": len(set(prompts)),
    }


def _answer_text(response: Content) -> str:
    """Length is measured on what a judge reads by default."""
    return Sample("", response).without_reasoning().response_text


def _side_summary(side: str, source: Any, items: Sequence[Item]) -> dict[str, Any]:
    parts = parts_of(source)
    name = ", ".join(map(describe, parts)) if isinstance(parts[0], str | os.PathLike) else f"<{type(source).__name__}>"
    truncated = sum(item[f"{side}_cut_off"] for item in items)
    return {"name": name, "cut_off": truncated} | winrates.response_statistics(
        [_answer_text(item[side]) for item in items]
    )
