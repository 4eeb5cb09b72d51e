"""Each recipe beside its plain baseline. A recipe's module here has `TASK`, `METRIC`, `BASELINE` and `compare`."""

from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from rewardkit.commands.train import run_report, training

ROOT = Path(__file__).parents[2]


class Arm(NamedTuple):
    #: On held-out prompts.
    score: float
    #: All that any model or judge wrote: the two arms of a comparison must have about as many.
    samples: int


class Comparison(NamedTuple):
    """What `compare(folder, seed)` returns. All recipes get one `folder`, so they can share a task's models."""

    start: float
    baseline: Arm
    recipe: Arm


@contextmanager
def without_reports():
    """Drawing a report takes a third of a tiny run."""
    with mock.patch.object(training, "write_report"), mock.patch.object(run_report.ProgressReport, "refresh"):
        yield
