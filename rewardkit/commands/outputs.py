"""Where a command may write, and what it may replace."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewardkit.commands.journal import journal_of
from rewardkit.core.errors import InputError
from rewardkit.core.storage import output_lock, ownership
from rewardkit.core.storage.files import read_yaml, to_json, writing
from rewardkit.preference.readers.formats import read_file

#: An evaluation's journal is `scores.unfinished`, in its folder.
SCORES = "scores"
EVALUATION_FILES = (
    "summary.json",  # written last and removed first: a folder that has it is finished
    "items.jsonl",
    "report.html",
    "summary.md",
    "figures.csv",
    "items.csv",
    "rewardbench.json",
)


def _refuse_if_input(path: Path, data: Any) -> None:
    inputs = [
        source
        for source in (data if isinstance(data, list | tuple) else [data])
        if isinstance(source, str | os.PathLike)
    ]
    if any(path.resolve().is_relative_to(Path(source).expanduser().resolve()) for source in inputs if source):
        raise InputError(f"{path} is, or lies among, the input. Choose another output.")


def _claim(output: Path, files: list[Path], journal: Path, overwrite: bool) -> Path | None:
    """Lock `output`, and return an existing file that must not be replaced, if there is one.

    `files` are those that the command will write. The first of them marks the output as finished.
    """
    is_folder = output not in files
    if command := output_lock.claim(output, is_folder, overwrite):
        command.unwritten += files
    # Saved work that is newer than the output comes from a stopped command that was allowed to replace it.
    finished_at = files[0].stat().st_ctime_ns if files[0].exists() else 0
    saved = filter(Path.exists, (journal, output_lock.work_path(output, output_lock.ANSWERS, is_folder)))
    if overwrite or any(work.stat().st_mtime_ns > finished_at for work in saved):
        return None
    return next(filter(Path.exists, files), None)


def output_file(path: Path, overwrite: bool) -> Path:
    """Claim `path` for a single output file."""
    if _claim(path, [path], journal_of(path), overwrite):
        raise InputError(f"{path} exists. Choose another output, or replace it with --overwrite.")
    return path


def rows_file(output: str, data: Any, overwrite: bool) -> Path:
    """Claim `output` for JSON lines. It may not be one of the inputs in `data`."""
    path = Path(output)
    if not path.name.lower().endswith((".jsonl", ".jsonl.gz")) or path.is_dir():
        raise InputError(f"the output is a file of JSON lines, and {path} is not. End its name in .jsonl or .jsonl.gz.")
    _refuse_if_input(path, data)
    return output_file(path, overwrite)


def evaluation_folder(output: str, data: Any, overwrite: bool) -> Path:
    """Claim `output` for the `EVALUATION_FILES`. None of them may be one of the inputs in `data`."""
    path = Path(output)
    if path.is_file() or (path / "run.yaml").exists():
        raise InputError(f"{path} is a file or a training run. Choose another output, such as {path}-eval.")
    files = [path / name for name in EVALUATION_FILES]
    for file in files:
        _refuse_if_input(file, data)
    ledger = ownership.own(path, "evaluation")
    foreign = next(filter(Path.exists, files), None)
    if foreign and not ledger.path.exists() and not _holds_an_evaluation(path):
        raise InputError(f"{path} holds {foreign.name}, which is not an evaluation's. Choose another output.")
    conflict = _claim(path, files, journal_of(path / SCORES), overwrite)
    # Our own files without a summary are what a kill left.
    if conflict and (conflict == files[0] or not all(ledger.owns(file) for file in files if file.exists())):
        contents = "an evaluation" if conflict == files[0] else f"{conflict.name}, but no finished evaluation"
        raise InputError(f"{path} holds {contents}. Choose another output, or replace it with --overwrite.")
    return path


def _holds_an_evaluation(folder: Path) -> bool:
    """Whether a folder without a ledger holds an evaluation, finished or stopped, and not just a user's files."""
    with suppress(InputError):
        summary = read_yaml(folder / "summary.json")
        if isinstance(summary, dict) and summary.keys() >= {"format_version", "command"}:
            return True
    return (
        journal_of(folder / SCORES).exists()
        or output_lock.work_path(folder, output_lock.ANSWERS, is_folder=True).exists()
    )


def write_rows(path: Path, records: Iterable[dict[str, Any]]) -> int:
    """Write JSON lines atomically, and return how many."""
    count = 0
    with writing(path) as stream:
        for count, record in enumerate(records, 1):  # noqa: B007 - the last count is returned
            stream.write(to_json(record) + "\n")
        stream.flush()
        _remove_old_companions(path)
    return count


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [record for _, record in read_file(path)]


def _remove_old_companions(path: Path) -> None:
    """Remove an output's old files just before its first new one appears.

    Otherwise a kill could leave a new train.jsonl beside an old test.jsonl.
    """
    if (command := output_lock.current.get()) and path in command.unwritten:
        ownership.remove(other for other in command.unwritten if other != path)
        command.unwritten.clear()
