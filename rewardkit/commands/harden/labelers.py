"""Getting a round's labels, from a reward or from a file that is filled in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rewardkit.commands.harden.sheet import read_sheet, sheet_of, write_sheet
from rewardkit.commands.journal import Journal, JournalMismatch, reward_identity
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

#: More failures than this in a round are taken for an outage.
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
    shows_reasoning: bool
    distributed: processes.ProcessGroup
    drop_counts: DropCounts

    def answers(self, questions: dict[str, Row], round_number: int) -> Answers:
        path = sheet_of(self.first, round_number)
        if self.distributed.is_main and not path.exists():
            write_sheet(path, questions, self.shows_reasoning, self.drop_counts)
        self.distributed.wait()
        labels = read_sheet(path, list(questions))
        if (blank := list(labels.values()).count(None)) or not labels:
            raise Waiting(path, blank)
        return {
            pair_id: f"removed from {path}" if (label := labels.get(pair_id)) is None else label
            for pair_id in questions
        }

    def note_changes(self, answers: Answers, round_number: int) -> None:
        """A round has trained on `answers`, so it is too late to change them."""
        path = sheet_of(self.first, round_number)
        for pair_id, label in read_sheet(path, list(answers)).items() if path.exists() else ():
            if label is not None and label != answers[pair_id]:
                self.drop_counts.add("labels not used, as they changed after their round", f"{path}, {pair_id}")

    def describe(self) -> dict[str, Any]:
        return {"name": str(self.first)}


@dataclass
class RewardLabeler:
    """Each label is saved as it arrives. A judge also keeps its single answers, until the command has finished."""

    builder: RewardBuilder
    output: Path
    #: Whether another labeler's saved labels are dropped, and not refused.
    overwrite: bool
    distributed: processes.ProcessGroup
    name: str

    @cached_property
    def reward(self) -> Reward:
        with sharing_device():
            return self.builder()

    @cached_property
    def identity(self) -> dict[str, Any]:
        return reward_identity(self.reward, self.builder)

    @cached_property
    def journal(self) -> Journal:
        opened = partial(Journal, self.output / LABELS, self.identity, "", writes=self.distributed.is_main)
        try:
            return opened(afresh=False)
        except JournalMismatch:
            if not self.overwrite:
                raise
            return opened(afresh=True)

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
        if not self.identity["the judge's address"]:
            # Any weights make room for retraining. A hosted judge stays, as it counts calls against its own budget.
            vars(self).pop("reward", None)
        return {pair_id: failures[pair_id] if pair_id in failures else self.saved[pair_id] for pair_id in questions}

    def note_changes(self, answers: Answers, round_number: int) -> None:
        """A reward's labels cannot be edited."""

    def describe(self) -> dict[str, Any]:
        return processes.described(self.reward, self.distributed) if "reward" in vars(self) else {"name": self.name}


Labeler = SheetLabeler | RewardLabeler
