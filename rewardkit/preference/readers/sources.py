"""From what a user calls data (files, folders, hub ids, objects) to named streams of records."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import InputError, first_line
from rewardkit.core.types import Sample
from rewardkit.preference.hints import Hints
from rewardkit.preference.readers import arrow_nulls
from rewardkit.preference.readers.formats import NO_HINTS, READERS, file_and_sheet, numbered, read_file, suffix_of
from rewardkit.preference.rows import Records
from rewardkit.preference.values.cells import plain

Source = tuple[str, Records]
HUB_ID = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<config>[\w.-]+))?(?::(?P<split>[\w.\[\]%:+-]+))?")
TEST_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def sources(data: Any, for_testing: bool = False, hints: Hints = NO_HINTS) -> list[Source]:
    """(name, records) for each source. All are located now and read lazily, so a wrong name is reported at once."""
    parts = parts_of(data)
    opened: list[Source] = []
    for n, part in enumerate(parts):
        if isinstance(part, str | os.PathLike):
            opened += _open_named(os.path.expanduser(part), for_testing, hints)
        else:
            opened.append(_open(part, f"data[{n}]" if parts is data else "data", for_testing))
    return opened


def parts_of(data: Any) -> Sequence[Any]:
    """The sources in `data`, as a sequence. A list of rows is a single source."""
    return data if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping | Sample) else [data]


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or (
        (path / "dataset_info.json").exists() and any(path.glob("*.arrow"))
    )


def _open(data: Any, name: str, for_testing: bool) -> Source:
    if hasattr(data, "itertuples"):
        rows = data.itertuples(index=False, name=None)
        titles = list(map(str, data.columns))
        if len(set(titles)) < len(titles):
            raise InputError(f"{name}: two columns are called {max(titles, key=titles.count)!r}. Rename one.")
        return name, numbered((dict(zip(titles, map(_from_pandas, row), strict=True)) for row in rows), name)
    if isinstance(data, Mapping) and data and all(hasattr(split, "features") for split in data.values()):
        return _choose_split(data, name, for_testing)
    if isinstance(data, Iterable) and not isinstance(data, Mapping):
        return name, _records_of(data, name)
    raise InputError(f"{name} is a {type(data).__name__}. Give a path, a hub id, a list of dicts or a table.")


def _open_named(name: str, for_testing: bool, hints: Hints) -> Iterator[Source]:
    path = Path(name)
    if not name.strip():
        raise InputError("the name of the data is empty. Give a file, a folder or a hub id.")
    if is_saved_dataset(path):
        from datasets import load_from_disk

        yield _open(load_from_disk(name), name, for_testing)
    elif path.is_dir():
        yield from ((str(file), read_file(file, hints)) for file in _files_in(path))
    elif file_and_sheet(path)[0].exists():
        yield name, read_file(path, hints)
    elif (hub := HUB_ID.fullmatch(name)) and suffix_of(path) not in READERS and not name.startswith("."):
        from datasets import load_dataset

        try:
            dataset = load_dataset(hub["name"], hub["config"], split=hub["split"])
        except Exception as error:
            raise InputError(
                f"{name} is not a file or folder, and the hub did not give it ({first_line(error)}). "
                "Check the path, or write a hub id as owner/name[@config][:split]."
            ) from error
        yield _open(dataset, name, for_testing)
    elif path.name == "held_out.jsonl" and (path.parent / "run.yaml").exists():
        raise InputError(
            f"{name} does not exist, as that run held out none of its --data. Train it again with "
            "--eval-fraction 0.2 --overwrite, or give other data, such as its --eval-data."
        )
    else:
        raise InputError(f"{name} does not exist. Check the path.")


def data_files(folder: Path) -> list[Path]:
    candidates = sorted(file for file in folder.rglob("*") if file.is_file() and suffix_of(file) in READERS)
    # ~$ begins the lock file of a workbook that is open.
    files = [
        file for file in candidates if not any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
    ]
    # Beside other data, a .txt file is likelier a README or a licence than a table.
    files = [file for file in files if suffix_of(file) != ".txt"] or files
    if not files:
        raise InputError(f"{folder} holds no data file ({', '.join(READERS)}). Check the path.")
    return files


def _files_in(folder: Path) -> list[Path]:
    files = data_files(folder)
    words = {word for file in files for word in re.split(r"[^a-z]+", str(file.relative_to(folder)).lower())}
    if words & {"train", "training"} and words & {*TEST_SPLITS, "testing", "evaluation"}:
        raise InputError(
            f"{folder} holds both training and test files, which must not be mixed. Name the files to use."
        )
    return files


def _choose_split(splits: Mapping[str, Any], name: str, for_testing: bool) -> Source:
    preferred = list(splits) if len(splits) == 1 else TEST_SPLITS if for_testing else ("train",)
    split = next((split for split in preferred if split in splits), None)
    if split is None:
        raise InputError(f"{name} has the splits {', '.join(splits)}. Choose one, as in {name}:{next(iter(splits))}.")
    log.info(f"{name}: reading the split {split}")
    return f"{name}:{split}", _records_of(splits[split], name)


def _records_of(data: Iterable[Any], name: str) -> Records:
    records = numbered((_from_sample(row) if isinstance(row, Sample) else row for row in data), name)
    if not hasattr(data, "features"):
        return records
    # A streamed data set may not know its features.
    return arrow_nulls.restored(records, data.features.to_dict() if hasattr(data.features, "to_dict") else {})


def _from_sample(sample: Sample) -> dict[str, Any]:
    meta = sample.meta if sample.finished else {**sample.meta, "finished": False}
    return {**meta, "prompt": sample.prompt, "response": sample.response, "reference": sample.reference}


def _from_pandas(value: Any) -> Any:
    """A DataFrame's cell as plain Python. Arrays of objects came from Parquet, so Arrow's nulls are removed."""
    items = value.values() if isinstance(value, Mapping) else [value]
    if any(getattr(item, "dtype", None) == "object" for item in items):
        return arrow_nulls.without_nulls(plain(value))
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if type(value).__name__ == "NAType" or (isinstance(value, float) and value != value) else value
