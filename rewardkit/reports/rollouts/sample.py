"""A bounded sample of whole groups from `rollouts.jsonl`, which is read a line at a time as it can be many GB."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import IO, Any

from rewardkit.reports.rollouts.embedding import embedded_size, shortened_to_fit
from rewardkit.reports.rollouts.transcripts import Line, as_messages, transcript

MAX_BYTES = 4_000_000
MAX_GROUP_BYTES = 250_000
MAX_ROLLOUTS = 2000
MAX_STEPS_PER_SPLIT = 50
_LINE_START = re.compile(rb'\{"step": (\d+), "split": "([\w-]+)"')


@dataclass(frozen=True)
class RolloutSample:
    #: As the viewer reads them, in the order of the log.
    groups: Sequence[dict[str, Any]]
    #: The number of rollouts in the log.
    total: int

    @property
    def note(self) -> str:
        count = sum(len(group["rollouts"]) for group in self.groups)
        if count == self.total:
            return f"Showing all {count:,} rollouts. rollouts.jsonl has them in full."
        return f"Showing {count:,} of {self.total:,} rollouts, in whole groups across the run. rollouts.jsonl has all."


@dataclass
class _Batch:
    """Where the lines of one step and split are."""

    step: int
    split: str
    offset: int
    size: int = 0


@dataclass(frozen=True)
class _Group:
    batch: _Batch
    index: int
    offsets: Sequence[int]
    has_sequences: bool
    has_reward: bool


class RolloutLog:
    """A log that may be growing. Each `sample` scans only the lines that are new since the last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._batches: list[_Batch] = []
        self._scanned_bytes = 0

    def sample(self, settings: Mapping[str, Any], steps_per_split: int = MAX_STEPS_PER_SPLIT) -> RolloutSample | None:
        """None for a run that logged no rollouts."""
        if not self.path.is_file():
            return None
        with self.path.open("rb") as log:
            self._find_new_batches(log)
            chosen = _spread_over_splits(self._batches, steps_per_split)
            candidates = [_preferred_groups(log, batch) for batch in chosen]
            # Every chosen step gets one group before any gets a second.
            queue = (group for groups in zip_longest(*candidates) for group in groups if group)
            groups = _fill(log, queue, settings)
        return RolloutSample(groups, sum(batch.size for batch in self._batches)) if self._batches else None

    def _find_new_batches(self, log: IO[bytes]) -> None:
        batches = self._batches
        log.seek(self._scanned_bytes)
        for text in log:
            if key := _step_and_split(text):
                if not batches or key != (batches[-1].step, batches[-1].split):
                    batches.append(_Batch(*key, self._scanned_bytes))
                batches[-1].size += 1
            self._scanned_bytes += len(text)


def sample_rollouts(path: Path, settings: Mapping[str, Any]) -> RolloutSample | None:
    return RolloutLog(path).sample(settings)


def _parse(text: bytes) -> Line | None:
    """None for a damaged line, which must not cost a finished run its report."""
    try:
        line = json.loads(text, parse_constant=lambda _: None)
    except ValueError:
        return None
    return line if isinstance(line, dict) and {"step", "split", "prompt", "response"} <= line.keys() else None


def _step_and_split(text: bytes) -> tuple[int, str] | None:
    # Most lines of a long run are only counted, and this is far faster than parsing them.
    if (start := _LINE_START.match(text)) and text.endswith(b"}\n"):
        return int(start[1]), start[2].decode()
    line = _parse(text)
    return (line["step"], line["split"]) if line else None


def _spread(count: int) -> Iterator[int]:
    """The indices below `count`: the ends, and then midpoints, so that any first few cover the whole range."""
    yield from dict.fromkeys((count - 1, 0))
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield middle
            gaps += [(low, middle), (middle, high)]


def _spread_over_splits(batches: Sequence[_Batch], steps_per_split: int) -> list[_Batch]:
    """The batches to draw from, with the most wanted first. The splits take turns."""
    choices = []
    for split in dict.fromkeys(batch.split for batch in batches):
        members = [batch for batch in batches if batch.split == split]
        choices.append([members[index] for index in islice(_spread(len(members)), steps_per_split)])
    return [batch for turn in zip_longest(*choices) for batch in turn if batch]


def _lines(log: IO[bytes], batch: _Batch) -> Iterator[tuple[int, Line]]:
    offset = log.seek(batch.offset)
    for text in log:
        if line := _parse(text):
            if (line["step"], line["split"]) != (batch.step, batch.split):
                return
            yield offset, line
        offset += len(text)


def _preferred_groups(log: IO[bytes], batch: _Batch) -> list[_Group]:
    """Those with exact tokens first. In older logs, which have no `group`, only the prompt tells groups apart."""
    groups: list[_Group] = []
    for (index, _), entries in groupby(_lines(log, batch), lambda entry: (entry[1].get("group"), entry[1]["prompt"])):
        marks = [(offset, bool(line.get("sequences")), line.get("reward") is not None) for offset, line in entries]
        offsets, sequence_marks, reward_marks = zip(*marks, strict=True)
        index = len(groups) if index is None else index
        groups.append(_Group(batch, index, offsets, any(sequence_marks), any(reward_marks)))
    return sorted(groups, key=lambda group: not group.has_sequences)[:MAX_ROLLOUTS]


def _fill(log: IO[bytes], queue: Iterator[_Group], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Take groups, within the limit on rollouts, until the bytes run out."""
    groups: dict[int, dict[str, Any]] = {}
    size = 0
    count = 0
    for group in queue:
        if count + len(group.offsets) > MAX_ROLLOUTS:
            continue
        count += len(group.offsets)
        content = _read_group(log, group, settings)
        size += embedded_size(content)
        if size > MAX_BYTES:
            break
        groups[group.offsets[0]] = content
    return [groups[offset] for offset in sorted(groups)]


def _read_group(log: IO[bytes], group: _Group, settings: Mapping[str, Any]) -> dict[str, Any]:
    allowance = MAX_GROUP_BYTES // (len(group.offsets) + 1)  # the prompt counts as one more rollout
    is_unscored = len(group.offsets) > 1 and not group.has_reward
    rollouts = []
    for offset in group.offsets:
        log.seek(offset)
        line = _parse(log.readline()) or {}
        rollouts.append(shortened_to_fit(transcript(line, settings, is_unscored), allowance))
    return {
        "step": group.batch.step,
        "split": group.batch.split,
        "index": group.index,
        "prompt": shortened_to_fit(as_messages(line["prompt"], "user"), allowance),
        "rollouts": rollouts,
    }
