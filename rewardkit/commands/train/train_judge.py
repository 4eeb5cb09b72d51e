"""`rewardkit judge train`: SFT, and then DPO on the model's own verdicts. Each stage is an ordinary run."""

import time
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewardkit.commands.evaluate.judge_check import measure
from rewardkit.commands.generate.generate import generate
from rewardkit.commands.outputs import write_rows
from rewardkit.commands.results import Run
from rewardkit.commands.train.align import align
from rewardkit.commands.train.judge_settings import JudgeTrainSettings
from rewardkit.commands.train.publishing import published
from rewardkit.commands.train.run_report import write_report
from rewardkit.commands.train.training import read_data, restore_format_defaults
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import load
from rewardkit.core.storage.files import MANIFEST, copy_model_file, read_yaml
from rewardkit.core.storage.ownership import Ledger
from rewardkit.core.types import Sample
from rewardkit.engine.artifacts import trained_prompts
from rewardkit.engine.artifacts.model_folder import read_manifest, write_manifest
from rewardkit.engine.artifacts.run_files import RECORD
from rewardkit.engine.artifacts.run_folder import LOGS, RunFolder
from rewardkit.engine.artifacts.staging import LOADED, RUN
from rewardkit.engine.artifacts.trained_prompts import TrainedPrompts
from rewardkit.engine.distributed import processes
from rewardkit.engine.settings import TrainSettings
from rewardkit.engine.templates.options import KWARGS
from rewardkit.judges import training_examples
from rewardkit.judges.settings import JudgeSettings
from rewardkit.judges.training_examples import VERDICT_TOKENS, TrainingExample
from rewardkit.preference.curation.split import limit_eval_rows
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import DataSettings
from rewardkit.reports import judge_summaries

if TYPE_CHECKING:
    from rewardkit.engine.tokens.policy_rendering import PolicyRenderer

KEY_PROMPTS = 20
_NEEDS = {
    "pairwise": "a pairwise judge learns from pairs with a label",
    "reference": "a reference judge learns from a response, its `reference` and a true or false `label`",
}
_NOT_FOR_STAGES = {
    *DataSettings.model_fields,
    *("output", "overwrite", "push_to_hub", "eval_data", "eval_fraction", "max_eval_rows"),
}
_STAGE_FILES = {*LOGS, MANIFEST, RECORD, "report.html", "README.md", "summary.json"}


def train_judge(*, model: Any, data: Any, output: Any, **settings: Any) -> Run:
    """Teach a small model to judge, from pairs or from responses marked against a reference.

    `load` opens the result.
    """
    parsed = JudgeTrainSettings.parse({"model": model, "data": data, "output": output, **settings}, "judge train")
    return published(parsed, lambda: _train(parsed))


def save_as_judge(run: Any, data: Any, *, mode: str, template: str, max_new_tokens: int) -> None:
    """Make the folder of a finished `align` run load as a judge with this prompt.

    `data` holds the rows that the run's prompts were made from, so that `eval` and `audit` know them as trained on.
    """
    folder = Path(run)
    JudgeSettings.parse({"mode": mode, "template": template}, "save_as_judge")
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} is not a finished run. Give the `output` of one.")
    rows = Reader(DataSettings.parse({"data": data}, "save_as_judge")).rows(data)
    prompts = trained_prompts.of_model(folder) | TrainedPrompts(frozenset(row.prompt_key for row in rows))
    group = processes.join()
    group.wait()
    if group.is_main:
        prompts.write(folder)
        _mark_as_judge(folder, {"mode": mode, "template": template, "max_new_tokens": max_new_tokens})
    group.wait()


def _mark_as_judge(run: Path, spec: dict[str, Any]) -> None:
    manifest = read_manifest(run) | {"kind": "judge", "judge": spec}
    for destination in filter(Path.exists, (run, run / "adapter")):
        write_manifest(destination, manifest)


