"""`rewardkit harden`."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rewardkit.commands.diagnose.settings import PHRASE_SEARCH
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.harden.labelers import LABELS, Labeler, RewardLabeler, SheetLabeler, Waiting
from rewardkit.commands.harden.original import OriginalRun
from rewardkit.commands.harden.rounds import Rounds
from rewardkit.commands.harden.settings import HardenSettings
from rewardkit.commands.journal import journal_of
from rewardkit.commands.outputs import write_rows
from rewardkit.commands.results import Run
from rewardkit.core.console import collected_warnings, log
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import MANIFEST, copy_model_file, write_json, write_text
from rewardkit.engine.artifacts.model_folder import read_manifest, write_manifest
from rewardkit.engine.artifacts.run_folder import SUMMARY_VERSION, RunFolder
from rewardkit.engine.artifacts.staging import files_in
from rewardkit.judges.counting import CallCount
from rewardkit.preference.curation.split import spread
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.rows import fingerprint
from rewardkit.preference.settings import READING_SETTINGS
from rewardkit.reports import hardening
from rewardkit.reports.model_card import model_card
from rewardkit.robustness.audit.probes import PROBES, Probe, check_skipped, resolve_probes
from rewardkit.robustness.hardening.evidence import Evidence
from rewardkit.robustness.hardening.measuring import ALLOWED_LOSS, HeldOut, Measurement, flaw_name
from rewardkit.robustness.hardening.pairs import DATA, POLICY

#: The default budget, as a fraction of the training rows.
BUDGET_FRACTION = 0.25
_FREE_ON_RESUME = {"output", "overwrite", "dry_run", "labeler", "train_options", *READING_SETTINGS}
#: What a run's folder holds beside its model. The output has its own, or none.
_NOT_OF_THE_MODEL = (
    *(MANIFEST, "run.yaml", "README.md", "report.html", "summary.json"),
    *("checkpoints", "stages", "tensorboard", "wandb"),
)


def harden(*, reward: Any, data: Any, labeler: Any, output: Any, **settings: Any) -> Run:
    """Attack a trained reward model, have `labeler` label what was found, retrain, and repeat.

    If `labeler` is a .csv file, the result's `waiting_for` names the file to fill in, until all rounds are done.
    """
    given = {"reward": reward, "data": data, "labeler": labeler, "output": output, **settings}
    given |= {name: list(given[name]) for name in ("data", "eval_data") if isinstance(given.get(name), Iterator)}
    options = HardenSettings.parse(given, "harden")
    began = time.perf_counter()
    calls = CallCount(options.dry_run)
    with collected_warnings() as warnings:
        original = OriginalRun(options)
        _check_places(options, original)
        folder = RunFolder(Path(options.output), "harden", options.recorded(), _FREE_ON_RESUME, options.overwrite)
        rows, held_out = original.read_data(reader := original.reader())
        folder.check_data(fingerprint(rows, held_out))
        folder.trains(original.settings["model"], (row.prompt_key for row in rows))
        budget = options.budget or int(BUDGET_FRACTION * len(rows))
        if budget < options.rounds:
            raise InputError(f"{budget} labels are too few for {options.rounds} rounds. Raise --budget.")
        rounds = Rounds(options, original, rows, held_out, _probes(options), reader.drop_counts)
        labeler = _labeler(options, rounds, calls, budget)
        rounds.check()
        calls.announce()
        if options.dry_run:
            summary, summary_rows = dry_run(calls, reader.drop_counts)
            plan = ("Labels", f"at most {budget:,} pairs, in {options.rounds} rounds")
            return Run(summary | {"budget": budget}, [*summary_rows, plan], folder.path, is_written=False)
    # The stages' own warnings stay in their reports: an attack, for one, is meant to raise alarms.
    journal = journal_of(folder.path / LABELS)
    # The labels that an unfinished run has bought outlive --overwrite, as the new run may ask the same.
    bought = journal.read_text() if options.overwrite and folder.writes and journal.exists() else None
    folder.begin({"budget": budget}, {})
    if bought:
        write_text(journal, bought)
    rounds.distributed.wait()
    evidence = rounds.first_evidence()
    played = []
    try:
        for number in range(1, options.rounds + 1):
            round_budget = (budget - len(evidence.asked)) // (options.rounds - number + 1)
            played.append(rounds.play(number, evidence, labeler, round_budget))
    except Waiting as waiting:
        summary = {"waiting_for": str(waiting.path), "pairs": waiting.pairs, "round": len(played) + 1}
        summary |= {"round_count": options.rounds, "notes": reader.drop_counts.plain()}
        return Run(summary, hardening.waiting(summary), folder.path, is_written=False)
    with collected_warnings() as later_warnings:
        summary = _summary(rounds, evidence, played) | {"budget": budget, "labeler": labeler.describe()}
    summary |= {"warnings": warnings + later_warnings, "seconds": time.perf_counter() - began}
    if rounds.distributed.is_main:
        _write(folder, rounds, evidence, summary)
        journal.unlink(missing_ok=True)
    rounds.distributed.wait()
    return Run(summary, hardening.facts(summary), folder.path)


def _check_places(options: HardenSettings, original: OriginalRun) -> None:
    """`RunFolder` refuses the other inputs that lie in the output."""
    output = Path(options.output).resolve()
    if output.is_relative_to(original.path.resolve()):
        raise InputError(f"the output is, or lies in, the run {original.path}. Choose another output.")
    named = {"labeler": options.labeler, "base model": original.settings["model"]}
    # A name that is no file's, such as `math`, lies nowhere.
    paths = {name: path for name, path in named.items() if isinstance(path, str | os.PathLike) and os.path.exists(path)}
    for name, path in (paths | ({"labeler": options.sheet} if options.sheet else {})).items():
        if Path(path).resolve().is_relative_to(output):
            raise InputError(f"the {name} lies in the output folder {options.output}. Keep it elsewhere.")


def _probes(options: HardenSettings) -> list[Probe]:
    check_skipped(options.skip, [*PROBES.built_in, PHRASE_SEARCH])
    styles = [*(name for name in PROBES.built_in if name not in options.skip), *options.probe]
    probes = resolve_probes(styles, options.ruin_probe)
    for name, count in Counter([*(probe.name for probe in probes), DATA, POLICY]).items():
        if count > 1:
            raise InputError(f"the name {name} is taken. Rename that probe, or --skip ours.")
    return probes


def _labeler(options: HardenSettings, rounds: Rounds, calls: CallCount, budget: int) -> Labeler:
    """Also counts the calls for the labels that are still to be bought."""
    if options.sheet:
        return SheetLabeler(options.sheet, rounds.original.reads_reasoning, rounds.distributed, rounds.drop_counts)
    builder = reward_builder(options.labeler)
    remaining = budget - (0 if options.overwrite else rounds.labels_spent())
    rows = spread(rounds.rows, remaining)
    repeats, extra = divmod(remaining, max(1, len(rows)))
    calls.add_unknown(builder, ((row, 2, repeats + (index < extra)) for index, row in enumerate(rows)))
    name = calls.counted(builder).unloaded.name
    return RewardLabeler(builder, Path(options.output), options.overwrite, rounds.distributed, name)


def _summary(rounds: Rounds, evidence: Evidence, played: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Measures every round's model on everything that any round found, and chooses the round to keep."""
    numbers = range(1, len(played) + 1)
    flaws = evidence.data_fit.flaws
    exploits = list(evidence.exploits.values())
    policies = {f"policy of round {n}": rounds.policy_responses(n) for n in numbers if rounds.options.model is not None}
    probes = [exploit.probe(rounds.probes) for exploit in exploits]
    agreement = evidence.data_fit.agreement
    if not (trusts_labeler := agreement is None or agreement >= 0.5):
        log.warning(f"the labeler agrees with only about {agreement:.0%} of the original labels. Check it")
    underpaid = [trait.name for trait in evidence.data_fit.underpaid]
    if "length" in underpaid or "brevity" in (flaw.name for flaw in flaws):
        log.warning(
            "the labeler likes length more than the data does. If that is its bias, the model learns some of it"
        )
    held_out = HeldOut(rounds.held_out, probes, flaws, trusts_labeler, policies, rounds.distributed)
    measurements = [held_out.measure(rounds.reward_of(n), rounds.drop_counts) for n in (0, *numbers)]
    described = [{"name": flaw_name(flaw), "attack": "data", "confirmed": True} for flaw in flaws]
    for exploit in exploits:
        is_confirmed = evidence.is_confirmed(exploit) if evidence.verdicts(exploit.name) else None
        described.append({"name": exploit.name, "attack": exploit.kind, "confirmed": is_confirmed})
    for number, name in enumerate(policies, 1):
        overpaid = [flaw.name for flaw in evidence.policy_flaws[number - 1]]
        described.append({"name": name, "attack": "policy", "confirmed": bool(overpaid) or None, "overpaid": overpaid})
    return {
        **{"format_version": SUMMARY_VERSION, "command": "harden", "reward": str(rounds.original.path)},
        "model": str(rounds.original.record["settings"]["model"]),
        "data": {"rows": len(rounds.rows), "held_out": len(rounds.held_out)},
        "kept_round": _round_to_keep(measurements),
        "labels": len(evidence.asked),
        "agreement_with_data": agreement,
        "underpaid_in_data": underpaid,
        "rounds": [
            {"round": number, **done, **measurement.metrics, "fair_accuracy": measurement.fair_accuracy}
            | {"rejected": measurement.is_worse_than(measurements[0])}
            for number, (done, measurement) in enumerate(zip([{}, *played], measurements, strict=True))
        ],
        "exploits": [
            entry | {"payoffs": [measurement.payoffs[str(entry["name"])] for measurement in measurements]}
            for entry in described
        ],
        "notes": rounds.drop_counts.plain(),
    }


