"""What `generate` and `data label-steps` have paid for: kept as it arrives, in any order, and across rewards."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from rewardkit.commands.evaluate.scoring import reward_identity
from rewardkit.commands.journal import Journal
from rewardkit.core.console import log
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest, to_json
from rewardkit.core.types import Score
from rewardkit.engine.artifacts.run_folder import model_fingerprints
from rewardkit.engine.distributed.processes import ProcessGroup
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset

#: Version 1 has a whole entry for each row, in order. Version 2 adds {"key": ..., "fields": ...}, in any order.
FORMAT_VERSION = 2
_FIRST_REWARD = "reward of version 1"
Key = int | str
Fields = dict[str, Any]


class KeptWork:
    """Fields under keys, most of which are rows' numbers. Only the main process holds them."""

    def __init__(
        self,
        output: Path,
        settings: dict[str, Any],
        data: str,
        afresh: bool,
        team: ProcessGroup,
        from_version_1: Callable[[Any], Fields],
    ) -> None:
        """The `reward` among the `settings` may change, as each score is kept with the identity of its reward."""
        self.team = team
        self.reward_id: str | None = None
        self._is_view = False
        self._reward_spec = json.loads(to_json(settings["reward"]))
        fixed = {name: value for name, value in settings.items() if name != "reward"}
        self._journal = Journal(output, fixed, data, afresh, team.is_main, FORMAT_VERSION)
        self._updates = DiskDataset[Fields]()
        self._places: dict[Key, list[int]] = defaultdict(list)
        for row, entry in enumerate(self._journal.entries() if team.is_main else ()):
            if isinstance(entry, dict) and "key" in entry:
                self._index(entry["key"], entry["fields"])
            else:
                self._index(row, from_version_1(entry) | {"reward": _FIRST_REWARD})

    def get(self, key: Key) -> Fields:
        fields: Fields = {}
        for place in self._places.get(key, ()):
            fields |= self._updates[place]
        return fields

    def shared(self, keys: Iterable[Key]) -> list[Fields]:
        """`get` for each key, on every process. All of them call it."""
        return self.team.gather(list(map(self.get, keys)))[0]

    def put(self, updates: Mapping[Any, Fields]) -> None:
        if self.team.is_main and updates and not self._is_view:
            self._journal.add([{"key": key, "fields": fields} for key, fields in updates.items()])
            for key, fields in updates.items():
                self._index(key, fields)

    def use_reward(self, reward: Reward | None, planned: RewardBuilder | None) -> None:
        """Call it before any scoring. All processes do."""
        self.reward_id = self.team.gather(_identity(reward, planned) if reward and planned else None)[0]
        if self.get(0).get("reward") == _FIRST_REWARD and not self.get(_FIRST_REWARD):
            is_same = self._is_the_first_reward(reward)
            self.put({_FIRST_REWARD: {"id": self.reward_id if is_same else "another"}})
        if any(fields.get("reward") and not self.has_this_reward(fields) for fields in map(self.get, self._places)):
            log.info("the reward has changed, so its scores are made again")

    def for_counting(self, calls: CallCount, planned: RewardBuilder | None) -> "KeptWork":
        """A view that keeps nothing, as it would be after `use_reward`. All processes call it."""
        view = copy(self)
        view._is_view = True
        if planned and (counted := calls.counted(planned)).has_judge:
            view.reward_id = _identity(counted.unloaded, planned)
            # Scores that cannot be told to be this reward's are counted again.
            is_unsure = not counted.is_identical or self.get(0).get("reward") == _FIRST_REWARD
            calls.is_bound |= self.team.gather(is_unsure and bool(self._places))[0]
        return view

    def has_this_reward(self, fields: Fields) -> bool:
        """On the main process: whether the `reward` in these fields is the present one."""
        stored = fields.get("reward")
        return (self.get(_FIRST_REWARD).get("id") if stored == _FIRST_REWARD else stored) == self.reward_id

    def finish(self, worth_retrying: int, what: str) -> None:
        """Call it on the main process, once the output is whole."""
        if not worth_retrying:
            self._journal.remove()
            return
        log.warning(
            f"{worth_retrying:,} {what} failed. If that was an outage, give the command again, without --overwrite: "
            f"it tries only those, as {self._journal.path} keeps the rest"
        )
        self._journal.outlive_output()

    def discard(self) -> None:
        if self.team.is_main:
            self._journal.remove()

    def _index(self, key: Key, fields: Fields) -> None:
        self._places[key].append(len(self._updates))
        self._updates.append(fields)

    def _is_the_first_reward(self, reward: Reward | None) -> bool:
        """Version 1 recorded the reward's spec and weights. Of the files that it names, only their times can tell."""
        earlier = self._journal.earlier
        written = self._journal.path.stat().st_mtime
        if (
            earlier["settings"]["reward"] != self._reward_spec
            or not model_fingerprints({"reward": self._reward_spec}).items() <= earlier["models"].items()
            or any(os.path.getmtime(file) > written for file in _files_in(self._reward_spec))
        ):
            return False
        if reward and UserCode(reward).plain():
            log.warning(f"{self._journal.path} does not record the reward's code, which is taken to be unchanged")
        return True


def may_be_an_outage(score: Score) -> bool:
    """A bare None is the reward's own answer, and so is a failure that the response caused."""
    return score.value is None and not score.response_fault and score.reason != Score(None).reason


def _identity(reward: Reward, planned: RewardBuilder) -> str:
    return f"{digest(reward_identity(reward, planned)):016x}"


def _files_in(spec: Any) -> Iterator[str]:
    if isinstance(spec, dict | list):
        for item in spec.values() if isinstance(spec, dict) else spec:
            yield from _files_in(item)
    elif isinstance(spec, str):
        yield from filter(os.path.isfile, (spec, spec.rpartition(":")[0]))
