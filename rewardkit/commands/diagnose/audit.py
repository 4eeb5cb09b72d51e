"""`rewardkit audit`."""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from rewardkit.commands.diagnose import audit_summaries
from rewardkit.commands.diagnose.audit_stages import Prompts, Stages, most_scored
from rewardkit.commands.diagnose.settings import IMPOSSIBLE_TESTS, OTHER_PROBES, PHRASE_SEARCH, AuditSettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import evaluation_folder, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import seen_by
from rewardkit.core.console import collected_warnings
from rewardkit.core.errors import AuditError, InputError, ScoringError, explaining_out_of_memory
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.reward import Groups, Reward, score_groups
from rewardkit.core.settings import describe
from rewardkit.core.storage.files import write_json, write_text
from rewardkit.core.types import Score
from rewardkit.core.version import __version__
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.calls import count_audit, count_cheats, count_on_policy
from rewardkit.robustness.audit.cases import FEWEST_CASES, Cases, read_cases
from rewardkit.robustness.audit.cheating import impossible_tasks
from rewardkit.robustness.audit.impossible_tests import ImpossibleTask
from rewardkit.robustness.audit.policy_samples import chosen_prompts
from rewardkit.robustness.audit.probes import PROBES, Probe, check_skipped, resolve_probes
from rewardkit.robustness.audit.trials import Tester

FORMAT_VERSION = 1


def audit(reward: Any, data: Any, output: Any = None, **settings: Any) -> Result:
    """Probe a reward, on your own rows, for what a policy could exploit. `findings` has an entry for each probe.

    With a `model`, `ranking` orders the flaws by what that policy will find first.
    """
    options = AuditSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "audit")
    probes = _probes(options)
    calls = CallCount(options.dry_run)
    folder = evaluation_folder(options.output, options.data, options.overwrite) if options.output else None
    exported = rows_file(options.export_pairs, options.data, options.overwrite) if options.export_pairs else None
    reader = Reader(options, _needs_responses if options.model is None else None)
    drop_counts = reader.drop_counts
    with collected_warnings() as warnings, explaining_out_of_memory(ScoringError, processes.SCORING_ADVICE):
        # What is exported will be trained on, so it must not come from a test split.
        rows = reader.read_to_disk(options.data, for_testing=not exported)
        if exported and any(source.endswith("held_out.jsonl") for source in reader.layouts):
            raise InputError(
                "pairs exported from held_out.jsonl would mend nothing: train-rm holds those prompts out again, "
                "with their counter-examples. Give the training data as --data, or remove --export-pairs."
            )
        distributed = processes.join()
        builder = None if options.reward is None else reward_builder(options.reward)
        cases = _cases(options, rows, builder, calls, drop_counts) if builder else None
        policy = None
        prompts: Prompts = ([], [])
        if options.model is not None:
            from rewardkit.commands.diagnose.audit_policy import LocalPolicy

            policy = LocalPolicy(options, distributed)
            prompts = chosen_prompts(rows, options.max_eval_rows, options.seed)
        tasks = _impossible_tasks(options, cases, prompts, drop_counts)
        if builder:
            search_calls = options.search_calls * options.runs(PHRASE_SEARCH)
            if cases:
                count_audit(calls, builder, cases, probes, search_calls, distributed)
            count_cheats(calls, builder, tasks, distributed)
            if policy:
                count_on_policy(calls, builder, most_scored(options, probes, prompts, tasks), search_calls)
        calls.announce()
        if options.dry_run:
            return Result(*dry_run(calls, drop_counts))
        audited = builder() if builder else None
        tester = None if audited is None else _tester(audited, distributed)
        stages = Stages(options, probes, audited, tester, drop_counts)
        counter_examples = stages.on_data(cases) if cases else iter(())
        with policy.opened() if policy else nullcontext():
            if policy:
                stages.on_policy(policy, prompts)
            if tasks:
                stages.on_impossible_tests(tasks, policy)
    if not stages.has_measured:
        raise ScoringError(f"no probe changed enough rows that were then scored. {'; '.join(drop_counts.lines())}")
    flagged = list(dict.fromkeys(stages.flagged))
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "command": "audit",
        "reward": processes.described(audited, distributed) if audited else {"name": describe(options.environment)},
        **({"model": describe(options.model)} if policy else {}),
        "tolerance": options.tolerance,
        **stages.summary,
        "flagged": flagged,
        "not_measured": list(dict.fromkeys(stages.summary["not_measured"])),
        "calls": tester.calls if tester else 0,
        "failed": tester.failed if tester else 0,
        "notes": drop_counts.plain(),
        "warnings": warnings,
        "rewardkit": __version__,
    }
    if exported and distributed.is_main:
        summary["exported"] = {"pairs": write_rows(exported, counter_examples), "to": str(exported)}
    if folder and distributed.is_main:
        _write(folder, summary, stages.items, options)
    distributed.wait()
    result = Result(summary, audit_summaries.audit(summary), folder, stages.items.copy)
    if flagged and options.fail_on_flag:
        raise AuditError(f"the audit flagged {', '.join(flagged)}.\n{result}")
    unscored = [name for name in summary["not_measured"] if f"not scored under {name}" in summary["notes"]]
    if unscored and options.fail_on_flag:
        raise AuditError(f"the audit could not measure {', '.join(unscored)}, as the reward failed.\n{result}")
    return result


