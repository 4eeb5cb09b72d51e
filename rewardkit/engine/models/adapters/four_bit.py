"""LoRA's frozen matrices in 4 bits (NF4), through bitsandbytes."""

from typing import Any

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rewardkit.engine.models.adapters.layers import is_trained_copy


class FourBitLinear(nn.Module):
    """The packed matrix is not a parameter, so no strategy shards it."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        super().__init__()
        self.is_transposed = isinstance(layer, Conv1D)
        self.bias = layer.bias
        matrix = layer.weight.detach().to(device, torch.float32)
        self.packed, self.state = bnb.functional.quantize_4bit(
            (matrix.T if self.is_transposed else matrix).contiguous(), compress_statistics=True, quant_type="nf4"
        )

    def forward(self, inputs: Tensor) -> Tensor:
        device_type = inputs.device.type
        inputs = inputs.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else inputs
        outputs = _Product.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)

    def matrix(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self.packed, self.state)

    @property
    def weight(self) -> Tensor:
        return self.matrix().T if self.is_transposed else self.matrix()


class _Product(torch.autograd.Function):
    """Dequantises the matrix again in the backward pass, so that it is not saved."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: FourBitLinear) -> Tensor:
        ctx.layer = layer
        return inputs @ layer.matrix().to(inputs.dtype).T

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output @ ctx.layer.matrix().to(grad_output.dtype), None


def quantize_frozen_layers(module: Any, device: torch.device) -> None:
    """Quantise the frozen linear layers inside `module`, whether or not they have an adapter."""
    if isinstance(module, LoraLayer):
        if isinstance(module.base_layer, nn.Linear | Conv1D):
            module.base_layer = FourBitLinear(module.base_layer, device)
    elif not is_trained_copy(module):
        for name, child in module.named_children():
            if type(child) in (nn.Linear, Conv1D) and not child.weight.requires_grad:
                setattr(module, name, FourBitLinear(child, device))
            else:
                quantize_frozen_layers(child, device)
