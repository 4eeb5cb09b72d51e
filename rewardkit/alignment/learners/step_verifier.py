"""A language model that learns to check solutions. It is asked, read and saved as a `step-judge`."""

from dataclasses import dataclass, replace
from typing import Any

from rewardkit.alignment.learners.language_model import LanguageModelLearner
from rewardkit.core.console import WarnOnce
from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.core.steps import Place, steps_of
from rewardkit.core.types import Span
from rewardkit.engine.templates.options import KWARGS
from rewardkit.engine.training.algorithm import TrainingSample
from rewardkit.engine.training.setup import Setup
from rewardkit.judges.parsing.verdicts import Unreadable
from rewardkit.judges.steps.checks import JudgedSolution
from rewardkit.rollouts.trajectory import Group, Trajectory

CHECKS_LOGGED = 2


@dataclass(frozen=True)
class Check:
    """One answer by the verifier. If it is truncated or unreadable, it has no spans and no final verdict."""

    trajectory: Trajectory
    #: The steps of the policy's response, each with a reward of 1 (right) or 0.
    spans: tuple[Span, ...] = ()
    final: bool | None = None


class StepVerifier(LanguageModelLearner[TrainingSample]):
    """A learner whose language model verifies the steps of responses."""

    def __init__(self, name: str, setup: Setup, settings: Any, reward: RewardBuilder) -> None:
        super().__init__(name, setup, settings, reward)
        self._warn_once = WarnOnce()

    def verify(self, groups: list[Group], count: int, logprobs: bool = False) -> list[list[Check]]:
        """`count` checks of each of the policy's responses. One that has no steps, or is too long, gets none.

        The verifier sees the prompt and the steps, and no reference. With `logprobs`, its answers can be trained on.
        """
        cases = []
        for group in groups:
            row = group.prompt.row
            row = replace(row, meta={KWARGS: row.meta[KWARGS]} if KWARGS in row.meta else {})
            for sample in group.samples():
                places = steps_of(sample)
                steps = [sample.response_text[start:end] for start, end in places]
                solution = JudgedSolution(sample.prompt_text, steps, reference=None, rubric=None, reasoning=True)
                cases.append((solution, places, self.sampler.encode(solution.opening, row)))
        asked = {n: prompt for n, (_, places, prompt) in enumerate(cases) if places and not prompt.example.is_truncated}
        answers = self.sampler.respond(list(asked.values()), count, self.stream(f"{count} checks"), logprobs)
        checks: list[list[Check]] = [[] for _ in cases]
        for n, group in zip(asked, answers, strict=True):
            checks[n] = [_read(*cases[n][:2], trajectory) for trajectory in group.trajectories]
        home = self.distributed.ranges(len(answers))[self.distributed.rank]
        shown = answers[: max(0, CHECKS_LOGGED - home.start)]
        self.log({"prompt": group.prompt.row.prompt, "response": group.trajectories[0].response} for group in shown)
        too_long = sum(self.distributed.concatenate(prompt.example.is_truncated for _, _, prompt in cases))
        readable = self.distributed.concatenate(check.final is not None for several in checks for check in several)
        self.metrics |= {"too_long": too_long, "readable": sum(readable) / len(readable) if readable else None}
        if too_long:
            self._warn_once(f"some responses are too long for `{self.name}` to check. Raise --max-length")
        if readable and not any(readable):
            self._warn_once(
                f"no check by `{self.name}` could be read: see learners.jsonl. It needs more tokens, or the format"
            )
        return checks

    def manifest(self) -> dict[str, Any]:
        return self.setup.manifest("step-judge") | {"max_new_tokens": self.sampler.sampling.max_new_tokens}


def _read(solution: JudgedSolution, places: list[Place], answer: Trajectory) -> Check:
    text = str(answer.response)
    if parsed := answer.parsed:
        text = parsed.answer if parsed.reasoning is None else parsed.tagged
    try:
        verification = solution.read(text if answer.finished else "")
    except Unreadable:
        return Check(answer)
    spans = (Span(*place, float(is_right)) for place, is_right in zip(places, verification.right, strict=True))
    return Check(answer, tuple(spans), verification.final)
