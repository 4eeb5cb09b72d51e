"""`rewardkit winrate`."""

import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rewardkit.benchmarks import winrates
from rewardkit.benchmarks.cases import Answer, Case
from rewardkit.benchmarks.measuring import FEW_PROMPTS, Item
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.evaluate import summaries
from rewardkit.commands.evaluate.scoring import JudgeClient, count_cases
from rewardkit.commands.evaluate.settings import WinrateSettings
from rewardkit.commands.generate.generate import generate
from rewardkit.commands.generate.sampling_defaults import BASE_NEW_TOKENS, Stage
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.journal import JournalMismatch
from rewardkit.commands.outputs import evaluation_folder, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import run_of, seen_in
from rewardkit.core.console import collected_warnings, log, muted
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.settings import describe
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import digest, read_yaml, write_json
from rewardkit.core.types import Content, Sample, as_messages
from rewardkit.core.version import __version__
from rewardkit.engine.artifacts.run_folder import model_fingerprints
from rewardkit.engine.distributed import processes
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.sampled import samples_of
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.sources import parts_of
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import DataSettings

T = TypeVar("T")
FORMAT_VERSION = 1
#: Of the note beside a side's responses. In version 1 the default limits did not depend on the model.
NOTE_VERSION = 2
SIDES = {"model": "replies", "baseline": "baseline_replies"}
#: With more prompts than this, the reward is tried on a few before the rest are sampled.
ENOUGH_FOR_A_TRIAL = 64
TRIAL_PROMPTS = 8


def winrate(reward: Any, data: Any = None, output: Any = None, **settings: Any) -> Result:
    """How often `reward` prefers `model` to `baseline`. Either may be a file of `replies` or `baseline_replies`."""
    config = WinrateSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "winrate")
    calls = CallCount(config.dry_run)
    inputs = [part for it in (config.data, config.replies, config.baseline_replies) for part in parts_of(it)]
    folder = evaluation_folder(config.output, inputs, config.overwrite) if config.output else None
    builder = reward_builder(config.reward)
    reader = Reader(config, _needs_one_side)
    with collected_warnings() as warnings, tempfile.TemporaryDirectory() as scratch:
        given = {side: getattr(config, name) for side, name in SIDES.items() if getattr(config, name) is not None}
        rows = {side: reader.read_to_disk(responses, for_testing=True) for side, responses in given.items()}
        place = folder or Path(processes.join().gather(scratch)[0])
        stage = _stage(place, config.overwrite)
        prompts = next(iter(rows.values())) if config.data is None else _prompts(config, reader.drop_counts)
        policies = [getattr(config, side) for side in SIDES if side not in given]
        seen = seen_in([*policies, *map(run_of, (Path(source.name) for source in builder.models if source.name))])
        unseen = seen.unseen(prompts, reader.drop_counts, or_all=True)
        if len(unseen) < len(prompts):
            prompts = unseen
            rows = {side: DiskDataset(row for row in own if not seen.holds(row)) for side, own in rows.items()}
        must_sample = len(given) < 2 and not _is_sampled(config, place, given)
        has_trial = must_sample and len(prompts) > ENOUGH_FOR_A_TRIAL
        if must_sample:
            calls.add_unknown(builder, _pairs_to_come(prompts, rows))
            if has_trial:  # which loads the reward too
                calls.add_unknown(replace(builder), _pairs_to_come(_trial_prompts(prompts), rows))
            calls.announce()
        if must_sample and config.dry_run:
            records = [own_layout.record(row, {}) for row in prompts]
            for model in policies:
                generate(
                    model=model, data=records, output=Path(scratch, "x.jsonl"), dry_run=True, **config.for_sampling
                )
            return Result(*dry_run(calls, reader.drop_counts))
        if has_trial:
            _try_reward(config, builder, prompts, rows, Path(processes.join().gather(scratch)[0], "trial"), stage)
        rows |= {
            side: _sampled(config, side, prompts, place, reader.drop_counts, stage)
            for side in SIDES
            if side not in given
        }
        cases = DiskDataset(_matched(rows["model"], rows["baseline"], reader.drop_counts, is_strict=len(given) == 2))
        if not must_sample:
            count = partial(count_cases, calls, builder, cases, folder, distributed=processes.join())
            with muted():
                _afresh_if_changed(count, config, folder)
            calls.announce()
        if config.dry_run:
            return Result(*dry_run(calls, reader.drop_counts))
        reward = builder()
        client = _afresh_if_changed(
            partial(JudgeClient, replace(builder, build=lambda: reward), cases, folder), config, folder
        )
        items = [_item(case, answer, reader.drop_counts) for case, answer in client.answers()]
        if not (judged := [item for item in items if item["win"] is not None]):
            client.finish()
            raise ScoringError(f"the reward failed on every row: {'; '.join(reader.drop_counts.lines())}")
        figures = _figures(judged)
    sides = {
        side: {
            "name": _name(given.get(side, getattr(config, side))),
            "cut_off": sum(it[f"{side}_cut_off"] for it in items),
        }
        | winrates.texture([_answer_text(item[side]) for item in items])
        for side in SIDES
    }
    summary = {
        **{"format_version": FORMAT_VERSION, "command": "winrate", **figures, **sides, "rows": len(items)},
        **{"failed": len(items) - len(judged), "truncated": sum(item["truncated"] for item in items)},
        "reward": client.described(),
        "sampling": None if len(given) == 2 else _sampling(config, policies, stage),
        **{"notes": reader.drop_counts.plain(), "warnings": warnings, "rewardkit": __version__},
    }
    if folder and client.team.is_main:
        from rewardkit.commands.evaluate import winrate_report

        write_rows(folder / "items.jsonl", items)
        winrate_report.write(folder, summary, items)
        write_json(folder / "summary.json", summary)
        for side in () if client.unanswered else SIDES:  # after an outage, the same command needs them
            _note_of(folder, side).unlink(missing_ok=True)
    client.finish()
    client.team.wait()
    return Result(summary, summaries.winrate(summary), folder, lambda: items)


