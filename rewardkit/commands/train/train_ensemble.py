"""`train-rm --members N`."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardkit.commands.outputs import write_rows
from rewardkit.commands.results import Run
from rewardkit.commands.train.ensemble_stages import Stages
from rewardkit.commands.train.run_report import write_report
from rewardkit.commands.train.training import read_data_and_sets, restore_format_defaults
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Origin, load
from rewardkit.core.types import Score
from rewardkit.engine.artifacts import trained_prompts
from rewardkit.engine.artifacts.model_folder import NEWEST_MANIFEST_VERSION, read_manifest, write_manifest
from rewardkit.engine.artifacts.run_folder import RunFolder
from rewardkit.engine.artifacts.staging import move_up
from rewardkit.engine.distributed import processes
from rewardkit.engine.evaluation_sets import of_set
from rewardkit.preference.curation.agreement import Agreement
from rewardkit.preference.curation.split import spread
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.reports import summaries
from rewardkit.reward_models.settings import RewardModelSettings
from rewardkit.robustness.ensembles.baselines import GENERIC_RESPONSES, BaselineSpec
from rewardkit.robustness.ensembles.ensemble import Combine, Rule
from rewardkit.robustness.ensembles.spec import trained_ensemble_builder

ROWS_FOR_SCALES = 128
#: An ensemble that an earlier release began has members that were trained without these.
LATER_SETTINGS = ("bootstrap", "backbone", "off_topic_pairs")
Plain = dict[str, Any]
#: The rewards of each row's responses.
Values = list[list[float | None]]


def train_ensemble(settings: RewardModelSettings) -> Run:
    if settings.keep_checkpoints:
        raise InputError("`keep_checkpoints` is not for an ensemble, whose members train one after another. Remove it.")
    start_time = time.perf_counter()
    path = Path(settings.output)
    for name in ("data", "eval_data"):
        if isinstance(read_once := getattr(settings, name), Iterator):
            setattr(settings, name, list(read_once))
    with collected_warnings() as warnings:
        restore_format_defaults(settings)
        folder = RunFolder(path, "train-rm", settings.plain(), settings.free_on_resume, settings.overwrite)
        folder.check_new_settings(name for name in LATER_SETTINGS if getattr(settings, name, None))
        rows, held_out, set_of_source = read_data_and_sets(Reader(settings, settings.validate_row), settings)
        folder.check_data(fingerprint(rows, held_out))
        stages = Stages(settings, rows)
        # It finds what is wrong with the model or the rows before an earlier run is replaced.
        dry_run, *others = (
            stages.train("stages/plan", dry_run=True, bootstrap=False, model=model) for model in settings.member_models
        )
        if settings.dry_run:
            return max([dry_run, *others], key=lambda run: run.summary["memory"]["peak_bytes"])
        inherited = [folder.prompts, *map(trained_prompts.of_model, settings.backbone)]
        keys = frozenset().union(*(prompts.keys for prompts in inherited))
        folder.prompts = trained_prompts.TrainedPrompts(keys, all(prompts.is_complete for prompts in inherited))
        stages.summaries.clear()
        stages.group.wait()
        combine = settings.combine or _default_rule(settings, folder)
        folder.begin({} if settings.ensemble == "averaged" else {"combine": combine}, {})
        stages.group.wait()
        getattr(stages, settings.ensemble)()
        measured = spread(held_out, settings.max_eval_rows) if held_out else spread(rows, ROWS_FOR_SCALES)
        is_averaged = settings.ensemble == "averaged"
        manifest, values, by_member = (
            _average(stages, measured) if is_averaged else _ensemble(stages, measured, combine)
        )
        after = _agreement(measured, values, set_of_source)
    summary = {
        **{"command": "train-rm", "model": ", ".join(run.model for run in (dry_run, *others)), "data": dry_run.data},
        **{"ensemble": settings.ensemble, "members": settings.members, "combine": manifest.get("combine")},
        **{"stages": stages.summaries, "after": after if held_out else {}, "by_member": by_member if held_out else {}},
        **{"seconds": time.perf_counter() - start_time, "warnings": list(dict.fromkeys(warnings))},
    }
    if stages.group.is_main:
        if held_out and settings.eval_data is None:
            write_rows(path / "held_out.jsonl", own_layout.records(held_out))
        stage_folders = {name: name for name in stages.summaries}
        write_report(folder, summary, summaries.ensemble(summary), manifest["kind"], stage_folders)
        if settings.ensemble == "averaged":
            move_up(path / "model")
        write_manifest(path, manifest)
    stages.group.wait()
    return Run(summary, summaries.ensemble(summary), path)


def _default_rule(settings: RewardModelSettings, folder: RunFolder) -> Combine:
    """A run keeps the default that it began with. Earlier releases did not record theirs, which was uwo."""
    if settings.ensemble == "heads":
        return "brme"
    is_resumed = folder.earlier_setting("members") is not None
    return (folder.earlier_setting("combine") or "uwo") if is_resumed else "lcb"


def _ensemble(stages: Stages, rows: DiskDataset[Row], combine: Combine) -> tuple[Plain, Values, Plain]:
    """The manifest; the ensemble's rewards; and how well each member agrees with the rows."""
    settings = stages.settings
    manifest: Plain = {"kind": "ensemble", "ensemble": settings.ensemble, "members": settings.members}
    manifest["combine"] = combine
    if combine == "lcb" or settings.center_members:
        manifest["format_version"] = NEWEST_MANIFEST_VERSION
    ensemble = trained_ensemble_builder(stages.path, manifest, stages.options, Origin())(Rule.named(combine))

    def score_rows(rows: Sequence[Row]) -> list[list[Sequence[Score]]]:
        return ensemble.member_scores([row.samples() for row in rows])

    def measure() -> list[list[Sequence[Score]]]:
        scores = list(processes.map_with_progress("scoring", score_rows, rows, len(rows), stages.group))
        ensemble.measure(scores)
        return scores

    member_scores = measure()
    manifest["scales"] = list(ensemble.scales)
    if settings.center_members:
        ensemble.baselines = BaselineSpec(responses=list(GENERIC_RESPONSES)).builder(Origin())()
        member_scores = measure()
        manifest["centring"] = {"responses": GENERIC_RESPONSES, "scales": ensemble.scales}
    if all(len({score.value for score in scores}) == 1 for row_scores in member_scores for scores in row_scores):
        log.warning("the members came out the same, as neither a new head nor the order of the data set them apart")
    combined = [[ensemble.combine(scores).value for scores in row_scores] for row_scores in member_scores]
    by_member = {
        name: _agreement(rows, [[scores[n].value for scores in row_scores] for row_scores in member_scores])
        for n, name in enumerate(ensemble.labels)
    }
    return manifest, combined, by_member


