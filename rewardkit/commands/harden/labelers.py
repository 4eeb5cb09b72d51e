"""Getting a round's labels, from a reward or from a file that is filled in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rewardkit.commands.harden.sheet import read_sheet, sheet_of, write_sheet
from rewardkit.commands.journal import Journal, journal_of, reward_identity
from rewardkit.core.comparing import in_both_orders
from rewardkit.core.errors import ScoringError
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.loading.user_code import UserCode
from rewardkit.core.reward import Reward
from rewardkit.core.types import Verdict
from rewardkit.engine.distributed import processes
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row

#: More failures than this in a round are taken for an outage, and more blank rows for a file that is not finished.
MAX_FAILURE_RATE = 0.5
PAIRS_AT_ONCE = 64
#: The journal is `labels.unfinished`, in the output.
LABELS = "labels"
#: By `Pair.id`, the probability that the first response wins, or why there is none.
Answers = dict[str, float | str]


class Waiting(Exception):
    """A file must be filled in before the command can go on."""

    def __init__(self, path: Path, pairs: int) -> None:
        self.path = path
        self.pairs = pairs


@dataclass
class SheetLabeler:
    first: Path
    distributed: processes.ProcessGroup
    drop_counts: DropCounts

    def answers(self, questions: dict[str, Row], round_number: int) -> Answers:
        path = sheet_of(self.first, round_number)
        if self.distributed.is_main and not path.exists():
            write_sheet(path, questions, self.drop_counts)
        self.distributed.wait()
        rows = read_sheet(path, list(questions))
        labels = {pair_id: label for pair_id, label in rows.items() if label is not None}
        if not labels or len(rows) - len(labels) > MAX_FAILURE_RATE * len(rows):
            raise Waiting(path, len(rows) - len(labels))
        return {pair_id: labels.get(pair_id, f"blank in {path}, or removed") for pair_id in questions}

    def describe(self) -> dict[str, Any]:
        return {"name": str(self.first)}

    def finish(self) -> None:
        """The files are the user's."""


@dataclass
class RewardLabeler:
    """Each label is saved as it arrives. A judge also keeps its single answers, until the command has finished."""

    builder: RewardBuilder
    output: Path
    distributed: processes.ProcessGroup

    @cached_property
    def reward(self) -> Reward:
        with sharing_device():
            return self.builder()

    @cached_property
    def journal(self) -> Journal:
        identity = reward_identity(self.reward, self.builder)
        return Journal(self.output / LABELS, identity, "", afresh=False, writes=self.distributed.is_main)

    @cached_property
    def saved(self) -> dict[str, float]:
        return self.distributed.broadcast(dict(self.journal.entries()))

    def answers(self, questions: dict[str, Row], round_number: int) -> Answers:
        def compare(ids: Sequence[str]) -> list[Verdict]:
            samples = (questions[pair_id].samples() for pair_id in ids)
            return in_both_orders(self.reward, [(first, second) for first, second in samples])

        failures: Answers = {}
        new = [pair_id for pair_id in questions if pair_id not in self.saved]
        # A user's function may pay for each call and keep nothing, so a kill must not find it deep in a batch.
        at_once = 1 if UserCode(self.reward).plain() else PAIRS_AT_ONCE
        verdicts = processes.map_with_progress("labelling", compare, new, len(new), self.distributed, at_once)
        for pair_id, verdict in zip(new, verdicts, strict=True):
            if verdict.probability is None or verdict.truncated:
                failures[pair_id] = verdict.reason or "the labeler read only a part"
            else:
                self.saved[pair_id] = verdict.probability
                self.journal.add([(pair_id, verdict.probability)])
        if len(failures) > MAX_FAILURE_RATE * len(questions):
            pair_id, reason = next(iter(failures.items()))
            raise ScoringError(
                f"the labeler failed on {len(failures):,} of {len(questions):,} pairs ({questions[pair_id].where}: "
                f"{reason}). If that was an outage, give the command again: it asks only for those. Otherwise "
                "mend the labeler, and start again with --overwrite."
            )
        return {pair_id: failures[pair_id] if pair_id in failures else self.saved[pair_id] for pair_id in questions}

    def describe(self) -> dict[str, Any]:
        return processes.described(self.reward, self.distributed)

    def finish(self) -> None:
        journal_of(self.output / LABELS).unlink(missing_ok=True)


Labeler = SheetLabeler | RewardLabeler
