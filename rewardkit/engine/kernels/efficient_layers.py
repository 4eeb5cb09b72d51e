"""Layers of the Llama family that make and keep fewer tensors, and compute the last layer only where it is read.

Every weight is still used by calling its module, which is what sharding and adapters rely on. This code runs only in a
pass that is given an `EfficientLayers`, and only once the start-up check has matched it with the stock model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rewardkit.engine.kernels.attention import Layout, Scores
from rewardkit.engine.kernels.elementwise import RmsNorm, Rotary, SwiGlu

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class EfficientLayers:
    layout: Layout
    last_block: nn.Module
    #: The positions that are read after the last block. None for all of them.
    wanted: Tensor | None


def has_efficient_layers(config: Any) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "silu"


def install_efficient_layers(trunk: Any) -> bool:
    """Returns whether the model has them."""
    if not has_efficient_layers(trunk.config):
        return False
    for block in trunk.layers:
        block.forward = MethodType(_block, block)
        for norm in (block.input_layernorm, block.post_attention_layernorm, *_head_norms(block.self_attn)):
            norm.forward = MethodType(_norm, norm)
    return True


def sibling_projections(block: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The layers that read the same input. While `joined` is set on the first, that computes them all."""
    attention = block.self_attn
    return [attention.q_proj, attention.k_proj, attention.v_proj], [block.mlp.gate_proj, block.mlp.up_proj]


def _head_norms(attention: Any) -> list[nn.Module]:
    return [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []


def _project(layers: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
    joined = vars(layers[0]).get("joined")
    return joined(states) if joined else [layer(states) for layer in layers]


def _block(
    block: Any, states: Tensor, *arguments: Any, efficient: EfficientLayers | None = None, **options: Any
) -> Tensor:
    if efficient is None:
        return type(block).forward(block, states, *arguments, **options)
    attention = block.self_attn
    attention_inputs, mlp_inputs = sibling_projections(block)
    projections = _project(attention_inputs, block.input_layernorm(states, is_efficient=True))
    query, key, value = (heads.unflatten(-1, (-1, attention.head_dim)) for heads in projections)
    if _head_norms(attention):
        query = attention.q_norm(query, is_efficient=True)
        key = attention.k_norm(key, is_efficient=True)
    query = Rotary.apply(query, *options["position_embeddings"])
    key = Rotary.apply(key, *options["position_embeddings"])
    # Qwen sets a window for each layer, and Mistral one for all.
    window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
    scores = Scores(attention.scaling, window)
    attended = efficient.layout.attend(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scores
    ).flatten(2)
    if block is efficient.last_block and efficient.wanted is not None:
        states = states.index_select(1, efficient.wanted)
        attended = attended.index_select(1, efficient.wanted)
    states = states + attention.o_proj(attended)
    gate, up = _project(mlp_inputs, block.post_attention_layernorm(states, is_efficient=True))
    return states + block.mlp.down_proj(SwiGlu.apply(gate, up))


def _norm(norm: Any, states: Tensor, is_efficient: bool = False) -> Tensor:
    if not is_efficient:
        return type(norm).forward(norm, states)
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
    return RmsNorm.apply(states, norm.weight, norm.variance_epsilon, dtype)
