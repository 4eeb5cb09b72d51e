"""The part that an environment has in a win rate."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rewardkit.benchmarks.cases import Answer
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score, Verdict
from rewardkit.preference.layouts.sampled import ENDINGS, ENVIRONMENT_SCORES, INTERRUPTED

#: The key under which a pair's `meta` holds each side's `Outcome`, or None if the environment gave it none.
OUTCOMES = "environment_outcomes"


class Outcome(NamedTuple):
    value: float | None
    is_interrupted: bool = False
    #: Whether it has no value because the environment raised on what the policy wrote.
    is_at_fault: bool = False


class LeftToEnvironment(Reward):
    def __init__(self) -> None:
        self.name = "environment"

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [Score(0.0)] * len(samples)


def outcome_of(meta: Mapping[str, Any], index: int) -> Outcome | None:
    """Of one of the episodes in a row that `generate` wrote."""
    if not isinstance(values := meta.get(ENVIRONMENT_SCORES), list):
        return None
    is_interrupted = INTERRUPTED in meta and meta[INTERRUPTED][index]
    is_at_fault = values[index] is None and ENDINGS in meta and meta[ENDINGS][index] == "policy_error"
    return Outcome(values[index], is_interrupted, is_at_fault)


def with_outcomes(answer: Answer, outcomes: Sequence[Outcome | None], has_reward: bool) -> Answer:
    """The environment's scores are added to the reward's. For a comparator, those are the probabilities of winning.

    As in training, a side gains nothing by breaking the environment, or by running out of turns.
    """
    first, second = (outcome or Outcome(0.0 if has_reward else None) for outcome in outcomes)
    if first.is_at_fault or second.is_at_fault:
        return Answer(verdicts={(0, 1): Verdict((1 + second.is_at_fault - first.is_at_fault) / 2)})
    if (has_reward and not any(outcomes)) or answer.credit(0, 1) is None:
        return answer
    if first.value is None or second.value is None:
        return Answer([None, None], reason="the environment did not score both episodes")
    values = [first.value, second.value]
    if first.is_interrupted != second.is_interrupted:
        values[second.is_interrupted] += min(0.0, values[first.is_interrupted])
    probability = answer.verdict(0, 1).probability or 0.0
    scores = answer.scores or (probability, 1 - probability)
    totals = [(score or 0.0) + value for score, value in zip(scores, values, strict=True)]
    return Answer(totals, critique=answer.critique, truncated=answer.truncated)
