"""The responses and scores that `generate` and `data label-steps` have paid for, saved as they arrive."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from rewardkit.commands.journal import Journal, reward_identity
from rewardkit.commands.settings import ConvertSettings
from rewardkit.core.console import log
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import NOT_APPLICABLE, Reward
from rewardkit.core.storage.files import digest, to_json
from rewardkit.core.types import Score
from rewardkit.engine.artifacts.model_folder import model_fingerprints
from rewardkit.engine.distributed.processes import ProcessGroup
from rewardkit.generation.settings import FREE_ON_RESUME
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import READING_SETTINGS
from rewardkit.rollouts.episodes.settings import FREE_EPISODE_SETTINGS

#: In version 1, entry n is all of row n. Version 2 adds entries {"key": ..., "fields": ...}, in any order.
FORMAT_VERSION = 2
_VERSION_1_REWARD = "reward of version 1"
#: Settings that do not change what is sampled. The reward may change too, as its id is saved with each score.
_MAY_CHANGE = {"output", "overwrite", "batch_size", "dry_run", "retries", "reward", "write", "vote_weight"}
_MAY_CHANGE |= {"device"} | FREE_ON_RESUME | FREE_EPISODE_SETTINGS | READING_SETTINGS
_RETURNED_NONE = (str(Score(None).reason), NOT_APPLICABLE)

Key = int | str
Fields = dict[str, Any]


class SavedWork:
    """A mapping from keys (mostly row numbers) to dicts of fields, backed by a journal.

    Only the main process holds it. Each score is saved with the id of its reward, so a job can resume with another
    reward, and keep its responses.
    """

    def __init__(
        self,
        settings: ConvertSettings,
        rows: Iterable[Row],
        distributed: ProcessGroup,
        from_version_1: Callable[[Any], Fields],
    ) -> None:
        self.distributed = distributed
        self.reward_id: str | None = None
        self._is_read_only = False
        values = settings.plain()
        self._reward_spec = json.loads(to_json(values["reward"]))
        fixed = {name: value for name, value in values.items() if name not in _MAY_CHANGE}
        output = Path(settings.output)
        self._journal = Journal(
            output, fixed, fingerprint(rows), settings.overwrite, distributed.is_main, FORMAT_VERSION
        )
        self._updates = DiskDataset[Fields]()
        self._positions: dict[Key, list[int]] = defaultdict(list)
        for row, entry in enumerate(self._journal.entries() if distributed.is_main else ()):
            if isinstance(entry, dict) and "key" in entry:
                self._index(entry["key"], entry["fields"])
            else:
                self._index(row, from_version_1(entry) | {"reward": _VERSION_1_REWARD})

    def get(self, key: Key) -> Fields:
        """All fields saved under `key`. A later value replaces an earlier one."""
        fields: Fields = {}
        for position in self._positions.get(key, ()):
            fields |= self._updates[position]
        return fields

    def shared(self, keys: Iterable[Key]) -> list[Fields]:
        """`get` for each key, broadcast from the main process. All processes call it."""
        return self.distributed.broadcast(list(map(self.get, keys)))

    def put(self, updates: Mapping[Any, Fields]) -> None:
        if self.distributed.is_main and updates and not self._is_read_only:
            self._journal.add([{"key": key, "fields": fields} for key, fields in updates.items()])
            for key, fields in updates.items():
                self._index(key, fields)

    def use_reward(self, reward: Reward | None, builder: RewardBuilder | None) -> None:
        """Set the current reward. All processes call it, before any scoring."""
        self.reward_id = self.distributed.broadcast(_reward_id(reward, builder) if reward and builder else None)
        if self.get(0).get("reward") == _VERSION_1_REWARD and not self.get(_VERSION_1_REWARD):
            is_same = self._matches_version_1_reward(reward)
            self.put({_VERSION_1_REWARD: {"id": self.reward_id if is_same else "another"}})
        if any(
            fields.get("reward") and not self.has_current_reward(fields) for fields in map(self.get, self._positions)
        ):
            log.info("the reward has changed, so its scores are made again")

    def read_only_view(self, calls: CallCount, builder: RewardBuilder | None) -> "SavedWork":
        """A view for counting calls: it is as after `use_reward`, and saves nothing. All processes call it."""
        view = copy(self)
        view._is_read_only = True
        if builder and (counted := calls.counted(builder)).has_judge:
            view.reward_id = _reward_id(counted.unloaded, builder)
            # Saved scores that may not be this reward's are counted again, so the count is an upper bound.
            is_unsure = not counted.is_identical or self.get(0).get("reward") == _VERSION_1_REWARD
            calls.is_bound |= self.distributed.broadcast(is_unsure and bool(self._positions))
        return view

    def has_current_reward(self, fields: Fields) -> bool:
        """Whether the current reward gave the scores in `fields`. Only the main process knows."""
        stored = fields.get("reward")
        return (self.get(_VERSION_1_REWARD).get("id") if stored == _VERSION_1_REWARD else stored) == self.reward_id

    def finish(self, retryable: int, noun: str) -> None:
        """Once the output is written, remove the journal, unless `retryable` results failed. For the main process."""
        if not retryable:
            self._journal.remove()
            return
        log.warning(
            f"{retryable:,} {noun} failed. If that was an outage, give the command again, without --overwrite: "
            f"it tries only those, as {self._journal.path} keeps the rest"
        )
        self._journal.outlive_output()

    def discard(self) -> None:
        if self.distributed.is_main:
            self._journal.remove()

    def _index(self, key: Key, fields: Fields) -> None:
        self._positions[key].append(len(self._updates))
        self._updates.append(fields)

    def _matches_version_1_reward(self, reward: Reward | None) -> bool:
        """Whether `reward` is the one that a version 1 journal was scored with.

        That version recorded the spec and the weights. For code files, only their modification times can tell.
        """
        header = self._journal.stored_header
        written_at = self._journal.path.stat().st_mtime
        if (
            header["settings"]["reward"] != self._reward_spec
            or not model_fingerprints({"reward": self._reward_spec}).items() <= header["models"].items()
            or any(os.path.getmtime(file) > written_at for file in _files_in(self._reward_spec))
        ):
            return False
        if reward and UserCode(reward).plain():
            log.warning(f"{self._journal.path} does not record the reward's code, which is taken to be unchanged")
        return True


def may_be_an_outage(score: Score) -> bool:
    """Whether scoring again might succeed. It will not after a returned None, or a fault of the response."""
    if score.value is not None or score.response_fault:
        return False
    # A combination joins the reasons of its members, each after the member's name.
    return not all(reason.endswith(_RETURNED_NONE) for reason in str(score.reason).split("; "))


def _reward_id(reward: Reward, builder: RewardBuilder) -> str:
    return f"{digest(reward_identity(reward, builder)):016x}"


def _files_in(spec: Any) -> Iterator[str]:
    """The existing files that a spec names, as `path` or as `path:function`."""
    if isinstance(spec, dict | list):
        for item in spec.values() if isinstance(spec, dict) else spec:
            yield from _files_in(item)
    elif isinstance(spec, str):
        yield from filter(os.path.isfile, (spec, spec.rpartition(":")[0]))
