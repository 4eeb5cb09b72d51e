"""Labelling solutions in batches, each of which is saved, so that a stopped job resumes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from rewardkit.commands.data.steps.solutions import Solution
from rewardkit.commands.saved_work import Fields, SavedWork
from rewardkit.core.console import log, progress
from rewardkit.core.errors import ScoringError
from rewardkit.judges.steps.labels import StepLabels
from rewardkit.preference.disk_dataset import DiskDataset, chunks

#: The reward is tried on this many solutions, and then on as many others. If none gets a label, the job stops.
TRIAL_SOLUTIONS = 16
#: The notes that mark a label as lacking some of its evidence. A resumed job labels that solution again.
_INCOMPLETE = ("verifications not read", "rollouts not generated, and left out", "rollouts not verified, and left out")
#: Gives each solution's result, and whether an outage may have affected it.
Labeller = Callable[[Sequence[Solution]], list[tuple[StepLabels, bool]]]


def label_all(label: Labeller, solutions: DiskDataset[Solution], saved: SavedWork, batch_size: int) -> None:
    """Label and save each solution that has no saved label yet, after a trial on a few."""

    def labelled(numbers: list[int]) -> list[StepLabels]:
        results, outages = zip(*label([solutions[n] for n in numbers]), strict=True)
        checked = list(map(_failed_if_unlabelled, results))
        updates = zip(numbers, map(asdict, checked), outages, strict=True)
        saved.put({n: {"result": result, "outage": outage, "reward": saved.reward_id} for n, result, outage in updates})
        return checked

    def is_done(fields: Fields) -> bool:
        # Trying again is cheap: its answers so far are in the judge's cache, or among the saved rollouts.
        if not saved.has_current_reward(fields) or fields["result"]["failure"] or fields.get("outage"):
            return False
        return not any(note in _INCOMPLETE for note, _ in fields["result"]["notes"])

    pending = saved.distributed.broadcast([n for n in range(len(solutions)) if not is_done(saved.get(n))])
    done = len(solutions) - len(pending)
    if done:
        log.info(f"resuming after {done:,} rows")
    with progress("labelling", len(solutions), done) as advance:
        if pending and not done:
            first = pending[: min(TRIAL_SOLUTIONS, batch_size)]
            rest = pending[len(first) :]
            results = labelled(first)
            others = []
            if rest and all(result.failure for result in results):
                others = rest[:: -math.ceil(len(rest) / TRIAL_SOLUTIONS)]  # the data may be sorted
                results += labelled(others)
            if all(result.failure for result in results):
                raise ScoringError(f"none of the first {len(results)} solutions got a label: {results[0].failure}")
            pending = sorted(set(rest) - set(others))
            advance(done := len(results), "")
        for numbers in chunks(pending, batch_size):
            labelled(numbers)
            advance(done := done + len(numbers), "")


def _failed_if_unlabelled(result: StepLabels) -> StepLabels:
    if result.failure or any(label is not None for label in result.labels):
        return result
    return replace(result, failure="; ".join(dict.fromkeys(note for note, _ in result.notes)))
