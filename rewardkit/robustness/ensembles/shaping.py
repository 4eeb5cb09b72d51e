"""Rewards made from one other reward, which pay less for what a policy finds by over-optimising it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

from pydantic import Field

from rewardkit.core.comparing import in_both_orders
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.joining import regroup
from rewardkit.core.loading.specs import Builder, Origin, Spec, reward_builder
from rewardkit.core.margins import sigmoid
from rewardkit.core.reward import Combination, Composite, GroupReward, Groups, Reward, score_groups, win_probability
from rewardkit.core.types import Sample, Score, Verdict
from rewardkit.robustness.ensembles.baselines import NO_BASELINE, Baselines, BaselinesOption

#: After this many scores, none of which had a `std`, the user is told.
SCORES_BEFORE_WARNING = 16
_WHAT_HAS_ONE = "Use an ensemble, or the folder of a model that this release's train-rm has trained"


class Pessimistic(Combination):
    """value - penalty * std."""

    def __init__(self, reward: Reward, penalty: float) -> None:
        super().__init__([reward])
        if reward.lacks_std:
            raise InputError(f"`penalty` would have no effect, as {reward.name} gives no `std`. {_WHAT_HAS_ONE}.")
        self.name = f"{reward.name} (pessimistic)"
        self.reads = reward.reads
        self.penalty = penalty
        self._scores_without_std: int | None = 0

    def combine(self, scores: Sequence[Score]) -> Score:
        [score] = scores
        if score.value is None:
            return score
        self._note(score)
        value = score.value - self.penalty * (score.std or 0.0)
        return replace(score, value=value, parts={**score.parts, "unpenalised": score.value})

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"penalty": self.penalty}

    def _win_probability(self, margin: float) -> float:
        return win_probability(self.members[0], margin)

    def _note(self, score: Score) -> None:
        if score.std is not None or self._scores_without_std is None:
            self._scores_without_std = None
            return
        self._scores_without_std += 1
        if self._scores_without_std == SCORES_BEFORE_WARNING:
            log.warning(f"`penalty` has had no effect, as {self.members[0].name} gives no `std`. {_WHAT_HAS_ONE}")


class PessimisticSpec(Spec):
    """A reward's value minus `penalty` times its standard deviation."""

    reward: Any = Field(description="The spec of a reward whose scores have a `std`.")
    penalty: float = Field(1.0, gt=0, description="How many standard deviations to subtract.")

    def builder(self, origin: Origin) -> Builder:
        reward = reward_builder(self.reward, origin)
        return lambda: Pessimistic(reward(), self.penalty)


class Par(Composite, GroupReward):
    """Preference as reward (arXiv 2502.18770): the mean of sigmoid(value - a baseline's value), over the baselines.

    A reward that compares responses gives the mean probability of beating a baseline.
    """

    bounds = (0.0, 1.0)

    def __init__(self, reward: Reward, baselines: Baselines, temperature: float | None) -> None:
        super().__init__([reward])
        if reward.relative and temperature:
            raise InputError(f"`temperature` has no effect, as {reward.name} gives probabilities. Remove it.")
        self.name = f"{reward.name} (PAR)"
        self.relative = False
        self.reads = reward.reads
        self.baselines = baselines
        self.temperature = temperature or 1.0

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        [reward] = self.members
        samples = list(chain.from_iterable(groups))
        if reward.relative:
            return regroup(self._compared(samples), groups)

        def score_baselines(baselines: Groups) -> list[list[Sequence[Score]]]:
            return [[[score] for score in group] for group in score_groups(reward, baselines)]

        baseline_values = self.baselines.values(samples, score_baselines, self.reads)
        scores = chain.from_iterable(score_groups(reward, groups))
        return regroup(list(map(self._shaped, scores, baseline_values)), groups)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"temperature": self.temperature, "baselines": self.baselines.described}

    def _shaped(self, score: Score, baselines: list[list[float]] | str) -> Score:
        if isinstance(baselines, str):
            return Score(None, baselines)
        if score.value is None:
            return score
        probabilities = [sigmoid((score.value - baseline) / self.temperature) for [baseline] in baselines]
        slope = fmean(probability * (1 - probability) for probability in probabilities) / self.temperature
        parts = {**score.parts, "unshaped": score.value}
        return replace(score, value=fmean(probabilities), std=score.std and slope * score.std, parts=parts)

    def _compared(self, samples: Sequence[Sample]) -> list[Score]:
        baselines = self.baselines.of(samples)
        pairs = [(sample, baseline) for sample, own in zip(samples, baselines, strict=True) for baseline in own]
        return list(map(_mean_verdict, regroup(in_both_orders(self.members[0], pairs), baselines)))


def _mean_verdict(verdicts: Sequence[Verdict]) -> Score:
    if not verdicts:
        return Score(None, NO_BASELINE)
    if failure := next((verdict for verdict in verdicts if verdict.probability is None), None):
        return Score(None, failure.reason, response_fault=failure.response_fault)
    probability = fmean(verdict.probability or 0.0 for verdict in verdicts)
    return Score(probability, truncated=any(verdict.truncated for verdict in verdicts))


class ParSpec(Spec):
    """Preference as reward (PAR): the mean probability that a response beats its prompt's baseline responses."""

    reward: Any = Field(description="The spec of the reward that scores the response and the baselines.")
    baselines: BaselinesOption = Field(description="The responses with which each response is compared.")
    temperature: float | None = Field(
        None, gt=0, description="What the reward margin is divided by before the sigmoid."
    )

    def builder(self, origin: Origin) -> Builder:
        reward = reward_builder(self.reward, origin)
        baselines = self.baselines.builder(origin)
        return lambda: Par(reward(), baselines(), self.temperature)
