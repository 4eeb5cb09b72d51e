"""Labelling steps by the votes of a step judge's verifications."""

from collections.abc import Sequence
from typing import Any

from rewardkit.commands.data.steps.solutions import Solution
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.reward import Reward
from rewardkit.judges.steps.judge import StepJudge
from rewardkit.judges.steps.labels import StepLabels, by_outcome_consistency, by_step_consistency

VERIFICATIONS = 5  # odd, as a tied vote gives no label


def judge_builder(spec: Any, method: str, options: dict[str, Any]) -> RewardBuilder:
    """The builder of the step judge `spec`, with `options` in place of its own."""
    advice = f"The method {method} needs a reward of type step-judge. With a verifier, choose one such as soft."
    try:
        builder = reward_builder(spec, options=options)
    except InputError as error:
        reward_builder(spec)  # if the spec itself is at fault, raise that error alone
        raise InputError(f"{error} {advice}") from None
    return RewardBuilder(lambda: _checked_judge(builder(), method, advice), models=builder.models)


def _checked_judge(judge: Reward, method: str, advice: str) -> StepJudge:
    if not isinstance(judge, StepJudge):
        raise InputError(f"{judge.name} does not verify steps. {advice}")
    unused = ["aggregate", "format_gate", *(["vote"] if method == "outcome-consistency" else [])]
    try:
        judge.spec.refuse_unused(unused, f"on the labels of {method}")
    except ValueError as error:
        raise InputError(f"in the judge's spec, {error}") from None
    if "samples" not in judge.spec.model_fields_set:
        judge.spec.samples = VERIFICATIONS
    return judge


def label_by_judge(judge: StepJudge, method: str, solutions: Sequence[Solution]) -> list[tuple[StepLabels, bool]]:
    """Each solution's labels by a step judge, and whether an outage may have affected them."""
    results = []
    steps = [(solution.sample, solution.spans) for solution in solutions]
    for solution, findings in zip(solutions, judge.verify(steps, refine=method == "meta-critique"), strict=True):
        if findings.failure:
            result = StepLabels(failure=findings.failure)
        elif method == "outcome-consistency":
            result = by_outcome_consistency(findings)
        else:
            result = by_step_consistency(findings, judge.spec.vote)
        if solution.truncated_at is not None:
            result.final = None
        elif result.final is None and not result.failure:
            result.notes.append(("solutions with no final verdict, as the vote was tied", None))
        result.notes += [("verifications not read", fault) for fault in findings.faults]
        results.append((result, bool(findings.failure) and not findings.response_fault))
    return results
