"""Rotary frequencies that stay the same whatever else is in a batch.

Under LongRoPE (Phi-3.5, Phi-4-mini), transformers takes other frequencies for a whole batch once any of its sequences
passes the original context. A log-prob would then depend on its neighbours. Like vLLM, we choose once, by `max_length`.
"""

from typing import Any

import torch
from torch import nn


def short_context(config: Any) -> int | None:
    """The length up to which a model with LongRoPE uses its original frequencies."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def fix_frequencies(model: nn.Module, max_length: int) -> None:
    """Fix the frequencies for `max_length`. That also spares each pass a host sync, under dynamic scaling too."""
    layers: list[Any] = [layer for layer in model.modules() if vars(layer).get("rope_type") in ("longrope", "dynamic")]
    for layer in layers:
        layer(layer.inv_freq, torch.tensor([[max_length - 1]], device=layer.inv_freq.device))
        layer.rope_type = "default"
