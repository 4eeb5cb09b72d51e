"""Labelling steps by how often a model, going on from each, reaches an answer that a verifier passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from rewardkit.commands.kept_work import may_be_an_outage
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
    row: Row  # with this response alone
    places: list[Place]  # of its whole steps
    cut_step: int | None  # where the step begins in which it was truncated
    prompt: list[int]  # for rollouts

    @property
    def sample(self) -> Sample:
        return self.row.sample(self.row.responses[0])


class Rollouts:
    def __init__(self, sampler: "Sampler", verifier: Reward, method: str, samples: int, min_ratio: float) -> None:
        self.sampler = sampler
        self.verifier = verifier
        self.method = method
        self.samples = samples
        self.min_ratio = min_ratio
        #: The places, among the solutions of a call, of those on which the verifier may have met an outage.
        self.lapses: set[int] = set()

    def __call__(self, solutions: Sequence[Solution]) -> list[Labelled]:
        """A step at a time, so that nothing is sampled after a wrong one."""
        results = [Labelled() for _ in solutions]
        whole = [n for n, it in enumerate(solutions) if it.cut_step is None]
        for n, [score] in zip(whole, self._verified([[solutions[n].sample] for n in whole]), strict=True):
            if score.value is None:
                results[n].failure = f"the verifier failed on the solution: {score.reason}"
                self.lapses |= {n} if may_be_an_outage(score) else set()
            else:
                results[n].final = passes(self.verifier, score.value)
        compares = self.method in COMPARING
        chances: list[list[float | None]] = [[] if compares else [None] for _ in solutions]
        going = [n for n, result in enumerate(results) if not result.failure]
        while going:
            after = {n: len(chances[n]) for n in going}  # how many steps come before these rollouts
            ends = [n for n in going if after[n] == len(solutions[n].places) and solutions[n].cut_step is None]
            rolled = self._chances({n: (solutions[n], after[n], results[n].notes) for n in going if n not in ends})
            for n in going:
                chances[n].append(rolled[n] if n in rolled else float(bool(results[n].final)))
                if after[n]:
                    self._label(results[n], *chances[n][-2:])
            going = [n for n in going if after[n] < len(solutions[n].places) and 0 not in results[n].labels]
        for result, own in zip(results, chances, strict=True):
            result.columns = {"step_chances": own[1:]}
            if compares and own:
                gains = [None if a is None or b is None else b - a for a, b in pairwise(own)]
                result.columns |= {"start_chance": own[0], "step_progress": gains}
        return results

    def _label(self, result: Labelled, before: float | None, after: float | None) -> None:
        if after is None or (before is None and self.method in COMPARING):
            label = None
            why = "no rollout was finished and verified"
        else:
            label = FROM_CHANCES[self.method](before or 0.0, after, self.min_ratio)
            why = "no rollout passed before or after them"
        result.labels.append(label)
        if label is None:
            result.notes.append((f"steps with no label, as {why}", None))

    def _chances(self, jobs: dict[int, tuple[Solution, int, Notes]]) -> dict[int, float | None]:
        sampler = self.sampler
        settings = self.sampler.settings
        chances: dict[int, float | None] = dict.fromkeys(jobs)
        begun = {n: self._first_steps(solution, count) for n, (solution, count, _) in jobs.items()}
        requests = {}
        for n, (solution, _, notes) in jobs.items():
            ids = solution.prompt + begun[n]
            if len(ids) + settings.max_new_tokens > sampler.max_length:
                notes.append(("steps after which max_length leaves no room for a rollout", None))
            else:
                # Solutions that begin alike get the same rollouts, and so the same labels.
                requests[n] = Request(ids, self.samples, (settings.seed, digest(ids)))
        distinct = sampler.sample({it.seed: it for it in requests.values()}, settings.max_new_tokens)
        groups = {n: distinct[request.seed] for n, request in requests.items()}
        finished = [
            [sampler.sample_of(row, jobs[n][0].prompt, begun[n] + one.ids) for one in group if one.finished]
            for n, group in groups.items()
            for row in [jobs[n][0].row]
        ]
        for (n, group), scores in zip(groups.items(), self._verified(finished), strict=True):
            notes = jobs[n][2]
            cut_off = sum(not one.finished and not one.failure for one in group)
            notes += [("rollouts not generated, and left out", one.failure) for one in group if one.failure]
            notes += [("rollouts not verified, and left out", it.reason) for it in scores if it.value is None]
            notes += [("rollouts cut off at max_new_tokens, which do not pass", None)] * cut_off
            self.lapses |= {n} if any(map(may_be_an_outage, scores)) else set()
            if passed := [passes(self.verifier, it.value) for it in scores if it.value is not None]:
                chances[n] = fmean(passed + [False] * cut_off)
        return chances

    def _first_steps(self, solution: Solution, count: int) -> list[int]:
        """With the separator after them, so that a rollout begins a new step."""
        if not count:
            return []
        starts = [*(start for start, _ in solution.places), solution.cut_step or 0]
        return self.sampler.ids_before(solution.sample, solution.row, solution.prompt, starts[count])

    def _verified(self, groups: Sequence[Sequence[Sample]]) -> list[list[Score]]:
        return self.sampler.team.map(lambda share: score_groups(self.verifier, share), groups)
