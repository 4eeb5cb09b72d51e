"""From a solution's tokens to the probability that each step is right, in scoring and in held-out evaluation."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.rendering import Meta
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.reward_models.distance import Distance
from rewardkit.reward_models.process.layout import Layout, QuestionLayout, Solution

THRESHOLD = 0.5


@dataclass(frozen=True)
class Verdicts:
    steps: list[float]
    final: float | None
    rationales: list[str] = field(default_factory=list)  # up to the first step that is found wrong
    is_truncated: bool = False
    #: The uncertainty from the distance to the training data, averaged over the verdicts.
    std: float | None = None


class StepScorer:
    """All steps in one pass."""

    def __init__(self, network: Network, layout: Layout, max_length: int) -> None:
        self.network = network
        self.layout = layout
        self.max_length = max_length
        self.distance: Distance | None = None

    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Solution:
        """A solution is never truncated: a step that was not read would have no score, and may be the wrong one."""
        if not steps:
            raise InputError("the response has no steps")
        solution = self.layout.encode(prompt, [step.strip() for step in steps], meta)
        if solution.tokens > self.max_length:
            raise InputError(f"the solution has {solution.tokens:,} tokens, more than max_length ({self.max_length:,})")
        return solution

    def __call__(self, solutions: Sequence[Solution]) -> list[Verdicts]:
        return self.network.infer(self._read, solutions)

    def awake(self) -> AbstractContextManager[Any]:
        """While a model is trained, every process enters this around its calls."""
        return nullcontext()

    def readings(self, solutions: Sequence[Solution], features: bool = True) -> list[Tensor]:
        """For each solution, a row for each verdict: its probability of being right, and then any features."""
        bare = [replace(solution, rationales={}) for solution in solutions]
        outputs = (self.network(bare, features=True) if features else self.network(bare)[:, :2]).cpu()
        probabilities = (outputs[:, 1] - outputs[:, 0]).double().sigmoid()
        rows = torch.cat([probabilities[:, None], outputs[:, 2:].double()], 1)
        return [part.clone() for part in rows.split([len(solution.verdicts) for solution in solutions])]

    def _read(self, solutions: list[Solution]) -> list[Verdicts]:
        results = []
        for solution, readings in zip(solutions, self.readings(solutions, self.distance is not None), strict=True):
            steps = readings[:, 0].tolist()
            final = steps.pop() if self.layout.has_final else None
            std = fmean(self.distance.stds(readings)) if self.distance else None
            results.append(Verdicts(steps, final, is_truncated=solution.is_truncated or solution.omits_text, std=std))
        return results


class RationaleStepScorer(StepScorer):
    """A rationale for one step after another. As in training, those after the first wrong step get none."""

    layout: QuestionLayout

    def __init__(self, network: Policy, layout: QuestionLayout, max_length: int, rationale_tokens: int) -> None:
        super().__init__(network, layout, max_length)
        self.generator = LocalGenerator(network, layout.stop_ids)
        self.rationale_tokens = rationale_tokens

    def __call__(self, solutions: Sequence[Solution]) -> list[Verdicts]:
        pending = dict(enumerate(solutions))
        results = dict[int, Verdicts]()
        step = 0
        while pending:
            pending |= self._with_rationales(pending, step)
            for n, verdicts in zip(list(pending), super().__call__(list(pending.values())), strict=True):
                if step + 1 == len(verdicts.steps) or verdicts.steps[step] < THRESHOLD:
                    results[n] = replace(verdicts, rationales=self._texts(pending.pop(n)))
            step += 1
        return [results[n] for n in range(len(solutions))]

    def awake(self) -> AbstractContextManager[Any]:
        return self.generator.awake()

    def _with_rationales(self, solutions: dict[int, Solution], step: int) -> dict[int, Solution]:
        by_room: dict[int, list[int]] = defaultdict(list)
        for n, solution in solutions.items():
            by_room[min(self.rationale_tokens, self.max_length - solution.tokens - len(self.layout.lead))].append(n)
        extended = {n: replace(solution, is_truncated=True) for n, solution in solutions.items()}
        for room, group in ((room, group) for room, group in by_room.items() if room > 0):
            requests = [Request(self.layout.before_rationale(solutions[n], step), 1, (0,)) for n in group]
            for n, [response] in zip(group, self.generator.generate(requests, Sampling(room, 0.0)), strict=True):
                rationale = response.ids[: len(response.ids) - response.finished]
                solution = self.layout.with_rationale(solutions[n], step, rationale)
                extended[n] = replace(solution, is_truncated=solution.is_truncated or not response.finished)
        return extended

    def _texts(self, solution: Solution) -> list[str]:
        decode = self.layout.tokenizer.decode
        return [decode(ids[:-1], clean_up_tokenization_spaces=False).strip() for _, ids in solution.rationales.values()]


def step_scorer(network: Network, layout: Layout, max_length: int, rationale_tokens: int | None) -> StepScorer:
    if not rationale_tokens:
        return StepScorer(network, layout, max_length)
    assert isinstance(network, Policy) and isinstance(layout, QuestionLayout)
    return RationaleStepScorer(network, layout, max_length, rationale_tokens)
