"""Several sets of held-out data, which are measured together and apart. This file must stay free of torch."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rewardkit.core.errors import InputError
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.formats import READERS, suffix_of
from rewardkit.preference.readers.sources import parts_of
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import describe_data

T = TypeVar("T")


def is_named(data: Any) -> bool:
    """Whether `data` maps names to sets. The splits of one data set do not: the reader chooses one of them."""
    if not isinstance(data, Mapping) or not data:
        return False
    has_splits = "train" in data and all(hasattr(split, "features") for split in data.values())
    return not has_splits and not type(data).__name__.endswith("DatasetDict")


def describe_sets(data: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): describe_data(part) for name, part in data.items()}


def of_set(name: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A set's metrics, under the keys that they have in an evaluation."""
    return {f"sets/{name}/{key}": value for key, value in metrics.items()}


def _sets_in(data: Any) -> dict[str, Any]:
    """The data of each set. Empty if there is only one, and it has no name."""
    if is_named(data):
        sets = {str(name): part for name, part in data.items()}
        if (unfit := next((name for name in sets if not name or "/" in name), None)) is not None:
            raise InputError(f"a set of `eval_data` cannot be called {unfit!r}. Give it a name with no slash.")
        return sets
    parts = parts_of(data)
    names = [_name_of(part) for part in parts]
    sets = {}
    for number, (name, part) in enumerate(zip(names, parts, strict=True), 1):
        sets[name if name and names.count(name) == 1 and name not in sets else f"{name or 'set'}-{number}"] = part
    return sets if len(sets) > 1 else {}


def _name_of(part: Any) -> str:
    """The last part of a path or hub id, with no file suffix."""
    if not isinstance(part, str | os.PathLike):
        return ""
    path = Path(part)
    suffix = suffix_of(path)
    return path.name[: path.name.lower().rindex(suffix)] if suffix in READERS else path.name


def read_sets(reader: Reader, data: Any) -> tuple[DiskDataset[Row], dict[str, str]]:
    """The rows of all sets, one set after another, and the set that each `Row.source` belongs to."""
    sets = _sets_in(data)
    if not sets:
        return reader.read_to_disk(data, for_testing=True), {}
    pooled = DiskDataset[Row]()
    set_of_source: dict[str, str] = {}
    for name, part in sets.items():
        try:
            rows = reader.read_to_disk(part, for_testing=True)
        except InputError as error:
            raise InputError(f"the evaluation set {name}: {error}") from error
        for row in rows:
            # All data in memory has one name, and two sets may share a file.
            is_ambiguous = row.source == "data" or set_of_source.get(row.source, name) != name
            source = f"{row.source} of {name}" if is_ambiguous else row.source
            set_of_source[source] = name
            pooled.append(replace(row, source=source))
    return pooled, set_of_source


def rows_by_set(rows: Iterable[Row], set_of_source: Mapping[str, str]) -> dict[str, DiskDataset[Row]]:
    sets = {name: DiskDataset[Row]() for name in dict.fromkeys(set_of_source.values())}
    for row in rows if sets else ():
        sets[set_of_source[row.source]].append(row)
    return sets


class PooledSets(DiskDataset[T]):
    """The samples of all sets, which can stand for one set at a time. So an algorithm need know nothing of sets."""

    def __init__(self, sets: Mapping[str, Iterable[T]]) -> None:
        super().__init__()
        #: The indices of each set's samples.
        self.ranges: dict[str, range] = {}
        self._shown: range | None = None
        for name, samples in sets.items():
            start = len(self)
            for sample in samples:
                self.append(sample)
            self.ranges[name] = range(start, len(self))

    @contextmanager
    def only(self, name: str) -> Iterator[None]:
        self._shown = self.ranges[name]
        try:
            yield
        finally:
            self._shown = None

    def __len__(self) -> int:
        return super().__len__() if self._shown is None else len(self._shown)

    def __getitem__(self, index: int) -> T:
        return super().__getitem__(index if self._shown is None else self._shown[index])