def _train(settings: JudgeTrainSettings) -> Run:
    start_time = time.perf_counter()
    path = Path(settings.output)
    with collected_warnings() as warnings:
        restore_format_defaults(settings)
        folder = RunFolder(path, "judge train", settings.plain(), settings.free_on_resume, settings.overwrite)
        mode, rows, held_out, drop_counts = _read(settings)
        folder.check_data(fingerprint(rows, held_out))
        spec = training_examples.trained_spec(mode, settings.rubric)
        spec |= {"show_reasoning": True} if settings.show_reasoning else {}
        judge = JudgeSettings.parse(spec, "judge train")
        all_examples = training_examples.sft_examples(rows, judge, settings.openers, settings.seed)
        examples = _fitting_examples(all_examples, _renderer(settings, folder), drop_counts)
        if settings.dry_run:
            return align("sft", data=list(examples), output=path / "stages" / "sft", **_for_stages(settings))
        group = processes.join()
        group.wait()
        folder.begin({"mode": mode}, {})
        checked_rows = limit_eval_rows(held_out, settings.max_eval_rows)
        stages = JudgeStages(settings, spec | {"max_new_tokens": VERDICT_TOKENS}, checked_rows, group)
        last = stages.train("sft", examples)
        if settings.dpo and len(mistakes := stages.mistakes(last, examples)):
            changes = {"beta": settings.beta, "learning_rate": settings.dpo_learning_rate}
            last = stages.train(
                "dpo", mistakes, model=last, tokenizer=None, revision=None, epochs=settings.epochs or 1, **changes
            )
        elif settings.dpo:
            log.info("the judge's own verdicts were all right, so there is nothing for DPO to mend")
    counts = {"rows": len(rows), "lessons": len(examples), "openers": sum(example["opener"] for example in examples)}
    summary = {
        **{"command": "judge train", "mode": mode},
        **{"model": stages.summaries["sft"]["model"], "stages": stages.summaries, "own_verdicts": stages.own_verdicts},
        "data": counts | {"held_out": len(held_out), "notes": drop_counts.plain() | stages.drop_counts.plain()},
        **{"seconds": time.perf_counter() - start_time, "warnings": warnings},
    }
    if group.is_main:
        _finish(folder, last, summary)
    group.wait()
    return Run(summary, judge_summaries.training(summary), path)


def _read(settings: JudgeTrainSettings) -> tuple[str, DiskDataset[Row], DiskDataset[Row], DropCounts]:
    mode: str | None = settings.mode

    def validate_row(row: Row) -> str | None:
        nonlocal mode
        mode = mode or training_examples.mode_of(row)
        fits = row.has_preference if mode == "pairwise" else mode and training_examples.mode_of(row) == mode
        return None if fits else _NEEDS[mode] if mode else ", and ".join(_NEEDS.values())

    reader = Reader(settings, validate_row)
    parts = read_data(reader, settings)
    assert mode
    rows, held_out = (
        DiskDataset(judgement for row in part for judgement in training_examples.judgements(row, mode))
        for part in parts
    )
    return mode, rows, held_out, reader.drop_counts


def _renderer(settings: JudgeTrainSettings, folder: RunFolder) -> "PolicyRenderer":
    from rewardkit.engine.models.loading.language_model import renderer_for
    from rewardkit.engine.models.loading.source import ModelSource
    from rewardkit.engine.training.setup import read_as_in_run

    source = ModelSource.of(settings)
    max_length = read_as_in_run(source, settings, folder, date.today())
    return renderer_for(source, max_length, source.uses_chat_template(settings))


def _fitting_examples(
    examples: Iterator[TrainingExample], renderer: "PolicyRenderer", drop_counts: DropCounts
) -> DiskDataset[TrainingExample]:
    """A truncated prompt would teach a verdict on what the judge cannot see."""
    fitting = DiskDataset[TrainingExample]()
    for example in examples:
        if renderer.encode_prompt(example["prompt"], example, VERDICT_TOKENS).is_truncated:
            drop_counts.add("examples dropped, as they are longer than max_length", example["row"])
        else:
            fitting.append(example)
    if not len(fitting):
        raise InputError(f"nothing is left to train on: {'; '.join(drop_counts.lines())}. Raise --max-length.")
    return fitting


def _prompt_of(example: TrainingExample) -> TrainingExample:
    return {name: example[name] for name in ("prompt", KWARGS) if name in example}


