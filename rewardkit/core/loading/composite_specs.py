"""The specs of rewards that combine others: a sum, a gate, and one reward for each task."""

from typing import Any

from pydantic import Field

from rewardkit.core.combinators import ByTask, gate
from rewardkit.core.errors import InputError
from rewardkit.core.loading.functions import constant
from rewardkit.core.loading.specs import Builder, Origin, RewardBuilder, Spec, reward_builder
from rewardkit.core.reward import Sum


class SumSpec(Spec):
    """The weighted sum of several rewards."""

    members: list[Any] = Field(min_length=1, description="The specs of the rewards to add up.")
    weights: list[float] | None = Field(None, description="A weight for each member, 1 by default.")

    def builder(self, origin: Origin) -> Builder:
        weights = [1.0] * len(self.members) if self.weights is None else self.weights
        if len(weights) != len(self.members):
            raise InputError(f"a sum has {len(self.members)} members and {len(weights)} weights. Give one for each.")
        members = [reward_builder(member, origin) for member in self.members]
        return lambda: Sum([build() for build in members], weights)


class GateSpec(Spec):
    """A reward for responses that pass every check, and a fixed value for the rest."""

    reward: Any = Field(description="The spec of the reward for responses that pass.")
    must_pass: list[Any] = Field(min_length=1, description="The specs of the checks that a response must pass.")
    otherwise: float = Field(description="The value of a response that fails a check.")
    threshold: float | None = Field(
        None, description="The lowest score that passes a check, in place of the middle of the check's range."
    )

    def builder(self, origin: Origin) -> Builder:
        reward = reward_builder(self.reward, origin)
        checks = [reward_builder(check, origin) for check in self.must_pass]
        return lambda: gate(
            reward(), must_pass=[build() for build in checks], otherwise=self.otherwise, threshold=self.threshold
        )


class ByTaskSpec(Spec):
    """Scores each row with the reward for its task."""

    rewards: dict[str | bool | int, Any] = Field(
        min_length=1, description="A spec, or a constant value, for each task."
    )
    column: str = Field("task", description="The column that names a row's task.")
    otherwise: Any = Field(None, description="The spec or constant value for tasks that `rewards` does not list.")

    def builder(self, origin: Origin) -> Builder:
        rewards = {str(task): _builder_or_constant(spec, origin) for task, spec in self.rewards.items()}
        default = None if self.otherwise is None else _builder_or_constant(self.otherwise, origin)
        return lambda: ByTask(
            {task: build() for task, build in rewards.items()}, self.column, default() if default else None
        )


def _builder_or_constant(spec: Any, origin: Origin) -> RewardBuilder:
    """A number stands for a constant reward, for a task that has no judge to pass."""
    return reward_builder(constant(spec) if isinstance(spec, int | float) else spec, origin)
