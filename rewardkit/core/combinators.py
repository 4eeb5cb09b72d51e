"""Rewards made of other rewards."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.joining import distinct, joined_critiques
from rewardkit.core.reward import GroupReward, Groups, Reward, checked_scores, passes, score_groups
from rewardkit.core.types import Sample, Score

DEFAULT_THRESHOLD = 0.5


class Composite(Reward):
    def __init__(self, members: Sequence[Reward]) -> None:
        if not members or not all(isinstance(member, Reward) for member in members):
            raise InputError("rewards are combined with other rewards: pass each one through rewardkit.load first")
        self.members = list(members)
        self.relative = any(member.relative for member in members)
        self.correction = next((member.correction for member in members if member.correction), None)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "members": [member.describe() for member in self.members]}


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
        return [list(map(self.combine, group)) for group in self.hear(groups)]

    def hear(self, groups: Groups) -> list[list[Sequence[Score]]]:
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
        if len(terms) < len(scores):
            return self._joined(scores, None)
        stds = [weight * score.std for weight, score in weighted if score.std is not None]
        spans = [replace(span, reward=weight * span.reward) for weight, score in weighted for span in score.spans]
        std = math.hypot(*stds) if stds else None
        return self._joined(scores, sum(terms) + self.offset, std=std, spans=tuple(spans))

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "weights": self.weights, "offset": self.offset}


class Gate(Combination):
    def __init__(self, reward: Reward, must_pass: Sequence[Reward], otherwise: float, threshold: float | None) -> None:
        super().__init__([reward, *must_pass])
        if not must_pass or not math.isfinite(otherwise):
            raise InputError("a gate needs at least one reward in must_pass, and a finite number for otherwise")
        self.otherwise = float(otherwise)
        self.threshold = threshold

    def combine(self, scores: Sequence[Score]) -> Score:
        main, *checks = scores
        results = [
            self._passes(check, score.value)
            for check, score in zip(self.members[1:], checks, strict=True)
            if score.value is not None
        ]
        # One failed check decides it, so a response gains nothing by leaving another unscored.
        if not all(results):
            return self._joined(scores, self.otherwise)
        if len(results) < len(checks):
            return self._joined(scores, None)
        if main.value is not None and main.value <= self.otherwise:
            raise ScoringError(
                f"a response passed the gate and scored {main.value:g}, but failing it earns {self.otherwise:g}, so a "
                "policy would learn to fail. Set `otherwise` below every passing score."
            )
        return self._joined(scores, main.value, std=main.std, spans=main.spans)

    def describe(self) -> dict[str, Any]:
        is_default = self.threshold is None and all(check.bounds in (None, (0, 1)) for check in self.members[1:])
        threshold = DEFAULT_THRESHOLD if is_default else self.threshold
        return {**super().describe(), "otherwise": self.otherwise, "threshold": threshold}

    def _passes(self, check: Reward, value: float) -> bool:
        """A fixed 0.5 would pass every rating of 1 to 5, and a tool call with the right name and no right argument."""
        if self.threshold is None and check.bounds:
            return passes(check, value)
        return value >= (DEFAULT_THRESHOLD if self.threshold is None else self.threshold)


class ByTask(Composite, GroupReward):
    """Each row goes to the reward of the task that its `column` names."""

    def __init__(self, rewards: Mapping[str, Reward], column: str, otherwise: Reward | None) -> None:
        super().__init__([*rewards.values(), *([otherwise] if otherwise else [])])
        self.rewards = rewards
        self.column = column
        self.otherwise = otherwise
        self.name = "by task"
        ranges = {member.bounds for member in self.members}
        self.bounds = ranges.pop() if len(ranges) == 1 else None

    def score_groups(self, groups: Groups) -> list[list[Score]]:
        indices_by_task: dict[str | None, list[int]] = {}
        for index, group in enumerate(groups):
            cell = group[0].meta.get(self.column) if group else None
            if isinstance(cell, float) and cell.is_integer():
                cell = int(cell)  # a table with gaps turns task 1 into 1.0
            indices_by_task.setdefault(None if cell is None else str(cell), []).append(index)
        scored: dict[int, list[Score]] = {}
        for task, indices in indices_by_task.items():
            batch = [groups[index] for index in indices]
            if task is not None and (reward := self.rewards.get(task, self.otherwise)):
                task_scores = [[_prefixed(task, score) for score in group] for group in score_groups(reward, batch)]
            else:
                reason = f"`{self.column}` is {task}, which has no reward. Add one, or give `otherwise`"
                reason = f"the row has no `{self.column}`. Add it, or set `column`" if task is None else reason
                task_scores = [[Score(None, reason)] * len(group) for group in batch]
            scored.update(zip(indices, task_scores, strict=True))
        return [scored[index] for index in range(len(groups))]

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "column": self.column, "tasks": list(self.rewards)}


def _prefixed(task: str, score: Score) -> Score:
    parts = {f"{task}/{name}": part for name, part in score.parts.items()}
    return replace(score, parts={task: score.value} | parts)


def gate(reward: Reward, *, must_pass: Sequence[Reward], otherwise: float, threshold: float | None = None) -> Reward:
    """`reward` for responses that pass every check, and `otherwise` for the rest.

    To pass is to score at least `threshold`. By default it is to score above the middle of the check's own range, or
    at least 0.5 if it has none.
    """
    return Gate(reward, [must_pass] if isinstance(must_pass, Reward) else must_pass, otherwise, threshold)
