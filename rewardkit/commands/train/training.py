"""The steps of every training command: check, prepare, train, save, report."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewardkit.commands.outputs import write_rows
from rewardkit.commands.results import Run
from rewardkit.commands.train.run_report import ProgressReport, write_report
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError, TrainingError, explaining_out_of_memory
from rewardkit.core.loading.extras import require
from rewardkit.core.loading.imports import imported
from rewardkit.core.loading.registry import plug_in_fields
from rewardkit.core.storage.files import read_json_lines
from rewardkit.engine.artifacts.model_folder import write_manifest
from rewardkit.engine.artifacts.run_files import FINAL_MODEL, kept_checkpoints, remove_checkpoints
from rewardkit.engine.artifacts.run_folder import SUMMARY_VERSION, RunFolder, began_in_format, open_run
from rewardkit.engine.artifacts.staging import move_up
from rewardkit.engine.distributed import launch
from rewardkit.engine.evaluation_sets import read_sets
from rewardkit.engine.settings import RunSettings, TrainSettings
from rewardkit.preference.curation import split
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.own_layout import records
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.reports import summaries

if TYPE_CHECKING:
    from rewardkit.engine.training.loop import Loop
    from rewardkit.engine.training.schedule import Schedule
    from rewardkit.engine.training.setup import Setup
    from rewardkit.engine.training.trainer import Outcome, Trainer


def run_training(command: str, settings: RunSettings) -> Run:
    start_time = time.perf_counter()
    with collected_warnings() as warnings, ExitStack() as until_finished:
        restore_format_defaults(settings)
        settings = launch.with_launchers_choices(settings)
        for tracker in settings.track:
            require(tracker, tracker, f"--track {tracker}")
        folder = RunFolder(
            Path(settings.output),
            command,
            settings.plain(),
            settings.free_on_resume,
            settings.overwrite,
            plug_in_fields(type(settings)),
        )
        exempt = settings.free_on_resume | settings.format_1_defaults.keys()
        given = ((name, value) for name, value in settings if name in settings.model_fields_set - exempt)
        folder.check_new_settings(name for name, value in given if value != type(settings).model_fields[name].default)
        only_prompts = settings.validate_row(Row("prompt", "prompts", "")) is None
        reader = Reader(settings, settings.validate_row, only_prompts=only_prompts)
        rows, held_out, set_of_source = read_data_and_sets(reader, settings)
        folder.check_data(fingerprint(rows, held_out))

        # Only now, so that bad data is reported without the wait for torch.
        from rewardkit.engine.kernels.allocator import free_device
        from rewardkit.engine.training.setup import Setup

        evaluated = split.limit_eval_rows(held_out, settings.max_eval_rows)
        setup = Setup(settings, rows, evaluated, reader.drop_counts, folder, set_of_source)
        distributed = setup.distributed
        try:
            with (
                explaining_out_of_memory(TrainingError, partial(_memory_advice, settings, distributed.size)),
                setup.resources,
            ):
                trainer_class = imported(settings.trainer)
                trainer = trainer_class(setup, settings)
                setup.plan_memory(trainer.requirements)
                memory = setup.memory
                summary = _overview(setup, trainer, len(held_out))
                folder.check_length(summary["steps"])
                if settings.dry_run:
                    summary |= {"precision": setup.precision, "device": setup.device.type, "memory": memory}
                    summary |= trainer.planned_calls()
                    return Run(summary, summaries.dry_run(summary), folder.path, is_written=False)
                if memory and memory["peak_bytes"] > memory["device_bytes"]:
                    raise InputError(f"this run would not fit: {summaries.misfit(memory)}")
                log.info(f"memory: {summaries.memory_plan(memory)}")
                outcome = _train(setup, trainer, held_out, summary, warnings, until_finished)
        finally:
            distributed.release_sharded()
            free_device()
        summary |= {"seconds": time.perf_counter() - start_time, "warnings": warnings}
        if distributed.is_main:
            write_report(folder, summary, summaries.training(summary), outcome.manifest["kind"], tables=outcome.tables)
            write_manifest(folder.path, outcome.manifest)
            remove_checkpoints(folder.path, kept_checkpoints(folder.path))
        distributed.wait()
    return Run(summary, summaries.training(summary), folder.path)


def restore_format_defaults(settings: TrainSettings) -> None:
    """A run that is resumed goes on with the defaults that it began with."""
    if began_in_format(Path(settings.output), settings.overwrite) == 1:
        settings.take_format_1_defaults()


def read_data(reader: Reader, settings: TrainSettings) -> tuple[DiskDataset[Row], DiskDataset[Row]]:
    """(training rows, held-out rows) of the run that is open in `settings.output`, which records their prompts."""
    rows, held_out, _ = read_data_and_sets(reader, settings)
    return rows, held_out


def read_data_and_sets(
    reader: Reader, settings: TrainSettings
) -> tuple[DiskDataset[Row], DiskDataset[Row], dict[str, str]]:
    """As `read_data`, and with the evaluation set of each `Row.source`, if there are several."""
    folder = open_run(Path(settings.output))
    set_of_source: dict[str, str] = {}
    is_format_1 = folder.began_in_format == 1
    rows = reader.read_to_disk(settings.data)
    if settings.eval_data is None:
        key = split.format_1_key if is_format_1 else split.PROMPT_KEY
        rows, held_out = split.hold_out(rows, settings.eval_fraction, key)
    else:
        held_out, set_of_source = read_sets(reader, settings.eval_data)
        if not is_format_1:
            held_out = _without_training_prompts(held_out, rows, reader.drop_counts)
    if is_format_1:
        split.warn_of_overlap(rows, held_out)
    folder.trains(settings.model, (row.prompt_key for row in rows))
    unused = [
        name for name in settings.model_fields_set & settings.needs_held_out if getattr(settings, name) is not None
    ]
    if not len(held_out) and unused:
        raise InputError(
            f"`{min(unused)}` has no effect, as no rows are held out. Give --eval-data or --eval-fraction."
        )
    return rows, held_out, set_of_source


def _without_training_prompts(
    evaluated: DiskDataset[Row], rows: DiskDataset[Row], drop_counts: DropCounts
) -> DiskDataset[Row]:
    """If that would leave none, as in a task with a fixed set of prompts, all stay and are not called held-out."""
    unseen, seen = split.unseen_and_seen(evaluated, rows)
    reason = "evaluation rows left out, as the training data has their prompt" if len(unseen) else summaries.ALL_SEEN
    for row in seen:
        drop_counts.add(reason, row.where)
    if len(unseen):
        return unseen
    log.warning("the training data has every prompt of --eval-data, so no figure of this run is a held-out one")
    return seen


def _memory_advice(settings: TrainSettings, processes: int) -> str:
    """The settings that would help and are not yet in use."""
    remedies = {
        "a lower --micro-batch-tokens": True,
        "--activation-checkpointing": not settings.activation_checkpointing,
        "--strategy fsdp": processes > 1 and settings.strategy in ("ddp", "zero2") and settings.can_shard_optimizer,
        "a larger --shard-group-size": settings.shard_group_size not in (None, processes),
        **dict.fromkeys(settings.memory_advice(), True),
        "--offload-optimizer": not settings.offload_optimizer and not settings.lora_rank,
        "--load-in-4bit" if settings.lora_rank else "--lora-rank": not settings.load_in_4bit,
        "a lower --max-length": True,
    }
    helpful = ", ".join(remedy for remedy, helps in remedies.items() if helps)
    return f"Try {helpful}. --dry-run estimates what each saves."


def _overview(setup: "Setup", trainer: "Trainer[Any]", held_out: int) -> dict[str, Any]:
    from rewardkit.engine.training.load_balance import is_balanced_by_a_loss
    from rewardkit.engine.training.schedule import Schedule

    settings = setup.settings
    requirements = trainer.requirements
    if settings.router_aux_loss_coef and not is_balanced_by_a_loss(setup.source.config):
        raise InputError("`router_aux_loss_coef` has no effect, as the model declares no such loss. Remove it.")
    if setup.device.type == "cpu" and (settings.offload_optimizer or settings.offloads_frozen):
        log.warning("offloading saves nothing without a GPU")
    for line in setup.drop_counts.lines() + setup.held_out_drop_counts.lines():
        log.info(line)
    notes = setup.drop_counts.plain() | setup.held_out_drop_counts.plain()
    return {
        "format_version": SUMMARY_VERSION,
        "command": setup.folder.command,
        "model": setup.source.name or "a loaded model",
        "steps": Schedule(settings, len(requirements.data)).steps,
        "strategy": launch.describe(settings.strategy, setup.processes, settings.shard_group_size),
        "data": {"rows": len(setup.rows), "kept": len(requirements.data), "held_out": held_out, "notes": notes},
    }


def _train(
    setup: "Setup",
    trainer: "Trainer[Any]",
    held_out: DiskDataset[Row],
    summary: dict[str, Any],
    warnings: list[str],
    until_finished: ExitStack,
) -> "Outcome":
    """Every model lives inside this call, so its memory is free afterwards."""
    from rewardkit.engine.models.export import save_heads
    from rewardkit.engine.training.loop import Loop
    from rewardkit.engine.training.schedule import Schedule
    from rewardkit.engine.training.stopping import noting_signals

    settings = setup.settings
    distributed = setup.distributed
    folder = setup.folder
    distributed.check_shared(folder.path)
    algorithm = trainer.load()
    schedule = Schedule(settings, len(trainer.requirements.data))
    # A stopped run keeps its own rate, even if the default has changed since.
    rate = folder.recorded_setting("learning_rate") or settings.learning_rate_for(algorithm.network.weight_count)
    loop = Loop(trainer, algorithm, schedule, rate)
    log.info(
        f"{schedule.steps:,} steps at learning rate {rate:g}, "
        f"in {setup.precision} on {distributed.device.type}, {summary['strategy']}"
    )
    automatic = {"learning_rate": rate, "warmup_steps": schedule.warmup_steps, "eval_every": schedule.eval_every}
    if folder.finished_steps is not None:
        _announce_extension(folder, folder.finished_steps, schedule)
    distributed.wait()
    folder.begin(
        setup.automatic | automatic,
        {
            "steps": schedule.steps,
            "strategy": summary["strategy"],
            "paths": setup.paths,
            "memory": summaries.memory_plan(setup.memory),
        },
    )
    if distributed.is_main and len(held_out) and settings.eval_data is None:
        write_rows(folder.path / "held_out.jsonl", records(held_out))
    setup.save_tokens()
    distributed.wait()
    trainer.before_first_step(algorithm)
    loop.resume()
    loop.refresh_report = ProgressReport(folder, summary, warnings).refresh
    loop.refresh_report(loop.done)
    tracking = None
    if settings.track and distributed.is_main:
        from rewardkit.engine.training.tracking import Tracking

        tracking = Tracking(settings.track, folder, loop.done, lambda step: step == 1 or schedule.evaluates(step))
        folder.listener = until_finished.enter_context(tracking).record
    # After the last step, the quickest way to save a run is to finish it.
    loop.run(until_finished.enter_context(noting_signals()))
    outcome = trainer.finish(algorithm)
    if tracking:
        tracking.show(outcome.tables)
    setup.save(algorithm.network, folder.path / FINAL_MODEL)
    if distributed.is_main:
        if outcome.heads:
            save_heads(outcome.heads, folder.path / FINAL_MODEL)
        folder.retire_finished_model()
        move_up(folder.path / FINAL_MODEL)
    evaluations = distributed.broadcast(
        read_json_lines(folder.path / "evaluations.jsonl") if distributed.is_main else []
    )
    summary |= {
        "paths": setup.paths,
        "before": next((line for line in evaluations if line["step"] == 0), {}),
        "after": next((line for line in reversed(evaluations) if line["step"] == (loop.best_step or loop.done)), {}),
        "findings": outcome.facts + distributed.broadcast(_ending(loop)),
        **outcome.summary,
        "steps": loop.done,
    }
    if loop.done < schedule.steps:
        summary["stopped"] = loop.done
    if loop.early_stopping:
        summary["best_step"] = loop.best_step
    if (floor := summary["before"].get("accuracy_interval")) and summary["after"]["accuracy"] < floor[0]:
        log.warning(f"training lowered the held-out accuracy, from {summary['before']['accuracy']:.1%}")
    return outcome


def _announce_extension(folder: RunFolder, finished_steps: int, schedule: "Schedule") -> None:
    log.info(f"extending the finished run from {finished_steps:,} steps to {schedule.steps:,}")
    if schedule.settings.schedule in ("linear", "cosine"):
        log.warning(
            f"the learning rate rises again after step {finished_steps:,}, to that of a {schedule.settings.schedule} "
            f"schedule over {schedule.steps:,} steps. So the result differs from one run of that length"
        )
    elif (earlier := folder.earlier_setting("warmup_steps")) != schedule.warmup_steps:
        log.warning(
            f"the run began with {earlier} warm-up steps, and one of {schedule.steps:,} steps has "
            f"{schedule.warmup_steps}. So the result differs from one run of that length"
        )


def _ending(loop: "Loop") -> summaries.SummaryRows:
    """Why the run ended where it did, whose weights it has, and which checkpoints stay."""
    rows = []
    stopping = loop.early_stopping
    if loop.done < loop.schedule.steps and not loop.algorithm.has_stopped:
        is_past_best = stopping and stopping.has_stopped
        cause = f"as {stopping.key} had stopped improving" if stopping and is_past_best else "by a callback"
        rows.append(("Stopped", f"after step {loop.done:,} of {loop.schedule.steps:,}, {cause}"))
    if stopping and stopping.best_step:
        best = f"the best held-out {stopping.key}, {stopping.best_value:.4g}"
        rows.append(("Saved model", f"that of step {stopping.best_step:,}, which had {best}"))
    if kept := [checkpoint.name for checkpoint in kept_checkpoints(loop.folder.path)]:
        names = ", ".join(kept) if len(kept) <= 5 else f"{len(kept):,}, from {kept[0]} to {kept[-1]}"
        rows.append(("Checkpoints", f"{names}, in checkpoints/"))
    return rows
