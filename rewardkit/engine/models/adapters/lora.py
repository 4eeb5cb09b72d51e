"""LoRA adapters, through peft."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from rewardkit.core.errors import InputError
from rewardkit.engine.models.adapters.layers import adapted_embeddings, is_lora_layer, untie
from rewardkit.engine.models.adapters.targets import chosen_layers
from rewardkit.engine.models.safe_loading import ADAPTER_WEIGHTS


def add_adapters(
    model: Any,
    rank: int,
    alpha: float,
    fully_trained: list[str],
    targets: Sequence[str] = (),
    is_strict: bool = True,
    **options: Any,
) -> Any:
    """Add new adapters, in place. The modules named in `fully_trained` get none. `options` are `LoraConfig`'s."""
    layers = chosen_layers(model, targets, fully_trained, is_strict)
    return inject(model, layers, fully_trained, r=rank, lora_alpha=alpha, **options)


def inject(model: Any, layers: Mapping[str, torch.nn.Module], fully_trained: list[str], **options: Any) -> Any:
    """Adapt exactly these `layers`, and return peft's view of the model."""
    changed = {*layers.values(), *map(model.get_submodule, fully_trained)}
    if changed & {model.get_input_embeddings(), model.get_output_embeddings()}:
        untie(model.config)
    config = peft.LoraConfig(
        target_modules=list(layers),
        modules_to_save=fully_trained or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        **options,
    )
    # `get_peft_model` replaces the config's `revision` with its own argument.
    return peft.get_peft_model(model, config, revision=config.revision).eval()


def merge(adapted: Any) -> Any:
    """The base model with its adapter folded in. A change to the embeddings must not reach a tied output layer."""
    base = adapted.get_base_model()
    for layer in adapted_embeddings(base):
        untie(base.config)
        if is_lora_layer(layer):
            layer.base_layer.weight = copy.deepcopy(layer.base_layer.weight)
    return adapted.merge_and_unload()


def _weights_file(folder: str) -> Path:
    file = Path(folder, ADAPTER_WEIGHTS)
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
    merged = merge(peft.PeftModel.from_pretrained(model, folder))
    return merged, [name for name in fresh if name not in supplied]


def unused_in_adapter(merged: Any, folder: str) -> list[str]:
    """Full weights in an adapter that its model has no place for. peft drops them silently."""
    known = merged.state_dict()
    return [
        name for name in _stored_shapes(folder) if "lora_" not in name and name.replace(".base_layer", "") not in known
    ]
