"""The interface that every source of reward answers, and the sums that its operators make."""

import math
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import Any

from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.joining import distinct, joined_critiques, regroup
from rewardkit.core.margins import credit
from rewardkit.core.types import Content, Sample, Score, Verdict

Groups = Sequence[Sequence[Sample]]
Pairs = Sequence[tuple[Sample, Sample]]
#: The `reason` of a function with TRL's signature that returned None, which there means "not my kind of row".
NOT_APPLICABLE = "the function returned None for this row"
#: What a reward's repr shows of its description.
_SHOWN_KEYS = ("model", "reference", "metric", "servers", "mode", "combine", "aggregate", "method", "appeal")
#: The parts of an address that may hold a key: the user and password, and the query.
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|[?#].*")
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


class Reward(ABC):
    """Subclass this and write `score`."""

    #: True when a score means something only beside the others of its group.
    relative: bool = False
    #: The lowest and highest value, where they are known.
    bounds: tuple[float, float] | None = None
    #: "backward" or "forward", if the values hold a correction for a verifier's noise.
    correction: str | None = None
    #: The columns of `Sample.meta` that a score depends on, where they are known.
    reads: tuple[str, ...] | None = None
    #: True when `std` measures distance from a model's training data, which says nothing of how good the model is.
    std_is_distance: bool = False
    #: True when it is known that no score will have a `std`.
    lacks_std: bool = False
    _name: str | None = None
    #: What a plug-in's spec gave it, for its fingerprint.
    _plugin_options: Mapping[str, Any] = {}

    @property
    def name(self) -> str:
        """What this reward is called in `parts` and in reports."""
        return self._name or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @abstractmethod
    def score(self, samples: Sequence[Sample]) -> list[Score]:
        """One score for each sample, in order."""

    async def ascore(self, samples: Sequence[Sample]) -> list[Score]:
        """`score`, without blocking the event loop."""
        import asyncio

        return await asyncio.to_thread(self.score, samples)

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        """Score groups of responses that each share a prompt. Trainers call this."""
        samples = [sample for group in groups for sample in group]
        return regroup(checked_scores(self, self.score(samples), len(samples)), groups)

    def compare(self, pairs: Pairs) -> list[Verdict]:
        """For each pair, the probability that the first wins."""
        return [
            failed_verdict(first, second)
            if first.value is None or second.value is None
            else Verdict(
                self._win_probability(first.value - second.value), truncated=first.truncated or second.truncated
            )
            for first, second in score_groups(self, pairs)
        ]

    def describe(self) -> dict[str, Any]:
        """The settings that a reader of a report needs to reproduce these scores."""
        return {"name": self.name}

    def _win_probability(self, margin: float) -> float:
        return credit(margin)

    def __call__(
        self, prompts: Sequence[Content], responses: Sequence[Content], references: Sequence[Any] | None = None
    ) -> list[float | None]:
        """The value of each response, or None where scoring failed: `reward(["2+2?"], ["4"])`."""
        columns = [prompts, responses, [None] * len(prompts) if references is None else references]
        if any(isinstance(column, str) or len(column) != len(prompts) for column in columns):
            raise InputError("a reward is called with lists of equal length, such as reward(['2+2?'], ['4'])")
        samples = [Sample(*values) for values in zip(*columns, strict=True)]
        return [score.value for score in checked_scores(self, self.score(samples), len(samples))]

    def __add__(self, other: "Reward | float") -> "Reward":
        if isinstance(other, Reward):
            return Sum([self, other], [1.0, 1.0])
        return Sum([self], [1.0], offset=float(other)) if isinstance(other, Real) else NotImplemented

    def __mul__(self, weight: float) -> "Reward":
        return Sum([self], [float(weight)]) if isinstance(weight, Real) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Reward":
        return self * -1.0

    def __sub__(self, other: "Reward | float") -> "Reward":
        return self + -other

    def __rsub__(self, other: float) -> "Reward":
        return -self + other

    def __truediv__(self, divisor: float) -> "Reward":
        return self * (1 / divisor)

    def __repr__(self) -> str:
        return f"<Reward {self._expression()}>"

    def _expression(self) -> str:
        """The name, and in brackets the rewards inside and the options that tell this reward from its like."""
        arguments = [*self._inner_expressions(), *keyword_texts(self._shown_options())]
        if len(arguments) == 1 and arguments[0].partition("(")[0] == self.name:  # a wrapper that took its name
            return arguments[0]
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name

    def _inner_expressions(self) -> list[str]:
        inner = vars(self).get("reward")
        return [inner._expression()] if isinstance(inner, Reward) else []

    def _shown_options(self) -> Mapping[str, Any]:
        """Only listed keys, and none of a user's class, whose description may hold a secret or be slow to make."""
        described = self.describe() if type(self).__module__.startswith("rewardkit.") else {}
        return {key: described[key] for key in _SHOWN_KEYS if described.get(key) not in (None, False, self.name)}


class GroupReward(Reward):
    """A reward whose subclass writes `score_groups`. A single sample is scored as a group of one."""

    @abstractmethod
    def score_groups(self, groups: Groups) -> list[list[Score]]: ...

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [score for [score] in self.score_groups([[sample] for sample in samples])]


class Composite(Reward):
    """A reward made of other rewards, its `members`."""

    def __init__(self, members: Sequence[Reward]) -> None:
        if not members or not all(isinstance(member, Reward) for member in members):
            raise InputError("rewards are combined with other rewards: pass each one through rewardkit.load first")
        self.members = list(members)
        self.relative = any(member.relative for member in members)
        self.correction = next((member.correction for member in members if member.correction), None)
        self.std_is_distance = any(member.std_is_distance for member in members)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "members": [member.describe() for member in self.members]}

    def _inner_expressions(self) -> list[str]:
        return [member._expression() for member in self.members]


