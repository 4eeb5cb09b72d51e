"""Building a reward without its weights or its judges' generators, to see what it is made of."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from rewardkit.core.reward import Groups, Reward
from rewardkit.core.types import Sample, Score


@dataclass
class LeftOut:
    """What a build without weights has skipped."""

    #: The names of the rewards that would load weights.
    models: list[str] = field(default_factory=list)
    #: The names of the rewards whose server a dry run does not contact.
    servers: list[str] = field(default_factory=list)
    #: What would be scored at load, such as an ensemble's reference rows.
    scoring: list[tuple[Reward, Groups]] = field(default_factory=list)


#: Set during a build without weights.
left_out: ContextVar[LeftOut | None] = ContextVar("left_out", default=None)


class Unloaded(Reward):
    """A placeholder for a reward that was not loaded. It fails every sample."""

    def __init__(self, name: str) -> None:
        self.name = name

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [Score(None)] * len(samples)
