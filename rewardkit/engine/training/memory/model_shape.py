"""A model's sizes, read from its skeleton, so that no weights are loaded."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rewardkit.engine.kernels.efficient_layers import has_efficient_layers
from rewardkit.engine.models.adapters.layers import is_lora_layer
from rewardkit.engine.models.adapters.targets import chosen_layers
from rewardkit.engine.models.multimodal import take_towers
from rewardkit.engine.models.sharded_module import stacks
from rewardkit.engine.models.weight_files import SHARD_BYTES
from rewardkit.engine.settings import TrainSettings
from rewardkit.engine.training.memory.requirements import ModelFootprint


@dataclass
class Shape:
    """A model's sizes, in numbers of values."""

    total: int
    block_matrices: int
    layers: int
    width: int
    saved_by_a_layer: float  # for the backward pass, for each token
    cached_by_a_layer: int
    vocabulary: int
    adapter_sides: int  # LoRA's weights for each unit of rank
    #: The weights of routed experts, which LoRA neither adapts nor quantises.
    experts: int
    #: The largest block, or weight outside the blocks.
    largest_layer: int
    #: The weights of the embeddings, and the rows and columns of all matrices.
    embeddings: int
    matrix_sides: int
    #: The values that a token gives to all adapters.
    adapter_inputs: int = 0
    #: The weights that an adapter trains in full.
    adapter_copies: int = 0

    @property
    def outside_blocks(self) -> int:
        return self.total - self.block_matrices

    @property
    def saving_bytes(self) -> int:
        """At most a shard that is almost full, the layer that ends it, and a converted copy of that layer's experts."""
        return min(4 * self.total, SHARD_BYTES + 4 * (self.largest_layer + self.experts // self.layers))

    @classmethod
    def of(cls, footprint: ModelFootprint, settings: TrainSettings | None = None) -> "Shape":
        """With `settings`, its adapters are those that the run trains. Otherwise all its blocks' matrices have one."""
        model = footprint.source.skeleton(footprint.task)
        take_towers(model)
        config = model.config.get_text_config()
        config = config.per_layer_config[-1] if config.is_heterogeneous else config
        blocks = [block for stack in stacks(model) for block in stack]
        matrices = [weight for block in blocks for weight in block.parameters() if weight.ndim > 1]
        block_sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks]
        width = config.hidden_size
        heads = getattr(config, "num_attention_heads", None) or 1
        head_width = getattr(config, "head_dim", None) or width // heads
        cached = 2 * head_width * (getattr(config, "num_key_value_heads", None) or heads)
        inner = getattr(config, "intermediate_size", None) or 4 * width
        inner = max(inner) if isinstance(inner, list) else inner
        if experts := sum(weight.numel() for weight in matrices if weight.ndim == 3):
            # Each token's state is copied to each of its experts, and back.
            one_expert = getattr(config, "moe_intermediate_size", None) or inner
            inner = (getattr(config, "num_experts_per_tok", None) or 1) * (one_expert + width)
        is_efficient = has_efficient_layers(config)
        shape = cls(
            total=model.num_parameters(),
            block_matrices=sum(weight.numel() for weight in matrices),
            layers=max(1, len(blocks)),
            width=width,
            saved_by_a_layer=(4 if is_efficient else 6) * width
            + 3 * heads * head_width
            + 2 * cached
            + (3 if is_efficient else 4) * inner,
            cached_by_a_layer=cached,
            vocabulary=config.vocab_size,
            adapter_sides=sum(sum(weight.shape) for weight in matrices if weight.ndim == 2),
            experts=experts,
            largest_layer=max(*block_sizes, *(weight.numel() for weight in model.parameters())),
            embeddings=sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Embedding)),
            matrix_sides=sum(_factored_size(weight) for weight in model.parameters()),
        )
        if settings and settings.lora_rank and footprint.trained:
            shape._count_adapters(model, settings, footprint.is_second)
        return shape

    def _count_adapters(self, model: Any, settings: TrainSettings, is_second: bool) -> None:
        if settings.trains_own_adapter and not is_second:
            from rewardkit.engine.models.adapters.own_adapter import checked_config, counterparts

            checked_config(settings.model)
            theirs = counterparts(settings.model, model)
            layers = [model.get_submodule(name) for name, module in theirs.items() if is_lora_layer(module)]
            copied = (model.get_submodule(name) for name, module in theirs.items() if not is_lora_layer(module))
            self.adapter_copies = sum(weight.numel() for module in copied for weight in module.parameters())
        else:
            layers = list(chosen_layers(model, settings.lora_targets, is_strict=not is_second).values())
        self.adapter_sides = sum(sum(layer.weight.shape) for layer in layers)
        linear = (layer for layer in layers if not isinstance(layer, nn.Embedding))
        self.adapter_inputs = sum(layer.weight.shape[isinstance(layer, nn.Linear)] for layer in linear)


def _factored_size(weight: Tensor) -> int:
    """The values that Adafactor keeps for a weight."""
    return weight.numel() if weight.ndim < 2 else sum(weight.numel() // side for side in weight.shape[-2:])
