"""Counting the calls that `generate` will make: to a hosted model, and to its judges."""

from typing import Any

from rewardkit.commands.generate.job import Job, Prompts
from rewardkit.commands.generate.search import Response
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.saved_work import SavedWork
from rewardkit.core.console import muted
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward
from rewardkit.generation.generator import Generator
from rewardkit.judges.counting import CallCount
from rewardkit.preference.rows import Row


class _CountingJob(Job):
    """Runs the job's own batches, in which saved responses are scored and missing ones are only listed."""

    #: Each row that lacks responses, and how many.
    incomplete: list[tuple[Row, int]]

    def _complete(self, rows: list[int], generator: Generator) -> list[list[Response]]:
        saved = [(len(self._missing(fields)), self._group(fields)) for fields in map(self.saved.get, rows)]
        complete = []
        for number, (missing, group) in zip(rows, self.distributed.broadcast(saved), strict=True):
            if missing:
                self.incomplete.append((self.prompts[number][0], missing))
            else:
                complete.append((self.prompts[number][0], group))
        return self._score(complete) if self.reward else []

    def _failure_of(self, groups: list[list[Response]]) -> None:
        return None


def count_generation(
    calls: CallCount, settings: GenerateSettings, prompts: Prompts, saved: SavedWork, builder: RewardBuilder | None
) -> None:
    view = saved.read_only_view(calls, builder)
    incomplete: list[tuple[Row, int]] = []

    def rehearse(reward: Reward | None) -> None:
        job = _CountingJob(settings, prompts, view, reward, None)
        job.incomplete = incomplete
        no_generator: Any = None
        job.run(no_generator)

    is_hosted = settings.generator == "openai"
    if builder and calls.counted(builder).has_judge:
        calls.add(builder, rehearse, saved.distributed)
        size = settings.group_size
        # A search scores its candidates at each step, and a step has at least one token.
        groups = [(size, 1), (size * settings.branches, (settings.max_new_tokens or 0) * settings.search)]
        calls.add_unknown(builder, ((row, *group) for row, _ in incomplete for group in groups if group[1]))
    elif is_hosted:
        with muted():
            rehearse(None)
    if is_hosted:
        calls.add_calls(sum(missing for _, missing in incomplete), f"to {settings.model}")
