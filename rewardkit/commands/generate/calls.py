"""Counting the calls that `generate` will make: to a hosted model, and to its judges."""

from typing import Any

from rewardkit.commands.generate.job import Job, Prompts
from rewardkit.commands.generate.search import Response, Searcher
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
    calls: CallCount,
    settings: GenerateSettings,
    prompts: Prompts,
    saved: SavedWork,
    builder: RewardBuilder | None,
    searcher: Searcher | None,
) -> None:
    view = saved.read_only_view(calls, builder)
    incomplete: list[tuple[Row, int]] = []

    def rehearse(reward: Reward | None) -> None:
        job = _CountingJob(settings, prompts, view, reward, None, searcher=searcher)
        job.incomplete = incomplete
        no_generator: Any = None
        job.run(no_generator)

    # Which verifier and rules grew the saved trees is known only once they are loaded, so the count is a bound.
    is_hosted = settings.generator == "openai"
    if builder and calls.counted(builder).has_judge:
        calls.add(builder, rehearse, saved.distributed)
        calls.add_unknown(builder, ((row, *group) for row, _ in incomplete for group in _scored_groups(settings)))
    elif is_hosted:
        with muted():
            rehearse(None)
    if searcher and searcher.verifier_builder:
        groups = ((row, *group) for row, _ in prompts for group in _scored_groups(settings))
        calls.add_unknown(searcher.verifier_builder, groups)
    if is_hosted:
        calls.add_calls(sum(missing for _, missing in incomplete), f"to {settings.model}")


def _scored_groups(settings: GenerateSettings) -> list[tuple[int, int]]:
    """The most that is scored for one prompt, as (size of a group, number of such groups)."""
    if not settings.search:
        return [(settings.group_size, 1)]
    candidates = settings.branches * (1 + settings.rollouts)
    if settings.search == "mcts":
        steps = (candidates, settings.simulations)
    else:
        # A step has at least one token.
        steps = (
            candidates * (settings.beam_width or settings.group_size),
            settings.max_depth or settings.max_new_tokens or 0,
        )
    return [steps, (settings.group_size + 1, 1)]
