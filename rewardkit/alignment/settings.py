"""What the settings of all `align` algorithms share. Each has its own class, with only the settings that it uses."""

from typing import Any, ClassVar

from pydantic import Field

from rewardkit.alignment.plugins import BoundFunction, Choice
from rewardkit.core.console import log
from rewardkit.engine.settings import Saving, TrainSettings

BETA_HELP = "The KL weight: higher keeps the policy nearer its start."
PAIR_LOSS_HELP = "The loss on each pair: dpo, ipo, hinge, cdpo, rdpo, apo, a plug-in's name, or file.py:function."
LOSS_OPTIONS_HELP = "Keyword arguments for --loss, as in '{margin: 2}'."


class PolicySettings(TrainSettings):
    #: The `Algorithm` class, or its module:name.
    algorithm_class: ClassVar[Any]
    #: Balancing would move the policy from its reference, for no reward.
    default_router_aux_loss_coef: ClassVar[float] = 0.0
    report_samples: int = Field(4, ge=0, description="Prompts whose responses the report shows from before and after.")
    offload_frozen: bool = Field(False, description="Keep reference and reward models in the host's memory.")

    def bind_functions(self) -> dict[str, BoundFunction]:
        """The algorithm's "loss" and "advantage", where these are functions."""
        return {}

    def bind_pair_loss(self, choice: Choice) -> BoundFunction:
        loss = BoundFunction(choice, self)
        # Not refused: beta also scales the implicit rewards that are logged.
        if "beta" in self.model_fields_set and "beta" not in loss.keywords:
            log.warning(f"{loss.name} does not take `beta`, so that changes only the logs. Write `*, beta` to read it")
        return loss

    @property
    def offloads_frozen(self) -> bool:
        return self.offload_frozen

    def memory_savings(self) -> list[Saving]:
        offloading = Saving("--offload-frozen", {"offload_frozen": True}, needs_gpu=True, needs_frozen_model=True)
        return [] if self.offload_frozen else [offloading]

    def memory_advice(self) -> list[str]:
        return [] if self.offload_frozen else ["--offload-frozen"]