class Combination(Composite):
    """Every member scores every sample, and `combine` makes one score of theirs."""

    def __init__(self, members: Sequence[Reward]) -> None:
        super().__init__(members)
        self.labels = distinct([member.name for member in members])

    @abstractmethod
    def combine(self, scores: Sequence[Score]) -> Score:
        """One sample's score from its members' scores."""

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        by_member = [checked_scores(member, member.score(samples), len(samples)) for member in self.members]
        return [self.combine(scores) for scores in zip(*by_member, strict=True)]

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        return [list(map(self.combine, group)) for group in self.member_scores(groups)]

    def member_scores(self, groups: Groups) -> list[list[Sequence[Score]]]:
        """For each sample of each group, its members' scores."""
        by_member = [score_groups(member, groups) for member in self.members]
        return [list(zip(*group, strict=True)) for group in zip(*by_member, strict=True)]

    def _joined(self, scores: Sequence[Score], value: float | None, **fields: Any) -> Score:
        """A score of `value` that carries the members' parts, critiques and failures."""
        parts: dict[str, float | None] = {}
        labelled = list(zip(self.labels[: len(scores)], scores, strict=True))
        for label, score in labelled:
            parts[label] = score.value
            parts.update({f"{label}/{name}": part for name, part in score.parts.items()})
        failures = [f"{label}: {score.reason}" for label, score in labelled if score.value is None]
        return Score(
            value,
            reason="; ".join(failures) if value is None else None,
            parts=parts,
            critique=joined_critiques(score.critique for score in scores),
            truncated=any(score.truncated for score in scores),
            response_fault=value is None and any(score.response_fault for score in scores),
            **fields,
        )


