"""`rewardkit data split`, `dedupe` and `overlap`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.benchmarks.published import BENCHMARKS
from rewardkit.benchmarks.reading import BenchmarkReader
from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import ConvertSettings
from rewardkit.core.errors import InputError
from rewardkit.core.settings import PathText
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import digest
from rewardkit.preference.curation.overlap import KnownPrompts, judgement_key
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.sources import parts_of
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import Data, DataSettings
from rewardkit.reports.summaries import drop_rows


class KeepSettings(ConvertSettings):
    """The settings of a command that keeps some rows and leaves out the rest."""

    rest: PathText | None = Field(None, description="A .jsonl file for the rows that are left out.")


class SplitSettings(ConvertSettings):
    output: PathText = Field(description="The folder for train.jsonl and test.jsonl.")
    test_fraction: float = Field(
        0.1, gt=0, lt=1, description="The fraction of prompts, or of groups, that go to test.jsonl."
    )
    by: str | None = Field(
        None, description="Keep rows with the same value in this column together. By default, those of one prompt."
    )
    seed: int = Field(0, ge=0, description="The seed that decides which prompts or groups go to test.jsonl.")


class OverlapSettings(KeepSettings):
    benchmark: Literal[tuple(BENCHMARKS)] | None = Field(  # type: ignore[valid-type]
        None, description="A public benchmark whose prompts are removed, read from its hub id or from --against."
    )
    against: Data = Field(
        None, description="Your own test data whose prompts are removed, or the files of --benchmark."
    )
    share: float = Field(
        0.5,
        gt=0,
        le=1,
        description="A row overlaps if its prompt holds at least this fraction of a test prompt's text.",
    )

    @model_validator(mode="after")
    def _has_a_test_set(self) -> Self:
        if self.against is None and not (self.benchmark and BENCHMARKS[self.benchmark].hub):
            raise ValueError("data overlap needs `against`, or a `benchmark` that has a hub id.")
        return self


class FilterOutput:
    """The files for the rows that are kept, and for the rest. They are checked before any work is done."""

    def __init__(self, settings: KeepSettings, other_input: Any = None) -> None:
        inputs = [*parts_of(settings.data), *parts_of(other_input)]
        self.path = rows_file(settings.output, inputs, settings.overwrite)
        self.rest_path = rows_file(settings.rest, inputs, settings.overwrite) if settings.rest else None
        if self.rest_path and self.rest_path.resolve() == self.path.resolve():
            raise InputError(f"{self.path} is both the output and `rest`. Choose two files.")

    def write(
        self, records: Iterable[tuple[dict[str, Any], bool]], drop_counts: DropCounts, is_main: bool = True
    ) -> Result:
        """Each record comes with whether it is kept."""
        kept = DiskDataset[dict[str, Any]]()
        rest = DiskDataset[dict[str, Any]]()
        for record, is_kept in records:
            (kept if is_kept else rest).append(record)
        for path, part in ((self.path, kept), (self.rest_path, rest)):
            if path and is_main:
                write_rows(path, part)
        rest_name = str(self.rest_path) if self.rest_path else None
        summary = {"kept": len(kept), "left_out": len(rest), "rest": rest_name, "notes": drop_counts.plain()}
        left_out = f"{len(rest):,}" + (f", in {rest_name}" if rest_name else "")
        summary_rows = [("Kept", f"{len(kept):,}"), ("Left out", left_out), *drop_rows(drop_counts.plain())]
        return Result(summary, summary_rows, self.path, lambda: list(kept))

    def write_unmatched(
        self, rows: Iterable[Row], find_match: Callable[[Row], str | None], reason: str, drop_counts: DropCounts
    ) -> Result:
        """Leave out each row for which `find_match` names another, and count it under `reason`."""

        def is_kept(row: Row) -> bool:
            if match := find_match(row):
                drop_counts.add(reason, f"{row.where}, as {match}")
            return not match

        return self.write(((own_layout.single_record(row), is_kept(row)) for row in rows), drop_counts)


def dedupe_data(data: Any, output: Any, **settings: Any) -> Result:
    """Keep the first of rows that have the same texts and the same label. Rows that disagree are all kept."""
    config = KeepSettings.parse({"data": data, "output": output, **settings}, "data dedupe")
    files = FilterOutput(config)
    reader = Reader(config)
    seen: dict[int, tuple[str, int]] = {}

    def earlier_copy(row: Row) -> str | None:
        first = seen.get(key := judgement_key(row))
        columns = digest(row.meta)
        seen.setdefault(key, (row.where, columns))
        return first and first[0] + ", though their other columns differ" * (first[1] != columns)

    return files.write_unmatched(reader.read_to_disk(config.data), earlier_copy, "duplicates", reader.drop_counts)


def remove_overlap(data: Any, output: Any, **settings: Any) -> Result:
    """Leave out the rows whose prompt is, or holds most of, one in a `benchmark` or in the data `against`."""
    config = OverlapSettings.parse({"data": data, "output": output, **settings}, "data overlap")
    files = FilterOutput(config, config.against)
    reader = Reader(config)
    rows = reader.read_to_disk(config.data)
    test_prompts = KnownPrompts(_test_rows(config), config.share)
    return files.write_unmatched(rows, test_prompts.found_in, "in the test set", reader.drop_counts)


def _test_rows(settings: OverlapSettings) -> Iterable[Row]:
    if settings.benchmark:
        benchmark = BENCHMARKS[settings.benchmark]()
        benchmark.hints = replace(settings.hints, columns={})
        return (case.row for case in BenchmarkReader(benchmark, (), DropCounts()).cases(settings.against))
    file_format = settings.model_dump(include={"decimal", "encoding", "quoting"})
    ignored = {field: "" for field in ("input", "context") if settings.columns.get(field) == ""}
    reader = Reader(DataSettings(data=settings.against, columns={"label": "", **ignored}, **file_format))
    return reader.rows(settings.against, for_testing=True)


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
        part = DiskDataset(row for row, key in zip(rows, keys, strict=True) if (key < groups[count]) == (path is test))
        summary["rows"][path.stem] = write_rows(path, map(own_layout.single_record, part))
        prompts.append({row.prompt_key for row in part})
    summary |= {"shared_prompts": len(prompts[0] & prompts[1]), "notes": reader.drop_counts.plain()}
    summary_rows = [
        (name.capitalize(), f"{row_count:,} rows of {summary['groups'][name]:,} {group_name}")
        for name, row_count in summary["rows"].items()
    ]
    summary_rows += [("Prompts in both", f"{summary['shared_prompts']:,}"), *drop_rows(summary["notes"])]
    return Result(summary, summary_rows, Path(config.output), lambda: read_rows(test))
