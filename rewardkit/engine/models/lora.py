"""LoRA adapters, through peft."""

from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from rewardkit.core.errors import InputError
from rewardkit.engine.models.multimodal import text_trunk


def add_adapters(model: Any, rank: int, alpha: float, fully_trained: list[str]) -> Any:
    """Adapt every linear layer of the trunk, in place. The modules named in `fully_trained` get no adapter."""
    trunk = set(text_trunk(model).modules())
    targets = {
        name: module
        for name, module in model.named_modules()
        if module in trunk and isinstance(module, torch.nn.Linear | Conv1D) and name not in fully_trained
    }
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=list(targets),
        modules_to_save=fully_trained or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    return peft.get_peft_model(model, config).eval()


def _weights_file(folder: str) -> Path:
    file = Path(folder, "adapter_model.safetensors")
    if not file.exists():
        raise InputError(f"{file} does not exist. Save the adapter as safetensors.")
    return file


def read_adapter(folder: str) -> dict[str, torch.Tensor]:
    return load_file(_weights_file(folder))


def _stored_shapes(folder: str) -> dict[str, list[int]]:
    with safe_open(_weights_file(folder), "pt") as stored:
        keys = stored.keys()
        return {key.removeprefix("base_model.model."): stored.get_slice(key).get_shape() for key in keys}


def outputs_of_stored_head(folder: str) -> int | None:
    shapes = _stored_shapes(folder)
    heads = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
    return next((shapes[name][0] for name in heads if name in shapes), None)


def is_of_text_model(folder: str) -> bool:
    """Whether the adapter was trained on a multimodal checkpoint's language model, opened alone."""
    return not any(".language_model." in name for name in _stored_shapes(folder))


def merge_stored_adapter(model: Any, folder: str, fresh: list[str]) -> tuple[Any, list[str]]:
    """Fold an adapter into the starting weights, so that "new adapters off" really is the starting policy."""
    supplied = _stored_shapes(folder)
    merged = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
    return merged, [name for name in fresh if name not in supplied]


def unused_in_adapter(merged: Any, folder: str) -> list[str]:
    """Full weights in an adapter that its model has no place for. peft drops them silently."""
    known = merged.state_dict()
    return [
        name for name in _stored_shapes(folder) if "lora_" not in name and name.replace(".base_layer", "") not in known
    ]
