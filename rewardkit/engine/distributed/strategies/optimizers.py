"""The optimisers, set up as transformers' Trainer does, and the state that each keeps for a weight."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from rewardkit.engine.models.sharded_module import shape_of
from rewardkit.engine.optimizer_settings import OptimizerSettings

#: What a checkpoint keeps for a weight, besides its "step". A weight may have only some of these.
STATE_KEYS = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "adamw-8bit": ("state1", "state2", "absmax1", "absmax2", "qmap1", "qmap2"),
    "adafactor": ("exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col"),
    "rmsprop": ("square_avg",),
    "sgd": (),
}


def make_optimizer(
    models: Iterable[tuple[Sequence[Tensor], float]], settings: OptimizerSettings, embeddings: Collection[Tensor] = ()
) -> torch.optim.Optimizer:
    """From each model's weights and peak learning rate. Only matrices decay."""
    groups = []
    for (weights, rate), is_matrix in product(models, (True, False)):
        if members := [weight for weight in weights if (len(shape_of(weight)) > 1) == is_matrix]:
            groups.append({"params": members, "peak_lr": rate, "weight_decay": settings.weight_decay * is_matrix})
    adam: dict[str, Any] = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    if settings.optim == "adamw":
        return torch.optim.AdamW(groups, fused=True, **adam)
    if settings.optim == "adamw-8bit":
        import bitsandbytes

        optimizer = bitsandbytes.optim.AdamW(groups, optim_bits=8, **adam)
        # 8 bits are unstable for the sparse gradients of embeddings. A state that begins in fp32 stays so.
        for weight in embeddings:
            optimizer.state[weight] = {
                "step": 0,
                "state1": torch.zeros_like(weight),
                "state2": torch.zeros_like(weight),
            }
        return optimizer
    if settings.optim == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, scale_parameter=False, relative_step=False)
    # `foreach` would make temporary copies of all weights at once.
    return (torch.optim.RMSprop if settings.optim == "rmsprop" else torch.optim.SGD)(groups, foreach=False)


def state_to_save(state: dict[str, Any], optim: str, gather: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """A weight's state as full tensors. Empty if it has none."""
    if "step" not in state:
        return {}
    tensors = {key: gather(state[key]) for key in STATE_KEYS[optim] if key in state}
    # All weights share the 8-bit code books, and safetensors refuses shared memory.
    code_books = {key: tensor.clone() for key, tensor in tensors.items() if key.startswith("qmap")}
    return {"step": torch.as_tensor(state["step"]), **tensors, **code_books}


def restored_step(step: Tensor, optim: str, device: torch.device) -> Tensor | int:
    """A step count in the form that the optimiser keeps. Only fused AdamW has it on the weight's device."""
    return step.to(device if optim == "adamw" else "cpu", copy=True) if step.is_floating_point() else int(step)