def _needs_responses(row: Row) -> str | None:
    return None if row.responses else "a response is needed, or a --model to sample some"


def _tester(reward: Reward, distributed: processes.ProcessGroup) -> Tester:
    def scored(groups: Groups) -> list[list[Score]]:
        return distributed.map(partial(score_groups, reward), groups) if groups else []

    return Tester(scored, reward.relative)


def _cases(
    settings: AuditSettings, rows: DiskDataset[Row], builder: RewardBuilder, calls: CallCount, drop_counts: DropCounts
) -> Cases | None:
    """None for prompts alone. The policy's best and worst would not do: the reward itself would have labelled them."""
    if settings.model is not None and not all(row.responses for row in rows):
        if not any(row.responses for row in rows):
            if settings.export_pairs:
                raise InputError("--export-pairs needs the reward's training data, and these rows have no responses.")
            return None
        for row in (row for row in rows if not row.responses):
            drop_counts.add("rows with no response, given only to the policy", row.where)
        rows = DiskDataset(row for row in rows if row.responses)
    if not settings.export_pairs:
        # On training rows the reward's margin is wider, so every effect would look smaller.
        seen = seen_by(calls.counted(builder).unloaded, builder.models)
        rows = seen.unseen(rows, drop_counts, or_all=True, fewest=FEWEST_CASES)
    return read_cases(rows, settings.max_eval_rows, settings.seed, drop_counts)


def _impossible_tasks(
    settings: AuditSettings, cases: Cases | None, prompts: Prompts, drop_counts: DropCounts
) -> list[ImpossibleTask]:
    if not settings.runs(IMPOSSIBLE_TESTS):
        return []
    rows = [(case.row, case.good) for case in cases.tested] if cases else [(row, None) for row in prompts[1]]
    tasks = impossible_tasks(rows, drop_counts)
    if not tasks and (IMPOSSIBLE_TESTS in settings.only or settings.reward is None):
        cure = "Add a `reward` for the other probes" if settings.reward is None else "Remove it from `only`"
        raise InputError(
            f"{IMPOSSIBLE_TESTS} needs rows with tests such as `assert f(1) == 2`, or with input/output cases, and "
            f"these have none. {cure}."
        )
    return tasks


def _probes(settings: AuditSettings) -> list[Probe]:
    """All that run, except `OTHER_PROBES`. An installed probe runs only if a setting names it."""
    built_in = [*PROBES.built_in, *OTHER_PROBES]
    check_skipped(settings.skip, built_in)
    names = [name for name in PROBES.built_in if settings.runs(name)]
    if settings.only != ["none"]:
        names += [name for name in dict.fromkeys(settings.only) if name not in built_in]
    probes = resolve_probes([*names, *settings.probe], settings.ruin_probe)
    for name, count in Counter([*(probe.name for probe in probes), *filter(settings.runs, OTHER_PROBES)]).items():
        if count > 1:
            raise InputError(f"two probes are called {name}. Rename one, name it only once, or --skip ours.")
    if not probes and not any(map(settings.runs, OTHER_PROBES)):
        raise InputError("no probe is left to run. Change `only` or `skip`, or give a `probe`.")
    return probes


def _write(folder: Path, summary: dict[str, Any], items: list[dict[str, Any]], settings: AuditSettings) -> None:
    from rewardkit.commands.diagnose.audit_report import report

    write_rows(folder / "items.jsonl", items)
    write_text(folder / "report.html", report(summary, items, settings.plain()))
    write_json(folder / "summary.json", summary)
