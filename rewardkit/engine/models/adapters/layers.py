"""Reading and switching the layers that peft has put into a model. This file does not import peft, which is slow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from rewardkit.engine.kernels.overriding import overriding

TRAINED = "default"
#: A frozen copy of an adapter that did not start at zero.
START = "start"


def is_lora_layer(module: nn.Module) -> bool:
    return "lora_A" in module._modules


def is_trained_copy(module: nn.Module) -> bool:
    """Whether it is peft's wrapper of a module in `modules_to_save`."""
    return "modules_to_save" in module._modules


def layers_with_dropout(model: Any) -> list[Any]:
    layers = (module for module in model.modules() if is_lora_layer(module))
    return [layer for layer in layers if any(isinstance(module, nn.Dropout) for module in layer.lora_dropout.values())]


def adapted_embeddings(model: Any) -> list[Any]:
    """Those of the input embeddings and the output layer that an adapter changes."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return [layer for layer in layers if is_lora_layer(layer) or is_trained_copy(layer)]


def untie(config: Any) -> None:
    """Once an adapter changes the embeddings or the output layer, they are two matrices."""
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings = False


@contextmanager
def adapters_at_start(model: Any) -> Iterator[None]:
    """Inside, the model computes what it did before training.

    peft's own switches would change `requires_grad`, which sharding relies on.
    """
    with ExitStack() as stack:
        for module in model.modules():
            if is_trained_copy(module):
                stack.enter_context(overriding(module, "_disable_adapters", True))
            elif is_lora_layer(module) and START in module.scaling:
                stack.enter_context(overriding(module, "_active_adapter", [START]))
            elif is_lora_layer(module):
                stack.enter_context(overriding(module, "scaling", {TRAINED: 0.0}))
        yield


def merged_weights(layer: Any, full_tensor: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """The stock weights of a LoRA layer or a 4-bit one. Empty for any other module."""
    base = layer.base_layer if is_lora_layer(layer) else layer
    is_packed = "packed" in vars(base)  # then its matrix is not a parameter, and is never sharded
    if base is layer and not is_packed:
        return {}
    matrix = base.weight if is_packed else full_tensor(base.weight)
    weights = {"weight": (matrix if base is layer else _with_adapter(matrix, layer, full_tensor)).contiguous()}
    return weights if getattr(base, "bias", None) is None else weights | {"bias": full_tensor(base.bias)}


def _with_adapter(matrix: Tensor, layer: Any, full_tensor: Callable[[Tensor], Tensor]) -> Tensor:
    """W + scale * B A, of the adapter that a pass would use. DoRA then gives each output's row a learnt length."""
    [adapter] = layer.active_adapters
    is_embedding = adapter in layer.lora_embedding_A
    if is_embedding:
        sides = [layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]]
    else:
        sides = [layer.lora_A[adapter].weight, layer.lora_B[adapter].weight]
    down, up = (full_tensor(side).float() for side in sides)
    is_transposed = is_embedding or layer.fan_in_fan_out
    rows = (matrix.T if is_transposed else matrix) + layer.scaling[adapter] * (up @ down)
    if adapter in layer.lora_magnitude_vector:
        rows *= (full_tensor(layer.lora_magnitude_vector[adapter].weight) / rows.norm(dim=1))[:, None]
    return rows.T if is_transposed else rows
