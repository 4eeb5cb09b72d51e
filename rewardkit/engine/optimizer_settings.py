"""The optimiser's settings."""

from pydantic import Field

from rewardkit.core.settings import Settings


class OptimizerSettings(Settings):
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay, on matrices only.")
    adam_epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip each model's gradient to this norm. 0 turns that off.")
