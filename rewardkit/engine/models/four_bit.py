"""LoRA's frozen matrices in 4 bits (NF4), through bitsandbytes."""

from typing import Any

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class FourBitLinear(nn.Module):
    """The packed matrix is no parameter, so every strategy leaves it whole on each device."""

    def __init__(self, layer: nn.Linear | Conv1D, device: torch.device) -> None:
        super().__init__()
        self.is_transposed = isinstance(layer, Conv1D)
        self.bias = layer.bias
        matrix = layer.weight.detach().to(device, torch.float32)
        self.packed, self.state = bnb.functional.quantize_4bit(
            (matrix.T if self.is_transposed else matrix).contiguous(), compress_statistics=True, quant_type="nf4"
        )

    def forward(self, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        inputs = inputs.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else inputs
        outputs = _Product.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)

    def matrix(self) -> Tensor:
        return bnb.functional.dequantize_4bit(self.packed, self.state)

    @property
    def weight(self) -> Tensor:
        return self.matrix().T if self.is_transposed else self.matrix()


class _Product(torch.autograd.Function):
    """Unpacks the matrix again on the way back, instead of keeping it."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: FourBitLinear) -> Tensor:
        context.layer = layer
        return inputs @ layer.matrix().to(inputs.dtype).T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.matrix().to(gradient.dtype), None


def quantize_adapted_layers(block: nn.Module, device: torch.device) -> None:
    for layer in [module for module in block.modules() if isinstance(module, LoraLayer)]:
        layer.base_layer = FourBitLinear(layer.base_layer, device)