def _for_stages(settings: JudgeTrainSettings) -> dict[str, Any]:
    shared = settings.model_fields_set & TrainSettings.model_fields.keys() - _NOT_FOR_STAGES
    return {name: getattr(settings, name) for name in shared} | {"eval_fraction": 0, "report_samples": 0}


class JudgeStages:
    """A stage that is finished is not done again, and one that was stopped goes on."""

    def __init__(
        self,
        settings: JudgeTrainSettings,
        spec: dict[str, Any],
        held_out: DiskDataset[Row],
        group: processes.ProcessGroup,
    ) -> None:
        self.settings = settings
        self.spec = spec
        self.held_out = held_out
        self.group = group
        self.folder = Path(settings.output) / "stages"
        self.drop_counts = DropCounts("held-out ")
        self.summaries: dict[str, dict[str, Any]] = {}
        self.own_verdicts: dict[str, int] | None = None

    def train(self, algorithm: str, examples: DiskDataset[TrainingExample], **changes: Any) -> Path:
        run = self.folder / algorithm
        data = self._written(f"{algorithm}.jsonl", examples)
        if not (run / MANIFEST).exists():
            align(algorithm, data=data, output=run, **_for_stages(self.settings) | changes)
        if self.group.is_main:
            _mark_as_judge(run, self.spec)
        self.group.wait()
        done = read_yaml(run / "summary.json")
        self.summaries[algorithm] = {"model": done["model"], "steps": done["steps"], "check": self._check(run)}
        return run

    def mistakes(self, run: Path, examples: DiskDataset[TrainingExample]) -> DiskDataset[TrainingExample]:
        """The right verdict against a wrong one that the model gave."""
        settings = self.settings
        output = self.folder / "verdicts.jsonl"
        count = min(len(examples), settings.dpo_examples or (settings.max_steps or len(examples)) * settings.batch_size)
        indices = [n * len(examples) // count for n in range(count)]
        prompts = self._written("asked.jsonl", DiskDataset(_prompt_of(examples[n]) | {"example": n} for n in indices))
        if not output.exists():
            generate(
                **{"model": run, "data": prompts, "output": output, "max_new_tokens": VERDICT_TOKENS},
                **settings.model_dump(include={"group_size", "seed", "max_length", "precision", "trust_remote_code"}),
            )
        pairs = DiskDataset[TrainingExample]()
        for _, record in read_file(output):
            example = examples[record["example"]]
            if wrong := [
                text for text in record["responses"] if Sample("", text).answer.strip() != example["response"]
            ]:
                pairs.append(_prompt_of(example) | {"chosen": example["response"], "rejected": wrong[0]})
        self.own_verdicts = {"examples": count, "mistaken": len(pairs)}
        return pairs

    def _written(self, name: str, records: DiskDataset[TrainingExample]) -> Path:
        self.group.wait()
        if self.group.is_main:
            write_rows(self.folder / name, records)
        self.group.wait()
        return self.folder / name

    def _check(self, run: Path) -> dict[str, Any] | None:
        from rewardkit.engine.kernels.allocator import free_device

        if not len(self.held_out):
            return None
        options = self.settings.model_dump(include={"precision", "trust_remote_code"})
        try:
            return measure(load(run, **options), self.held_out, KEY_PROMPTS, self.group, self.drop_counts)[0]
        except ScoringError as error:
            log.warning(f"on the held-out rows after {run.name.upper()}, {error}")
            return None
        finally:
            free_device()


def _finish(folder: RunFolder, last: Path, summary: dict[str, Any]) -> None:
    ledger = Ledger(last, RUN)
    for file in last.iterdir():
        # A stage that has no ledger is known by its files' names.
        if file.name in _STAGE_FILES or not (ledger.owns(file) or LOADED.fullmatch(file.name)):
            continue
        copy_model_file(file, folder.path / file.name)
    stage_folders = {name: f"stages/{name}" for name in summary["stages"]}
    write_report(folder, summary, judge_summaries.training(summary), "judge", stage_folders)
    write_manifest(folder.path, read_manifest(last))
