"""A score's spans as rewards for single steps, with Clip and Delta (arXiv 2410.15115)."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from statistics import fmean, mean
from typing import Any

from rewardkit.core.combinators import Gate
from rewardkit.core.reward import GroupReward, Groups, Reward, Sum, score_groups, win_probability
from rewardkit.core.types import Sample, Score, Span

#: The part that holds the mean of a response's spans as the reward gave them.
MEAN_SPAN = "mean_span"
#: The label of a shaping that leaves the spans to a user's advantage.
CUSTOM = "custom"


def clip(scores: Sequence[float], threshold: float) -> list[float]:
    """A step can lose, but never gain."""
    return [min(score - threshold, 0.0) for score in scores]


def delta(scores: Sequence[float]) -> list[float]:
    """The rewards from any step onward add up to that step's own score. The last step is left to the outcome."""
    return [score - following for score, following in pairwise([*scores[:-1], 0.0, 0.0])][: len(scores)]


@dataclass(frozen=True)
class Shaping:
    clips: bool = True
    takes_deltas: bool = True
    threshold: float | None = None  # None for the mean over all steps of a group
    weight: float = 1.0
    replaces_value: bool = False
    label: str | None = None  # the name of a method that makes more of the spans than a sum

    @property
    def uses_group_mean(self) -> bool:
        return self.clips and self.threshold is None

    def __str__(self) -> str:
        threshold = "each group's mean" if self.threshold is None else f"{self.threshold:g}"
        ways = [f"Clip at {threshold}"] * self.clips + ["Delta"] * self.takes_deltas
        place = "in place of" if self.replaces_value else "beside"
        return f"{', then '.join(ways) or 'raw'}, at weight {self.weight:g}, {place} their reward's value"

    def of_group(self, scores: Sequence[Score]) -> list[Score]:
        rewards = [span.reward for score in scores for span in score.spans]
        # An exact mean: among equal spans, a rounding error would be scaled up into a reward.
        threshold = mean(rewards or [0.0]) if self.threshold is None else self.threshold
        return [self._of_response(score, threshold) if score.spans else score for score in scores]

    def _of_response(self, score: Score, threshold: float) -> Score:
        spans = sorted(score.spans, key=lambda span: (span.end, span.start))
        rewards = [span.reward for span in spans]
        rewards = clip(rewards, threshold) if self.clips else rewards
        rewards = delta(rewards) if self.takes_deltas else rewards
        return replace(
            score,
            value=0.0 if self.replaces_value else score.value,
            spans=[replace(span, reward=self.weight * reward) for span, reward in zip(spans, rewards, strict=True)],
            parts={**score.parts, "value": score.value} if self.replaces_value else score.parts,
        )


class Shaped(GroupReward):
    """A reward whose spans are ready to be added up. With no `shaping`, it has none."""

    def __init__(self, reward: Reward, shaping: Shaping | None) -> None:
        self.reward = reward
        self.shaping = shaping
        self.name = reward.name
        self.relative = reward.relative
        self.bounds = reward.bounds

    def describe(self) -> dict[str, Any]:
        return self.reward.describe()

    def _win_probability(self, margin: float) -> float:
        return win_probability(self.reward, margin)

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        scored = zip(score_groups(self.reward, groups), groups, strict=True)
        checked = [list(map(_checked, scores, group)) for scores, group in scored]
        if self.shaping is None:
            return [[replace(score, spans=()) for score in group] for group in checked]
        return list(map(self.shaping.of_group, checked))


def shaped(reward: Reward, shaping: Shaping | None) -> Reward:
    """Each member of a sum is shaped before it is weighted, so a threshold is in that member's own units."""
    if not isinstance(reward, Sum | Gate):
        return Shaped(reward, shaping)
    combined = copy.copy(reward)
    with_spans = 1 if isinstance(reward, Gate) else len(reward.members)
    combined.members = [shaped(member, shaping) for member in reward.members[:with_spans]] + reward.members[with_spans:]
    return combined


def _checked(score: Score, sample: Sample) -> Score:
    if score.value is None or not score.spans:
        return replace(score, spans=())
    length = len(sample.response_text)
    for span in score.spans:
        if not _fits(span, length):
            reason = f"{span!r:.80} is not a Span with a finite reward, within the response's {length} characters"
            return replace(score, value=None, reason=reason, spans=())
    spans = [Span(int(span.start), int(span.end), float(span.reward)) for span in score.spans]
    return replace(score, spans=spans, parts={**score.parts, MEAN_SPAN: fmean(span.reward for span in spans)})


def _fits(span: Any, length: int) -> bool:
    if not (isinstance(span, Span) and isinstance(span.start, Integral) and isinstance(span.end, Integral)):
        return False
    is_number = hasattr(span.reward, "__float__")
    return 0 <= span.start <= span.end <= length and is_number and math.isfinite(span.reward)
