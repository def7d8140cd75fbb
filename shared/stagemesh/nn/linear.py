"""Linear layers with their weights laid out for the device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Matrix:
    """The layout that every accelerator gets, and that fused kernels read."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def linear(weight: Tensor, bias: Tensor | None, place: Placement) -> Linear:
    """Decoding on a CPU is bound by reading the weights. Most checkpoints hold 16-bit values, so where float16 storage
    loses no more than float32's own rounding, FBGEMM reads half the bytes and still computes in float32."""
    weight, bias = place(weight), None if bias is None else place(bias)
    if place.is_cpu and "fbgemm" in torch.backends.quantized.supported_engines:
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
    return Matrix(weight.contiguous(), bias)


def _joined(pairs: list[tuple[Tensor, Tensor | None]], place: Placement) -> Linear:
    biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in pairs]
    bias = torch.cat(biases) if any(bias is not None for _, bias in pairs) else None
    return linear(torch.cat([weight for weight, _ in pairs]), bias, place)


def fuse(place: Placement, *layers: nn.Linear) -> Linear:
    """One product for layers that share their input; the outputs are side by side."""
    return _joined([(layer.weight.data, layer.bias) for layer in layers], place)


def stored(weights: Weights, place: Placement, *names: str, biased: bool = False) -> Linear:
    """The same, from a checkpoint. A bias is used where there is one, and `biased` says that there must be."""
    layers = [weights / name for name in names]
    return _joined([(one["weight"], one["bias"] if biased or "bias" in one else None) for one in layers], place)


def pack_linears(model: nn.Module, place: Placement) -> None:
    """Gives a model from transformers or diffusers the same layouts. Its code may still ask a weight for its type."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = fuse(place, layer)  # type: ignore[assignment]
            layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
