"""The calls that `generate` will make: to a hosted model, and to its judges."""

from typing import Any

from rewardkit.commands.generate.job import Job, Prompts
from rewardkit.commands.generate.search import Response
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.kept_work import KeptWork
from rewardkit.core.console import muted
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.reward import Reward
from rewardkit.generation.generator import Generator
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.rows import Row


class _Rehearsal(Job):
    """The job's own batches, in which kept responses are scored and missing ones are only noted."""

    #: Each row that lacks responses, and how many.
    lacking: list[tuple[Row, int]]

    def _complete(self, rows: list[int], generator: Generator) -> list[list[Response]]:
        fields = map(self.kept.get, rows)
        kept = self.team.gather([(len(self._missing(own)), self._group(own)) for own in fields])[0]
        whole = []
        for number, (missing, group) in zip(rows, kept, strict=True):
            if missing:
                self.lacking.append((self.prompts[number][0], missing))
            else:
                whole.append((self.prompts[number][0], group))
        return self._score(whole) if self.reward else []

    def _failure_of(self, groups: list[list[Response]]) -> None:
        return None


def count_generation(
    calls: CallCount, settings: GenerateSettings, prompts: Prompts, kept: KeptWork, planned: RewardBuilder | None
) -> None:
    view = kept.for_counting(calls, planned)
    lacking: list[tuple[Row, int]] = []

    def rehearse(reward: Reward | None) -> None:
        job = _Rehearsal(settings, prompts, view, reward, None)
        job.lacking = lacking
        no_generator: Any = None
        job.run(no_generator)

    is_hosted = settings.generator == "openai"
    if planned and calls.counted(planned).has_judge:
        calls.add(planned, rehearse, kept.team)
        size = settings.group_size
        # A search scores its candidates at each step, and a step has at least one token.
        groups = [(size, 1), (size * settings.branches, (settings.max_new_tokens or 0) * settings.search)]
        calls.add_unknown(planned, ((row, *group) for row, _ in lacking for group in groups if group[1]))
    elif is_hosted:
        with muted():
            rehearse(None)
    if is_hosted:
        calls.add_calls(sum(missing for _, missing in lacking), f"to {settings.model}")
