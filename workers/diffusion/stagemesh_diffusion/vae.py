"""Lays a VAE's convolutions and norms out for speed. The sums stay the same."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagemesh.nn.autoencoder import as_batch_norm


def speed_up(half: nn.Module) -> None:
    """`half` is an encoder or a decoder."""
    for layer in half.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layout = torch.channels_last if isinstance(layer, nn.Conv2d) else torch.channels_last_3d
            layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
        if type(layer).__name__ in ("WanCausalConv3d", "QwenImageCausalConv3d"):
            layer.forward = partial(_causal, layer)
        if type(layer).__name__ in ("WanRMS_norm", "QwenImageRMS_norm"):
            layer.forward = partial(_normed, layer)
        if type(layer).__name__ == "GroupNorm":
            layer.forward = partial(_grouped, layer)
        if type(layer).__name__ == "Snake1d" and layer.logscale:
            layer.forward = partial(_snake, layer)
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
            _lay_along(layer)


def _lay_along(layer: Any) -> None:
    """A sound goes through as a picture of one row, since only pictures can have their channels last."""
    if hasattr(layer, "weight_g"):
        nn.utils.remove_weight_norm(layer)
    layer.weight.data = layer.weight.data[:, :, None].contiguous(memory_format=torch.channels_last)
    convolve: Any = F.conv_transpose2d if layer.transposed else F.conv2d
    geometry = {"stride": (1, *layer.stride), "padding": (0, *layer.padding), "dilation": (1, *layer.dilation)}
    layer.forward = lambda x: convolve(x[:, :, None], layer.weight, layer.bias, **geometry)[:, :, 0]


def _snake(layer: Any, x: Tensor) -> Tensor:
    wave = (x * layer.alpha.exp()).sin_().square_()
    return torch.addcmul(x, wave, 1 / (layer.beta.exp() + 1e-9), out=wave)


def _grouped(layer: Any, x: Tensor) -> Tensor:
    if not (x.is_cuda and layer.affine) or len(x) > 1 or torch.compiler.is_compiling():
        return nn.GroupNorm.forward(layer, x)
    return as_batch_norm(x, layer.num_groups, layer.weight, layer.bias, layer.eps)


def _normed(layer: Any, x: Tensor) -> Tensor:
    """One pass over the channels in place of five. The floor is `F.normalize`'s, and these layers have no bias."""
    gains = layer.gamma.flatten()
    return F.rms_norm(x.movedim(1, -1), gains.shape, gains, 1e-24 / len(gains)).movedim(-1, 1)


def _causal(layer: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    """x is [batch, channels, frames, height, width], and `cache_x` the frames before it."""
    width, _, height, _, before, _ = layer._padding
    if cache_x is not None and before:
        x, before = torch.cat([cache_x, x], 2), before - cache_x.shape[2]
    if x.shape[2] == 1 and before == layer.kernel_size[0] - 1:  # a still: the rest of the kernel would meet only zeros
        return F.conv2d(x[:, :, 0], layer.weight[:, :, -1], layer.bias, layer.stride[1:], (height, width))[:, :, None]
    x, padding = F.pad(x, (0, 0, 0, 0, before, 0)) if before else x, (0, height, width)
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # For a batch of one, torch would often choose its own slow kernel.
        return torch.mkldnn_convolution(x, layer.weight, layer.bias, padding, layer.stride, (1, 1, 1), 1)
    return F.conv3d(x, layer.weight, layer.bias, layer.stride, padding)