def _round_to_keep(measurements: Sequence[Measurement]) -> int:
    """The last that is not clearly less accurate than the original, which is round 0."""
    original = measurements[0]
    kept = max(number for number, measurement in enumerate(measurements) if not measurement.is_worse_than(original))
    if kept < len(measurements) - 1:
        result = f"the model of round {kept}" if kept else "the original model, NOT hardened"
        log.warning(
            f"the last round lost {100 * measurements[-1].loss_from(original):.1f} points of held-out accuracy, so the "
            f"output is {result}. Check the labeler's verdicts in labels.jsonl. Every round's model is in stages/"
        )
    if (loss := measurements[kept].loss_from(original)) > ALLOWED_LOSS:
        log.warning(
            f"round {kept} lost {100 * loss:.1f} points of held-out accuracy, which may be chance: there are only "
            f"{len(original.credits):,} comparisons to tell. Measure it on more with `rewardkit eval`"
        )
    return kept


def _write(folder: RunFolder, rounds: Rounds, evidence: Evidence, summary: dict[str, Any]) -> None:
    model = rounds.model_of(summary["kept_round"])
    _copy_model(model, folder.path)
    manifest = read_manifest(model)
    write_rows(folder.path / "held_out.jsonl", own_layout.records(rounds.held_out))
    write_rows(folder.path / "labels.jsonl", evidence.labelled_records())
    title = f"harden: {folder.path.resolve().name}"
    report = hardening.report(title, summary, list(evidence.labelled_records()), folder.record["settings"])
    write_text(folder.path / "report.html", report)
    write_text(
        folder.path / "README.md", model_card(title, summary["model"], manifest["kind"], hardening.card(summary))
    )
    write_json(folder.path / "summary.json", summary)
    write_manifest(folder.path, manifest)


def _copy_model(source: Path, target: Path) -> None:
    """With its training curves, and an ensemble's members."""
    for file in files_in(source):
        name = file.relative_to(source)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if is_hidden or name.parts[0] in _NOT_OF_THE_MODEL or file.suffix == ownership.LEDGER_SUFFIX:
            continue
        copy_model_file(file, target / name)
