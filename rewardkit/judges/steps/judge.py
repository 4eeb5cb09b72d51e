"""An LLM judge as a process reward: several verifications of a response vote on each step (CAPO, arXiv 2508.02298)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.joining import joined_critiques, regroup
from rewardkit.core.loading.specs import Builder, Origin
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.reward import Reward
from rewardkit.core.steps import BLANK_LINE, Place, checked_separator, steps_of
from rewardkit.core.types import Sample, Score, Span
from rewardkit.engine.artifacts.model_folder import read_manifest
from rewardkit.judges.calls.client import JudgeClient
from rewardkit.judges.calls.questions import Answer, Question
from rewardkit.judges.parsing.verdicts import read_prose
from rewardkit.judges.prompts import CannotJudge, template_kwargs_of
from rewardkit.judges.spec import JudgeModelSpec
from rewardkit.judges.steps.checks import CRITICISE, MERGE, JudgedSolution, Verification
from rewardkit.judges.steps.values import Aggregate, format_fault, step_value
from rewardkit.verifiers.references import NO_REFERENCE, reference_of

#: From the fraction of verifications that find a step right to the step's score.
VOTES: dict[str, Callable[[float], float]] = {
    "intersection": lambda fraction: float(fraction > 0),
    "majority": lambda fraction: float(fraction > 0.5),
    "union": lambda fraction: float(fraction == 1),
    "share": lambda fraction: fraction,
}


class StepJudgeSpec(JudgeModelSpec):
    """A language model that is prompted to verify each step of a response."""

    samples: int = Field(4, ge=1, description="The number of verifications of each response.")
    quorum: int | None = Field(
        None, ge=1, description="How many verifications must be readable: by default half, rounded up."
    )
    vote: Literal["intersection", "majority", "union", "share"] = Field(
        "majority", description="How the verifications' verdicts on a step become its score."
    )
    aggregate: Aggregate = Field(
        "min", description="How the step scores become one value, or `final` for the vote on the final answer."
    )
    format_gate: bool = Field(
        False,
        description="Whether a response scores 0 unless it has one boxed answer and ends with its one `<answer>` "
        "block.",
    )
    separator: str = Field(BLANK_LINE, description="The regular expression that splits a response into steps.")
    rubric: str | None = Field(None, min_length=1, description="What else the judge should look for.")
    reasoning: bool = Field(True, description="Whether the judge is asked to explain its verdicts.")
    show_reference: bool = Field(False, description="Whether the judge sees the row's reference answer.")
    max_new_tokens: int = Field(2048, ge=1, description="The most tokens in one verification.")

    @model_validator(mode="after")
    def _check_separator_and_vote(self) -> Self:
        checked_separator(self.separator)
        if self.samples == 1:
            self.refuse_unused(["vote", "quorum"], "with one sample")
        if (self.quorum or 0) > self.samples:
            raise ValueError(f"`quorum` is {self.quorum}, and there are only {self.samples} `samples`. Lower it.")
        return self

    def builder(self, origin: Origin) -> Builder:
        spec = self._as_trained(self.located_model(origin))
        build_client = spec.client_builder(origin)
        return lambda: StepJudge(spec, build_client())

    def _as_trained(self, model: Any) -> Self:
        """A verifier that was trained here checks once by default, and its value is its final verdict."""
        manifest = read_manifest(Path(model)) if isinstance(model, str) else {}
        if manifest.get("kind") != "step-judge":
            return self
        # No other setting is taken from a model's folder: it could name a server, a key or a file.
        trained = {"max_new_tokens": manifest.get("max_new_tokens", self.max_new_tokens)}
        given = {name: getattr(self, name) for name in self.model_fields_set}
        defaults = {"aggregate": "final"} | ({} if given.keys() & {"vote", "quorum"} else {"samples": 1})
        return self.parse(defaults | trained | given, "a reward of type step-judge")


@dataclass(frozen=True)
class VerificationResults:
    """The verifications of one response. With too few to vote, it has none, and a `failure`."""

    verifications: Sequence[Verification] = ()
    faults: Sequence[str] = ()  # why each of the others could not be read
    failure: str | None = None
    text: str | None = None
    response_fault: bool = False

    @property
    def step_fractions(self) -> list[float]:
        """For each step, the fraction of the verifications that find it right."""
        return list(map(fmean, zip(*(verification.right for verification in self.verifications), strict=True)))

    @property
    def final_fraction(self) -> float:
        return fmean(verification.final for verification in self.verifications)


class StepJudge(Reward):
    bounds = (0.0, 1.0)

    def __init__(self, spec: StepJudgeSpec, client: JudgeClient) -> None:
        self.name = "step-judge"
        self.spec = spec
        self.client = client

    def describe(self) -> dict[str, Any]:
        settings = self.spec.description(samples=self.spec.samples, vote=self.spec.vote, aggregate=self.spec.aggregate)
        return {**settings, "name": self.name, "usage": dict(self.client.usage)}

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        faults = [format_fault(sample.response_text) if self.spec.format_gate else None for sample in samples]
        solutions = [
            (sample, steps_of(sample, self.spec.separator))
            for sample, fault in zip(samples, faults, strict=True)
            if not fault
        ]
        scores = map(self._score, (places for _, places in solutions), self.verify(solutions))
        return [Score(0.0, fault) if fault else next(scores) for fault in faults]

    def verify(
        self, solutions: Sequence[tuple[Sample, Sequence[Place]]], refine: bool = False
    ) -> list[VerificationResults]:
        """Verify each solution `samples` times. A solution is a sample and the spans of its steps.

        With `refine`, the judge criticises each verification, and then merges the two (SPARK's meta-critique).
        """
        cases = dict[int, JudgedSolution]()
        refused = dict[int, VerificationResults]()
        for n, (sample, places) in enumerate(solutions):
            try:
                cases[n] = self._case(sample, places)
            except CannotJudge as error:
                refused[n] = VerificationResults(failure=str(error), response_fault=error.response_fault)
        chains = [(case, n) for case in cases.values() for n in range(self.spec.samples)]
        openings = [case.question(case.opening, n) for case, n in chains]
        answers = self.client.ask([replace(question, later_turns=2 * refine) for question in openings])
        if refine:
            answers = self._refined(chains, answers)
        results = map(self._results, regroup(answers, [range(self.spec.samples)] * len(cases)))
        return [refused.get(n) or next(results) for n in range(len(solutions))]

    def _case(self, sample: Sample, places: Sequence[Place]) -> JudgedSolution:
        spec = self.spec
        text = sample.response_text
        if not places:
            raise CannotJudge("the response has no steps", response_fault=True)
        reference = reference_of(sample) if spec.show_reference else None
        if spec.show_reference and reference is None:
            raise CannotJudge(NO_REFERENCE)
        steps = [text[start:end] for start, end in places]
        return JudgedSolution(
            sample.prompt_text, steps, reference, spec.rubric, spec.reasoning, template_kwargs_of(sample.meta)
        )

    def _refined(self, chains: Sequence[tuple[JudgedSolution, int]], answers: Sequence[Answer]) -> list[Answer]:
        """Each verification after a review and a merge. One that fails at any turn has failed."""
        checks = {
            n: answer.verdict.in_prose() for n, answer in enumerate(answers) if isinstance(answer.verdict, Verification)
        }

        def criticise(n: int) -> Question:
            case, sample = chains[n]
            messages = case.messages(CRITICISE, check=checks[n])
            read = partial(read_prose, if_empty="the judge gave no review of its check")
            return Question(messages, read, sample, later_turns=1, template_kwargs=case.template_kwargs)

        def merge(n: int) -> Question:
            case, sample = chains[n]
            review = split_reasoning(latest[n].text or "").answer
            return case.question(case.messages(MERGE, check=checks[n], review=review), sample)

        latest = dict(enumerate(answers))
        for turn in (criticise, merge):
            active = [n for n, answer in latest.items() if answer.verdict]
            latest.update(zip(active, self.client.ask(list(map(turn, active))), strict=True))
        return list(latest.values())

    def _results(self, answers: Sequence[Answer]) -> VerificationResults:
        verifications = [answer.verdict for answer in answers if isinstance(answer.verdict, Verification)]
        faults = [answer.reason or "" for answer in answers if not answer.verdict]
        text = joined_critiques(answer.text for answer in answers)
        quorum = self.spec.quorum or math.ceil(len(answers) / 2)
        if len(verifications) < quorum:
            failure = f"{len(verifications)} of {len(answers)} verifications were read: {faults[0]}"
            # The response is not blamed where the quorum could have been reached but for an outage.
            response_fault = sum(not answer.response_fault for answer in answers) < quorum
            return VerificationResults((), faults, failure, text, response_fault)
        return VerificationResults(verifications, faults, text=text)

    def _score(self, places: Sequence[Place], results: VerificationResults) -> Score:
        if results.failure:
            return Score(None, results.failure, critique=results.text, response_fault=results.response_fault)
        vote = VOTES[self.spec.vote]
        aggregate = self.spec.aggregate
        step_scores = list(map(vote, results.step_fractions))
        final = vote(results.final_fraction)
        single_values = [step_value(check.right, aggregate, float(check.final)) for check in results.verifications]
        return Score(
            step_value(step_scores, aggregate, final),
            std=stdev(single_values) if len(single_values) > 1 else None,
            parts={"final": final} | ({"unread_samples": len(results.faults)} if results.faults else {}),
            spans=tuple(Span(*place, step_score) for place, step_score in zip(places, step_scores, strict=True)),
            critique=results.text,
        )
