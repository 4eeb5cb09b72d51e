"""The three functions in which searches differ, and their defaults."""

import math
from collections.abc import Callable
from numbers import Real
from statistics import fmean
from typing import Any

from rewardkit.core.errors import InputError
from rewardkit.core.loading.registry import Registry
from rewardkit.rollouts.search.settings import SearchSettings
from rewardkit.rollouts.search.tree import SearchNode


def puct(node: SearchNode, exploration: float) -> float:
    assert node.parent
    return node.value + exploration * node.prior * math.sqrt(node.parent.visits) / (1 + node.visits)


def score(node: SearchNode) -> float | None:
    """The mean over its rollouts, or else the verifier's verdict, or else the guiding reward's score."""
    if node.rollouts:
        return fmean(score(rollout) or 0.0 for rollout in node.rollouts)
    return node.score if node.outcome is None else node.outcome


def mean(node: SearchNode) -> float:
    return node.total / node.visits


_RULES: dict[str, Registry[Any]] = {
    "select": Registry("selection rule", "rewardkit.search_selections", {"puct": puct}),
    "evaluate": Registry("evaluation rule", "rewardkit.search_evaluations", {"score": score}),
    "backup": Registry("backup rule", "rewardkit.search_backups", {"mean": mean}),
}


class Rules:
    """The functions that the settings name."""

    def __init__(self, settings: SearchSettings) -> None:
        self.functions: dict[str, Callable[..., Any]] = {
            name: registry.resolve(getattr(settings, name)) for name, registry in _RULES.items()
        }

    def apply(self, name: str, *arguments: Any) -> float:
        number = self.functions[name](*arguments)
        if not isinstance(number, Real) or math.isnan(number) or (math.isinf(number) and name != "select"):
            raise InputError(f"the search's `{name}` returned {number!r:.40}. Make it return a number.")
        return float(number)
