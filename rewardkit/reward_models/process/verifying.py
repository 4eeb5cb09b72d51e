"""From a solution's tokens to the chance that each step is right. Training's held-out figures come from here too."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content
from rewardkit.engine.models.networks import Network, Policy
from rewardkit.engine.tokens.rendering import Meta
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.reward_models.process.layout import Layout, Marked, OwnLayout

THRESHOLD = 0.5


@dataclass(frozen=True)
class Verified:
    steps: list[float]
    final: float | None
    rationales: list[str] = field(default_factory=list)  # up to the first step that is found wrong
    is_cut: bool = False


class Verifying:
    """All steps in one pass."""

    def __init__(self, network: Network, layout: Layout, max_length: int) -> None:
        self.network = network
        self.layout = layout
        self.max_length = max_length

    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Marked:
        """A solution is never cut: a step that was not read would have no score, and may be the wrong one."""
        if not steps:
            raise InputError("the response has no steps")
        marked = self.layout.encode(prompt, [step.strip() for step in steps], meta)
        if marked.tokens > self.max_length:
            raise InputError(f"the solution has {marked.tokens:,} tokens, more than max_length ({self.max_length:,})")
        return marked

    def __call__(self, solutions: Sequence[Marked]) -> list[Verified]:
        return self.network.infer(self._read, solutions)

    def awake(self) -> AbstractContextManager[Any]:
        """While a model is trained, every process enters this around its calls."""
        return nullcontext()

    def _read(self, solutions: list[Marked]) -> list[Verified]:
        logprobs = self.network([replace(it, rationales={}) for it in solutions])
        chances = (logprobs[:, 1] - logprobs[:, 0]).double().sigmoid().split([len(it.verdicts) for it in solutions])
        found = []
        for solution, own in zip(solutions, (it.tolist() for it in chances), strict=True):
            final = own.pop() if self.layout.has_final else None
            found.append(Verified(own, final, is_cut=solution.is_truncated or solution.lost))
        return found


class VerifyingAloud(Verifying):
    """A rationale for one step after another. As in training, those after the first wrong step get none."""

    layout: OwnLayout

    def __init__(self, network: Policy, layout: OwnLayout, max_length: int, rationale_tokens: int) -> None:
        super().__init__(network, layout, max_length)
        self.generator = LocalGenerator(network, layout.stop_ids)
        self.rationale_tokens = rationale_tokens

    def __call__(self, solutions: Sequence[Marked]) -> list[Verified]:
        going = dict(enumerate(solutions))
        found = dict[int, Verified]()
        step = 0
        while going:
            going |= self._with_rationales(going, step)
            for n, read in zip(list(going), super().__call__(list(going.values())), strict=True):
                if step + 1 == len(read.steps) or read.steps[step] < THRESHOLD:
                    found[n] = replace(read, rationales=self._texts(going.pop(n)))
            step += 1
        return [found[n] for n in range(len(solutions))]

    def awake(self) -> AbstractContextManager[Any]:
        return self.generator.awake()

    def _with_rationales(self, solutions: dict[int, Marked], step: int) -> dict[int, Marked]:
        by_room: dict[int, list[int]] = defaultdict(list)
        for n, solution in solutions.items():
            by_room[min(self.rationale_tokens, self.max_length - solution.tokens - len(self.layout.lead))].append(n)
        written = {n: replace(solution, is_truncated=True) for n, solution in solutions.items()}
        for room, group in ((room, group) for room, group in by_room.items() if room > 0):
            requests = [Request(self.layout.before_rationale(solutions[n], step), 1, (0,)) for n in group]
            for n, [response] in zip(group, self.generator.generate(requests, Sampling(room, 0.0)), strict=True):
                marked = self.layout.with_rationale(
                    solutions[n], step, response.ids[: len(response.ids) - response.finished]
                )
                written[n] = replace(marked, is_truncated=marked.is_truncated or not response.finished)
        return written

    def _texts(self, solution: Marked) -> list[str]:
        decode = self.layout.tokenizer.decode
        return [decode(ids[:-1], clean_up_tokenization_spaces=False).strip() for _, ids in solution.rationales.values()]


def verifying(network: Network, layout: Layout, max_length: int, rationale_tokens: int | None) -> Verifying:
    if not rationale_tokens:
        return Verifying(network, layout, max_length)
    assert isinstance(network, Policy) and isinstance(layout, OwnLayout)
    return VerifyingAloud(network, layout, max_length, rationale_tokens)