def _stage(folder: Path, afresh: bool) -> Stage:
    notes = [] if afresh else filter(Path.exists, (_note_of(folder, side) for side in SIDES))
    is_old = any(read_yaml(note)["format_version"] == 1 for note in notes)
    # Sides that were sampled without a count of their tokens go on without one.
    return processes.join().gather(Stage(has_legacy_limits=is_old, counts_tokens=not is_old))[0]


def _sampling(settings: WinrateSettings, policies: Sequence[Any], stage: Stage) -> dict[str, Any]:
    """Where each model has its own default limit, the larger is reported."""
    from rewardkit.commands.generate.sampling import Sampler

    def default_limit(model: Any) -> int:
        own = GenerateSettings.parse({"model": model, "data": [], "output": "-", **settings.for_sampling}, "winrate")
        return BASE_NEW_TOKENS if stage.has_legacy_limits else Sampler(own, processes.join()).settings.max_new_tokens

    limit = settings.max_new_tokens or max(map(default_limit, policies))
    return {"max_new_tokens": limit, "temperature": settings.temperature, "seed": settings.seed}


def _is_sampled(settings: WinrateSettings, folder: Path, given: dict[str, Any]) -> bool:
    is_there = all((folder / f"{side}.jsonl").exists() for side in SIDES if side not in given)
    return processes.join().gather(is_there and not settings.overwrite)[0]


def _pairs_to_come(prompts: DiskDataset[Row], given: dict[str, DiskDataset[Row]]) -> Iterator[tuple[Row, int, int]]:
    """For `add_unknown`: each prompt that will be judged, with the columns of both sides."""
    unwritten = DiskDataset(replace(row, kind="reply", responses=("",), scores=None, ranks=None) for row in prompts)
    sides = dict.fromkeys(SIDES, unwritten) | given
    for case in _matched(sides["model"], sides["baseline"], DropCounts(), is_strict=False):
        yield case.row, 2, 1


