"""The hooks with which an algorithm guides its rollouts, and what a run must plan for if it overrides them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.types import Content
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.rollouts.settings import RolloutSettings
from rewardkit.rollouts.trajectory import Group, Trajectory


class Task(NamedTuple):
    """A prompt for the next step. It keeps the columns of the row that it was derived from."""

    #: A key of the settings' `task_kinds`.
    kind: str
    #: The task's prompt, as text or as a list of messages.
    prompt: Content
    #: None keeps the row's.
    reference: Any = None


class Guide:
    """A step may be taken again, so a hook changes no lasting state. Only `step_prompts` may talk to other processes.

    Each `random` belongs to one prompt in one step, whichever process has it.
    """

    def step_prompts(self, prompts: list[EncodedRow]) -> list[EncodedRow]:
        """The prompts to sample, in place of the step's rows. Every process gets the same, and must return the same."""
        return prompts

    def hinted_prompts(self, prompt: EncodedRow, random: np.random.Generator) -> Sequence[Content]:
        """Prompts with a hint, under each of which one response of the group is sampled. One must be left without."""
        return []

    def retry_prompts(self, group: Group, random: np.random.Generator) -> Sequence[Content]:
        """For a scored group: up to `group_size` prompts, under each of which one further response is sampled."""
        return []

    def kept_retries(self, retries: Sequence[Trajectory]) -> Sequence[Trajectory]:
        """Which of a group's scored retries join it."""
        return retries

    def derive_tasks(self, group: Group, random: np.random.Generator) -> Sequence[Task]:
        """Tasks for the next step, from a scored group. None are derived from a task's own group."""
        return []


@dataclass(frozen=True)
class Guidance:
    """Which hooks an algorithm overrides."""

    changes_prompts: bool = False
    has_hints: bool = False
    has_retries: bool = False
    has_tasks: bool = False
    #: The most prompts that a step gains, tasks included.
    added_prompts: int = 0
    #: Of the kinds of task that the run's reward does not score.
    task_rewards: Mapping[str, RewardBuilder] = field(default_factory=dict)

    @classmethod
    def of(cls, algorithm: type[Guide], settings: RolloutSettings) -> Self:
        hooks = ("step_prompts", "hinted_prompts", "retry_prompts", "derive_tasks")
        changes_prompts, *others = (getattr(algorithm, hook) is not getattr(Guide, hook) for hook in hooks)
        has_hints, has_retries, has_tasks = others
        kinds = settings.task_kinds
        if has_tasks != bool(kinds):
            raise InputError("`derive_tasks` and the settings' `task_kinds` go together. Define both, or neither.")
        conflicts = {
            "`max_staleness`, which samples a batch before the algorithm has seen it": settings.staleness,
            "`max_refills`, whose further prompts would skip its hooks": settings.refills,
            "`environment` or `tools`": any(others) and settings.has_episodes,
            "opponents, against which each response is scored": any(others) and settings.opponents,
            "`top_p` or `top_k`: they may rule out, under the plain prompt, a token that was sampled under another": (
                (has_hints or has_retries) and settings.masks_vocabulary
            ),
        }
        for conflict, applies in conflicts.items():
            if applies and (changes_prompts or any(others)):
                raise InputError(f"{algorithm.__name__} guides its rollouts, so it takes no {conflict}. Remove that.")
        added_prompts = settings.added_prompts + sum(kind.per_step for kind in kinds.values())
        rewards = {name: reward_builder(kind.reward) for name, kind in kinds.items() if kind.reward is not None}
        return cls(changes_prompts, has_hints, has_retries, has_tasks, added_prompts, rewards)

    @property
    def is_used(self) -> bool:
        return self.trains_on_new_prompts or self.has_hints or self.has_retries

    @property
    def trains_on_new_prompts(self) -> bool:
        return self.changes_prompts or self.has_tasks
