"""Checkpoints that are stored quantised. Only MXFP4, in which gpt-oss is published, is taken: it is unpacked."""

from typing import Any

from rewardkit.core.errors import InputError

UNPACKING = {"quant_method": "mxfp4", "dequantize": True}


def take_scheme(config: Any, name: str, is_stored: bool) -> bool:
    """Make `config` that of the unpacked model. Returns whether its weights must be loaded with `UNPACKING`."""
    scheme = getattr(config, "quantization_config", None)
    if is_stored and scheme and scheme.get("quant_method") == UNPACKING["quant_method"]:
        del config.quantization_config
        return True
    if scheme or getattr(config.get_text_config(True), "quantization_config", None):
        raise InputError(f"{name} is already quantised. Give the original; --load-in-4bit quantises it for LoRA.")
    return False


def forget_scheme(model: Any) -> None:
    """Remove the traces of quantisation, or the model would be saved as if it were still packed."""
    vars(model.config).pop("quantization_config", None)
    model._weight_conversions = []