def _trial_prompts(prompts: DiskDataset[Row]) -> DiskDataset[Row]:
    spread = range(len(prompts) - 1, TRIAL_PROMPTS, -len(prompts) // TRIAL_PROMPTS)
    return DiskDataset(prompts[n] for n in (*range(TRIAL_PROMPTS), *spread))


def _try_reward(
    settings: WinrateSettings,
    builder: RewardBuilder,
    prompts: DiskDataset[Row],
    given: dict[str, DiskDataset[Row]],
    folder: Path,
    stage: Stage,
) -> None:
    """On the first prompts, whose judgements the whole job needs anyway. If it judges none, on others too."""
    few = _trial_prompts(prompts)
    drop_counts = DropCounts()
    folder.mkdir(exist_ok=True)
    sides = given | {
        side: _sampled(settings, side, few, folder, drop_counts, stage) for side in SIDES if side not in given
    }
    cases = list(_matched(sides["model"], sides["baseline"], drop_counts, is_strict=False))
    reward = builder()
    built = replace(builder, build=lambda: reward)
    reason = None
    for some in (cases[:TRIAL_PROMPTS], cases[TRIAL_PROMPTS:]):
        for _, answer in list(JudgeClient(built, DiskDataset(some), None, False).answers()):
            if answer.credit(0, 1) is not None:
                return
            reason = answer.reason
    raise ScoringError(f"the reward failed on every row that it was tried on, so no more were sampled: {reason}")


def _afresh_if_changed(begin: Callable[[bool], T], settings: WinrateSettings, folder: Path | None) -> T:
    """Where an unfinished job's reward has changed, only its scores go. --overwrite would take its responses too."""
    try:
        return begin(settings.overwrite)
    except JournalMismatch:
        if not folder or (folder / "summary.json").exists():
            raise
        log.info("the reward has changed, so its scores are made again")
        return begin(True)


def _needs_one_side(row: Row) -> str | None:
    return (
        None if row.responses and row.kind != "pair" else "one model's response, or a list of its responses, is needed"
    )


def _note_of(folder: Path, side: str) -> Path:
    return folder / f"{side}.jsonl.source"


def _prompts(settings: WinrateSettings, drop_counts: DropCounts) -> DiskDataset[Row]:
    reader = Reader(settings)
    reader.drop_counts = drop_counts
    return reader.read_to_disk(settings.data, for_testing=True)


def _sampled(
    settings: WinrateSettings, side: str, rows: DiskDataset[Row], folder: Path, drop_counts: DropCounts, stage: Stage
) -> DiskDataset[Row]:
    """Responses that a stopped run had finished are kept, if they came from the same model, prompts and settings."""
    model = getattr(settings, side)
    distributed = processes.join()
    path = folder / f"{side}.jsonl"
    note = _note_of(folder, side)
    fixed = {name: it for name, it in settings.for_sampling.items() if name != "batch_size"}
    origin = [describe(model), model_fingerprints({"model": describe(model)}), fixed, fingerprint(rows)]
    source = {"format_version": 1 if stage.has_legacy_limits else NOTE_VERSION, "source": f"x{digest(origin):016x}"}
    is_named = isinstance(model, str | os.PathLike)
    if settings.overwrite or not (is_named and path.exists() and note.exists() and read_yaml(note) == source):
        if path.exists() and not settings.overwrite:
            raise InputError(f"{path} holds other responses. Choose another output, or replace them with --overwrite.")
        distributed.wait()
        if distributed.is_main:
            ownership.remove([path])  # or a kill could leave old responses under the new note
            write_json(note, source)
        records = [own_layout.record(row, {}) for row in rows]
        written = generate(
            model=model, data=records, output=path, overwrite=settings.overwrite, _stage=stage, **settings.for_sampling
        )
        for reason, found in written.notes.items():
            drop_counts.counts[f"{side}: {reason}"] += found["count"]
            drop_counts.examples[f"{side}: {reason}"] += found["examples"]
    return DiskDataset(Reader(DataSettings(data=path)).rows(path))


def _matched(
    ours: DiskDataset[Row], theirs: DiskDataset[Row], drop_counts: DropCounts, is_strict: bool
) -> Iterator[Case]:
    """By prompt, so the files need not be in one order. A prompt's first response meets the other side's first."""

    def singles(rows: DiskDataset[Row]) -> Iterator[tuple[int, Row, Sample]]:
        for row in rows:
            for single, sample in zip(row.singles(), samples_of(row), strict=True):
                yield digest(as_messages(row.prompt, "user")), single, sample

    def unmatched(row: Row) -> None:
        if is_strict:
            drop_counts.bad_row(
                f"{row.where}: the other side has no response to this prompt. Give both the same prompts."
            )
        else:
            drop_counts.add("replies with none to meet", row.where)

    waiting: dict[int, deque[tuple[Row, Sample]]] = defaultdict(deque)
    for prompt, row, sample in singles(theirs):
        waiting[prompt].append((row, sample))
    count = 0
    for prompt, row, sample in singles(ours):
        if not waiting[prompt]:
            unmatched(row)
            continue
        other, other_sample = waiting[prompt].popleft()
        reference = other.reference if row.reference is None else row.reference
        both = replace(row, responses=row.responses + other.responses, reference=reference, meta=other.meta | row.meta)
        samples = [
            replace(own, prompt=both.prompt, reference=reference, meta=both.meta) for own in (sample, other_sample)
        ]
        truncated = tuple(not own.finished for own in samples)
        yield Case(both, row.subset, truth=truncated, is_tournament=True, samples=samples)
        count += 1
    for row, _ in (entry for own in waiting.values() for entry in own):
        unmatched(row)
    if not count:
        raise InputError("the two sides have no prompt in common. Give both the same prompts.")


def _item(case: Case, answer: Answer, drop_counts: DropCounts) -> Item:
    row = case.row
    verdict = answer.verdict(0, 1)
    if answer.reason:
        drop_counts.add("not judged", f"{row.where}: {answer.reason}")
    return {
        **{
            "source": row.source,
            "place": row.place,
            "prompt": row.prompt,
            **dict(zip(SIDES, row.responses, strict=True)),
        },
        **{f"{side}_score": score for side, score in zip(SIDES, answer.scores, strict=False)},
        **{f"{side}_cut_off": is_cut for side, is_cut in zip(SIDES, case.truth, strict=True)},
        **{"win": answer.credit(0, 1), "probability": verdict.probability, "orders": list(verdict.orders)},
        **{"truncated": answer.truncated, "reason": answer.reason, "critique": answer.critique},
        "prompt_key": f"{case.prompt_key:016x}",
    }


def _figures(items: Sequence[Item]) -> dict[str, Any]:
    wins = [item["win"] for item in items]
    prompts = [int(item["prompt_key"], 16) for item in items]
    longer_by = [len(_answer_text(item["model"])) - len(_answer_text(item["baseline"])) for item in items]
    longer = sum(gap > 0 for gap in longer_by)
    shorter = sum(gap < 0 for gap in longer_by)
    if len(set(prompts)) < FEW_PROMPTS:
        log.warning(f"with only {len(set(prompts))} distinct prompts, the intervals say little about other prompts")
    if max(longer, shorter) > 0.95 * len(items):
        log.warning("one side is nearly always the longer, so the length-controlled rate is only an extrapolation")
    return {
        **winrates.raw(wins, prompts),
        "length_controlled": winrates.length_controlled(wins, longer_by, prompts),
        "baselines": {"chance": 0.5, "longer": 0.5 + (longer - shorter) / (2 * len(items))},
        **{"wins": wins.count(1), "ties": wins.count(0.5), "losses": wins.count(0), "prompts": len(set(prompts))},
    }


def _answer_text(response: Content) -> str:
    """Length is measured on what a judge reads by default."""
    return Sample("", response).without_reasoning().response_text


def _name(side: Any) -> str:
    parts = parts_of(side)
    return ", ".join(map(describe, parts)) if isinstance(parts[0], str | os.PathLike) else f"<{type(side).__name__}>"
