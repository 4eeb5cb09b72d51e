"""A run's folder: what it holds, and when it may be resumed or replaced."""

import json
import os
import platform
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from rewardkit.core.console import is_main_process
from rewardkit.core.errors import InputError
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import (
    MANIFEST,
    check_version,
    explaining_disk_faults,
    read_yaml,
    sync,
    to_json,
    write_text,
)
from rewardkit.core.storage.output_lock import ANSWERS, claim, current, work_path
from rewardkit.core.version import __version__
from rewardkit.engine.artifacts import run_files, trained_prompts
from rewardkit.engine.artifacts.model_folder import MODEL_SETTINGS, model_fingerprints, paths_in
from rewardkit.engine.artifacts.run_files import RECORD, STEP_LOGS
from rewardkit.engine.artifacts.staging import RUN
from rewardkit.engine.artifacts.trained_prompts import TrainedPrompts
from rewardkit.engine.model_settings import without_devices

#: The format of run.yaml. Format 1 split by the exact prompt, and had the `format_1_defaults` of its settings.
FORMAT_VERSION = 2
SUMMARY_VERSION = 1
SUMMARY = "summary.json"
#: The settings that may differ when a finished run is extended.
LENGTH_SETTINGS = {"max_steps", "epochs", "label_budget"}
#: The files that a run appends to.
LOGS = (*STEP_LOGS, ownership.ledger_name(RUN))
_TO_RESUME = {
    *("began_in_format", "command", "settings", "left_open"),
    *("data_fingerprint", "model_fingerprints", "versions"),
}


def _open_runs() -> dict[Path, "RunFolder"]:
    command = current.get()
    assert command, "a run is opened by a public function"
    return command.runs


def open_run(path: Path) -> "RunFolder":
    """The run that this command has opened in `path`."""
    return _open_runs()[path.resolve()]


def _enclosing_run(path: Path) -> "RunFolder | None":
    return next(filter(None, map(_open_runs().get, path.resolve().parents)), None)


def _record_if_ours(path: Path) -> dict[str, Any]:
    """The run.yaml in `path`. Empty if there is none, or it is a user's config of that name."""
    with suppress(InputError):
        record = read_yaml(path / RECORD)
        if isinstance(record, dict) and record.keys() >= {"format_version", "id", "command"}:
            return record
    return {}


def _read_record(path: Path) -> dict[str, Any]:
    """A run.yaml of any format, migrated to the newest."""
    record = read_yaml(path / RECORD)
    check_version(record, FORMAT_VERSION, path / RECORD)
    if record["format_version"] == 1:
        record |= {"format_version": 2, "began_in_format": 1}
    if not record.keys() >= _TO_RESUME:
        raise InputError(f"{path / RECORD} is truncated. Copy it again. {_OR_AFRESH}")
    return record


def began_in_format(path: Path, overwrite: bool) -> int:
    """The format whose split and defaults the run in `path` keeps. A stage follows the run that it is part of."""
    if enclosing := _enclosing_run(path):
        return enclosing.began_in_format
    is_closed = (path / MANIFEST).exists() and not run_files.kept_checkpoints(path)
    if overwrite or not _record_if_ours(path) or is_closed:
        return FORMAT_VERSION
    return _read_record(path)["began_in_format"]


