"""`rewardkit data split`, `dedupe` and `overlap`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rewardkit.benchmarks.published import BENCHMARKS
from rewardkit.benchmarks.reading import Reading
from rewardkit.commands.data import summaries
from rewardkit.commands.data.settings import DividingSettings, OverlapSettings, SplitSettings
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.core.errors import InputError
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import digest
from rewardkit.preference.curation.overlap import KnownPrompts, judgement_key
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.readers.sources import parts_of
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import DataSettings


class Division:
    """The files for the rows that are kept, and for the rest. They are checked before any work is done."""

    def __init__(self, settings: DividingSettings) -> None:
        inputs = [*parts_of(settings.data), *parts_of(getattr(settings, "against", None))]
        self.kept = rows_file(settings.output, inputs, settings.overwrite)
        self.rest = rows_file(settings.rest, inputs, settings.overwrite) if settings.rest else None
        if self.rest and self.rest.resolve() == self.kept.resolve():
            raise InputError(f"{self.kept} is both the output and `rest`. Choose two files.")

    def write(
        self, records: Iterable[tuple[dict[str, Any], bool]], drop_counts: DropCounts, writes: bool = True
    ) -> Result:
        kept = DiskDataset[dict[str, Any]]()
        rest = DiskDataset[dict[str, Any]]()
        for record, is_kept in records:
            (kept if is_kept else rest).append(record)
        for path, part in ((self.kept, kept), (self.rest, rest)):
            if path and writes:
                write_rows(path, part)
        summary: dict[str, Any] = {"kept": len(kept), "left_out": len(rest), "rest": self.rest and str(self.rest)}
        summary["notes"] = drop_counts.plain()
        return Result(summary, summaries.division(summary), self.kept, lambda: list(kept))


def _without(settings: DividingSettings, reason: str, plan: Callable[[], Callable[[Row], str | None]]) -> Result:
    """What `plan` gives says where else a row stands, if it does."""
    division = Division(settings)
    reader = Reader(settings)
    rows = reader.read_to_disk(settings.data)
    elsewhere = plan()

    def is_kept(row: Row) -> bool:
        if other := elsewhere(row):
            reader.drop_counts.add(reason, f"{row.where}, as {other}")
        return not other

    return division.write(((own_layout.whole(row), is_kept(row)) for row in rows), reader.drop_counts)


def dedupe_data(data: Any, output: Any, **settings: Any) -> Result:
    """Keep the first of rows that have the same texts and the same label. Rows that disagree are all kept."""
    config = DividingSettings.parse({"data": data, "output": output, **settings}, "data dedupe")
    seen: dict[int, tuple[str, int]] = {}

    def earlier(row: Row) -> str | None:
        found = seen.get(key := judgement_key(row))
        columns = digest(row.meta)
        seen.setdefault(key, (row.where, columns))
        return found and found[0] + ", though their other columns differ" * (found[1] != columns)

    return _without(config, "duplicates", lambda: earlier)


def remove_overlap(data: Any, output: Any, **settings: Any) -> Result:
    """Leave out the rows whose prompt is, or holds most of, one in a `benchmark` or in the data `against`."""
    config = OverlapSettings.parse({"data": data, "output": output, **settings}, "data overlap")

    def plan() -> Callable[[Row], str | None]:
        if config.benchmark:
            benchmark = BENCHMARKS[config.benchmark]()
            benchmark.hints = replace(config.hints, columns={})
            tested = (it.row for it in Reading(benchmark, (), DropCounts()).cases(config.against))
            return KnownPrompts(tested, config.share).found_in
        shared = config.model_dump(include={"decimal", "encoding", "quoting"})
        left_out = {field: "" for field in ("input", "context") if config.columns.get(field) == ""}
        reader = Reader(DataSettings(data=config.against, columns={"label": "", **left_out}, **shared))
        return KnownPrompts(reader.rows(config.against, for_testing=True), config.share).found_in

    return _without(config, "in the test set", plan)


def split_data(data: Any, output: Any, **settings: Any) -> Result:
    """Write `train.jsonl` and `test.jsonl`, with no prompt, or no group of the column `by`, in both."""
    config = SplitSettings.parse({"data": data, "output": output, **settings}, "data split")
    train, test = (rows_file(f"{config.output}/{name}.jsonl", data, config.overwrite) for name in ("train", "test"))
    ownership.own(Path(config.output), "split")
    no_column = f"it has no `{config.by}`"
    reader = Reader(config, lambda row: no_column if config.by and row.meta.get(config.by) in (None, "") else None)
    rows = reader.read_to_disk(config.data)
    keys = [digest([config.seed, str(row.meta[config.by]) if config.by else row.prompt_key]) for row in rows]
    groups = sorted(set(keys))
    group_name = f"groups of {config.by}" if config.by else "prompts"
    if (count := max(1, round(config.test_fraction * len(groups)))) >= len(groups):
        raise InputError(f"`test_fraction` leaves nothing to train on: the data has {len(groups)} {group_name}.")
    summary: dict[str, Any] = {"unit": group_name, "groups": {"train": len(groups) - count, "test": count}, "rows": {}}
    prompts = []
    for path in (train, test):
        split_rows = DiskDataset(
            row for row, key in zip(rows, keys, strict=True) if (key < groups[count]) == (path is test)
        )
        summary["rows"][path.stem] = write_rows(path, map(own_layout.whole, split_rows))
        prompts.append({row.prompt_key for row in split_rows})
    summary |= {"shared_prompts": len(prompts[0] & prompts[1]), "notes": reader.drop_counts.plain()}
    return Result(
        summary, summaries.split(summary), Path(config.output), lambda: [record for _, record in read_file(test)]
    )
