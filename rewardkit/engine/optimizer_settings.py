"""The optimiser's settings."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import Settings


class OptimizerSettings(Settings):
    optim: Literal["adamw", "adamw-8bit", "adafactor", "rmsprop", "sgd"] = Field(
        "adamw", description="The optimiser, with the settings that transformers' Trainer gives it."
    )
    weight_decay: float = Field(0.0, ge=0, description="The optimiser's weight decay, on matrices only.")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's decay rate for the mean of the gradient.")
    adam_beta2: float = Field(0.999, ge=0, lt=1, description="AdamW's decay rate for the mean of its square.")
    adam_epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip each model's gradient to this norm. 0 turns that off.")

    @model_validator(mode="after")
    def _each_optimizer_setting_is_used(self) -> Self:
        if not self.optim.startswith("adamw"):
            self.refuse_unused(["adam_beta1", "adam_beta2", "adam_epsilon"], f"with `optim` {self.optim}")
        return self

    @property
    def can_shard_optimizer(self) -> bool:
        """Whether its state has one value for each weight. 8-bit scales and Adafactor's factors span many."""
        return self.optim not in ("adamw-8bit", "adafactor")