class RunFolder:
    """Nothing is written before `begin`, so bad input never costs a user an earlier run."""

    def __init__(
        self,
        path: Path,
        command: str,
        settings: dict[str, Any],
        free_on_resume: set[str],
        overwrite: bool,
        plug_in_settings: Iterable[str] = (),
    ) -> None:
        """Any of `plug_in_settings` may name a model, which must then stay as it is until the run ends."""
        self._model_settings = (*MODEL_SETTINGS, *sorted(plug_in_settings))
        self.path = path
        self.command = command
        self.settings = settings
        self.overwrite = overwrite
        self.writes = is_main_process()
        #: Called with the lines that are added to any log.
        self.listener: Callable[[str, Sequence[Mapping[str, Any]]], None] | None = None
        #: If a finished run is being extended, the steps that it took.
        self.finished_steps: int | None = None
        self._earlier: dict[str, Any] | None = None
        self._enclosing = _enclosing_run(path)
        self._logs_in_use: set[str] = set()
        self._check_place()
        if not settings.get("dry_run"):
            claim(path, is_folder=True, afresh=overwrite)
            self.ledger = ownership.own(path, RUN)
        self._models = model_fingerprints(settings, self._model_settings)
        if (path / RECORD).exists() and not overwrite:
            self._earlier = self._resumable(free_on_resume)
        self.began_in_format = began_in_format(path, overwrite)
        _open_runs()[path.resolve()] = self

    def trains(self, model: Any, prompt_keys: Iterable[int]) -> None:
        """Say what the run starts from and learns from. Neither is read until `prompts` is."""
        self._start = model
        self._prompt_keys = prompt_keys

    @cached_property
    def prompts(self) -> TrainedPrompts:
        """The prompts trained on. A stage has its enclosing run's, as its own rows may be made from them."""
        if self._enclosing:
            return self._enclosing.prompts
        inherited = trained_prompts.of_model(self._start)
        return TrainedPrompts(inherited.keys.union(self._prompt_keys), inherited.is_complete)

    def recorded_setting(self, name: str) -> Any:
        """The value that a setting had when this run began, if it is being resumed."""
        return self._earlier["settings"].get(name) if self._earlier else None

    def earlier_setting(self, name: str) -> Any:
        """The recorded value, or for a stage that has none, that of its run."""
        value = self.recorded_setting(name)
        return self._enclosing.earlier_setting(name) if value is None and self._enclosing else value

    def check_new_settings(self, changed: Iterable[str]) -> None:
        """`changed` are not at their defaults. A run that began before such a setting existed had the default."""
        if self._earlier and (added := sorted(set(changed) - self._earlier["settings"].keys())):
            raise InputError(f"{self.path} holds {self._what} that began without `{added[0]}`. {_CURE}")

    def check_data(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        if self._earlier and self._earlier["data_fingerprint"] != fingerprint:
            raise InputError(f"the data has changed since the run in {self.path} began. {_CURE}")

    def check_length(self, steps: int) -> None:
        """An extension must go further than the finished run, and than any extension that was stopped."""
        if self.finished_steps is None:
            return
        newest = run_files.step_of(run_files.checkpoints_in(self.path / "checkpoints")[-1])
        if steps <= self.finished_steps or steps < newest:
            raise InputError(
                f"{self.path} holds a finished run that has taken {newest:,} steps, and this one would end after "
                f"{steps:,}. To extend it, raise --max-steps or --epochs. {_CURE}"
            )

    def retire_finished_model(self) -> None:
        """Until now a run that is being extended could be used as it was. Its files are about to be replaced."""
        if self.finished_steps is not None:
            ownership.remove(file for file in (self.path / MANIFEST, self.path / SUMMARY) if file.exists())
            sync(self.path)

    def begin(self, automatic: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        """Record the run. `automatic` holds the values chosen for settings that were left open."""
        if not self.writes:
            return
        prompts = self.prompts
        with explaining_disk_faults(self.path):
            self._make_room()
        resolved = {name: value for name, value in automatic.items() if value != self.settings[name]}
        self.record = {
            "format_version": FORMAT_VERSION,
            "began_in_format": self.began_in_format,
            "id": (self._earlier or {}).get("id") or uuid.uuid4().hex[:12],
            "command": self.command,
            "settings": self.settings | resolved,
            "left_open": {name: self.settings[name] for name in resolved},
            **facts,
            "data_fingerprint": self.fingerprint,
            "model_fingerprints": self._models,
            "versions": _versions(),
        }
        write_text(
            self.path / RECORD, yaml.safe_dump(json.loads(to_json(self.record)), sort_keys=False, allow_unicode=True)
        )
        prompts.write(self.path)
        if self._earlier and (self.path / "best" / MANIFEST).exists():
            prompts.write(self.path / "best")

    def _make_room(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        has_ledger = self.ledger.path.exists()
        earlier = _record_if_ours(self.path)
        run_files.tidy(self.path)
        if not self._earlier:
            # A run that began in format 1 wrote files before it had a ledger.
            is_all_recorded = has_ledger and (not earlier or earlier.get("began_in_format", 1) > 1)
            run_files.clear(self.path, is_all_recorded)
        elif not has_ledger:
            run_files.adopt(self.path)
        if self.overwrite and earlier:
            shutil.rmtree(work_path(self.path, ANSWERS, is_folder=True), ignore_errors=True)
        ownership.set_aside(self.path / log for log in STEP_LOGS if not self.ledger.owns(self.path / log))

    def append(self, log: str, lines: Sequence[Mapping[str, Any]]) -> None:
        if self.writes and lines:
            file = self.path / log
            with explaining_disk_faults(file):
                if log not in self._logs_in_use:
                    self.ledger.make_way({file: ownership.GROWING})
                    self._logs_in_use.add(log)
                with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                    stream.writelines(to_json(line) + "\n" for line in lines)
            if self.listener:
                self.listener(log, lines)

    def log_sizes(self) -> dict[str, int]:
        """The size of each log, for a checkpoint. The logs are synced first, so that a crash cannot shorten them."""
        logs = [self.path / log for log in STEP_LOGS if (self.path / log).exists()]
        with explaining_disk_faults(self.path):
            sync(*logs, *self.path.glob(self.ledger.path.name))
        return {log.name: log.stat().st_size for log in logs}

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Forget the steps after a checkpoint, which are about to be taken again."""
        if not self.writes:
            return
        current_sizes = self.log_sizes()
        if truncated := next((log for log in sizes if current_sizes.get(log, 0) < sizes[log]), None):
            raise InputError(
                f"{self.path / truncated} has lost lines since the last checkpoint. Copy it again. {_OR_AFRESH}"
            )
        for log in current_sizes:
            os.truncate(self.path / log, sizes.get(log, 0))

    def _check_place(self) -> None:
        existing = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(
                f"cannot write to {self.path}: {existing} is not a writable folder. Choose another output."
            )
        ledger = ownership.Ledger(self.path, RUN)
        is_a_run = self._enclosing or ledger.path.exists() or _record_if_ours(self.path)
        if not is_a_run and any(self.path.glob("[!.]*")):
            raise InputError(
                f"{self.path} holds files that are not a run's. Choose a new or empty folder for the output."
            )
        may_clear = self.overwrite or self._enclosing
        if not may_clear and not _record_if_ours(self.path) and any(map(Path.exists, ledger.entries())):
            raise InputError(f"{self.path} holds the files of a run, but its {RECORD} is missing or damaged. {_CURE}")
        for name in (*self._model_settings, "data", "eval_data", "reference_cache"):
            if any(path.resolve().is_relative_to(self.path.resolve()) for path in paths_in(self.settings.get(name))):
                raise InputError(f"`{name}` lies in the output folder {self.path}. Choose another output.")

    def _resumable(self, free_on_resume: set[str]) -> dict[str, Any]:
        if (self.path / MANIFEST).exists():
            self.finished_steps = self._steps_to_extend()
            free_on_resume = free_on_resume | LENGTH_SETTINGS
        earlier = _read_record(self.path)
        old = {"command": earlier["command"], **earlier["settings"], **earlier["left_open"]}
        new = {"command": self.command, **self.settings}
        if changes := ", ".join(changes_between(old, {name: new[name] for name in new if name not in free_on_resume})):
            raise InputError(f"{self.path} holds {self._what} with other settings: {changes}. {_CURE}")
        for folder, fingerprint in earlier["model_fingerprints"].items():
            if self._models.get(folder) != fingerprint:
                raise InputError(f"the model in {folder} has changed since the run in {self.path} began. {_CURE}")
        return earlier

    def _steps_to_extend(self) -> int:
        """The steps that the finished run took. It is refused unless it can go on from there, and is asked to."""
        finished = f"{self.path} holds a finished run."
        record = _record_if_ours(self.path)
        lengths = {name: self.settings.get(name) for name in LENGTH_SETTINGS}
        is_other_length = bool(changes_between(record.get("settings", {}), lengths))
        saved = run_files.checkpoints_in(self.path / "checkpoints")
        summary = read_yaml(self.path / SUMMARY) if saved and (self.path / SUMMARY).exists() else {}
        if "steps" not in summary or run_files.step_of(saved[-1]) < summary["steps"]:
            reason = " It cannot be extended, as --keep-checkpoints did not keep its last step." * is_other_length
            raise InputError(f"{finished}{reason} {_CURE}")
        if summary.get("stopped"):
            raise InputError(f"{finished} It ended early, so it cannot be extended. {_CURE}")
        if not is_other_length and record.get("steps") == summary["steps"]:
            raise InputError(f"{finished} To extend it, raise --max-steps or --epochs. {_CURE}")
        return summary["steps"]

    @property
    def _what(self) -> str:
        return "an unfinished run" if self.finished_steps is None else "a finished run"


_CURE = "Choose another output, or replace that run with --overwrite."
_OR_AFRESH = "Failing that, start afresh with --overwrite."


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changed = [name for name in new if name in old and without_devices(old[name]) != without_devices(new[name])]
    return [f"{name} was {old[name]!r} and is now {new[name]!r}" for name in changed]


def _versions() -> dict[str, str]:
    versions = {"rewardkit": __version__, "python": platform.python_version()}
    for package in ("torch", "transformers", "accelerate", "peft"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
