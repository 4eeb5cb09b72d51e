"""Labels for a solution's steps, from a judge's verifications or from the chances that rollouts gave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewardkit.judges.steps.checks import Verification
from rewardkit.judges.steps.judge import VOTES, Findings

Label = bool | float | None
#: GenPRM's threshold (arXiv 2504.00891).
USUAL_RATIO = 0.8


@dataclass
class Labelled:
    """No step after a wrong one has a label. A solution with a `failure` has none at all."""

    labels: list[Label] = field(default_factory=list)
    final: bool | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    notes: list[tuple[str, str | None]] = field(default_factory=list)  # what to count, and a detail
    failure: str | None = None


def by_step_consistency(found: Findings, vote: str) -> Labelled:
    """A vote on each step (SPARK, arXiv 2512.03244). A tie for the majority gives no label."""
    result = Labelled(final=_majority(found.final_share))
    shares = found.shares
    for share in shares:
        label = _majority(share) if vote == "majority" else share if vote == "share" else bool(VOTES[vote](share))
        result.labels.append(label)
        if label is None:
            result.notes.append(("steps with no label, as the vote was tied", None))
        if label == 0:
            break
    sides = [None if label is None else _majority(label) for label in result.labels]
    result.columns = {"rationales": _rationales(found.verifications, sides), "step_votes": shares}
    return result


def by_outcome_consistency(found: Findings) -> Labelled:
    """A vote on the final answer. The steps are labelled by one verification that is on the winning side."""
    if (final := _majority(found.final_share)) is None:
        return Labelled(failure="the vote on the final answer was tied")
    # They are independent samples, so the first is as good as a random one.
    chosen = next(it for it in found.verifications if it.final == final)
    right = list(chosen.right)
    sides = right[: right.index(False) + 1] if False in right else right
    return Labelled(list(sides), final, {"rationales": _rationales([chosen], sides)})


def _majority(share: float) -> bool | None:
    return None if share == 0.5 else share > 0.5


def _rationales(verifications: Sequence[Verification], sides: Sequence[bool | None]) -> list[str | None] | None:
    """Each from a verification with that verdict on its step, and as far as can be from one and the same."""
    reasoned = [it for it in verifications if it.rationales]
    reasoned.sort(key=lambda it: sum(own != side for own, side in zip(it.right, sides, strict=False)))
    fitting = [next((it.rationales[n] for it in reasoned if it.right[n] == side), None) for n, side in enumerate(sides)]
    return fitting if any(fitting) else None


#: From the chances of reaching the right answer before a step and after it, and a threshold, to the step's label.
FROM_CHANCES: dict[str, Callable[[float, float, float], Label]] = {
    "soft": lambda before, after, ratio: after,  # Math-Shepherd, arXiv 2312.08935
    "hard": lambda before, after, ratio: after > 0,
    "progress": lambda before, after, ratio: (1 + after - before) / 2,  # PAV, arXiv 2410.08146, moved to 0 to 1
    "ratio": lambda before, after, ratio: after >= ratio * before - 1e-9 if before or after else None,
}
#: These compare each step with the one before, and so the first with the bare prompt.
COMPARING = ("progress", "ratio")
