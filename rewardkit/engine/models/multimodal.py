"""Training the language model of a checkpoint that also reads images or sound, and leaving the rest as it is."""

from typing import Any

import transformers
from torch import nn
from transformers.models.auto import modeling_auto

#: Without these, vLLM and transformers' processors cannot open a multimodal model.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def is_multimodal(config: Any) -> bool:
    has_text_model = config.get_text_config() is not config
    return has_text_model and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def class_and_config(config: Any, task: str, has_text_adapter: bool) -> tuple[Any, Any]:
    """The auto class that opens any model for `task`, and its config. With no `task`, those of its trunk."""
    auto = getattr(transformers, f"AutoModelFor{task}".removesuffix("For"))
    if task == "CausalLM" and _needs_multimodal_class(config):
        if has_text_adapter:
            return auto, config.get_text_config()
        return transformers.AutoModelForImageTextToText, config
    return auto, config.get_text_config() if needs_text_class(config, task) else config


def needs_text_class(config: Any, task: str) -> bool:
    """Whether a multimodal family has no classifier class, so that the head goes on its language model alone."""
    if not task.endswith("Classification") or not is_multimodal(config):
        return False
    return type(config) not in getattr(transformers, f"AutoModelFor{task}")._model_mapping


def _needs_multimodal_class(config: Any) -> bool:
    """Whether `AutoModelForCausalLM` would refuse the checkpoint, or drop its towers."""
    kind = config.model_type
    is_refused = kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return is_multimodal(config) and (is_refused or kind.startswith("qwen3_5"))


def without_head(model: Any) -> Any:
    """`base_model`, except for Llama 4: its prefix names no attribute, so that would include the output layer."""
    return model.model if type(model).__name__ == "Llama4ForCausalLM" else model.base_model


def text_trunk(model: Any) -> Any:
    base = without_head(model)
    return getattr(base, "language_model", base)


def take_towers(model: Any) -> dict[str, nn.Module]:
    """Remove the modules beside the language model, such as a vision tower, and return them by their full names."""
    owner = without_head(model)
    trunk = text_trunk(model)
    if trunk is owner:
        return {}
    prefix = "" if owner is model else f"{model.base_model_prefix}."
    towers = {name: child for name, child in owner.named_children() if child is not trunk}
    for name in towers:
        setattr(owner, name, None)
    return {prefix + name: tower for name, tower in towers.items()}
