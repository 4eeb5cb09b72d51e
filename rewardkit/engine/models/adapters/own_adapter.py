"""Training the adapter of a `PeftModel`, on a copy of its base."""

from dataclasses import replace
from typing import Any

import peft
import torch
from torch import nn

from rewardkit.core.errors import InputError
from rewardkit.engine.models.adapters.layers import START, TRAINED, is_lora_layer, is_trained_copy
from rewardkit.engine.models.adapters.lora import inject
from rewardkit.engine.models.adapters.targets import adaptable_layers
from rewardkit.engine.models.multimodal import text_trunk

_MERGE_IT = "Pass model.merge_and_unload() to train all weights, or give `lora_rank` to train new adapters on top."
#: The fields of `LoraConfig` that are handed on.
_KEPT = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "revision")
#: These are read from the model's layers, or do not change what it computes.
_SETTLED = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("fan_in_fan_out", "lora_dropout", "init_lora_weights", "inference_mode", "task_type", "auto_mapping"),
    *("base_model_name_or_path", "peft_version", "megatron_core", "qalora_group_size"),
)
#: Others, such as PiSSA, rewrite the base's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "orthogonal")


def checked_config(start: Any) -> Any:
    """The config of a PeftModel's adapter. One that cannot be trained as peft would is refused."""
    layers = [module for module in start.modules() if is_lora_layer(module)]
    if len(start.active_adapters) > 1 or any(layer.merged or layer.disable_adapters for layer in layers):
        raise InputError("a PeftModel needs one active adapter, which is neither merged nor disabled. Use set_adapter.")
    config = start.peft_config[start.active_adapters[0]]
    defaults = peft.LoraConfig().to_dict()
    options = config.to_dict()
    changed = (name for name in defaults if (options[name] or None) != (defaults[name] or None))
    refused = [name for name in changed if name not in _KEPT + _SETTLED]
    if config.init_lora_weights not in _PLAIN_INITIALISATIONS:
        refused.append("init_lora_weights")
    if config.use_dora and any(layer.lora_embedding_A for layer in layers):
        refused.append("use_dora")
    if refused:
        raise InputError(f"this adapter cannot be trained with `{refused[0]}={options[refused[0]]!r}`. {_MERGE_IT}")
    return config


def counterparts(start: Any, model: Any) -> dict[str, Any]:
    """The modules that `start` adapts or trains in full, by their names in `model`, which may have another head."""
    base = start.get_base_model()
    their_trunk, our_trunk = (_trunk_prefix(whole) for whole in (base, model))
    ours = dict(model.named_modules())
    found = {}
    for name, module in base.named_modules():
        our_name = our_trunk + name.removeprefix(their_trunk) if name.startswith(their_trunk) else name
        if (is_lora_layer(module) or is_trained_copy(module)) and our_name in ours:
            found[our_name] = module
    active = start.active_adapters[0]
    return {name: module for name, module in found.items() if any(f".{active}." in key for key in _keys(module))}


def adopt_adapter(model: Any, start: Any, heads: list[str], dropout: float, keeps_start: bool) -> Any:
    """Turn `model`, which has the adapter of `start` merged in, back into its base and that adapter.

    A module that is trained in full already has its starting weights. `start` is only read.
    """
    config = checked_config(start)
    theirs = counterparts(start, model)
    fully_trained = sorted({*heads, *(name for name, module in theirs.items() if is_trained_copy(module))})
    inside_trained = tuple(f"{name}." for name in fully_trained)
    adapted_names = [name for name in theirs if not f"{name}.".startswith(inside_trained)]
    candidates = adaptable_layers(model)
    if unreachable := [name for name in adapted_names if name not in candidates]:
        raise InputError(f"only a text model's layers can be adapted, and {unreachable[0]} is not one. {_MERGE_IT}")
    if resized := [name for name in adapted_names if theirs[name].weight.shape != candidates[name].weight.shape]:
        raise InputError(f"{resized[0]} must grow for a new pad token, so its adapter no longer fits. {_MERGE_IT}")
    if not adapted_names:
        raise InputError(f"this adapter changes no layer that the run trains. {_MERGE_IT}")
    options = {name: getattr(config, name) for name in _KEPT}
    layers = {name: candidates[name] for name in adapted_names}
    adapted = inject(model, layers, fully_trained, lora_dropout=dropout, **options)
    our_config = adapted.peft_config[TRAINED]
    if keeps_start:
        adapted.add_adapter(START, replace(our_config, lora_dropout=0.0, modules_to_save=None))
        del adapted.peft_config[START]  # so that it is never saved
    for name in adapted_names:
        _copy_layer(model.get_submodule(name), theirs[name], start.active_adapters[0])
    our_config.base_model_name_or_path = config.base_model_name_or_path
    if type(model) is type(start.get_base_model()):
        our_config.task_type = config.task_type
    return adapted.eval()


@torch.no_grad()
def _copy_layer(ours: nn.Module, theirs: nn.Module, their_adapter: str) -> None:
    for name, weight in ours.named_parameters():
        parts = name.split(".")
        weight.copy_(theirs.get_parameter(".".join(their_adapter if p in (TRAINED, START) else p for p in parts)))
        weight.requires_grad_(TRAINED in parts)


def _keys(module: nn.Module) -> list[str]:
    return [f"{name}." for name, _ in module.named_parameters()]


def _trunk_prefix(model: Any) -> str:
    trunk = text_trunk(model)
    return next(f"{name}." if name else "" for name, module in model.named_modules() if module is trunk)
