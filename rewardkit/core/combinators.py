"""Rewards that choose among their members: a gate, and one reward for each task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.reward import Combination, Composite, GroupReward, Groups, Reward, passes, score_groups
from rewardkit.core.types import Score

DEFAULT_THRESHOLD = 0.5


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

    def _expression(self) -> str:
        main, *checks = self._inner_expressions()
        threshold = "" if self.threshold is None else f", threshold={self.threshold:g}"
        return (
            f"{self._name or 'gate'}({main}, must_pass=[{', '.join(checks)}], otherwise={self.otherwise:g}{threshold})"
        )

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

    def _inner_expressions(self) -> list[str]:
        tasks = [*self.rewards, "otherwise"]
        return [f"{task}: {text}" for task, text in zip(tasks, super()._inner_expressions(), strict=False)]


def _prefixed(task: str, score: Score) -> Score:
    parts = {f"{task}/{name}": part for name, part in score.parts.items()}
    return replace(score, parts={task: score.value} | parts)


def gate(reward: Reward, *, must_pass: Sequence[Reward], otherwise: float, threshold: float | None = None) -> Reward:
    """`reward` for responses that pass every check, and `otherwise` for the rest.

    To pass is to score at least `threshold`. By default it is to score above the middle of the check's own range, or
    at least 0.5 if it has none.
    """
    return Gate(reward, [must_pass] if isinstance(must_pass, Reward) else must_pass, otherwise, threshold)
