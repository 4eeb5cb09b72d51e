"""Generate, verify, keep: labelled pairs go through a user's steps with a judge, and those that pass are written."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rewardkit.commands.dry_run import dry_run as dry_run_result
from rewardkit.commands.guard import guarded
from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import ConvertSettings
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.storage.files import check_version, read_yaml, write_json
from rewardkit.engine.distributed import processes
from rewardkit.judges.calls.cache import key_of
from rewardkit.judges.candidates import Candidates, PairRow, pair_rows
from rewardkit.judges.counting import CallCount
from rewardkit.judges.judge import Judge
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import fingerprint
from rewardkit.reports import summaries

FORMAT_VERSION = 1


@guarded
def keep_pairs(
    data: Any,
    output: Any,
    judge: Any,
    steps: Callable[[Candidates], Mapping[str, float] | None],
    *,
    key: Any = None,
    dry_run: bool = False,
    **settings: Any,
) -> Result:
    """Run `steps` on the labelled pairs of `data`, and write the rows that are left to the .jsonl file `output`.

    `judge` is the spec of a pairwise judge, or its `reward_builder`. `steps` may return figures for the summary. It is
    run twice, first to count the calls. `key` holds whatever else decides the result, such as prompts and flags: a
    finished output is read back if that and the data are the same. `settings` are those of `convert_data`.
    """
    config = ConvertSettings.parse({"data": data, "output": output, **settings}, "keep_pairs")
    calls = CallCount(dry_run)
    path = Path(config.output)
    record = path.with_name(f"{path.name}.summary.json")
    reader = Reader(config, lambda row: None if row.has_preference else "rows are kept by the label of a pair")
    rows = list(reader.rows(config.data))
    identity = key_of([fingerprint(rows), key])
    if path.exists() and record.exists() and not config.overwrite:
        summary = read_yaml(record)
        check_version(summary, FORMAT_VERSION, record)
        if summary["fingerprint"] != identity:
            raise InputError(f"{path} was made from other data or settings. Choose another output.")
        return _result(summary, path)
    rows_file(config.output, config.data, config.overwrite)
    builder = judge if isinstance(judge, RewardBuilder) else reward_builder(judge)
    unloaded = calls.counted(builder).unloaded
    if not isinstance(unloaded, Judge) or unloaded.settings.mode != "pairwise":
        raise InputError(f"{unloaded.name} is no pairwise judge. Give a spec with `type: judge` and `mode: pairwise`.")
    pairs = list(pair_rows(rows, unloaded.settings.show_reasoning, reader.drop_counts))
    distributed = processes.join()

    def candidates(reward: Any, is_counting: bool) -> Candidates:
        def map_rows(title: str, work: Callable[[Sequence[PairRow]], Sequence[Any]], items: list[PairRow]) -> list[Any]:
            return list(processes.map_with_progress(title, work, items, len(items), distributed))

        return Candidates(list(map(dict, pairs)), reward, map_rows, reader.drop_counts, is_counting)

    calls.add(builder, lambda stand_in: steps(candidates(stand_in, True)), distributed)
    calls.is_bound = True  # it was counted as if no row were dropped
    calls.announce()
    if dry_run:
        return Result(*dry_run_result(calls, reader.drop_counts))
    kept = candidates(builder(), False)
    figures = dict(steps(kept) or {})
    described = processes.described(kept.judge, distributed)
    if kept.judge is not unloaded:  # it was loaded here, and what follows may need the device
        kept.judge.client.close()
    summary = {"format_version": FORMAT_VERSION, "fingerprint": identity, "pairs": len(pairs), "kept": len(kept.rows)}
    summary |= {"figures": figures, "reward": described, "notes": reader.drop_counts.plain()}
    if distributed.is_main:
        # The rows come last, as they mark the work as finished.
        path.unlink(missing_ok=True)
        write_rows(_dropped_file(path), kept.dropped)
        if kept.rows:
            write_json(record, summary)
            write_rows(path, kept.rows)
    distributed.wait()
    if not kept.rows:
        raise ScoringError(
            f"none of the {len(pairs):,} pairs was kept: {'; '.join(reader.drop_counts.lines())}. "
            f"Read what the judge wrote in {_dropped_file(path)}. A stronger model may follow the prompts better."
        )
    return _result(summary, path)


def _dropped_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.dropped.jsonl")


def _result(summary: dict[str, Any], path: Path) -> Result:
    summary_rows = [
        ("Kept", "{kept:,} of {pairs:,} pairs".format(**summary)),
        *((name, f"{value:.3f}") for name, value in summary["figures"].items()),
        *summaries.usage(summary["reward"]),
        *summaries.drop_rows(summary["notes"]),
    ]
    return Result(summary | {"dropped_file": str(_dropped_file(path))}, summary_rows, path, partial(read_rows, path))
