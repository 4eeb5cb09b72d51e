"""Which model a run starts from, and which of its weights are trained."""

from typing import Any, Self

from pydantic import Field, model_validator

from rewardkit.core.settings import Settings


class ModelSettings(Settings):
    model: Any = Field(description="The model to start from: a folder or a hub id.")
    tokenizer: Any = Field(None, description="A tokenizer other than the model's own.")
    trust_remote_code: bool = Field(False, description="Let the model's own Python code run.")
    lora_rank: int | None = Field(None, ge=1, description="Train LoRA adapters of this rank, not all weights.")
    lora_alpha: float | None = Field(None, gt=0, description="LoRA's scale is alpha / rank. By default twice the rank.")
    load_in_4bit: bool = Field(False, description="Hold LoRA's frozen matrices in 4 bits (QLoRA).")

    @model_validator(mode="after")
    def _each_lora_setting_is_used(self) -> Self:
        if self.lora_rank is None:
            self.refuse_unused(["lora_alpha"], "without `lora_rank`")
            if self.load_in_4bit:
                raise ValueError("weights in 4 bits cannot be trained, so `load_in_4bit` needs `lora_rank`.")
        return self
