"""A verifier's error rates, and rewards that correct for them (arXiv 2510.00915)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from rewardkit.core.errors import ScoringError
from rewardkit.core.loading.specs import Builder, Origin, Spec, reward_builder
from rewardkit.core.reward import Combination, Reward
from rewardkit.core.statistics import wilson
from rewardkit.core.types import Score

POSTERIOR_DRAWS = 20_000


@dataclass
class RecheckCounts:
    """The responses that a verifier passed, or those that it failed."""

    total: int = 0
    checked: int = 0  # those whose truth is known, from a label or an appeal
    overturned: int = 0  # those of the checked on which the verifier was wrong


def error_rates(passed: RecheckCounts, failed: RecheckCounts) -> dict[str, Any]:
    """The false positive and false negative rates, with 95% intervals.

    Each side's fraction of mistakes is measured on its checked responses, and assumed to hold for the rest.
    """
    rng = np.random.default_rng(0)

    def mistake_counts(side: RecheckCounts) -> np.ndarray:
        """The estimate, and then draws from its Jeffreys posterior."""
        draws = rng.beta(side.overturned + 0.5, side.checked - side.overturned + 0.5, POSTERIOR_DRAWS)
        estimate = side.overturned / side.checked if side.checked else np.nan
        return side.total * np.append(estimate, draws) if side.total else np.zeros(POSTERIOR_DRAWS + 1)

    false_passes = mistake_counts(passed)
    false_fails = mistake_counts(failed)
    rates: dict[str, Any] = {}
    for name, mistakes, correct in (
        ("false_positive", false_passes, failed.total - false_fails),
        ("false_negative", false_fails, passed.total - false_passes),
    ):
        if not mistakes[0] + correct[0] > 0:
            rates |= {name: None, f"{name}_interval": None}
            continue
        rate = mistakes / (mistakes + correct)
        low, high = np.percentile(rate[1:], [2.5, 97.5])
        # The draws take the two totals as given, so they all agree when one of them is 0.
        wilson_low, wilson_high = wilson(rate[0], round(mistakes[0] + correct[0]))
        rates[name] = float(rate[0])
        rates[f"{name}_interval"] = [float(min(low, wilson_low)), float(max(high, wilson_high))]
    return rates


def zero_or_one(reward: Reward, value: float) -> float:
    if value not in (0, 1):
        raise ScoringError(f"error rates are for a reward of 0 or 1, and {reward.name} gave {value:g}.")
    return value


class Corrected(Combination):
    """A 0-or-1 reward, shifted and scaled to correct for its known error rates."""

    def __init__(self, verifier: Reward, spec: "CorrectedSpec") -> None:
        super().__init__([verifier])
        self.name = f"corrected {verifier.name}"
        self.spec = spec
        self.correction = spec.method
        self.bounds = (self._corrected(0), self._corrected(1))

    def combine(self, scores: Sequence[Score]) -> Score:
        [score] = scores
        value = None if score.value is None else self._corrected(zero_or_one(self.members[0], score.value))
        return replace(self._joined(scores, value), reason=score.reason)

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.spec.model_dump(exclude={"name", "reward"})

    def _corrected(self, reward: float) -> float:
        if self.spec.method == "forward":  # its expected gradient has the direction of the clean reward's
            return reward + self.spec.false_negative - 1
        # The expected value of the backward correction is the clean reward.
        return (reward - self.spec.false_positive) / (1 - self.spec.false_positive - self.spec.false_negative)


class CorrectedSpec(Spec):
    """A binary reward, corrected for its known false positive and false negative rates."""

    reward: Any = Field(description="The spec of the noisy binary reward.")
    method: Literal["backward", "forward"] = Field(
        "backward", description="The correction: `backward` is unbiased, and `forward` needs only `false_negative`."
    )
    false_positive: float = Field(0.0, ge=0, lt=1, description="The probability that a wrong response passes.")
    false_negative: float = Field(ge=0, lt=1, description="The probability that a correct response fails.")

    @model_validator(mode="after")
    def _is_better_than_chance(self) -> Self:
        if self.false_positive + self.false_negative >= 1:
            raise ValueError("with rates that add up to 1 or more, the verifier is no better than chance.")
        if self.method == "forward":
            self.refuse_unused(["false_positive"], "on the forward correction")
        return self

    def builder(self, origin: Origin) -> Builder:
        verifier = reward_builder(self.reward, origin)
        return lambda: Corrected(verifier(), self)
