"""Several rewards on one scale, combined so that a response on which they disagree earns less."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from statistics import fmean, pstdev, stdev, variance
from typing import Any, Literal, Self

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Combination, Groups, Reward, win_probability
from rewardkit.core.types import Sample, Score, Span
from rewardkit.robustness.ensembles.baselines import Baselines

Combine = Literal["mean", "worst", "uwo", "lcb", "brme"]
#: A member's mean and standard deviation.
Scale = tuple[float, float]


@dataclass(frozen=True)
class Rule:
    """How the members' values are combined: mean, worst case, uncertainty-weighted, lower confidence bound or BRME."""

    combine: Combine = "mean"
    penalty: float = 0.5
    nominal_weight: float = 0.5
    quorum: int | None = None

    @classmethod
    def named(cls, combine: Combine) -> Self:
        """With its default options."""
        return cls(combine, 1.0) if combine == "lcb" else cls(combine)

    def __call__(self, values: Sequence[float], stds: Sequence[float | None], distance: float = 0.0) -> float:
        """`stds` are the uncertainties that the members report for their own values, but for that of `distance`."""
        if self.combine == "lcb":
            return fmean(values) - self.penalty * math.hypot(stdev(values), distance)
        if self.combine == "worst":
            return min(values)
        if self.combine == "brme":
            known = [std for std in stds if std is not None]
            nominal = values[known.index(min(known)) if len(known) == len(values) else 0]
            return self.nominal_weight * nominal + (1 - self.nominal_weight) * min(values)
        return fmean(values) - (self.penalty * variance(values) if self.combine == "uwo" else 0.0)


class Ensemble(Combination):
    """A score's `parts` hold each member's raw value, and its `std` their standard deviation on the common scale.

    Members' distance from their training data adds to `std`, as they may agree on a response that none has seen.
    """

    def __init__(self, members: Sequence[Reward], rule: Rule) -> None:
        super().__init__(members)
        self.name = "ensemble"
        self.rule = rule
        self.std_is_distance = False
        self.quorum = rule.quorum or len(members)
        self.scales: list[Scale] = [(0.0, 1.0)] * len(members)
        #: If there are any, each member's value is taken relative to its mean value for them.
        self.baselines: Baselines | None = None
        self.failures: Counter[str] = Counter()
        reads = [member.reads for member in members]
        self.reads = None if None in reads else tuple(sorted({name for names in reads for name in names or ()}))

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        if self.baselines is None:
            return super().score(samples)
        return [score for [score] in self.score_groups([[sample] for sample in samples])]

    def member_scores(self, groups: Groups) -> list[list[Sequence[Score]]]:
        scored = self.uncentred_scores(groups)
        if self.baselines is None:
            return scored
        baselines = self.baselines.values(list(chain.from_iterable(groups)), self.uncentred_scores, self.reads)
        return regroup(list(map(self._centred, chain.from_iterable(scored), baselines)), groups)

    def uncentred_scores(self, groups: Groups) -> list[list[Sequence[Score]]]:
        return super().member_scores(groups)

    def _centred(self, scores: Sequence[Score], baselines: list[list[float]] | str) -> Sequence[Score]:
        if isinstance(baselines, str):
            return [Score(None, baselines)] * len(scores)
        levels = map(fmean, zip(*baselines, strict=True))
        return [
            score if score.value is None else replace(score, value=score.value - level)
            for score, level in zip(scores, levels, strict=True)
        ]

    def _shared_distance(self, scores: Sequence[Score]) -> list[float]:
        """For members that share one trunk, its distance on the common scale."""
        return []

    def combine(self, scores: Sequence[Score]) -> Score:
        self.failures.update(label for label, score in zip(self.labels, scores, strict=True) if score.value is None)
        values = []
        own_stds = []
        distances = self._shared_distance(scores)
        for member, score, (mean, scale) in zip(self.members, scores, self.scales, strict=True):
            if score.value is not None:
                std = score.std and score.std / scale
                values.append((score.value - mean) / scale)
                own_stds.append(None if member.std_is_distance else std)
                distances += [std] if member.std_is_distance and std is not None else []
        if len(values) < self.quorum:
            return self._joined(scores, None)
        distance = fmean(distances) if distances else 0.0
        std = math.hypot(stdev(values), distance) if len(values) > 1 else distance if distances else None
        return self._joined(scores, self.rule(values, own_stds, distance), std=std, spans=self._spans(scores))

    def describe(self) -> dict[str, Any]:
        rule = asdict(self.rule) | {"quorum": self.quorum}
        rule |= {"baselines": self.baselines.described} if self.baselines else {}
        return {**super().describe(), **rule, "scales": self.scales, "failures": dict(self.failures)}

    def measure(self, member_scores: Iterable[Sequence[Sequence[Score]]]) -> None:
        """Set each member's scale from its scores on reference responses, given for each sample of each group."""
        scores = [sample_scores for group in member_scores for sample_scores in group]
        for n, label in enumerate(self.labels):
            values = [value for sample_scores in scores if (value := sample_scores[n].value) is not None]
            if len(set(values)) < 2:
                raise InputError(
                    f"{label} gives no two reference responses different scores, so it has no scale. "
                    "Give rows with both good and bad responses."
                )
            if len(values) < len(scores):
                log.warning(f"{label} failed on {len(scores) - len(values):,} of {len(scores):,} reference responses")
            self.scales[n] = fmean(values), pstdev(values)

    def use_default_scales(self) -> None:
        """Without reference rows, use each member's scale from its training, or else from its bounds."""
        ranges = [(0.0, 1.0) if member.relative else member.bounds for member in self.members]
        if len(set(ranges)) == 1 and ranges[0]:
            return
        unknown = []
        for n, (member, bounds) in enumerate(zip(self.members, ranges, strict=True)):
            mean, std = (getattr(member, name, None) for name in ("mean", "scale"))
            if isinstance(mean, float) and isinstance(std, float):
                self.scales[n] = mean, std
            elif bounds:
                self.scales[n] = fmean(bounds), (bounds[1] - bounds[0]) / 2
            else:
                unknown.append(self.labels[n])
        if unknown:
            log.warning(
                f"the scale of {', '.join(unknown)} is not known, so the ensemble takes such values as they are. "
                "Give it `reference` rows, or save its scales with rewardkit calibrate"
            )

    def _spans(self, scores: Sequence[Score]) -> list[Span]:
        """The step rewards, combined by the same rule. Empty unless the members found the same steps."""
        member_spans = [score.spans for score in scores if score.spans and score.value is not None]
        if len({tuple((span.start, span.end) for span in spans) for spans in member_spans}) != 1:
            return []
        if len(member_spans) == 1:
            return list(member_spans[0])
        return [
            Span(step[0].start, step[0].end, self.rule([span.reward for span in step], [None] * len(step)))
            for step in zip(*member_spans, strict=True)
        ]

    def _win_probability(self, margin: float) -> float:
        return fmean(
            win_probability(member, margin * std) for member, (_, std) in zip(self.members, self.scales, strict=True)
        )


Join = Callable[[Rule], Ensemble]
