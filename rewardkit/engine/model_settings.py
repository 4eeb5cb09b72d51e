"""Which model a run starts from, and which of its weights are trained."""

from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rewardkit.core.errors import InputError
from rewardkit.core.settings import Names, Settings
from rewardkit.core.storage.documents import parse_yaml

ALL_LINEAR = "all-linear"
REVISION_HELP = "The branch, tag or commit of a model on the hub."


def _device_name(device: Any) -> Any:
    """Also from a GPU's number, or a `torch.device`."""
    if str(device).isdecimal():
        return f"cuda:{device}"
    return str(device) if type(device).__name__ == "device" else device


Device = Annotated[str | None, BeforeValidator(_device_name)]


def without_devices(setting: Any) -> Any:
    """A setting without the `device` of any reward spec in it, which may differ when work is resumed."""
    if isinstance(setting, str) and setting.lstrip().startswith("{"):
        with suppress(InputError):
            setting = parse_yaml(setting, "the spec")
    if isinstance(setting, dict):
        return {key: without_devices(item) for key, item in setting.items() if key != "device" or "type" not in setting}
    return list(map(without_devices, setting)) if isinstance(setting, list) else setting


def is_peft_model(model: Any) -> bool:
    """Found without importing peft, which is slow."""
    return any(base.__name__ in ("PeftModel", "PeftMixedModel") for base in type(model).__mro__)


class LoadingSettings(Settings):
    """For a model that is run, and not trained."""

    revision: str | None = Field(None, min_length=1, description=REVISION_HELP)
    device: Device = Field(None, description="Where the model runs: cpu, cuda or cuda:N. By default a GPU, if any.")


class ModelSettings(Settings):
    model: Any = Field(description="The model to start from: a folder or a hub id.")
    revision: str | None = Field(None, min_length=1, description=REVISION_HELP)
    tokenizer: Any = Field(None, description="A tokenizer other than the model's own.")
    trust_remote_code: bool = Field(False, description="Let the model's own Python code run.")
    lora_rank: int | None = Field(None, ge=1, description="Train LoRA adapters of this rank, not all weights.")
    lora_alpha: float | None = Field(None, gt=0, description="LoRA's scale is alpha / rank. By default twice the rank.")
    lora_targets: Names = Field(
        [], description=f"The modules that LoRA adapts, as in q_proj,v_proj. By default {ALL_LINEAR}: all but the head."
    )
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on LoRA's inputs. Online methods refuse it.")
    load_in_4bit: bool = Field(False, description="Hold LoRA's frozen matrices in 4 bits (QLoRA).")

    @model_validator(mode="after")
    def _each_lora_setting_is_used(self) -> Self:
        if self.trains_own_adapter:
            self.refuse_unused(["lora_alpha", *["lora_targets"] * bool(self.lora_targets)], "on a PeftModel's adapter")
            config = self.model.peft_config[self.model.active_adapters[0]]
            if config.peft_type != "LORA":
                raise ValueError(f"only LoRA adapters can be trained, and this one is {config.peft_type.value}.")
            # These do not count as given. They tell the rest of the run that it trains LoRA.
            self.model_fields_set.difference_update({"lora_rank", "lora_alpha"})
            vars(self).update(lora_rank=config.r, lora_alpha=config.lora_alpha)
        elif self.lora_rank is None:
            given = [name for name in ("lora_alpha", "lora_targets", "lora_dropout") if getattr(self, name)]
            self.refuse_unused(given, "without `lora_rank`")
            if self.load_in_4bit:
                raise ValueError("weights in 4 bits cannot be trained, so `load_in_4bit` needs `lora_rank`.")
        return self

    @property
    def trains_own_adapter(self) -> bool:
        """Whether `model` is a PeftModel whose adapter is trained. Given `lora_rank`, that is merged in instead."""
        return is_peft_model(self.model) and not (self.lora_rank and "lora_rank" in self.model_fields_set)

    def refuse_own_adapter(self, why: str) -> None:
        """For the validator of a command whose later stages start from merged weights."""
        if self.trains_own_adapter:
            raise ValueError(
                f"a PeftModel's own adapter cannot be trained {why}. Give `lora_rank` to train new adapters on top "
                "of it, or pass model.merge_and_unload()."
            )
