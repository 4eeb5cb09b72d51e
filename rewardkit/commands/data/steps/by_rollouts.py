"""Labelling steps by the pass rate of rollouts that continue from each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

from rewardkit.commands.data.steps.solutions import Solution
from rewardkit.commands.saved_work import may_be_an_outage
from rewardkit.core.reward import Reward, passes, score_groups
from rewardkit.core.types import Sample, Score
from rewardkit.judges.steps.labels import COMPARING_METHODS, LABEL_FROM_PROBS, StepLabels
from rewardkit.rollouts.search.growing import Expansion, Grower, Growth
from rewardkit.rollouts.search.scoring import verify
from rewardkit.rollouts.search.tree import SearchNode, SearchTree

if TYPE_CHECKING:
    from rewardkit.commands.generate.sampling import Sampler


@dataclass
class _State:
    """The labelling of one solution so far."""

    solution: Solution
    #: Entry n is the pass rate of rollouts from after n steps, or None if it is not known.
    pass_rates: list[float | None]
    result: StepLabels = field(default_factory=StepLabels)
    had_outage: bool = False

    @property
    def has_more_steps(self) -> bool:
        return len(self.pass_rates) <= len(self.solution.spans) and 0 not in self.result.labels


class RolloutLabeller:
    """Labels steps by `method`, from the fraction of `samples` rollouts after each that `verifier` passes."""

    def __init__(self, sampler: "Sampler", verifier: Reward, method: str, samples: int, min_ratio: float) -> None:
        self.sampler = sampler
        self.verifier = verifier
        self.method = method
        self.samples = samples
        self.min_ratio = min_ratio

    def __call__(self, solutions: Sequence[Solution]) -> list[tuple[StepLabels, bool]]:
        """Label one step of every solution at a time, so that nothing is sampled after a wrong step."""
        needs_start_rate = self.method in COMPARING_METHODS
        states = [_State(solution, [] if needs_start_rate else [None]) for solution in solutions]
        finished = [state for state in states if state.solution.truncated_at is None]
        for state, [score] in zip(
            finished, self._verified([[state.solution.sample] for state in finished]), strict=True
        ):
            if score.value is None:
                state.result.failure = f"the verifier failed on the solution: {score.reason}"
                state.had_outage = may_be_an_outage(score)
            else:
                state.result.final = passes(self.verifier, score.value)
        active = [state for state in states if not state.result.failure]
        while active:
            self._add_pass_rates(active)
            for state in active:
                if len(state.pass_rates) > 1:
                    self._label(state.result, *state.pass_rates[-2:])
            active = [state for state in active if state.has_more_steps]
        for state in states:
            rates = state.pass_rates
            state.result.columns = {"step_chances": rates[1:]}
            if needs_start_rate and rates:
                gains = [None if old is None or new is None else new - old for old, new in pairwise(rates)]
                state.result.columns |= {"start_chance": rates[0], "step_progress": gains}
        return [(state.result, state.had_outage) for state in states]

    def _label(self, result: StepLabels, before: float | None, after: float | None) -> None:
        """Add the label of the next step, from the pass rates before and after it."""
        if after is None or (before is None and self.method in COMPARING_METHODS):
            label = None
            reason = "no rollout was finished and verified"
        else:
            label = LABEL_FROM_PROBS[self.method](before or 0.0, after, self.min_ratio)
            reason = "no rollout passed before or after them"
        result.labels.append(label)
        if label is None:
            result.notes.append((f"steps with no label, as {reason}", None))

    def _add_pass_rates(self, states: Sequence[_State]) -> None:
        """Add each solution's next pass rate."""
        settings = self.sampler.settings
        expansions = {}
        for number, state in enumerate(states):
            solution = state.solution
            if len(state.pass_rates) == len(solution.spans) and solution.truncated_at is None:
                state.pass_rates.append(float(bool(state.result.final)))  # nothing is left to roll out
                continue
            prefix = SearchNode(ids=self._prefix_ids(solution, len(state.pass_rates)))
            state.pass_rates.append(None)
            limit = len(prefix.ids) + settings.max_new_tokens
            if len(solution.prompt) + limit > self.sampler.max_length:
                state.result.notes.append(("steps after which max_length leaves no room for a rollout", None))
            else:
                # The seed is the same for all, so solutions that begin alike get the same rollouts and labels.
                growth = Growth(SearchTree(solution.row, prefix), solution.prompt, (settings.seed,), number, limit)
                expansions[number] = Expansion(growth, prefix, self.samples)
        drawn = Grower(self.sampler).sample(list(expansions.values()), "rollouts")
        verify(
            self.verifier, self.sampler, {growth: drawn[node] for growth, node, _ in expansions.values()}, "rollouts"
        )
        for number, (growth, prefix, _) in expansions.items():
            state = states[number]
            state.result.notes += growth.notes
            state.had_outage |= any(map(may_be_an_outage, growth.failures))
            verified = [rollout for rollout in drawn[prefix] if rollout.correct is not None]
            if any(rollout.finished for rollout in verified):
                state.pass_rates[-1] = fmean(bool(rollout.correct) for rollout in verified)

    def _prefix_ids(self, solution: Solution, count: int) -> list[int]:
        """The tokens of the first `count` steps and the separator after them, so that a rollout begins a new step."""
        if not count:
            return []
        starts = [*(start for start, _ in solution.spans), solution.truncated_at or 0]
        return self.sampler.ids_before(solution.sample, solution.row, solution.prompt, starts[count])

    def _verified(self, groups: Sequence[Sequence[Sample]]) -> list[list[Score]]:
        return self.sampler.distributed.map(lambda shard: score_groups(self.verifier, shard), groups)