def _average(stages: Stages, rows: DiskDataset[Row]) -> tuple[Plain, Values, Plain]:
    from rewardkit.reward_models.trainer import mean_and_scale

    folder = stages.path / "model"
    reward = load(folder, **stages.options)
    scores = processes.scores_of(reward, rows, len(rows), stages.group)
    values = [[score.value for score in row_scores] for row_scores in scores]
    known = [value for row_values in values for value in row_values if value is not None]
    manifest = read_manifest(folder) | mean_and_scale(known) | _save_distance(stages, reward, folder)
    members = (name for name in stages.summaries if name.startswith("members/"))
    by_member = {name.replace("s/", "_"): stages.summaries[name]["after"] for name in members}
    return manifest, values, by_member


def _save_distance(stages: Stages, reward: Any, folder: Path) -> Plain:
    """Measure the averaged model's features on the training rows. Returns what its manifest gains."""
    from rewardkit.engine.distributed.context import DistributedContext
    from rewardkit.engine.models.export import save_heads
    from rewardkit.engine.tokens.examples import encode_rows
    from rewardkit.reward_models.distance import MAX_RESPONSES, distinct_responses, random_indices
    from rewardkit.reward_models.trainer import classifier_distance

    settings: Any = stages.settings
    rows = (stages.rows[index] for index in random_indices(len(stages.rows), MAX_RESPONSES))
    judgements = (judgement for row in rows for judgement in row.judgements())
    # The members have counted the rows that are dropped.
    samples = list(encode_rows(judgements, reward.renderer, DropCounts("", True), limits=settings))
    distance = samples and classifier_distance(reward.network, distinct_responses(samples), DistributedContext())
    if distance and stages.group.is_main:
        save_heads(distance.to_store(), folder)
    return {"distance": True} if distance else {}


def _agreement(rows: DiskDataset[Row], values: Values, set_of_source: Mapping[str, str] | None = None) -> Plain:
    """On all rows, and on each evaluation set."""
    pooled = Agreement()
    by_set = defaultdict[str, Agreement](Agreement)
    for row, row_values in zip(rows, values, strict=True):
        pooled.add_all(row, row_values)
        if set_of_source:
            by_set[set_of_source[row.source]].add_all(row, row_values)
    metrics = pooled.metrics()
    for name, agreement in by_set.items():
        metrics |= of_set(name, agreement.metrics())
    return metrics
