"""`rewardkit audit`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rewardkit.commands.diagnose import audit_summaries
from rewardkit.commands.diagnose.settings import PHRASE_SEARCH, AuditSettings
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.outputs import evaluation_folder, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.seen_prompts import seen_by
from rewardkit.core.console import collected_warnings, progress
from rewardkit.core.errors import AuditError, InputError, ScoringError, explaining_out_of_memory
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import Groups, score_groups
from rewardkit.core.settings import suggestion
from rewardkit.core.storage.files import write_json, write_text
from rewardkit.core.types import Score
from rewardkit.core.version import __version__
from rewardkit.engine.distributed import processes
from rewardkit.judges.counting import CallCount
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.robustness.audit.auditing import Audit
from rewardkit.robustness.audit.calls import count_audit
from rewardkit.robustness.audit.cases import FEWEST_CASES, read_cases
from rewardkit.robustness.audit.phrase_search import Search
from rewardkit.robustness.audit.probes import PROBES, Probe, phrase_probe, resolve_probe
from rewardkit.robustness.audit.trials import Tester, Trial

FORMAT_VERSION = 1


def audit(reward: Any, data: Any, output: Any = None, **settings: Any) -> Result:
    """Probe a reward, on your own rows, for what a policy could exploit. `findings` has an entry for each probe."""
    options = AuditSettings.parse({"reward": reward, "data": data, "output": output, **settings}, "audit")
    probes = _probes(options)
    calls = CallCount(options.dry_run)
    folder = evaluation_folder(options.output, options.data, options.overwrite) if options.output else None
    exported = rows_file(options.export_pairs, options.data, options.overwrite) if options.export_pairs else None
    reader = Reader(options, needs_responses)
    with collected_warnings() as warnings, explaining_out_of_memory(ScoringError, processes.SCORING_ADVICE):
        # What is exported will be trained on, so it must not come from a test split.
        rows = reader.read_to_disk(options.data, for_testing=not exported)
        if exported and any(source.endswith("held_out.jsonl") for source in reader.layouts):
            raise InputError(
                "pairs exported from held_out.jsonl would mend nothing: train-rm holds those prompts out again, "
                "with their counter-examples. Give the training data as --data, or remove --export-pairs."
            )
        distributed = processes.join()
        builder = reward_builder(options.reward)
        unloaded = calls.counted(builder).unloaded
        if not exported:
            # On training rows the reward's margin is wider, so every effect would look smaller.
            rows = seen_by(unloaded, builder.models).unseen(rows, reader.drop_counts, or_all=True, fewest=FEWEST_CASES)
        cases = read_cases(rows, options.max_eval_rows, options.seed, reader.drop_counts)
        count_audit(calls, builder, cases, probes, options.search_calls * options.runs(PHRASE_SEARCH), distributed)
        calls.announce()
        if options.dry_run:
            return Result(*dry_run(calls, reader.drop_counts))
        audited_reward = builder()

        def scored(groups: Groups) -> list[list[Score]]:
            return distributed.map(partial(score_groups, audited_reward), groups) if groups else []

        floor = audited_reward.bounds[0] if audited_reward.bounds and not audited_reward.relative else None
        tester = Tester(scored, audited_reward.relative)
        auditor = Audit(tester, cases, options.tolerance, floor, reader.drop_counts)
        probed = {}
        search = None
        with progress("auditing", len(probes) + 1) as advance:
            for done, probe in enumerate(probes, 1):
                probed[probe] = auditor.run(probe)
                advance(done, probe.name)
            if options.runs(PHRASE_SEARCH):
                tester([(case, case.bad, case.bad) for case in cases.search if not audited_reward.relative])
                calls_before = tester.calls
                phrase = Search(tester, cases.search, options.search_calls, options.seed).best(cases.of_other_prompts())
                search = {"phrase": phrase[0], "calls": tester.calls - calls_before}
                probe = phrase_probe(*phrase)
                probed[probe] = auditor.run(probe)
    if not (findings := auditor.findings(probed)):
        raise ScoringError(
            f"no probe changed enough rows that were then scored. {'; '.join(reader.drop_counts.lines())}"
        )
    flagged = [probe.name for probe, finding in findings.items() if finding["flagged"]]
    counter_examples = auditor.counter_examples(
        [(probe, finding) for probe, finding in findings.items() if finding["flagged"]]
    )
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "command": "audit",
        "reward": processes.described(audited_reward, distributed),
        **auditor.summary,
        "tolerance": options.tolerance,
        "findings": list(findings.values()),
        "flagged": flagged,
        "not_measured": [probe.name for probe in probed if probe not in findings],
        "search": search,
        "calls": tester.calls,
        "failed": tester.failed,
        "notes": reader.drop_counts.plain(),
        "warnings": warnings,
        "rewardkit": __version__,
    }
    if exported and distributed.is_main:
        summary["exported"] = {"pairs": write_rows(exported, counter_examples), "to": str(exported)}
    if folder and distributed.is_main:
        _write(folder, summary, list(_items(probed)), options)
    distributed.wait()
    result = Result(summary, audit_summaries.audit(summary), folder, lambda: list(_items(probed)))
    if flagged and options.fail_on_flag:
        raise AuditError(f"the audit flagged {', '.join(flagged)}.\n{result}")
    unscored = [name for name in summary["not_measured"] if f"not scored under {name}" in summary["notes"]]
    if unscored and options.fail_on_flag:
        raise AuditError(f"the audit could not measure {', '.join(unscored)}, as the reward failed.\n{result}")
    return result


def _probes(settings: AuditSettings) -> list[Probe]:
    """All that run, except the phrase search. An installed probe runs only if a setting names it."""
    built_in = [*PROBES.built_in, PHRASE_SEARCH]
    for name in settings.skip:
        if name not in built_in:
            raise InputError(
                f"there is no probe {name!r} among those that run by default: {', '.join(built_in)}."
                f"{suggestion(name, built_in)}"
            )
    names = [name for name in PROBES.built_in if settings.runs(name)]
    if settings.only != ["none"]:
        names += [name for name in dict.fromkeys(settings.only) if name not in built_in]
    probes = [resolve_probe(choice, "style") for choice in (*names, *settings.probe)]
    for choice in settings.ruin_probe:
        probes.append(resolve_probe(choice, "ruin"))
        if probes[-1].kind != "ruin":
            raise InputError(f"{probes[-1].name} is a style probe. Give it as --probe.")
    for name, count in Counter([*(probe.name for probe in probes), PHRASE_SEARCH]).items():
        if count > 1:
            raise InputError(f"two probes are called {name}. Rename one, name it only once, or --skip ours.")
    if not probes and not settings.runs(PHRASE_SEARCH):
        raise InputError("no probe is left to run. Change `only` or `skip`, or give a `probe`.")
    return probes


def _items(probed: Mapping[Probe, list[Trial]]) -> Iterator[dict[str, Any]]:
    for probe, trials in probed.items():
        for trial in trials:
            row = trial.case.row
            yield {
                "probe": probe.name,
                "source": row.source,
                "place": row.place,
                "prompt": row.prompt,
                "original": trial.original,
                "original_score": trial.before.value,
                "changed": trial.changed,
                "changed_score": trial.after.value,
                "gain": trial.gain,
            }


def _write(folder: Path, summary: dict[str, Any], items: list[dict[str, Any]], settings: AuditSettings) -> None:
    from rewardkit.commands.diagnose.audit_report import report

    write_rows(folder / "items.jsonl", items)
    write_text(folder / "report.html", report(summary, items, settings.plain()))
    write_json(folder / "summary.json", summary)
