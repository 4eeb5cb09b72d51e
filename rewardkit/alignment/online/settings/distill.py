"""The settings of on-policy distillation."""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from rewardkit.alignment.online.settings.shared import OnlineSettings
from rewardkit.core.settings import with_default
from rewardkit.engine.settings import EpochSettings


class DistillSettings(OnlineSettings, EpochSettings):
    """On-policy distillation: match a teacher's whole distribution at each token of the policy's own responses."""

    trainer: ClassVar[str] = "rewardkit.alignment.online.distill:DistillTrainer"
    algorithm_class: ClassVar[Any] = "rewardkit.alignment.online.distill:Distill"
    needs_reward: ClassVar[bool] = False
    teacher: Any = Field(description="The language model to learn from. It must have the policy's vocabulary.")
    jsd_beta: float = Field(
        1.0,
        ge=0,
        le=1,
        description="GKD's beta: 1 is KL(policy || teacher), 0 is KL(teacher || policy), and in between is the "
        "generalised Jensen-Shannon divergence.",
    )
    reward: Any = Field(None, description="Only measured. By default minus a response's loss, which costs a pass.")
    group_size: int = with_default(OnlineSettings, "group_size", 1)

    @model_validator(mode="after")
    def _has_one_turn(self) -> Self:
        if self.has_episodes:
            raise ValueError("distillation is for single turns, so it takes no `environment` or `tools`.")
        return self

    @property
    def teachers(self) -> list[Any]:
        """In the order in which `Distill.token_losses` gets their distributions."""
        return [self.teacher]

    @property
    def updates_once(self) -> bool:
        """The loss reads no old log-probs, however many updates there are."""
        return True
