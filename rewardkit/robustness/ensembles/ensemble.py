"""Several rewards on one scale, joined so that what they disagree on earns less."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, pstdev, stdev, variance
from typing import Any, Literal

from rewardkit.core.combinators import Combination
from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward, win_probability
from rewardkit.core.types import Score, Span

Combine = Literal["mean", "worst", "uwo", "brme"]
#: A member's mean and deviation.
Scale = tuple[float, float]


@dataclass(frozen=True)
class Rule:
    combine: Combine = "mean"
    penalty: float = 0.5
    nominal_weight: float = 0.5
    quorum: int | None = None

    def __call__(self, values: Sequence[float], doubts: Sequence[float | None]) -> float:
        """`doubts` are the members' own deviations."""
        if self.combine == "worst":
            return min(values)
        if self.combine == "brme":
            known = [doubt for doubt in doubts if doubt is not None]
            nominal = values[known.index(min(known)) if len(known) == len(values) else 0]
            return self.nominal_weight * nominal + (1 - self.nominal_weight) * min(values)
        return fmean(values) - (self.penalty * variance(values) if self.combine == "uwo" else 0.0)


class Ensemble(Combination):
    """`parts` holds each member's own value, and `std` their deviation on the common scale."""

    def __init__(self, members: Sequence[Reward], rule: Rule) -> None:
        super().__init__(members)
        self.name = "ensemble"
        self.rule = rule
        self.quorum = rule.quorum or len(members)
        self.scales: list[Scale] = [(0.0, 1.0)] * len(members)
        self.failures: Counter[str] = Counter()
        reads = [member.reads for member in members]
        self.reads = None if None in reads else tuple(sorted({name for own in reads for name in own or ()}))

    def combine(self, scores: Sequence[Score]) -> Score:
        self.failures.update(label for label, it in zip(self.labels, scores, strict=True) if it.value is None)
        heard = [
            ((score.value - mean) / deviation, score.std and score.std / deviation)
            for score, (mean, deviation) in zip(scores, self.scales, strict=True)
            if score.value is not None
        ]
        if len(heard) < self.quorum:
            return self._joined(scores, None)
        values, doubts = zip(*heard, strict=True)
        std = stdev(values) if len(values) > 1 else None
        return self._joined(scores, self.rule(values, doubts), std=std, spans=self._spans(scores))

    def describe(self) -> dict[str, Any]:
        rule = asdict(self.rule) | {"quorum": self.quorum}
        return {**super().describe(), **rule, "scales": self.scales, "failures": dict(self.failures)}

    def measure(self, heard: Iterable[Sequence[Sequence[Score]]]) -> None:
        """Set the scales from what `hear` gave for reference responses."""
        scores = [own for group in heard for own in group]
        for n, label in enumerate(self.labels):
            values = [value for own in scores if (value := own[n].value) is not None]
            if len(set(values)) < 2:
                raise InputError(
                    f"{label} gives no two reference responses different scores, so it has no scale. "
                    "Give rows with both good and bad responses."
                )
            if len(values) < len(scores):
                log.warning(f"{label} failed on {len(scores) - len(values):,} of {len(scores):,} reference responses")
            self.scales[n] = fmean(values), pstdev(values)

    def take_own_scales(self) -> None:
        """Without reference rows: as each member was measured in training, or else by its range."""
        ranges = [(0.0, 1.0) if member.relative else member.bounds for member in self.members]
        if len(set(ranges)) == 1 and ranges[0]:
            return
        unknown = []
        for n, (member, ends) in enumerate(zip(self.members, ranges, strict=True)):
            mean, deviation = (getattr(member, name, None) for name in ("mean", "scale"))
            if isinstance(mean, float) and isinstance(deviation, float):
                self.scales[n] = mean, deviation
            elif ends:
                self.scales[n] = fmean(ends), (ends[1] - ends[0]) / 2
            else:
                unknown.append(self.labels[n])
        if unknown:
            log.warning(
                f"the scale of {', '.join(unknown)} is not known, so the ensemble takes such values as they are. "
                "Give it `reference` rows, or save its scales with rewardkit calibrate"
            )

    def _spans(self, scores: Sequence[Score]) -> list[Span]:
        """The members that judge steps must have found the same ones."""
        givers = [score.spans for score in scores if score.spans and score.value is not None]
        if len({tuple((span.start, span.end) for span in own) for own in givers}) != 1:
            return []
        if len(givers) == 1:
            return list(givers[0])
        return [
            Span(step[0].start, step[0].end, self.rule([span.reward for span in step], [None] * len(step)))
            for step in zip(*givers, strict=True)
        ]

    def _win_probability(self, gap: float) -> float:
        return fmean(win_probability(it, gap * own[1]) for it, own in zip(self.members, self.scales, strict=True))


Join = Callable[[Rule], Ensemble]
