"""Responses, split into steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rewardkit.core.console import log
from rewardkit.core.steps import Place, steps_of
from rewardkit.core.types import Sample
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.sampled import TOKENS
from rewardkit.preference.rows import Row


@dataclass(frozen=True)
class Solution:
    """One response, split into steps."""

    row: Row  # with this response alone
    spans: list[Place]  # the characters of each complete step
    truncated_at: int | None  # the start of its last step, if that was truncated
    prompt: list[int]  # tokens, which only rollouts need

    @property
    def sample(self) -> Sample:
        return self.row.sample(self.row.responses[0])


def split_solutions(
    prompts: Iterable[tuple[Row, list[int]]], separator: str, drop_counts: DropCounts
) -> DiskDataset[Solution]:
    """A solution for each response that has a complete step. `prompts` are rows with their prompt tokens."""
    solutions = DiskDataset[Solution]()
    for row, prompt in prompts:
        for single, finished in _responses(row):
            spans = steps_of(single.samples()[0], separator)
            truncated_at = None
            if spans and not finished:
                truncated_at = spans.pop()[0]
                drop_counts.add("solutions that were truncated, and lose their last step", row.where)
            if spans:
                solutions.append(Solution(single, spans, truncated_at, prompt))
            else:
                drop_counts.add("solutions left out, with no whole step", row.where)
    if len(solutions) > 1 and all(len(solution.spans) == 1 for solution in solutions):
        log.warning("every solution is one step. If their steps are lines, give --separator '\\n'")
    return solutions


def _responses(row: Row) -> Iterator[tuple[Row, bool]]:
    """Each response as a row of its own, and whether it is finished, as far as `generate` has recorded that."""
    group_columns = ("finished", "chosen_finished", "rejected_finished", TOKENS)
    meta = {name: value for name, value in row.meta.items() if name not in group_columns}
    if row.desirable is not None:
        meta["label"] = row.desirable
    if any(label is not None for label in row.step_labels or ()):
        meta["labels"] = list(row.step_labels or ())
    for single in row.singles():
        yield replace(single, meta=meta), single.responses[0] not in row.unfinished
