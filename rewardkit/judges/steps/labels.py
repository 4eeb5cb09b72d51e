"""Labels for a solution's steps, from a judge's verifications or from the success rates of rollouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewardkit.judges.steps.checks import Verification
from rewardkit.judges.steps.judge import VOTES, VerificationResults

Label = bool | float | None
#: GenPRM's threshold (arXiv 2504.00891).
DEFAULT_MIN_RATIO = 0.8


@dataclass
class StepLabels:
    """A solution's step labels. No step after a wrong one has a label, and with a `failure`, no step has."""

    labels: list[Label] = field(default_factory=list)
    final: bool | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    notes: list[tuple[str, str | None]] = field(default_factory=list)  # what to count, and a detail
    failure: str | None = None


def by_step_consistency(results: VerificationResults, vote: str) -> StepLabels:
    """A vote on each step (SPARK, arXiv 2512.03244). A tie for the majority gives no label."""
    labelled = StepLabels(final=_majority(results.final_fraction))
    step_fractions = results.step_fractions
    for fraction in step_fractions:
        label = _label(fraction, vote)
        labelled.labels.append(label)
        if label is None:
            labelled.notes.append(("steps with no label, as the vote was tied", None))
        if label == 0:
            break
    sides = [None if label is None else _majority(label) for label in labelled.labels]
    labelled.columns = {"rationales": _rationales(results.verifications, sides), "step_votes": step_fractions}
    return labelled


def by_outcome_consistency(results: VerificationResults) -> StepLabels:
    """A vote on the final answer. The steps are labelled by one verification that is on the winning side."""
    if (final := _majority(results.final_fraction)) is None:
        return StepLabels(failure="the vote on the final answer was tied")
    # They are independent samples, so the first is as good as a random one.
    winner = next(check for check in results.verifications if check.final == final)
    right = list(winner.right)
    sides = right[: right.index(False) + 1] if False in right else right
    return StepLabels(list(sides), final, {"rationales": _rationales([winner], sides)})


def _label(fraction: float, vote: str) -> Label:
    if vote == "majority":
        return _majority(fraction)
    return fraction if vote == "share" else bool(VOTES[vote](fraction))


def _majority(fraction: float) -> bool | None:
    return None if fraction == 0.5 else fraction > 0.5


def _rationales(verifications: Sequence[Verification], sides: Sequence[bool | None]) -> list[str | None] | None:
    """For each step, a rationale from a verification that agrees with its label, preferring the closest overall."""
    checks = [check for check in verifications if check.rationales]
    checks.sort(key=lambda check: sum(right != side for right, side in zip(check.right, sides, strict=False)))
    rationales = [
        next((check.rationales[n] for check in checks if check.right[n] == side), None) for n, side in enumerate(sides)
    ]
    return rationales if any(rationales) else None


#: A step's label, from the probabilities of reaching the right answer before and after it, and a threshold.
LABEL_FROM_PROBS: dict[str, Callable[[float, float, float], Label]] = {
    "soft": lambda before, after, ratio: after,  # Math-Shepherd, arXiv 2312.08935
    "hard": lambda before, after, ratio: after > 0,
    "progress": lambda before, after, ratio: (1 + after - before) / 2,  # PAV, arXiv 2410.08146, moved to 0 to 1
    "ratio": lambda before, after, ratio: after >= ratio * before - 1e-9 if before or after else None,
}
#: These methods compare each step with the one before, and so the first with the bare prompt.
COMPARING_METHODS = ("progress", "ratio")
