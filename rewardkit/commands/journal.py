"""The finished part of a long job, saved beside its output so that the same command can resume."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.loading.identity import descriptions, fingerprint, model_folders
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward
from rewardkit.core.storage import output_lock
from rewardkit.core.storage.files import digest, to_json, write_text
from rewardkit.core.storage.store import Store
from rewardkit.engine.artifacts.model_folder import model_fingerprint, model_fingerprints
from rewardkit.engine.artifacts.run_folder import changes_between
from rewardkit.engine.templates.settings import TEMPLATE_SETTINGS

FORMAT_VERSION = 1


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


def stored_settings(output: Path, version: int = FORMAT_VERSION) -> dict[str, Any]:
    """The settings with which the unfinished work on `output` was begun. Empty if there is no such work."""
    path = journal_of(output)
    header = Store(path, version).header() if path.exists() else None
    return header.get("settings", {}) if header else {}


class JournalMismatch(InputError):
    """A journal was begun with other settings, data or models."""


class Journal:
    """A store whose header identifies the job, and whose records are JSON lists of entries.

    Opening one raises `JournalMismatch` if it is another job's, unless `afresh` says to replace it.
    """

    def __init__(
        self,
        output: Path,
        settings: dict[str, Any],
        data: str,
        afresh: bool,
        writes: bool,
        version: int = FORMAT_VERSION,
    ) -> None:
        self.path = journal_of(output)
        self._store = Store(self.path, version)
        self.writes = writes and not output_lock.is_dry_run()
        header = {"format_version": version, "settings": settings, "data": data}
        self._header = json.loads(to_json(header | {"models": model_fingerprints(settings)}))
        self.stored_header = self._header
        self._is_begun = self.path.exists() and not afresh
        if self._is_begun:
            self._check()

    def entries(self) -> Iterator[Any]:
        """The saved entries, up to the first damaged line. Read them before `add`, as this cuts off the damage."""
        if not self._is_begun:
            return
        with suppress(ValueError):
            for _, line in self._store.new_records():
                yield from json.loads(line)
        if self.writes:
            self._store.drop_unread()

    def add(self, entries: list[Any]) -> None:
        if not self.writes:
            return
        if not self._is_begun:
            write_text(self.path, to_json(self._header) + "\n")
            self._is_begun = True
        self._store.append(json.dumps(entries))

    def outlive_output(self) -> None:
        """Keep the journal although the output is written, so that the same command can retry what failed."""
        # A journal newer than the output lets the command run again. A file's own time may be a tick behind.
        now = time.time_ns()
        os.utime(self.path, ns=(now, now))
        if command := output_lock.current.get():
            command.answers = None  # keeps the answers of judges too

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _check(self) -> None:
        cure = "Choose another output, or start again with --overwrite."
        stored_header = self._store.header()
        if stored_header is None:
            raise InputError(f"{self.path} is damaged. {cure}")
        self.stored_header = stored_header
        # Work that began before a setting existed went without it.
        absent: dict[str, Any] = {
            "environment": None,
            "tools": [],
            "revision": None,
            "top_p": 1.0,
            "top_k": None,
            "stop": [],
        }
        settings = dict.fromkeys(TEMPLATE_SETTINGS) | absent | stored_header["settings"]
        changes = changes_between(settings, self._header["settings"])
        if stored_header["data"] != self._header["data"]:
            changes.append("the data changed")
        if not self._header["models"].items() <= stored_header["models"].items():
            changes.append("the models changed")
        if changes:
            raise JournalMismatch(f"{self.path} holds unfinished work, but {', '.join(changes)}. {cure}")


def reward_identity(reward: Reward, builder: RewardBuilder) -> dict[str, Any]:
    """All that must be unchanged for saved scores to hold. The keys appear in the error for a mismatch."""
    weights: list[Any] = [source.fingerprint() for source in builder.models]
    weights += map(model_fingerprint, model_folders(reward, builder.models))
    addresses = {str(description["base_url"]) for description in descriptions(reward) if "base_url" in description}
    return {
        "the reward's fingerprint": fingerprint(reward, builder.models),
        "the reward's weights": f"{digest(weights):016x}",
        "the judge's address": sorted(addresses),
    }