class Sum(Combination):
    """offset + sum(weight * value). Its `std` treats the members' errors as independent."""

    def __init__(self, members: Sequence[Reward], weights: Sequence[float], offset: float = 0.0) -> None:
        terms: list[tuple[Reward, float]] = []
        for member, weight in zip(members, weights, strict=True):
            # `a + b + c` should have three parts, not two. A sum that has a name stays one part.
            if isinstance(member, Sum) and member._name is None:
                terms += [(inner, weight * scale) for inner, scale in zip(member.members, member.weights, strict=True)]
                offset += weight * member.offset
            else:
                terms.append((member, weight))
        super().__init__([member for member, _ in terms])
        self.weights: list[float] = [weight for _, weight in terms]
        self.offset: float = offset
        if not all(map(math.isfinite, [*self.weights, offset])):
            raise InputError(f"a sum's weights must be finite, not {self.weights}")

    def combine(self, scores: Sequence[Score]) -> Score:
        weighted = list(zip(self.weights, scores, strict=True))
        terms = [weight * score.value for weight, score in weighted if score.value is not None]
        if not terms or any(score.value is None and score.reason != NOT_APPLICABLE for score in scores):
            return self._joined(scores, None)
        stds = [weight * score.std for weight, score in weighted if score.std is not None]
        spans = [replace(span, reward=weight * span.reward) for weight, score in weighted for span in score.spans]
        std = math.hypot(*stds) if stds else None
        return self._joined(scores, sum(terms) + self.offset, std=std, spans=tuple(spans))

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "weights": self.weights, "offset": self.offset}

    def _expression(self) -> str:
        terms = [
            (weight, text if abs(weight) == 1 else f"{abs(weight):g} * {text}")
            for weight, text in zip(self.weights, self._inner_expressions(), strict=True)
        ]
        terms += [(self.offset, f"{abs(self.offset):g}")] * bool(self.offset)
        signed = " ".join(f"{'-' if weight < 0 else '+'} {text}" for weight, text in terms)
        formula = signed.removeprefix("+ ") if terms[0][0] >= 0 else f"-{signed[2:]}"
        return f"{self._name}({formula})" if self._name else formula


def keyword_texts(options: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_SHORT.repr(_without_credentials(value))}" for key, value in options.items()]


def _without_credentials(value: Any) -> Any:
    """Before it is shortened, which could hide where a password begins."""
    if isinstance(value, list | tuple):
        return list(map(_without_credentials, value))
    return _CREDENTIALS.sub("", value) if isinstance(value, str) and "://" in value else value


def failed_verdict(first: Score, second: Score) -> Verdict:
    """The verdict on two responses of which at least one has no score."""
    failure = first if first.value is None else second
    return Verdict(None, failure.reason, response_fault=failure.response_fault)


def refuse_comparators(reward: Reward, caller: str) -> None:
    if reward.relative:
        raise InputError(f"{reward.name} compares responses, and {caller} scores each alone. Give another reward.")


def passes(reward: Reward, value: float) -> bool:
    """Whether a value lies in the upper half of the reward's range, which is 0 to 1 unless it says otherwise."""
    return value > fmean(reward.bounds or (0, 1))


def win_probability(reward: Reward, margin: float) -> float:
    """The probability of winning that the reward gives to a response whose score leads by `margin`."""
    return reward._win_probability(margin)


def checked_scores(reward: Reward, scores: Sequence[Score], expected: int) -> list[Score]:
    if not isinstance(scores, Sized):
        raise ScoringError(f"{reward.name} must return a list of Score, not {scores!r:.60}")
    if len(scores) != expected:
        raise ScoringError(f"{reward.name} returned {len(scores)} scores for {expected} samples")
    if not all(isinstance(score, Score) for score in scores):
        raise ScoringError(f"{reward.name} must return a list of Score: wrap each number as rewardkit.Score(value)")
    return list(scores)


def score_groups(reward: Reward, groups: Groups) -> list[list[Score]]:
    """Call `reward.score_groups` and check the result's shape, as a user's class may have overridden it."""
    scored = reward.score_groups(groups) if groups else []
    if len(scored) != len(groups):
        raise ScoringError(f"{reward.name} returned {len(scored)} groups of scores for {len(groups)} groups")
    return [checked_scores(reward, scores, len(group)) for scores, group in zip(scored, groups, strict=True)]
