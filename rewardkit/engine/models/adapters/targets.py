"""Which layers of a model get LoRA adapters."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from rewardkit.core.errors import InputError
from rewardkit.engine.model_settings import ALL_LINEAR
from rewardkit.engine.models.multimodal import text_trunk


def adaptable_layers(model: Any) -> dict[str, nn.Module]:
    """The trunk's linear layers and embeddings, and a language model's output layer.

    A router, such as Llama 4's, may subclass `nn.Linear`, but returns several tensors.
    """
    reachable = {*text_trunk(model).modules(), model.get_output_embeddings()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in reachable
        and isinstance(module, nn.Linear | Conv1D | nn.Embedding)
        and not type(module).__name__.endswith("Router")
    }


def chosen_layers(
    model: Any, targets: Sequence[str], fully_trained: Collection[str] = (), is_strict: bool = True
) -> dict[str, nn.Module]:
    """As in peft, a target is a layer's name or its last parts. Unless `is_strict`, only one of them need match."""
    candidates = {name: layer for name, layer in adaptable_layers(model).items() if name not in fully_trained}
    head = model.get_output_embeddings()

    def matches(name: str, target: str) -> bool:
        if target == ALL_LINEAR:
            return candidates[name] is not head and not isinstance(candidates[name], nn.Embedding)
        return f".{name}".endswith(f".{target}")

    targets = targets or [ALL_LINEAR]
    chosen = {name: layer for name, layer in candidates.items() if any(matches(name, target) for target in targets)}
    unknown = [target for target in targets if not any(matches(name, target) for name in chosen)]
    if unknown and (is_strict or not chosen):
        known = dict.fromkeys(name.rpartition(".")[2] for name in candidates)
        raise InputError(
            f"`lora_targets` names {', '.join(unknown)}, which matches no layer of this {type(model).__name__} that "
            f"LoRA can adapt. Choose from {', '.join(known)}, or {ALL_LINEAR}."
        )
    return chosen
