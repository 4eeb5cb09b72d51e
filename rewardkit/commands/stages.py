"""For a script of several commands, which goes on where it stopped."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rewardkit.commands.journal import journal_of
from rewardkit.commands.results import Result
from rewardkit.core.console import is_main_process, log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.settings import describe
from rewardkit.core.storage.files import MANIFEST, digest, read_yaml, write_json
from rewardkit.engine.artifacts.model_folder import model_fingerprints
from rewardkit.engine.settings import TrainSettings
from rewardkit.generation.settings import FREE_ON_RESUME
from rewardkit.judges.candidates import MOST_LOST
from rewardkit.preference.layouts.own_layout import record
from rewardkit.preference.reader import Reader
from rewardkit.preference.settings import DataSettings

_MAY_CHANGE = TrainSettings.free_on_resume | FREE_ON_RESUME


def run_stage(command: Callable[..., Result], output: Path, **settings: Any) -> Path:
    """Call `command`, such as `rk.generate`, and print its result, unless the file or run `output` is finished.

    If it was finished with other settings, rows, files or models, it is refused. All processes call this.
    """
    if isinstance(settings.get("data"), list) and not settings["data"]:
        raise InputError(f"the stage before {output} gave it no rows. Give more or easier prompts, or sample more.")
    described = {name: describe(value) for name, value in settings.items() if name not in _MAY_CHANGE}
    digests = {
        name: digest([value, model_fingerprints(described, [name]), *_file_digests(value)])
        for name, value in described.items()
    }
    note = output.with_name(f".{output.name}.stage")
    journal = journal_of(output)
    if (output.is_file() and not journal.exists()) or (output / MANIFEST).exists():
        earlier = read_yaml(note) if note.exists() else digests
        if changed := sorted(name for name, _ in earlier.items() ^ digests.items()):
            raise InputError(f"{output} was made with another `{changed[0]}`. Remove it, or choose another output.")
        log.info(f"{output} is finished")
        return output
    if is_main_process():
        write_json(note, digests)
    result = command(output=output, **settings)
    summary = getattr(result, "summary", {})
    if summary.get("retryable", 0) > MOST_LOST * summary.get("replies", 0):
        raise ScoringError(
            f"{summary['retryable']:,} of the {summary['replies']:,} responses in {output} failed, or got no score. "
            "Mend the cause and give the command again: it tries only those."
        )
    if is_main_process():
        print(result)
        journal.unlink(missing_ok=True)  # later stages will be made from the file as it is
    return output


def _file_digests(setting: Any) -> Iterator[str]:
    """Of each file that a setting names, as a path or as `file.py:name`. A row's texts name none."""
    if isinstance(setting, list) or (isinstance(setting, dict) and "prompt" not in setting):
        for item in setting.values() if isinstance(setting, dict) else setting:
            yield from _file_digests(item)
    elif isinstance(setting, str):
        for path in filter(os.path.isfile, map(os.path.expanduser, (setting, setting.rpartition(":")[0]))):
            with open(path, "rb") as file:
                yield hashlib.file_digest(file, "blake2b").hexdigest()


def read_prompts(data: Any, **settings: Any) -> list[dict[str, Any]]:
    """The rows that `generate` would read from `data`: each `prompt`, with its `reference` and other columns."""
    reader = Reader(DataSettings.parse({"data": data, **settings}, "read_prompts"), only_prompts=True)
    rows = [record(row, {}) for row in reader.rows(data)]
    for line in reader.drop_counts.lines():
        log.info(line)
    return rows
