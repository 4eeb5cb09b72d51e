"""Whether a response's final answer is mathematically the reference's."""

import math
from decimal import Decimal
from numbers import Rational, Real
from typing import Any, ClassVar

from pydantic import Field

from rewardkit.core.errors import InputError
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.types import Sample, Score
from rewardkit.verifiers.base import Verifier
from rewardkit.verifiers.references import required_reference
from rewardkit.verifiers.workers import CallFailed, Workers

# The first parse and the first simplification load much of SymPy, which must not count against a response's time.
_WORKERS = Workers("rewardkit.verifiers.math.grading:grade", warm_up=[r"\frac{(x+1)^2}{2}", r"\sqrt{2} \sin x"])


class Math(Verifier):
    """1 if the response's final answer is mathematically equivalent to the reference, and otherwise 0."""

    kind: ClassVar[str] = "math"
    timeout: float = Field(
        5, gt=0, le=86400, description="CPU seconds to check one response. After that it is left unscored."
    )

    def check(self, sample: Sample) -> Score:
        gold = split_reasoning(_as_text(required_reference(sample))).answer
        arguments = (gold, sample.answer, sample.prompt_text, sample.finished)
        try:
            value, reason, response_fault = _WORKERS.call(*arguments, timeout=self.timeout)
        except CallFailed as failure:
            self._check_reference(gold)
            return Score(None, f"the check {failure}", response_fault=True)
        return Score(value, reason, response_fault=response_fault)

    def _check_reference(self, gold: str) -> None:
        """Blame the row for a failure that recurs with the simplest of answers and no question."""
        try:
            _WORKERS.call(gold, "1", timeout=self.timeout)
        except CallFailed as failure:
            raise InputError(f"the check of the reference {gold[-60:]!r} {failure}. Write it more simply.") from None

    def threads(self) -> int:
        return _WORKERS.size


def _as_text(reference: Any) -> str:
    if isinstance(reference, list) and len(reference) == 1:
        return _as_text(reference[0])
    if isinstance(reference, str | Rational | Decimal) and not isinstance(reference, bool):
        return str(reference)
    if isinstance(reference, Real) and not isinstance(reference, bool) and math.isfinite(reference):
        # Past 15 digits a float holds only noise: 0.1 + 0.2 means 0.3.
        return str(int(float(reference))) if float(reference).is_integer() else f"{float(str(reference)):.15g}"
    raise InputError(f"the reference {reference!r:.60} cannot be read. Give one number or one text")
