"""Linear layers with their weights laid out for the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Linear = Callable[[Tensor], Tensor]


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype)


def linear(weight: Tensor, bias: Tensor | None, place: Placement) -> Linear:
    """Decoding on a CPU is bound by reading the weights. Most checkpoints hold 16-bit values, so where float16 storage
    loses no more than float32's own rounding, FBGEMM reads half the bytes and still computes in float32."""
    weight, bias = place(weight), None if bias is None else place(bias)
    if place.device.type == "cpu" and "fbgemm" in torch.backends.quantized.supported_engines:
        if place.dtype == torch.float32 and (weight.half() - weight).norm() <= weight.norm() * 2**-23:
            packed, multiply = (
                torch.ops.quantized.linear_prepack_fp16(weight, bias),
                torch.ops.quantized.linear_dynamic_fp16,
            )
            return lambda x: multiply(x, packed)
        if place.dtype == torch.float32 or (
            place.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        ):
            blocked, multiply = torch.ops.mkldnn._reorder_linear_weight(weight, 32), torch.ops.mkldnn._linear_pointwise
            return lambda x: multiply(x, blocked, bias, "none", [], "")
    return lambda x: F.linear(x, weight, bias)


def fuse(place: Placement, *layers: nn.Linear) -> Linear:
    """One product for layers that share their input; the outputs are side by side."""
    biases: list[Tensor] = [
        layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers
    ]
    bias = torch.cat(biases) if any(layer.bias is not None for layer in layers) else None
    return linear(torch.cat([layer.weight.data for layer in layers]), bias, place)


class _Packed(nn.Module):
    def __init__(self, multiply: Linear) -> None:
        super().__init__()
        self.forward = multiply


def pack_linears(module: nn.Module, place: Placement) -> None:
    """Gives an encoder from transformers the same layouts."""
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, _Packed(fuse(place, child)))
        else:
            pack_linears(child, place)
