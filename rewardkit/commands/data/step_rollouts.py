"""Labelling steps by the pass rate of rollouts that continue from each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from rewardkit.commands.saved_work import may_be_an_outage
from rewardkit.core.reward import Reward, passes, score_groups
from rewardkit.core.steps import Place
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, Score
from rewardkit.generation.generator import Request
from rewardkit.judges.steps.labels import COMPARING, FROM_CHANCES, Labelled
from rewardkit.preference.rows import Row

if TYPE_CHECKING:
    from rewardkit.commands.generate.sampling import Sampler

Notes = list[tuple[str, str | None]]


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


class RolloutLabeller:
    """Labels steps by `method`, from the fraction of `samples` rollouts after each that `verifier` passes."""

    def __init__(self, sampler: "Sampler", verifier: Reward, method: str, samples: int, min_ratio: float) -> None:
        self.sampler = sampler
        self.verifier = verifier
        self.method = method
        self.samples = samples
        self.min_ratio = min_ratio
        #: The places, among the solutions of a call, of those on which the verifier may have met an outage.
        self.lapses: set[int] = set()

    def __call__(self, solutions: Sequence[Solution]) -> list[Labelled]:
        """Label one step of every solution at a time, so that nothing is sampled after a wrong step."""
        results = [Labelled() for _ in solutions]
        finished = [n for n, solution in enumerate(solutions) if solution.truncated_at is None]
        for n, [score] in zip(finished, self._verified([[solutions[n].sample] for n in finished]), strict=True):
            if score.value is None:
                results[n].failure = f"the verifier failed on the solution: {score.reason}"
                self.lapses |= {n} if may_be_an_outage(score) else set()
            else:
                results[n].final = passes(self.verifier, score.value)
        needs_start_rate = self.method in COMPARING
        pass_rates: list[list[float | None]] = [[] if needs_start_rate else [None] for _ in solutions]
        active = [n for n, result in enumerate(results) if not result.failure]
        while active:
            steps_done = {n: len(pass_rates[n]) for n in active}
            at_end = [
                n for n in active if steps_done[n] == len(solutions[n].spans) and solutions[n].truncated_at is None
            ]
            new_rates = self._pass_rates(
                {n: (solutions[n], steps_done[n], results[n].notes) for n in active if n not in at_end}
            )
            for n in active:
                pass_rates[n].append(new_rates[n] if n in new_rates else float(bool(results[n].final)))
                if steps_done[n]:
                    self._label(results[n], *pass_rates[n][-2:])
            active = [n for n in active if steps_done[n] < len(solutions[n].spans) and 0 not in results[n].labels]
        for result, rates in zip(results, pass_rates, strict=True):
            result.columns = {"step_chances": rates[1:]}
            if needs_start_rate and rates:
                gains = [
                    None if before is None or after is None else after - before for before, after in pairwise(rates)
                ]
                result.columns |= {"start_chance": rates[0], "step_progress": gains}
        return results

    def _label(self, result: Labelled, before: float | None, after: float | None) -> None:
        """Add the label of the next step, from the pass rates before and after it."""
        if after is None or (before is None and self.method in COMPARING):
            label = None
            reason = "no rollout was finished and verified"
        else:
            label = FROM_CHANCES[self.method](before or 0.0, after, self.min_ratio)
            reason = "no rollout passed before or after them"
        result.labels.append(label)
        if label is None:
            result.notes.append((f"steps with no label, as {reason}", None))

    def _pass_rates(self, jobs: dict[int, tuple[Solution, int, Notes]]) -> dict[int, float | None]:
        """The pass rate for each job: a solution, how many of its steps the rollouts start from, and its notes."""
        sampler = self.sampler
        settings = self.sampler.settings
        pass_rates: dict[int, float | None] = dict.fromkeys(jobs)
        prefixes = {n: self._prefix_ids(solution, count) for n, (solution, count, _) in jobs.items()}
        requests = {}
        for n, (solution, _, notes) in jobs.items():
            ids = solution.prompt + prefixes[n]
            if len(ids) + settings.max_new_tokens > sampler.max_length:
                notes.append(("steps after which max_length leaves no room for a rollout", None))
            else:
                # Solutions that begin alike get the same rollouts, and so the same labels.
                requests[n] = Request(ids, self.samples, (settings.seed, digest(ids)))
        distinct = sampler.sample({request.seed: request for request in requests.values()}, settings.max_new_tokens)
        groups = {n: distinct[request.seed] for n, request in requests.items()}
        finished = [
            [
                sampler.sample_of(row, jobs[n][0].prompt, prefixes[n] + rollout.ids)
                for rollout in group
                if rollout.finished
            ]
            for n, group in groups.items()
            for row in [jobs[n][0].row]
        ]
        for (n, group), scores in zip(groups.items(), self._verified(finished), strict=True):
            notes = jobs[n][2]
            truncated = sum(not rollout.finished and not rollout.failure for rollout in group)
            notes += [("rollouts not generated, and left out", rollout.failure) for rollout in group if rollout.failure]
            notes += [("rollouts not verified, and left out", score.reason) for score in scores if score.value is None]
            notes += [("rollouts cut off at max_new_tokens, which do not pass", None)] * truncated
            self.lapses |= {n} if any(map(may_be_an_outage, scores)) else set()
            if passed := [passes(self.verifier, score.value) for score in scores if score.value is not None]:
                pass_rates[n] = fmean(passed + [False] * truncated)
        return pass_rates

    def _prefix_ids(self, solution: Solution, count: int) -> list[int]:
        """The tokens of the first `count` steps and the separator after them, so that a rollout begins a new step."""
        if not count:
            return []
        starts = [*(start for start, _ in solution.spans), solution.truncated_at or 0]
        return self.sampler.ids_before(solution.sample, solution.row, solution.prompt, starts[count])

    def _verified(self, groups: Sequence[Sequence[Sample]]) -> list[list[Score]]:
        return self.sampler.distributed.map(lambda shard: score_groups(self.verifier, shard), groups)
